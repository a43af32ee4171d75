"""`moot usage` shows who has used what, and how much of each quota is left."""

import asyncio
import csv
import sys
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any
from urllib.parse import urlencode

from typer import Exit as Leave
from typer import Option

from moot.protocol.errors import InvalidParams, UsageError
from moot.server.usage import AMOUNTS, PATH, UsageReport
from moot_cli.access import REMOVE_HINT, Access
from moot_cli.exits import Exit
from moot_cli.options import DEFAULT_STATE, Format, Gateway, State, Token
from moot_cli.output import emit, emit_each, note, safe, say, table

_DAY = ["%Y-%m-%d"]


class UsageFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    JSONL = "jsonl"
    CSV = "csv"


def usage(
    by: Annotated[
        list[str] | None,
        Option(metavar="COLUMNS", help="Any of user, group, agent, model, day. [default: user]"),
    ] = None,
    since: Annotated[
        datetime | None,
        Option(formats=_DAY, metavar="DATE", help="The first day. [default: the month's first]"),
    ] = None,
    until: Annotated[
        datetime | None,
        Option(formats=_DAY, metavar="DATE", help="The last day. [default: today in UTC]"),
    ] = None,
    user: Annotated[str, Option(metavar="NAME", help="Only this user.")] = "",
    group: Annotated[str, Option(metavar="NAME", help="Only this group's members.")] = "",
    agent: Annotated[str, Option("--agent", "-a", metavar="NAME", help="Only this agent.")] = "",
    model: Annotated[str, Option(metavar="NAME", help="Only this model.")] = "",
    gateway: Gateway = None,
    token: Token = None,
    output: Annotated[
        UsageFormat, Option("--output", "-o", help="The form of the result.")
    ] = UsageFormat.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Show tasks, tokens and money. A user sees their own, and an operator everyone's."""
    query = {"user": user, "group": group, "agent": agent, "model": model}
    query |= {name: str(day.date()) for name, day in (("since", since), ("until", until)) if day}
    query["by"] = ",".join(by or ["user"])
    report = asyncio.run(_fetch(Access(state, gateway, token), query))
    if output is UsageFormat.JSON:
        emit(report, Format.JSON)
    elif output is UsageFormat.JSONL:
        emit_each(report.rows, Format.JSONL)
    elif output is UsageFormat.CSV:
        _write_csv(report)
    else:
        _show(report)
    if report.unreachable:
        names = ", ".join(report.unreachable)
        note(f"These figures are incomplete, since no answer came from: {names}", style="yellow")
        note(REMOVE_HINT, style="dim")
        raise Leave(Exit.IO)


async def _fetch(access: Access, query: dict[str, str]) -> UsageReport:
    url, *others = access.admin_urls()
    if others:
        url = access.url_of(query["agent"]) if query["agent"] else ""
    if not url:
        raise UsageError("several agents run here with no gateway; choose one with --agent")
    try:
        path = f"{PATH}?{urlencode(query, errors='replace')}"
        return await access.request("GET", path, UsageReport, url=url)
    except InvalidParams as error:
        raise UsageError(str(error)) from None


def _show(report: UsageReport) -> None:
    note(f"From {report.since} to {report.until}, in UTC.")
    columns = [*report.by, *AMOUNTS]
    total = dict.fromkeys(report.by, "") | dict.fromkeys(report.by[:1], "(total)") | report.total
    named = [row | {name: row[name] or "-" for name in report.by} for row in report.rows]
    rows = [*named, total] if len(named) != 1 else named
    table([name.upper() for name in columns], ([row[name] for name in columns] for row in rows))
    if report.quotas:
        say()
        table(
            ("QUOTA", "FOR", "UNIT", "USED", "LIMIT", "RESETS"),
            (
                (q.quota, q.user or f"group:{q.group}", q.unit, q.used, q.limit, q.resets)
                for q in report.quotas
            ),
        )


def _write_csv(report: UsageReport) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow([*report.by, *AMOUNTS])
    for row in report.rows:
        writer.writerow([*(_as_text(row[name]) for name in report.by), *map(row.get, AMOUNTS)])


def _as_text(name: Any) -> str:
    """A spreadsheet runs a cell that begins like a formula. Some also split cells at a `;`."""
    pieces = safe(str(name)).replace("\t", " ").replace("\n", " ").split(";")
    return ";".join(f"'{p}" if p.lstrip(' "')[:1] in set("=+-@") else p for p in pieces)
