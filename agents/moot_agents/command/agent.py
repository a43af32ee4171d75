"""Serves any program as an agent, for a `command = [...]` entry in moot.toml."""

from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from moot import Agent, Context
from moot.kit import MIB, Count, UsageError, read_table, unknown_name
from moot_agents import card_files
from moot_agents.command.lines import converse
from moot_agents.command.output import relay_output
from moot_agents.command.program import Program
from moot_agents.wrapping import blaming, wrap

_FORMATS = ("text", "jsonl")


class _CommandEntry(Struct, forbid_unknown_fields=True):
    command: Annotated[list[str], Meta(min_length=1)]
    format: str = "text"
    cwd: str = ""
    env: dict[str, str] = {}
    resume: bool = False  # What a program did is not recorded, so a second run may do it twice.
    max_output: Count = 16 * MIB
    description: str = ""
    tags: list[str] = []
    examples: list[str] = []
    card: str = ""


def build(name: str, table: Mapping[str, Any], folder: Path) -> Agent:
    where = f"agents.{name}"
    if isinstance(table["command"], str) or "args" in table:
        raise UsageError(
            f'{where}: command: list the program and its arguments, as in ["wc", "-w"]; '
            "no shell splits them"
        )
    entry = read_table(table, _CommandEntry, where)
    if entry.format not in _FORMATS:
        raise UsageError(f"{where}: {unknown_name('format', entry.format, _FORMATS)}")
    cwd = (folder / Path(entry.cwd).expanduser()).absolute()
    program = Program.find(entry.command, entry.env, cwd, entry.max_output, where)

    async def run(ctx: Context) -> None:
        if entry.format == "jsonl":
            await converse(ctx, program)
        else:
            await relay_output(ctx, program, _input(ctx))

    card = card_files.named(entry.card, folder, where)
    with blaming(where):
        return wrap(
            run,
            name,
            entry.description,
            tags=entry.tags,
            examples=entry.examples,
            card=card,
            resume=entry.resume,
        )


async def _input(ctx: Context) -> AsyncIterator[bytes]:
    for index, part in enumerate(ctx.message.parts):
        if index:
            yield b"\n"
        if part.url is not None and part.size is None:
            yield part.url.encode()
        else:
            async for piece in ctx.files.stream(part):
                yield piece
