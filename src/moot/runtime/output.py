"""What a handler shows its caller.

Artifact ids depend only on the turn and the order of writing. So a rerun's artifacts take the place
of those that an earlier run left, and are never spliced to them. After a wait, only what is new is
sent. After a crash, the turn's artifacts are sent again from their beginning.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from moot.protocol.codec import well_formed
from moot.protocol.extensions import SEPARATE, WITHDRAWN
from moot.protocol.lifecycle import WAITING, Move
from moot.protocol.types import Artifact, ArtifactUpdate, Event, Part, to_parts
from moot.runtime.failures import Exhausted
from moot.runtime.journal import Journal

_decode_parts = msgspec.json.Decoder(list[Part]).decode


def frozen_parts(content: Any) -> list[Part]:
    """Return content as parts that equal their stored form, whatever is done to it later."""
    if isinstance(content, str):
        return [Part(text=well_formed(str.__str__(content)))]
    return _decode_parts(as_json(to_parts(content)))


def _to_builtin(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if type(value).__module__ == "numpy" and type(plain := value.tolist()) is not type(value):
        return plain
    for kind in (str, float, int):  # msgspec refuses their subclasses.
        if isinstance(value, kind):
            return str.__str__(value) if isinstance(value, str) else kind(value)
    raise TypeError(f"a value of type {type(value).__qualname__} is not JSON")


_encode = msgspec.json.Encoder(enc_hook=_to_builtin).encode


def as_json(value: Any) -> bytes:
    """Encode a value. Pydantic models and numpy's values are taken wherever JSON is."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        # The standard library escapes half of a surrogate pair, and makes tuples into lists.
        plain = json.loads(json.dumps(msgspec.to_builtins(value, enc_hook=_to_builtin)))
        return _encode(well_formed(plain))


def _whole(artifact_id: str, parts: list[Part], name: str) -> Artifact:
    """In a stored task, only this mark tells several texts from the chunks of one."""
    several = len(parts) > 1 and sum(part.text is not None for part in parts) > 1
    return Artifact(artifact_id, parts, name, metadata={SEPARATE: True} if several else {})


class Output:
    """`stored` holds this turn's artifacts as earlier runs left them."""

    def __init__(
        self,
        journal: Journal,
        turn: int,
        stored: Iterable[Artifact] = (),
        *,
        resend: bool = False,
        suffix: str = "",
    ) -> None:
        self._journal, self.turn, self._resend = journal, turn, resend
        self._suffix = f"-{turn + 1}" if turn else suffix
        self._stream_id = f"output{self._suffix}"
        self._stale = {each.artifact_id: each for each in stored}  # until this run writes them
        self._streaming = False
        self._shown = ""  # the stream's stored text, while this run still retraces it
        self._retraced = 0
        self._artifacts = 0
        self.closing: list[Part] | None = None
        self.drafts: dict[str, list[Part]] = {}

    def write(self, text: str) -> None:
        if (stale := self._stale.pop(self._stream_id, None)) and not self._resend:
            self._shown, self._streaming = stale.text, True
        if self._shown:
            shown, at = self._shown, self._retraced
            if shown.startswith(text, at):
                self._retraced += len(text)
                return
            self._shown, self._streaming = "", text.startswith(shown[at:])
            text = text[len(shown) - at :] if self._streaming else shown[:at] + text
        name = "" if self._streaming else "result"
        self._add(Artifact(self._stream_id, [Part(text=text)], name), self._streaming, False)
        self._streaming = True

    def artifact(self, parts: list[Part], name: str) -> None:
        self._artifacts += 1
        artifact = _whole(f"artifact{self._suffix}.{self._artifacts}", parts, name)
        if self._stale.pop(artifact.artifact_id, None) != artifact or self._resend:
            self._add(artifact, False, True)

    def chunk(self, artifact: Artifact, append: bool, last: bool) -> None:
        """An artifact's first chunk in a turn must not append, since a rerun sends it again."""
        self._stale.pop(artifact.artifact_id, None)
        self._add(artifact, append, last)

    def progress(self, parts: list[Part]) -> None:
        """While the task is still paused, this is a note from before its wait."""
        if not self._journal.pause and self._journal.state not in WAITING:
            self._journal.move(Move.PROGRESS, parts)

    @property
    def has_stale(self) -> bool:
        return bool(self._stale or self._shown)

    def withdraw_stale(self) -> None:
        """Take back what an earlier run wrote in this turn, and this one did not."""
        if self._retraced < len(self._shown):
            text, self._shown, self._streaming = self._shown[: self._retraced], "", False
            self.write(text)
        stale, self._stale = self._stale, {}
        for each in stale.values():  # A2A cannot remove an artifact, so others see it emptied.
            emptied = Artifact(each.artifact_id, [Part(text="")], metadata={WITHDRAWN: True})
            self._add(emptied, False, True)

    def end_stream(self) -> None:
        if self._streaming:
            self._journal.mark_last_chunk(self._stream_id)

    def keep_drafts(self) -> None:
        for name, parts in self.drafts.items():
            with suppress(Exhausted):  # The task must end even if a draft is too large to store.
                self.artifact(parts, name)

    def result(self, parts: list[Part]) -> None:
        self.drafts.clear()
        self.end_stream()
        self._add(_whole("result", parts, "result"), False, True)

    def _add(self, artifact: Artifact, append: bool, last: bool) -> None:
        row = self._journal.row
        update = ArtifactUpdate(row.id, row.context_id, artifact, append, last)
        self._journal.add(Event(artifact_update=update))
