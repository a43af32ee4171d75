"""Defines the two ways in which a part names a stored file, and finds such parts.

A *link* is an HTTP URL that anyone who has it can fetch until it expires. It is what crosses the
wire. A *reference* is what an agent stores and what its handlers see. It never changes, so reruns
agree, and it means nothing outside the agent that made it.
"""

import base64
import mimetypes
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from moot.protocol import types as t
from moot.protocol.codec import well_formed
from moot.protocol.extensions import FILE

T = TypeVar("T")

REFERENCE = "moot-file:"
BINARY = "application/octet-stream"
_LINK = re.compile(r"https?://[^?#]*/files/(moot_file_[\w-]{1,4000}\.[0-9a-f]{32})", re.ASCII)
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,100}(;[ -~]{0,100})?", re.ASCII)
_LONGEST_NAME = 255


class FileLimits(t.WireModel):
    """The sizes that a service takes, in bytes: of an upload, and of a message."""

    max_file: int
    max_body: int
    is_gateway: bool = False  # It passes messages on as JSON, whichever binding they came by.


class Link(msgspec.Struct, array_like=True, frozen=True):
    """What a link's token says. Only the service that signed it can tell whether that is true."""

    service: str
    key: str  # It tells which of the service's stores signed it.
    file: str
    size: int
    expires: int
    name: str
    media_type: str
    # A revocation ends it by these. The names are hashed, since links go to outside systems.
    issued: float = 0
    user: str = ""
    credential: str = ""
    copier: str = ""  # the agent that took it in time, and so may fetch it at any time
    reader: str = ""  # whom it was given to, with `credential`

    def unsigned(self) -> str:
        body = base64.urlsafe_b64encode(msgspec.json.encode(self))
        return f"moot_file_{body.decode().rstrip('=')}"

    @classmethod
    def of(cls, token: str) -> "Link | None":
        body = token.removeprefix("moot_file_").partition(".")[0]
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(f"{body}=="), type=cls)
        except ValueError:
            return None


def token_of(part: t.Part) -> str:
    """Return the token of a part that is a link, or else nothing."""
    found = _LINK.fullmatch(part.url) if part.url else None
    return found[1] if found else ""


def is_reference(part: t.Part) -> bool:
    return part.url is not None and part.url.startswith(REFERENCE)


def naming(part: t.Part, url: str, size: int) -> t.Part:
    """Return a part like this one that names a stored file."""
    metadata = {**part.metadata, FILE: {"size": size}}
    return t.Part(url=url, filename=part.filename, media_type=part.media_type, metadata=metadata)


def plain_name(name: str) -> str:
    """Return a file's name without folders and control characters."""
    last = re.split(r"[/\\]", well_formed(name))[-1]
    return "".join(filter(str.isprintable, last))[-_LONGEST_NAME:] if last.strip(".") else ""


def media_type_for(name: str, given: str = "") -> str:
    """Return `given` if it is a media type, or else the type that a file's name suggests."""
    if _MEDIA_TYPE.fullmatch(given):
        return given
    kind, packing = mimetypes.guess_type(f"/{name}")
    return kind if kind and not packing else BINARY


_HOLDERS: dict[type, tuple[str, ...]] = {
    t.Event: ("task", "message", "status_update", "artifact_update"),
    t.Task: ("status", "artifacts", "history"),
    t.TaskPage: ("tasks",),
    t.TaskStatus: ("message",),
    t.StatusUpdate: ("status",),
    t.ArtifactUpdate: ("artifact",),
    t.Artifact: ("parts",),
    t.Message: ("parts",),
    t.SendRequest: ("message",),
    t.Frame: ("event",),
}


def has_urls(value: Any) -> bool:
    """Return whether a wire value has a `url` part.

    Every response and every chunk of a stream comes by here, so their shapes are spelt out.
    """
    if type(value) is t.Frame:
        value = value.event
    if type(value) is t.Event:
        if value.artifact_update is not None:
            value = value.artifact_update.artifact
        elif value.status_update is not None:
            value = value.status_update.status.message
        else:
            value = value.task or value.message
    kind = type(value)
    if kind is t.Message or kind is t.Artifact:
        holders = [value]
    elif kind is t.Task:
        holders = [*value.history, *value.artifacts, value.status.message]
    elif kind is list:
        return any(map(has_urls, value))
    elif kind in _HOLDERS:
        return any(has_urls(getattr(value, name)) for name in _HOLDERS[kind])
    else:
        return kind is t.Part and value.url is not None
    for holder in holders:
        for part in holder.parts if holder else ():
            if part.url is not None:
                return True
    return False


def url_parts(value: Any) -> Iterator[t.Part]:
    found: list[t.Part] = []

    def note(part: t.Part) -> t.Part:
        found.append(part)
        return part

    with_urls(value, note)
    return iter(found)


def with_urls(value: T, change: Callable[[t.Part], t.Part]) -> T:
    """Return a wire value with each `url` part changed. Events are shared, so none is altered."""
    if not has_urls(value):
        return value
    given: Any = value
    if isinstance(given, t.Part):
        given = change(given)
    elif isinstance(given, list):
        given = [with_urls(each, change) for each in given]
    elif isinstance(given, t.Frame):
        given = t.Frame(given.position, with_urls(given.event, change))
    else:
        names = _HOLDERS[type(given)]
        given = replace(given, **{name: with_urls(getattr(given, name), change) for name in names})
    changed: T = given
    return changed
