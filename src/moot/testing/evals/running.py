"""Runs cases, for `moot eval` and for a test."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any
from urllib.parse import quote

from moot.client.client import Client
from moot.protocol.errors import MootError, UsageError
from moot.protocol.types import Part, first_data
from moot.settings import unknown_name
from moot.testing.client import ServedClient
from moot.testing.evals import judging
from moot.testing.evals.answers import UNANSWERED, Conversation
from moot.testing.evals.cases import Case
from moot.testing.evals.checks import failures, shown
from moot.testing.evals.results import Attempt, CaseResult, Report


async def check_case(case: Case, client: Client, *, judge: Client | None = None) -> None:
    """Run one case, as often as its `repeat` says, and raise unless it passes.

    Args:
        case: One of the cases that `read_cases` gave.
        client: The client that `serve` gave, or one for a gateway or an agent. The agents that the
            case names in `to` and `judge` are looked for beside it.
        judge: A client for the judging agent, in place of the one that the case names.

    Raises:
        AssertionError: An answer was not as expected.
        MootError: The case could not be decided, because an agent or the judge gave no answer.
        UsageError: The case has a rubric but no judge, or names an agent that is not served.
    """
    __tracebackhide__ = True  # pytest then shows the user's test, and not this function.
    async with AsyncExitStack() as stack:
        agents = {"": client}
        for name in {case.to, case.judge if case.needs_judge and not judge else ""} - {""}:
            agents[name] = await stack.enter_async_context(neighbour(client, name))
        [result] = (await run([case], agents, judge)).cases
    if result.outcome != "pass":
        count = f"{result.passes} of {len(result.attempts)} runs passed"
        lines = [f"{case.file}, line {case.line}: {case.name}: {count}", *result.problems()]
        raise (AssertionError if result.outcome == "fail" else MootError)("\n  ".join(lines))


@asynccontextmanager
async def neighbour(client: Client, name: str) -> AsyncIterator[Client]:
    """Give a client, with the same credentials, for another agent in the mesh of `client`."""
    if name == (await client.card()).name:
        yield client
        return
    headers = dict(await client._given()) if client._given else {}
    if isinstance(client, ServedClient):
        listings = client._mesh.registry.listings
        if name not in listings:
            raise UsageError(unknown_name("agent", name, listings))
        token = headers.get("authorization", "").removeprefix("Bearer ")
        other: Client = ServedClient(listings[name].url, client._mesh, token)
    else:
        gateway, tls = client.url.rstrip("/").partition("/agents/")[0], client._settings
        url = f"{gateway}/agents/{quote(name, safe='')}"
        other = Client(url, headers=headers, ca=tls.tls_ca, cert=tls.tls_cert)
    async with other:
        yield other


def check_judges(cases: Sequence[Case]) -> None:
    for case in cases:
        if case.needs_judge and not case.judge:
            raise UsageError(
                f"{case.file}, line {case.line}: judge: a rubric needs a judging agent; name one "
                "with `judge:` at the top of the file"
            )


async def run(
    cases: Sequence[Case],
    agents: Mapping[str, Client],
    judge: Client | None = None,
    *,
    jobs: int = 1,
    on_attempt: Callable[[Case, Attempt], None] = lambda *_: None,
) -> Report:
    """Run each case `repeat` times. `agents` has a client for each `to`, and for each judge."""
    check_judges(() if judge else cases)
    began, attempts = time.monotonic(), {case.name: list[Attempt]() for case in cases}
    queue = (case for case in cases for _ in range(case.repeat))

    async def work() -> None:
        for case in queue:
            attempt = await _attempt(case, agents[case.to], judge or agents.get(case.judge))
            attempts[case.name].append(attempt)
            on_attempt(case, attempt)

    async with asyncio.TaskGroup() as group:
        for _ in range(jobs):
            group.create_task(work())
    results = [CaseResult.of(case, attempts[case.name]) for case in cases]
    return Report(format=1, seconds=time.monotonic() - began, cases=results)


async def _attempt(case: Case, client: Client, judge: Client | None) -> Attempt:
    attempt, said = Attempt(), list[dict[str, Any]]()
    async with aclosing(Conversation(client, case.timeout)) as conversation:
        for number, turn in enumerate(case.turns, 1):
            place = f"turn {number}: " if case.turns[1:] else ""
            said.append(_spoken(turn.parts))
            try:
                answer = await conversation.say(turn.parts, turn.skill, turn.expect.states)
                attempt.answers.append(answer)
                if answer.state == UNANSWERED:
                    raise MootError(answer.text)
                if turn.expect.skill and answer.skill is None:
                    raise MootError(f"skill: {answer.agent} does not tell which skill answered")
                found = [*failures(turn.expect, answer, is_last=number == len(case.turns))]
                # A judge costs money, and could not save an answer that has already failed.
                for rubric in () if found else turn.expect.rubrics:
                    assert judge is not None
                    found += await _judged(judge, rubric, said, attempt, case.timeout)
            except MootError as error:
                attempt.error = f"{place}{error}"
                break
            if found:  # Later turns were written for another conversation than this has become.
                attempt.failures = [place + each for each in found]
                break
            said.append({"role": "agent", "text": answer.text, "data": answer.data})
    return attempt


async def _judged(
    judge: Client, rubric: str, said: list[dict[str, Any]], attempt: Attempt, timeout: float
) -> list[str]:
    try:
        async with aclosing(Conversation(judge, timeout)) as conversation:
            reply = await conversation.say(judging.request(rubric, said, attempt.answers[-1]))
        attempt.verdicts.append(reply)
        verdict = judging.verdict_of(reply)
    except MootError as error:
        raise MootError(f"the judge gave no verdict: {error}") from None
    return [] if verdict.passed else [f"rubric: {shown(rubric)} is not met: {verdict.reason}"]


def _spoken(parts: list[Part]) -> dict[str, Any]:
    text = "\n".join(part.text for part in parts if part.text is not None)
    return {"role": "user", "text": text, "data": first_data(parts)}
