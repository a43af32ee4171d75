"""`ctx.call` and `ctx.find`: one agent's use of the others.

A call stores its target before it sends, and the child's task id as soon as it has one, so a rerun
attaches to the same child. With them goes an outbox entry that cancels the child if this task ends
first; a finished call takes it back, and one that is given up makes it due at once.
"""

import asyncio
import random
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from moot._utils import backoff
from moot._utils.clock import micros, micros_now
from moot.client.reply import Reply
from moot.mesh.peers import Peers
from moot.mesh.registry_client import Listing
from moot.protocol import types as t
from moot.protocol.codec import digest
from moot.protocol.consent import awaits_consent
from moot.protocol.errors import A2AError, Retryable, UnsupportedOperation
from moot.protocol.extensions import AUCTION, DEDUPE, QUESTION
from moot.protocol.files import has_urls
from moot.protocol.lifecycle import ENDED, WAITING, question_of
from moot.runtime import keys
from moot.runtime.budget import Usage, ran_out
from moot.runtime.failures import CallFailed
from moot.runtime.keys import Mark
from moot.runtime.lineage import RETRY_OF, CalledTask
from moot.runtime.operations.ask import relay, withdraw_question
from moot.runtime.operations.child import Child, Target
from moot.runtime.replay.records import Effect
from moot.runtime.replay.tickets import Wait
from moot.runtime.state import RunState
from moot.store.database import retry_unavailable
from moot.store.outbox import CANCEL, WITHDRAWAL
from moot.telemetry import span

T = TypeVar("T")
_RECHECK = 86_400_000_000  # microseconds after which a suspended child is looked at unprompted
_ENDINGS = {t.TaskState.REJECTED: "declined", t.TaskState.CANCELED: "was canceled"}


class CallRequest(msgspec.Struct):
    parts: list[t.Part]
    agent: str
    skill: str
    context_id: str
    metadata: dict[str, Any]


class Intent(msgspec.Struct):
    target: Target
    share: Usage
    began: int = msgspec.field(default_factory=micros_now)


async def find(
    run: RunState, text: str, name: str, skill: str, tag: str, limit: int
) -> list[Listing]:
    peers, caller, may_see = peers_of(run), run.spec.caller, run.runtime.authorizer.may_see
    found = await look_up(run, lambda: peers.find_for(caller.user, text, name, skill, tag, limit))
    return [replace(each, is_hidden=not may_see(caller, each.name)) for each in found]


async def call(run: RunState, key: str, request: CallRequest, timeout: float | None) -> Reply:
    try:
        with run.calling():
            return await _call(run, key, request, timeout)
    except CallFailed as error:
        # The reason may reach the user, who must not learn of an agent that the policy hides.
        if error.agent and not run.runtime.authorizer.may_see(run.spec.caller, error.agent):
            named = rf"(?<![\w-])['\"]?{re.escape(error.agent)}['\"]?(?![\w-])"
            error.reason = re.sub(named, "another agent", error.reason)
            error.reason = error.reason.replace("is named another agent", "has that name")
            error.args = (error.reason,)
        raise


async def _call(run: RunState, key: str, request: CallRequest, timeout: float | None) -> Reply:
    peers, account = peers_of(run), run.account
    intent = run.replay.noted(keys.mark(key, Mark.CALL), Intent)
    new = intent is None
    if intent is None:
        share = await account.reserve(run.replay.idle, run.replay.branches_at_work)
    else:
        account.lend(share := intent.share)
    used, child = Usage(), None
    try:
        if intent is None:
            intent = Intent(await _choose(run, key, request), share)
            peers.traffic.add(intent.target.agent, calls=1)
            await _store(run, key, intent)
        child = Child(peers, intent.target, run.runtime.settings.reconnect_timeout, new)
        run.replay.tree.current.is_unrepeatable = _is_work(request)
        with span(f"call {intent.target.agent}", agent=intent.target.agent) as calling:
            answer = await _Exchange(run, key, intent, child, timeout).finish(request, new)
            if isinstance(answer, t.Task) and answer.status.state is not t.TaskState.COMPLETED:
                calling.outcome = "failed"
        used = Usage.reported(answer.metadata)
        run.journal.also(run.runtime.outbox.delete(run.row.id, CANCEL, digest(key)))
    except asyncio.CancelledError:
        if child is not None and not run.journal.closed:  # The handler goes on without it.
            if _is_work(request):
                run.note_unknown_outcome()
            used = await _withdraw(run, key, child)
        raise
    except TimeoutError:
        assert child is not None
        used, name = await _withdraw(run, key, child), child.target.agent
        peers.traffic.add(name, failed=1)
        reason = f"{name} did not finish within {timeout or 0:g} s"
        raise CallFailed(
            reason, name, child.target.task_id, outcome_unknown=_is_work(request), timed_out=True
        ) from None
    except A2AError as error:
        assert intent is not None
        name, task_id = intent.target.agent, intent.target.task_id
        peers.traffic.add(name, failed=1)
        is_unknown = _is_work(request) and bool(task_id or (child and child.may_have_arrived))
        reason = f"{name} could not be called: {error}"
        raise CallFailed(reason, name, task_id, outcome_unknown=is_unknown) from error
    finally:
        account.take_back(share)
        run.replay.emit(Effect("charge", usage=Usage(used.calls + 1, used.tokens)))
    reply = Reply.of(answer, intent.target.agent)
    if reply.state is not t.TaskState.COMPLETED:
        peers.traffic.add(reply.agent, failed=1)
        ending = f"{reply.agent} {_ENDINGS.get(reply.state, 'failed')}"
        reason = f"{ending}: {reply.text}" if reply.text else ending
        was_cut_off = reply.state is t.TaskState.CANCELED and _is_work(request)
        raise CallFailed(
            reason,
            reply.agent,
            reply.task_id,
            rejected=reply.state is t.TaskState.REJECTED,
            exhausted=ran_out(reply.metadata),
            outcome_unknown=reply.outcome_unknown or was_cut_off,
        )
    return reply


def _is_work(request: CallRequest) -> bool:
    """Of an auction's acts, only the award runs a skill."""
    act = request.metadata.get(AUCTION)
    return not isinstance(act, dict) or act.get("act") == "accept-proposal"


def target_for(listing: Listing, request: CallRequest, message_id: str, user: str) -> Target:
    """Settle on one agent, and on one of its stores. A conversation keeps to the same store."""
    stores = sorted({instance.store for instance in listing.instances})
    chooser = random.Random(request.context_id or message_id)
    # A context of its own lets a cancel find the child even if its id never came back.
    context_id = request.context_id or (message_id if stores else "")
    return Target(
        listing.name,
        chooser.choice(stores) if stores else "",
        request.skill or ("" if request.agent else listing.skill),
        message_id,
        context_id,
        user,
        dedupes=listing.card.extension(DEDUPE) is not None,
    )


def peers_of(run: RunState) -> Peers:
    if run.runtime.peers is None:
        raise CallFailed("This agent is in no mesh; start it with `moot up` or with --join")
    return run.runtime.peers


async def look_up(run: RunState, ask: Callable[[], Awaitable[T]]) -> T:
    """Ride out a restart of the gateway and, after a crash, of the other agents too."""
    settings = run.runtime.settings
    began = time.monotonic()
    for wait in backoff.delays(0.1, 1):
        waited = time.monotonic() - began
        try:
            found = await ask()
            if found or not run.recovered or waited > settings.registration_lease:
                return found
        except A2AError as error:
            if not isinstance(error, Retryable) or waited > settings.reconnect_timeout:
                raise CallFailed(f"No agent could be looked up: {error}") from error
        await asyncio.sleep(wait)
    raise AssertionError("the delays never end")


def _earlier_child(run: RunState, key: str) -> CalledTask | None:
    """In a retry, return the task that this call opened in the task that is retried."""
    return run.spec.retry.children.get(key) if run.spec.retry else None


async def _choose(run: RunState, key: str, request: CallRequest) -> Target:
    peers, own, agent, skill = peers_of(run), run.runtime.name, request.agent, request.skill
    user = run.spec.caller.user
    if earlier := _earlier_child(run, key):
        message_id = digest([run.row.id, key])
        where = earlier.agent, earlier.store, earlier.skill
        return Target(*where, message_id, earlier.context_id, user, dedupes=True)
    if agent or skill:
        # An agent that is named is asked, so that its refusal reaches the audit trail.
        search = peers.find if agent else partial(peers.find_for, user)
        found = await look_up(run, lambda: search(name=agent, skill=skill))
        found = [listing for listing in found if listing.name != own] or found
        wanted = f"is named {agent!r}" if agent else f"has the skill {skill!r}"
        if agent and skill:
            wanted += f" and has the skill {skill!r}"
    else:
        text = " ".join(part.text for part in request.parts if part.text).strip()
        if not text:
            raise CallFailed("A call with no text needs an `agent` or a `skill`")
        found = await look_up(run, lambda: peers.find_for(user, text))
        found = [listing for listing in found if listing.name != own and listing.confident]
        wanted = f"fits the request {text[:80]!r}"
    if not found:
        if agent:
            peers.traffic.add(agent, calls=1, failed=1)
        raise CallFailed(f"No running agent {wanted}", agent)
    return target_for(found[0], request, digest([run.row.id, key]), run.spec.caller.user)


async def _store(run: RunState, key: str, intent: Intent) -> None:
    run.replay.mark(keys.mark(key, Mark.CALL), intent)
    if not run.compensating:  # The task may have ended already, and that would cancel the child.
        run.enqueue(CANCEL, digest(key), intent.target)
    await run.journal.sync()


class _Exchange:
    """Sees a child through to its end: past its questions, and while it is suspended."""

    def __init__(
        self, run: RunState, key: str, intent: Intent, child: Child, timeout: float | None
    ) -> None:
        self._run, self._key, self._intent, self._child = run, key, intent, child
        self._target, self._turn, self._timeout = intent.target, 0, timeout

    async def finish(self, request: CallRequest, new: bool) -> t.Task | t.Message:
        run, child, target = self._run, self._child, self._target
        if target.task_id:
            await self._withdraw_if_over()
            answer = await self._attach()
        elif new or target.dedupes:
            budget = run.account.offer(self._intent.share, run.seconds_left)
            opening = child.request(request.parts, request.metadata, budget)
            if (earlier := _earlier_child(run, self._key)) and (
                task_id := earlier.task_id or await self._in_time(child.opened_by(earlier.sent))
            ):
                opening.metadata[RETRY_OF] = task_id
            answer = await self._send(opening)
        else:
            raise CallFailed(
                f"The call to {target.agent} was cut off by a restart, so its outcome is unknown",
                target.agent,
                outcome_unknown=_is_work(request),
            )
        while run.replay.noted(keys.mark(self._key, Mark.ANSWERED, self._turn), bool):
            self._turn += 1
        while isinstance(answer, t.Task) and answer.status.state not in ENDED:
            is_asking = answer.status.state in WAITING
            answer = await (self._answer(answer) if is_asking else self._outwait(answer))
        return answer

    async def _withdraw_if_over(self) -> None:
        """Stop showing a question that the child no longer asks, as after its user's consent."""
        is_asking = self._run.replay.records.open_question.startswith(f"{self._key}/")
        if is_asking and (await self._in_time(self._child.look())).status.state not in WAITING:
            await withdraw_question(self._run, self._key)

    async def _in_time(self, work: Awaitable[T]) -> T:
        """Each stretch of the child's work gets the whole time-out. Its waits take none of it."""
        async with asyncio.timeout(self._timeout):
            return await work

    async def _send(self, request: t.SendRequest) -> t.Task | t.Message:
        async def remember(task: t.Task) -> None:
            if not self._target.task_id:
                self._target.task_id = task.id
                await _store(self._run, self._key, self._intent)

        linked = partial(self._run.runtime.files.linked, request, self._target.user)
        return await self._in_time(self._adopted(self._child.send(linked, remember)))

    async def _attach(self) -> t.Task | t.Message:
        return await self._in_time(self._adopted(self._child.attach()))

    async def _adopted(self, answering: Awaitable[t.Task | t.Message]) -> t.Task | t.Message:
        """Take the answer's files. Their links differ each time, and their references do not."""
        answer, run, target = await answering, self._run, self._target
        if not has_urls(answer):
            return answer
        sender = target.agent if target.store else ""
        adopt = partial(
            run.runtime.files.adopted, user=target.user, task_id=run.row.id, sender=sender
        )
        if isinstance(answer, t.Message):
            return await retry_unavailable(lambda: adopt(answer))
        said = await retry_unavailable(lambda: adopt(msgspec.structs.replace(answer, history=[])))
        return msgspec.structs.replace(said, history=answer.history)

    async def _outwait(self, paused: t.Task) -> t.Task | t.Message:
        """Wait for a child that is suspended or held. It wakes this task when it ends or asks."""
        run, agent = self._run, self._target.agent

        async def check() -> t.Task | t.Message | None:
            found = await self._attach()
            return None if isinstance(found, t.Task) and self._child.is_paused(found) else found

        name = agent if run.runtime.authorizer.may_see(run.spec.caller, agent) else "another agent"
        details = {"until": paused.metadata.get("waiting", {}).get("until")}
        while True:
            until = run.runtime.now() + _RECHECK
            wait = Wait(kind="call", text=f"Waiting for {name}", until=until, details=details)
            if found := await run.replay.wait(wait, check):
                return found

    async def _answer(self, task: t.Task) -> t.Task | t.Message:
        """Put the child's question to this task's caller, and give the child the answer."""
        run, status = self._run, task.status
        if not self._is_moots(task):
            # Another vendor's ids, times and history may differ between a stream and a later look,
            # so its questions are counted here. Counting first means that a crash can make us ask
            # again, but never give one question's answer to the next.
            follow_up = await self._relay(
                task, [self._turn, status.message and status.message.parts]
            )
            run.replay.mark(keys.mark(self._key, Mark.ANSWERED, self._turn), True)
            await run.journal.sync()
            self._turn += 1
            return await self._send(follow_up)
        try:
            follow_up = await self._relay(
                task, [status.message, status.timestamp, len(task.history)]
            )
        except TimeoutError:  # The child has withdrawn the question, or is about to.
            await asyncio.sleep(0.1)
        else:
            try:
                return await self._send(follow_up)
            except UnsupportedOperation:
                found = await self._attach()
                if isinstance(found, t.Task) and found.status == status:
                    raise
                return found  # It had stopped waiting for that answer.
        return await self._attach()

    def _is_moots(self, task: t.Task) -> bool:
        """It is the gateway that asks for consent on behalf of another vendor's agent."""
        return bool(self._target.store) or awaits_consent(task)

    async def _relay(self, task: t.Task, identity: Any) -> t.SendRequest:
        async def is_over() -> bool:
            return question_of(await self._child.look()) != terms

        question, key = task.status.message, keys.question(self._key, digest(identity))
        parts = (question and question.parts) or [t.Part(text="More input is needed.")]
        terms = question_of(task) if self._is_moots(task) else {}
        said = await relay(
            self._run,
            key,
            parts,
            auth=task.status.state is t.TaskState.AUTH_REQUIRED,
            until=micros(datetime.fromisoformat(terms["until"])) if "until" in terms else None,
            schema=terms.get("schema"),
            is_over=is_over if awaits_consent(task) else None,
        )
        metadata = {name: value for name, value in said.metadata.items() if name != QUESTION}
        metadata.update({QUESTION: {"id": terms["id"]}} if terms else {})
        message_id = digest([self._run.row.id, key])
        message = t.Message(message_id, t.Role.USER, said.parts, task.context_id, task.id, metadata)
        return t.SendRequest(message)


async def _withdraw(run: RunState, key: str, child: Child) -> Usage:
    """Stop a child that is no longer wanted, since its share is taken back. Gives what it used."""
    task = None
    try:
        with suppress(A2AError, TimeoutError):
            async with asyncio.timeout(1):
                task = await child.cancel()
    finally:
        outbox, task_id = run.runtime.outbox, run.row.id
        run.journal.also(outbox.delete(task_id, CANCEL, digest(key)))
        if task is None:
            run.enqueue(WITHDRAWAL, digest(key), child.target)
    return Usage.reported(task.metadata if task else {})
