"""`moot doctor` runs the checks and prints what they found."""

import asyncio
from collections import Counter

import typer

from moot.client.key_sets import KeySets
from moot.client.transports.pool import open_http
from moot.protocol.errors import Unavailable, UsageError
from moot.settings import GATEWAY, Settings
from moot.trust.rules import read_rules
from moot_cli import config
from moot_cli.access import Access
from moot_cli.doctor import keys as doctor_keys
from moot_cli.doctor.findings import Finding, Level, Report
from moot_cli.doctor.mesh import check_mesh
from moot_cli.doctor.store import check_bindings, check_store
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Store, Token
from moot_cli.output import emit_each, one_line, say
from moot_cli.stores import configured_stores

_STYLES = {Level.OK: "dim", Level.WARNING: "yellow", Level.PROBLEM: "red"}


def doctor(
    gateway: Gateway = None,
    token: Token = None,
    store: Store = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Check a mesh from this machine: reachability, advertised URLs, keys, clocks and the store.

    Each finding says what to do. The exit code is 1 if there is a problem; warnings leave it 0.
    """
    file = config.DEFAULT_FILE
    mesh = config.read(file) if file.exists() else None
    written = mesh.settings_of(GATEWAY) if mesh else {}
    settings = config.load_settings(written, state=str(state), store=store)
    findings = asyncio.run(examine(Access(state, gateway, token), settings, mesh, store))
    if output is Format.TEXT:
        _show(findings)
    else:
        emit_each(findings, output)
    if any(each.level is Level.PROBLEM for each in findings):
        raise typer.Exit(1)


async def examine(
    access: Access,
    settings: Settings,
    mesh: config.MeshConfig | None = None,
    store: str | None = None,
) -> list[Finding]:
    """The findings, with the gravest last. `store` is the flag, which overrides moot.toml."""
    report = Report()
    keys = doctor_keys.check_keys(report, access.state)
    doctor_keys.check_certificates(report, settings)
    doctor_keys.check_processes(report, access.state)
    try:
        await check_store(report, settings)
        await check_bindings(report, settings, configured_stores(mesh, store))
    except UsageError as error:
        report.problem("store", access.state, f"not checked: {error}", "fix that, and run again")
    try:
        if mesh and not (access.gateway or settings.join):  # Only a gateway reads these.
            await _check_rules(report, mesh, settings)
        await check_mesh(report, access, settings, keys)
    except UsageError as error:
        report.problem("reachable", "the mesh", f"not checked: {error}", "fix that, and run again")
    order = list(Level)
    return sorted(set(report.findings), key=lambda e: (order.index(e.level), e.check, e.subject))


async def _check_rules(report: Report, mesh: config.MeshConfig, settings: Settings) -> None:
    try:
        rules = read_rules(mesh.document)
    except UsageError as error:
        detail = str(error).removeprefix("moot.toml: ")
        report.problem("policy", mesh.path, detail, "fix it; until then, no gateway starts from it")
        return
    if not (rules and rules.issuers):
        return
    async with open_http(settings) as http:
        for name, issuer in rules.issuers.items():
            subject, advice = f"the issuer {name}", f"start it, or fix [auth.oidc.{name}]"
            try:
                keys = await KeySets(http, settings).fetch(issuer)
            except Unavailable as error:
                report.problem("reachable", subject, str(error), advice)
                continue
            if keys:
                report.ok("reachable", subject, "its keys can be fetched")
            else:
                report.problem("reachable", subject, "it lists no key that Moot can use", advice)


def _show(findings: list[Finding]) -> None:
    for each in findings:
        line = f"{each.level:8} {each.check:12} {one_line(f'{each.subject}: {each.detail}')}"
        say(line, style=_STYLES[each.level])
        if each.advice:
            say(f"{'':21} -> {one_line(each.advice)}")
    counts = Counter(each.level for each in findings)
    say("\n" + ", ".join(f"{level}: {counts[level]}" for level in Level))
