"""Writes a task as the text of one chat reply, which can only grow."""

import base64
import re
from collections.abc import Sequence
from urllib.parse import quote

from msgspec.structs import replace

from moot.client.reply import joined, last_words
from moot.protocol import types as t
from moot.protocol.codec import digest, dumps
from moot.protocol.files import Link, token_of
from moot.protocol.lifecycle import WAITING


class ReplyText:
    """Gives the pieces of a reply as its task goes on.

    Args:
        shown: The hashes of the artifacts that earlier replies held.
    """

    def __init__(self, shown: Sequence[str]) -> None:
        self._shown = shown
        self._pieces: list[str] = []
        self._written = ""  # What was given of the artifacts.
        self._growing = ""  # The id of the artifact whose text is at the end of that.
        self._files: dict[str, t.Part] = {}  # The part that each stored file first came as.
        self.has_note = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def advance(self, task: t.Task, update: t.ArtifactUpdate | None = None) -> str:
        """Return what is new in the task's artifacts. `update` has been applied to the task."""
        if update and update.append and update.artifact.artifact_id == self._growing:
            parts = update.artifact.parts
            if all(part.text is not None and not part.filename for part in parts):
                return self._extend("".join(part.text or "" for part in parts))
        whole, last = self._artifacts(task)
        # After a crash an agent writes its output again, and most often writes the same.
        if not whole.startswith(self._written):
            self._growing = ""
            return ""
        self._growing = last
        return self._extend(whole[len(self._written) :])

    def finish(self, task: t.Task) -> str:
        """Return the rest of the task's result, and its question if it asks one."""
        rest, (whole, _) = self.advance(task), self._artifacts(task)
        if whole != self._written:
            rest += self.note("The agent withdrew the text above.") + self.paragraph(whole)
        state, words = task.status.state, last_words(task)
        if words and (state in WAITING or (state is t.TaskState.COMPLETED and not whole)):
            rest += self.paragraph(as_text(words.parts))
        return rest

    def note(self, text: str) -> str:
        """Return a remark of the gateway's own, marked as such."""
        self.has_note = True
        return self.paragraph(f"[Moot: {text}]")

    def paragraph(self, text: str) -> str:
        if text:
            self._pieces.append(text := f"\n\n{text}" if self._pieces else text)
        return text

    def _extend(self, text: str) -> str:
        is_first = not self._written
        self._written += text
        if is_first:
            return self.paragraph(text)
        self._pieces.append(text)
        return text

    def _artifacts(self, task: t.Task) -> tuple[str, str]:
        """Return the new artifacts' text, and the last one's id if more text can follow it."""
        texts, last = [], ""
        for each in task.artifacts:
            text = as_text([self._as_first_seen(part) for part in each.parts])
            if text and not (self._shown and mark(each) in self._shown):
                texts.append(text)
                last = each.artifact_id if each.parts[-1].text else ""
        return "\n\n".join(texts), last

    def _as_first_seen(self, part: t.Part) -> t.Part:
        """A file that is sent again has a new link, which must not count as other text."""
        return self._files.setdefault(digest(_lasting(part)), part) if token_of(part) else part


def mark(artifact: t.Artifact) -> str:
    """Return a hash that is the same however the artifact's text was cut into chunks."""
    return digest([artifact.artifact_id, as_text(list(map(_lasting, artifact.parts)))])[:16]


def _lasting(part: t.Part) -> t.Part:
    """Return a part with its file's id in place of its link, which differs at each read."""
    link = Link.of(token) if (token := token_of(part)) else None
    return replace(part, url=link.file) if link else part


def as_text(parts: list[t.Part]) -> str:
    """Return text as it is, data as JSON, and files as Markdown images or links."""
    return "\n\n".join(filter(None, map(_part_text, joined(parts))))


def _part_text(part: t.Part) -> str:
    if part.text is not None:
        return part.text
    if part.data is not None:
        return dumps(part.data).decode()
    if part.url is not None:
        address = quote(part.url, safe="%/:?#@!$&'*+,;=[]")
    else:
        kind = quote(part.media_type.replace(" ", "") or "application/octet-stream", safe="/+;=")
        address = f"data:{kind};base64,{base64.b64encode(part.bytes or b'').decode()}"
    name = re.sub(r"[\\\[\]<>`*]", r"\\\g<0>", " ".join(part.filename.split()) or "file")
    return f"{'!' if part.media_type.startswith('image/') else ''}[{name}]({address})"
