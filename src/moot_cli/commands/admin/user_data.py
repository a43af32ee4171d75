"""`moot erase` removes a user's data from a mesh, and `moot export` prints it."""

import asyncio
from typing import Annotated, Any

import msgspec
import typer

from moot.protocol.errors import A2AError, UsageError
from moot.server.admin.erasures import ErasureReport, ErasureRequest, ExportRequest, Holder
from moot.server.admin.user_data import UserReply
from moot_cli.access import Access
from moot_cli.exits import Exit
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import confirm, emit, note, say, table

User = Annotated[
    str, typer.Argument(metavar="USER", help="The user's name, as `moot audit` shows it.")
]


def erase(
    user: User,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would be removed.")
    ] = False,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Remove a user's tasks, notes and credentials from every agent and the gateway, for good."""
    access = Access(state, gateway, token)
    if dry_run or not yes:
        found = asyncio.run(_request(access, ErasureRequest(user, dry_run=True)))
        _show(user, found, output if dry_run else Format.TEXT, "Not reached")
        if dry_run:
            return
        if not confirm(f"Erase all of this, and cancel what {user} has running?"):
            raise UsageError("nothing was erased; answer y, or give --yes")
    reports = asyncio.run(_request(access, ErasureRequest(user)))
    _show(user, reports, output, "Still owed", with_counts=yes)
    if output is Format.TEXT:
        is_owed = any(each.owed for report in reports for each in report.holders)
        owed = "The order is stored, and what is still owed follows by itself."
        say(owed if is_owed else f"Erased {user}.")
        names = ", ".join(report.pseudonym for report in reports)
        say(f"Audit entries and usage totals stay, under the name {names}.")


async def _request(access: Access, asked: ErasureRequest) -> list[ErasureReport]:
    return await access.request_each("POST", "/admin/erasures", ErasureReport, asked)


def _show(
    user: str, reports: list[ErasureReport], output: Format, owed: str, with_counts: bool = True
) -> None:
    holders = [each for report in reports for each in report.holders]
    if output is not Format.TEXT:
        summary = {
            "user": user,
            "pseudonyms": [report.pseudonym for report in reports if report.pseudonym],
            "holders": holders,
            "owed": sorted({each.place.service for each in holders if each.owed}),
        }
        emit(summary, output)
        return
    rows = [(each.place.service, *count) for each in holders for count in each.counts.items()]
    if with_counts and rows:
        table(("WHERE", "WHAT", "COUNT"), rows)
    elif with_counts:
        say(f"No service that answered holds tasks, notes or credentials of {user}.")
    for each in holders:
        if each.owed:
            say(f"{owed}: {_name(each, holders)} ({each.owed})", style="yellow")


def _name(holder: Holder, holders: list[Holder]) -> str:
    place = holder.place
    has_several = sum(each.place.service == place.service for each in holders) > 1
    return f"{place.service}, store {place.store}" if has_several else place.service


def export(
    user: User,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.JSON,
    state: State = DEFAULT_STATE,
) -> None:
    """Print all that the mesh holds of a user, as JSON."""
    access = Access(state, gateway, token)
    items: list[dict[str, Any]] = []
    missing: list[str] = []

    def add(service: str, page: UserReply) -> None:
        for each in page.items:
            item = {"service": service, **msgspec.json.decode(each)}
            emit(item, output) if output is Format.JSONL else items.append(item)

    async def fetch(url: str) -> None:
        async with access.registry(url) as service:
            survey = ErasureRequest(user, dry_run=True)
            report = await service.request("POST", "/admin/erasures", ErasureReport, survey)
            for holder in report.holders:
                asked = ExportRequest(user, holder.place)
                try:
                    while True:
                        page = await service.request("POST", "/admin/exports", UserReply, asked)
                        add(holder.place.service, page)
                        if not page.next:
                            break
                        asked.after = page.next
                except A2AError as error:
                    missing.append(holder.place.service)
                    note(f"Left out: {_name(holder, report.holders)} ({error})", style="yellow")

    for url in access.admin_urls():
        asyncio.run(fetch(url))
    if output is not Format.JSONL:
        emit({"user": user, "items": items, "missing": missing}, Format.JSON)
    raise typer.Exit(Exit.IO if missing else Exit.DONE)
