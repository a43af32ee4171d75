"""Checks whether any task is held."""

from collections import Counter
from contextlib import suppress

from moot.mesh.registry_client import RegistryClient
from moot.protocol.errors import MootError
from moot.server.tasks.models import PATH, Versions
from moot_cli.doctor.findings import Report


async def check_held(report: Report, service: RegistryClient) -> None:
    """Only an operator is told. An agent that does not answer has a finding of its own."""
    held = Counter[str]()
    with suppress(MootError):
        for row in (await service.request("GET", f"{PATH}/versions", Versions)).counts:
            held[row.agent] += row.tasks if row.phase == "held" else 0
    for agent, count in (+held).items():
        detail = "1 task is held" if count == 1 else f"{count} tasks are held"
        advice = "`moot task list --all --status held` says why; then `moot task resume`"
        report.problem("tasks", agent, detail, advice)
