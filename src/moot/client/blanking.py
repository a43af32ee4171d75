"""Takes credentials out of what a service sends back."""

from collections.abc import Collection, Iterable
from typing import Any, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from moot.protocol.types import Artifact, ArtifactUpdate, Event, Task

T = TypeVar("T")
_TELLING = 16  # Ordinary text may begin as a secret does, but not for this many characters.


def blank(value: T, secrets: Iterable[str]) -> T:
    """Return a value with `***` for each secret in its texts and bytes, at any depth."""
    longest_first = sorted(filter(None, secrets), key=len, reverse=True)
    return cast(T, _blank(value, longest_first)) if longest_first else value


class ChunkBlanker:
    """Blanks a secret that is spread over the chunks of an artifact, as a model would write it.

    No text is held back, since a stream may be resumed at any chunk. So the first chunks of a
    secret may pass, up to half of it or up to 15 characters.
    """

    def __init__(self) -> None:
        self._tails: dict[str, str] = {}  # by artifact

    def __call__(self, value: T, secrets: Collection[str]) -> T:
        """Return a response or an event with its artifacts blanked."""
        return cast(T, self._within(value, secrets)) if secrets else value

    def _within(self, value: Any, secrets: Collection[str]) -> Any:
        if isinstance(value, Event):
            task, update = (self._within(v, secrets) for v in (value.task, value.artifact_update))
            return replace(value, task=task, artifact_update=update)
        if isinstance(value, Task):
            whole = [self._artifact(each, False, secrets) for each in value.artifacts]
            return replace(value, artifacts=whole)
        if isinstance(value, ArtifactUpdate):
            return replace(value, artifact=self._artifact(value.artifact, value.append, secrets))
        return value

    def _artifact(self, artifact: Artifact, append: bool, secrets: Collection[str]) -> Artifact:
        tail = self._tails.pop(artifact.artifact_id, "") if append else ""
        parts, longest = [], max(map(len, secrets))
        for part in artifact.parts:
            if part.text:
                whole = tail + part.text
                part = replace(part, text=_blank_from(len(tail), whole, secrets))
                tail = whole[-longest:]
            parts.append(part)
        self._tails[artifact.artifact_id] = tail
        return replace(artifact, parts=parts)


def _blank_from(start: int, text: str, secrets: Collection[str]) -> str:
    """Return the text from `start` on, less each secret that began earlier or is not yet whole."""
    first, last = start, len(text)
    for secret in secrets:
        opening = secret[: max(_TELLING, len(secret) // 2)]
        at = text.find(opening)
        while at >= 0:
            if at < start and secret.startswith(text[at : at + len(secret)]):
                first = max(first, min(at + len(secret), len(text)))
            elif len(text) - at < len(secret) and secret.startswith(text[at:]):
                last = min(last, at)
            at = text.find(opening, at + 1)
    return "***" * (first > start) + text[first:last] + "***" * (last < len(text))


def _blank(value: Any, secrets: list[str]) -> Any:
    if type(value) is str:  # An enum's member is left alone.
        for secret in secrets:
            value = value.replace(secret, "***")
    elif isinstance(value, bytes):
        for secret in secrets:
            value = value.replace(secret.encode(), b"***")
    elif isinstance(value, list):
        value = [_blank(each, secrets) for each in value]
    elif isinstance(value, dict):
        value = {_blank(key, secrets): _blank(each, secrets) for key, each in value.items()}
    elif isinstance(value, Struct):
        fields = value.__struct_fields__
        value = replace(value, **{name: _blank(getattr(value, name), secrets) for name in fields})
    return value
