"""What a handler shows its caller. Artifact ids depend only on the turn and the order of writing,
so after a crash the first chunk replaces what the last attempt left, and is never spliced to it.
"""

from contextlib import suppress
from typing import Any

import msgspec

from moot.protocol.lifecycle import Move
from moot.protocol.types import Artifact, ArtifactUpdate, Event, Part, to_parts
from moot.runtime.failures import Exhausted
from moot.runtime.journal import Journal

_decode_parts = msgspec.json.Decoder(list[Part]).decode


def frozen_parts(content: Any) -> list[Part]:
    """Content as parts that equal their stored form, whatever the handler does to it later."""
    if isinstance(content, str):
        return [Part(text=content)]
    return _decode_parts(as_json(to_parts(content)))


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"a value of type {type(value).__qualname__} is not JSON")
    return value.model_dump(mode="json")


# Pydantic models are common enough to be taken wherever JSON is, at any depth.
as_json = msgspec.json.Encoder(enc_hook=_dump_model).encode


class Output:
    def __init__(self, journal: Journal, turn: int) -> None:
        self._journal = journal
        self._suffix = f"-{turn + 1}" if turn else ""
        self._stream_id = f"output{self._suffix}"
        self._streaming = False
        self._artifacts = 0
        self.closing: list[Part] | None = None
        self.drafts: dict[str, list[Part]] = {}

    def write(self, text: str) -> None:
        name = "" if self._streaming else "result"
        self._add(Artifact(self._stream_id, [Part(text=text)], name), self._streaming, False)
        self._streaming = True

    def artifact(self, parts: list[Part], name: str) -> None:
        self._artifacts += 1
        self._add(Artifact(f"artifact{self._suffix}.{self._artifacts}", parts, name), False, True)

    def progress(self, parts: list[Part]) -> None:
        self._journal.move(Move.PROGRESS, parts)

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
        self._add(Artifact("result", parts, "result"), False, True)

    def _add(self, artifact: Artifact, append: bool, last: bool) -> None:
        row = self._journal.row
        update = ArtifactUpdate(row.id, row.context_id, artifact, append, last)
        self._journal.add(Event(artifact_update=update))
