"""Swaps references for links, and back, in place in the SDK's values."""

from collections.abc import Sequence
from typing import Any

from a2a.server.events import Event
from a2a.types import Message, Part, Task, TaskArtifactUpdateEvent
from google.protobuf.json_format import ParseDict

import moot
from moot.kit import dumps, loads
from moot_agents.adapters.executor.turn import parts_of
from moot_agents.parts import FileLinks


def give_links(value: Event, links: FileLinks) -> None:
    if found := _url_parts(value):
        _overwrite(found, links.give(parts_of(Message(parts=found))))


async def take_links(value: Event, links: FileLinks) -> None:
    if found := _url_parts(value):
        _overwrite(found, await links.take(parts_of(Message(parts=found))))


def _url_parts(value: Event) -> list[Part]:
    holders: list[Any]
    if isinstance(value, Message):
        holders = [value]
    elif isinstance(value, TaskArtifactUpdateEvent):
        holders = [value.artifact]
    elif isinstance(value, Task):
        holders = [*value.history, *value.artifacts, value.status.message]
    else:
        holders = [value.status.message]
    return [part for holder in holders for part in holder.parts if part.url]


def _overwrite(parts: Sequence[Part], changed: Sequence[moot.Part]) -> None:
    for part, new in zip(parts, changed, strict=True):
        part.CopyFrom(ParseDict(loads(dumps(new)), Part()))
