"""Builds the agent for a `team = "…"` entry of moot.toml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moot import Agent, Context
from moot.kit import UsageError, read_table, unknown_name
from moot_agents import card_files
from moot_agents.model import Model
from moot_agents.teams import auction, debate, lead, pipeline, room
from moot_agents.teams.options import TeamOptions
from moot_agents.teams.team_run import TeamRun
from moot_agents.wrapping import blaming, wrap

# Each kind has a module, with its `run` and `SUMMARY`, and a class of options.
KINDS: dict[str, tuple[Any, type[TeamOptions]]] = {
    "lead": (lead, lead.LeadOptions),
    "pipeline": (pipeline, pipeline.PipelineOptions),
    "debate": (debate, debate.DebateOptions),
    "auction": (auction, auction.AuctionOptions),
    "room": (room, room.RoomOptions),
}


def build(name: str, table: Mapping[str, Any], folder: Path) -> Agent:
    where, chosen = f"agents.{name}", str(table["team"])
    if chosen not in KINDS:
        raise UsageError(f"{where}: team: {unknown_name('kind', chosen, KINDS)}")
    kind, options_type = KINDS[chosen]
    options = read_table(table, options_type, where)
    model = None if options.model is None else Model.from_entry(options.model, f"{where}.model")
    card = card_files.named(options.card, folder, where)

    async def work(ctx: Context) -> Any:
        return await kind.run(TeamRun(ctx, name, options, model), options)

    with blaming(where):
        options.prepare(name, folder)
        # A card is the same for every reader, and the policy may hide a member from some of them.
        about = options.description or kind.SUMMARY
        tags = options.tags or ["team", chosen]
        return wrap(work, name, about, tags=tags, examples=options.examples, card=card)
