"""The agent for a `team = "…"` entry of moot.toml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moot import Agent, Context, MootError
from moot.protocol.errors import UsageError
from moot.settings import read_table, unknown_name
from moot_agents import card_files
from moot_agents.model import Model
from moot_agents.teams import auction, debate, lead, pipeline, room
from moot_agents.teams.meeting import Meeting
from moot_agents.teams.options import wanted

KINDS: dict[str, Any] = {
    "lead": lead,
    "pipeline": pipeline,
    "debate": debate,
    "auction": auction,
    "room": room,
}


def build(name: str, table: Mapping[str, Any], folder: Path) -> Agent:
    where, chosen = f"agents.{name}", str(table["team"])
    if chosen not in KINDS:
        raise UsageError(f"{where}: team: {unknown_name('kind', chosen, KINDS)}")
    kind = KINDS[chosen]
    options = read_table(table, kind.Options, where)
    model = None if options.model is None else Model.from_entry(options.model, f"{where}.model")
    card = card_files.named(options.card, folder, where) if options.card else None
    try:
        options.prepare(name, folder)
        members = ", ".join(wanted(member) for member in options.members)
        agent = Agent(name, options.description or kind.SUMMARY.format(members), card=card)
    except MootError as error:
        raise UsageError(f"{where}: {error}") from None

    @agent.skill(id=name, tags=options.tags or ["team", chosen], examples=options.examples)
    async def work(ctx: Context) -> Any:
        return await kind.run(Meeting(ctx, name, options.timeout, model), options)

    return agent
