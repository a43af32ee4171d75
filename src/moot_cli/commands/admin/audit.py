"""`moot audit` shows who did what."""

import asyncio
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import urlencode

import msgspec
from typer import BadParameter, Option

from moot.server.admin.audit_query import LARGEST_PAGE, AuditPage
from moot.server.audit import AuditEntry
from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token, moment
from moot_cli.output import emit, emit_each, note, table

_SHOWN = 50


def audit(
    caller: Annotated[str, Option(metavar="NAME", help="Who called, or whom it was for.")] = "",
    agent: Annotated[str, Option("--agent", "-a", metavar="NAME", help="The agent called.")] = "",
    event: Annotated[str, Option(metavar="NAME", help="Such as SendMessage or revoke.")] = "",
    outcome: Annotated[str, Option(metavar="NAME", help="ok, refused, or an error's name.")] = "",
    task: Annotated[str, Option(metavar="ID", help="One task.")] = "",
    trace: Annotated[str, Option(metavar="ID", help="One trace, across agents.")] = "",
    since: Annotated[
        datetime | None,
        Option(parser=moment, metavar="TIME", help="From this long ago (2h), or this local time."),
    ] = None,
    until: Annotated[
        datetime | None,
        Option(parser=moment, metavar="TIME", help="Up to this long ago, or this local time."),
    ] = None,
    limit: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Only the latest N. [default: 50 as text, else all]"),
    ] = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Show who did what, oldest first. `-o jsonl` exports the trail."""
    query: dict[str, Any] = {"caller": caller, "agent": agent, "event": event, "outcome": outcome}
    query.update(task=task, trace=trace, since=since.timestamp() if since else 0)
    if until is not None:
        if since is not None and until <= since:
            raise BadParameter("it must be later than --since", param_hint="'--until'")
        query["until"] = until.timestamp()
    most = limit or (_SHOWN if output is Format.TEXT else None)
    query["limit"] = min(most or LARGEST_PAGE, LARGEST_PAGE)
    asyncio.run(_show(Access(state, gateway, token), query, most, output))


async def _show(access: Access, query: dict[str, Any], most: int | None, output: Format) -> None:
    entries: list[AuditEntry] = []
    for url in access.admin_urls():
        enough = len(entries) + (most or 0)
        async for page in _pages(access, url, query, "before" if most else "after"):
            if output is Format.JSONL and not most:  # An export can be larger than memory.
                for entry in page:
                    emit(_exported(entry), output)
                continue
            entries += page
            if most and len(entries) >= enough:
                break
    entries = sorted(entries, key=lambda entry: entry.time)[-(most or 0) :]
    if output is not Format.TEXT:
        emit_each([_exported(entry) for entry in entries], output)
    elif entries:
        header = "TIME", "CALLER", "FOR", "EVENT", "AGENT", "OUTCOME", "DETAIL"
        table(header, map(_row, entries))
    elif query["outcome"].lower() not in ("", "ok", "refused"):
        note("No entry matches. An outcome is ok, refused, or a reason such as PERMISSION_DENIED.")
    else:
        note("No entry matches.")


async def _pages(
    access: Access, url: str, query: dict[str, Any], direction: str
) -> AsyncIterator[list[AuditEntry]]:
    cursor = 0 if direction == "after" else 2**63 - 1
    async with access.registry(url) as registry:
        while True:
            path = f"/admin/audit?{urlencode({**query, direction: cursor}, errors='replace')}"
            page = await registry.request("GET", path, AuditPage)
            yield page.entries
            if page.next is None:
                return
            cursor = page.next


def _exported(entry: AuditEntry) -> dict[str, Any]:
    """Every line has every field, so that other tools need no defaults."""
    time = datetime.fromtimestamp(entry.time, UTC).isoformat(timespec="milliseconds")
    return {**msgspec.structs.asdict(entry), "time": time}


def _row(entry: AuditEntry) -> tuple[str, ...]:
    return (
        f"{datetime.fromtimestamp(entry.time):%m-%d %H:%M:%S}",
        entry.caller or entry.peer,
        entry.user,
        entry.event + (f" ×{entry.count}" if entry.count > 1 else ""),
        entry.agent,
        entry.outcome,
        entry.detail or entry.task,
    )
