"""Builds an agent that a language model drives. docs/guides/models.md describes each key."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from moot import Agent, Context, Part
from moot.kit import Count, Tool, check_schema, read_table, reflect_with
from moot_agents import card_files
from moot_agents.approval import Approve, check_patterns
from moot_agents.mcp_servers import read_servers, unlisted_servers
from moot_agents.model import Model
from moot_agents.model.loop import Job, as_tool, work
from moot_agents.model.memory import NOTICE, recall, remember
from moot_agents.model.reflection import reflect
from moot_agents.wrapping import blaming

_MAX_TURNS = 20


class _Skill(Struct, forbid_unknown_fields=True):
    name: str = ""
    description: str = ""
    tags: list[str] = []
    examples: list[str] = []
    instructions: str = ""
    output: dict[str, Any] | None = None


class _Behaviour(Struct, forbid_unknown_fields=True):
    instructions: str = ""
    skills: dict[str, _Skill] = {}
    tags: list[str] = []
    approve: Approve = []
    agents: bool | list[str] = True
    output: dict[str, Any] | None = None
    max_turns: Count = _MAX_TURNS
    memory: bool = False


class _ModelEntry(_Behaviour, kw_only=True, forbid_unknown_fields=True):
    model: Any
    description: str = ""
    card: str = ""
    mcp: Any = None


class ModelAgent(Agent):
    """An agent whose skills a language model carries out, with tools and other agents.

        agent = ModelAgent("helper", "Answers questions.", model={"name": "…", "url": "…"})

    Args:
        name: The agent's name.
        description: What the agent does.
        model: The model's name, or a table with the keys of `model` in moot.toml.
        instructions: What the model is told for every skill.
        skills: The skills by id. Each may have `name`, `description`, `tags`, `examples`,
            `instructions` and `output`. Without them, the agent has the skills of its card file, or
            else one named after itself.
        tags: Tags that every skill gets.
        mcp: The MCP servers whose tools the model may call, by name.
        approve: Patterns for the names of tools that need a person's approval before each call.
            As a table, it gives each pattern its approvers, or True for the caller.
        agents: The names of the agents that the model may call. True means the whole mesh, and
            False means none.
        output: A JSON Schema that the result must fit.
        max_turns: The most turns that the model may take in one task.
        memory: Whether to remember what each user says, recall it in later conversations, and
            condense it in the background.
        card: A card file, whose texts take the place of those given here.

    Raises:
        UsageError: An argument is not valid. The text names its key.
    """

    def __init__(
        self,
        name: str,
        description: str = "",
        *,
        model: str | Mapping[str, Any],
        instructions: str = "",
        skills: Mapping[str, Mapping[str, Any]] | None = None,
        tags: Sequence[str] = (),
        mcp: Mapping[str, Mapping[str, Any]] | None = None,
        approve: Approve = (),
        agents: bool | Sequence[str] = True,
        output: Mapping[str, Any] | None = None,
        max_turns: int = _MAX_TURNS,
        memory: bool = False,
        card: str | os.PathLike[str] | None = None,
    ) -> None:
        where = f"agents.{name}"
        with blaming(where):
            super().__init__(name, description, card=card, mcp=mcp)
        given: dict[str, Any] = {"instructions": instructions, "skills": skills or {}, "tags": tags}
        given |= {"approve": approve, "agents": agents, "output": output, "max_turns": max_turns}
        behaviour = read_table({**given, "memory": memory}, _Behaviour, where)
        connected = Model.from_entry(model, f"{where}.model")
        on_card = {id: _Skill() for id in self.card_skill_ids}
        jobs = [
            self._add(id, skill, behaviour, connected)
            for id, skill in ({**on_card, **behaviour.skills} or {name: _Skill()}).items()
        ]

        async def check_approve(tools: list[Tool]) -> None:
            own = [as_tool(tool) for job in jobs for tool in job.mesh_tools()]
            check_patterns(
                behaviour.approve, [*tools, *own], where, unlisted_servers(mcp or {}, tools)
            )

        if behaviour.approve:
            self.startup(check_approve)
        if behaviour.memory:  # A cached reflection would keep what a user has had forgotten.
            reflect_with(self, partial(reflect, Model(replace(connected.options, cache=0))))

    def _add(self, id: str, skill: _Skill, behaviour: _Behaviour, model: Model) -> Job:
        output = behaviour.output if skill.output is None else skill.output
        if output is not None:
            place = "" if skill.output is None else f".skills.{id}"
            check_schema(output, f"agents.{self.name}{place}: output")
        texts = filter(None, (behaviour.instructions.strip(), skill.instructions.strip()))
        instructions = "\n\n".join(texts) or f"You are {self.name}. {self.description}"
        instructions += f"\n\n{NOTICE}" if behaviour.memory else ""
        agents = None if behaviour.agents is True else behaviour.agents or []
        job = Job(
            self.name, model, instructions, output, agents, behaviour.approve, behaviour.max_turns
        )

        @self.skill(
            id=id,
            name=skill.name,
            description=skill.description,
            tags=list(dict.fromkeys([*behaviour.tags, *skill.tags])),
            examples=skill.examples,
        )
        async def answer(ctx: Context) -> Part | None:
            if not behaviour.memory:
                return await work(ctx, job)
            recalled = await recall(ctx, model.options.context_tokens)
            result = await work(ctx, job, recalled or "")
            if recalled is not None:
                await remember(ctx)
            return result

        return job


def build(name: str, table: Mapping[str, Any], folder: Path) -> Agent:
    where = f"agents.{name}"
    entry = read_table(table, _ModelEntry, where)
    found = {
        "mcp": None if entry.mcp is None else read_servers(name, entry.mcp, folder),
        "card": card_files.named(entry.card, folder, where),
    }
    keys: dict[str, Any] = {**table, **found}
    return ModelAgent(name, **keys)
