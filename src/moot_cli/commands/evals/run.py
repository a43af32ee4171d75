"""`moot eval` runs a file of cases, and reports how the answers did."""

import asyncio
import os
import signal
import sys
from contextlib import AsyncExitStack, redirect_stdout
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Annotated, NoReturn

import msgspec
import typer
from typer import Option

from moot.protocol.errors import UsageError
from moot.runtime.skills import has_stuck_threads
from moot.testing.evals import running
from moot.testing.evals.cases import MOST_REPEATS, Case, read_cases
from moot.testing.evals.junit import to_junit
from moot.testing.evals.results import Attempt, Report, read_report
from moot_cli.access import Access
from moot_cli.commands.evals.summary import show, show_attempt
from moot_cli.commands.evals.targets import connect
from moot_cli.exits import Exit
from moot_cli.files import replace_file
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token, seconds
from moot_cli.output import emit, emit_each, note


def run(
    file: Annotated[Path, typer.Argument(metavar="CASES", help="A YAML file of cases.")],
    agent: Annotated[
        list[str] | None,
        Option(
            "--agent",
            "-a",
            metavar="AGENT",
            help="A name in the mesh, a URL, FILE.py or moot.toml:NAME. Further files run beside "
            "the first. [default: the gateway's router]",
        ),
    ] = None,
    judge: Annotated[
        str | None, Option(metavar="AGENT", help="Who judges rubrics. [default: the file's judge]")
    ] = None,
    only: Annotated[
        str | None, Option(metavar="TEXT", help="Run only the cases with this in their name.")
    ] = None,
    repeat: Annotated[
        int | None, Option(min=1, max=MOST_REPEATS, metavar="N", help="Run each case N times.")
    ] = None,
    jobs: Annotated[int, Option(min=1, max=100, metavar="N", help="How many run at once.")] = 4,
    timeout: Annotated[
        float | None, Option(parser=seconds, metavar="TIME", help="The wait for each answer.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="A saved run to compare with.")
    ] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save this run as JSON.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Run a file of cases against a mesh or an agent's file. `moot eval add` makes a case.

    The exit code is 1 if a case fails or cannot be decided. With --baseline, a failure that the
    saved run also had, and that is no worse, does not count.
    """
    if timeout == 0:
        raise typer.BadParameter("it must be more than 0s", param_hint="'--timeout'")
    listed = read_cases(file)
    cases = [
        replace(each, repeat=repeat or each.repeat, timeout=timeout or each.timeout)
        for each in listed
        if (only or "").casefold() in each.name.casefold()
    ]
    if not cases:
        raise UsageError(f"no case in {file} has {only!r} in its name")
    running.check_judges(() if judge else cases)
    earlier = read_report(baseline) if baseline else None
    _check_outputs(file, baseline, save, junit, is_whole=len(cases) == len(listed))
    access = Access(state.absolute(), gateway, token)
    try:
        with redirect_stdout(sys.stderr):  # What an agent prints is no part of the result.
            report = asyncio.run(_run(cases, access, agent or [], judge, jobs))
    except (KeyboardInterrupt, asyncio.CancelledError):
        _exit(Exit.INTERRUPTED)
    if earlier:
        report.compare(earlier)
    is_good = all(each.is_acceptable for each in report.cases)
    if junit:
        replace_file(junit, to_junit(report, file.stem))
    if save and not is_good and _is_same(save, baseline):
        note(f"{save} is left as it was, so that the next run fails too.", style="yellow")
    elif save:
        replace_file(save, msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if output is Format.TEXT:
        show(report, earlier, {each.name for each in listed})
    elif output is Format.JSON:
        emit(report, output)
    else:
        emit_each(report.cases, output)
    _exit(Exit.DONE if is_good else Exit.PROTOCOL)


def _exit(code: Exit) -> NoReturn:
    if has_stuck_threads():  # Python would wait for them, perhaps for ever.
        sys.stdout.flush()
        os._exit(code)
    raise typer.Exit(code)


async def _run(
    cases: list[Case], access: Access, agents: list[str], judge: str | None, jobs: int
) -> Report:
    numbers, planned = count(1), sum(each.repeat for each in cases)

    def progress(case: Case, attempt: Attempt) -> None:
        show_attempt(case, attempt, next(numbers), planned)

    # A CI service stops a job with SIGTERM, which must cancel the cases' tasks as Ctrl-C does.
    if this := asyncio.current_task():
        this.get_loop().add_signal_handler(signal.SIGTERM, this.cancel)
    async with AsyncExitStack() as stack:
        clients, judging = await connect(stack, access, cases, agents, judge)
        return await running.run(cases, clients, judging, jobs=jobs, on_attempt=progress)


def _check_outputs(
    file: Path, baseline: Path | None, save: Path | None, junit: Path | None, *, is_whole: bool
) -> None:
    """Find these mistakes before the run, which may take long and cost money."""
    for path, others in ((save, [file]), (junit, [file, baseline, save])):
        if path is None:
            continue
        if path.is_dir() or any(_is_same(path, other) for other in others):
            raise UsageError(f"{path} is a folder, or has another use here; give another file")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise UsageError(f"{path} cannot be written; give a file in another folder")
    if save and _is_same(save, baseline) and not is_whole:
        raise UsageError(f"with --only, {save} would lose its other cases; save to another file")


def _is_same(path: Path, other: Path | None) -> bool:
    return other is not None and path.resolve() == other.resolve()
