"""Tells a publisher who should get its message: the holders of a tag, and those in `[topics]`.

An agent that is down still counts for a day, since the publisher's outbox can wait for it.
"""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from moot.protocol.errors import UsageError
from moot.protocol.extensions import TOPIC_TAG
from moot.settings import read_table, unknown_name
from moot.telemetry import log
from moot.trust.callers import Caller
from moot.trust.keys import NAME

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.routing import BaseRoute

    from moot.server.pipeline import RequestPipeline
    from moot_gateway.registry.registry import RegisteredAgent
    from moot_gateway.state import Gateway

TABLES = ("topics",)
_REMEMBERED = 24 * 3600


class _Subscriber(Struct, forbid_unknown_fields=True):
    agent: str
    skill: str = ""


class _Question(Struct, forbid_unknown_fields=True):
    tag: str


def check(document: Mapping[str, Any]) -> dict[str, list[_Subscriber]]:
    """The subscribers in the file, by their topic's tag."""
    found = {}
    for topic, listed in read_table(
        document.get("topics", {}), dict[str, Any], "moot.toml: topics"
    ).items():
        where = f"moot.toml: topics.{topic}"
        if isinstance(listed, dict):
            raise UsageError(f'{where}: give a list of agents; quote a name with dots: "a.b" = […]')
        found[TOPIC_TAG + topic] = subscribers = [
            _Subscriber(each) if isinstance(each, str) else each
            for each in read_table(listed, list[str | _Subscriber], where)
        ]
        for each in subscribers:
            if not NAME.fullmatch(each.agent):
                raise UsageError(f"{where}: {each.agent!r} cannot be an agent's name")
    return found


def warn_if_unknown(gateway: "Gateway", where: str, agent: str) -> None:
    """Most likely a slip, but it cannot be refused: the agent may yet join from elsewhere."""
    known = {*gateway.config.get("agents", ()), *gateway.registry.entries}
    if agent not in known:
        problem = unknown_name("agent", agent, known)
        log.warning("moot.toml: %s waits for an %s", where, problem)


class Audiences:
    def __init__(self, gateway: "Gateway") -> None:
        self._gateway, self._listed = gateway, check(gateway.config)
        for tag, subscribers in self._listed.items():
            for each in subscribers:
                warn_if_unknown(gateway, f"topics.{tag.removeprefix(TOPIC_TAG)}", each.agent)
        # Only a shortlist: an agent stays under a tag that its card has since dropped.
        self._tagged: defaultdict[str, set[str]] = defaultdict(set)
        self._changed: dict[str, float] = {}

    async def notice(self, entry: "RegisteredAgent") -> None:
        self._changed[entry.name] = time.monotonic()
        for skill in entry.card.skills:
            for tag in skill.tags:
                self._tagged[tag].add(entry.name)

    def of(self, caller: Caller, tag: str) -> dict[str, list[str]]:
        """Each receiver's skills for this tag. An empty id leaves the choice to the receiver."""
        found: dict[str, list[str]] = {}
        for name in sorted(self._tagged.get(tag, ())):
            entry = self._gateway.registry.entries.get(name)
            if entry and (entry.is_live or time.monotonic() - self._changed[name] < _REMEMBERED):
                found[name] = [skill.id for skill in entry.card.skills if tag in skill.tags]
        # Named skills first, so that a bare name beside them adds no second task.
        for each in sorted(self._listed.get(tag, ()), key=lambda each: not each.skill):
            skills = found.setdefault(each.agent, [])
            if not skills or each.skill not in ("", *skills):
                skills.append(each.skill)
        allows = self._gateway.keys.guard.allows
        return {
            name: allowed
            for name, skills in found.items()
            if (allowed := [skill for skill in skills if allows(caller, name, skill)])
        }


async def install(
    gateway: "Gateway", pipeline: "RequestPipeline", stack: AsyncExitStack
) -> "list[BaseRoute]":
    from starlette.routing import Route

    from moot.server.endpoints import caller_of, endpoint, read_json

    audiences = Audiences(gateway)
    gateway.registry.watchers.append(audiences.notice)
    for entry in list(gateway.registry.entries.values()):
        await audiences.notice(entry)

    async def audience(request: "Request") -> dict[str, list[str]]:
        caller = await caller_of(pipeline, request)
        question = await read_json(request, _Question, gateway.settings.max_card)
        return audiences.of(caller, question.tag)

    return [Route("/registry/audience", endpoint(audience), methods=["POST"])]
