"""`ctx.tool`: a call to an MCP server that is never silently made twice.

A call has one *leg*, and one more each time that the server stops to ask a question. A leg that
ends in a question is recorded, so the rerun that brings the answer goes straight to the next leg.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any

import msgspec

from moot.client.reply import Reply
from moot.protocol.codec import digest, whole_numbers
from moot.protocol.lifecycle import ENDED
from moot.protocol.types import Message, Part
from moot.runtime import keys
from moot.runtime.failures import Failed
from moot.runtime.keys import Mark
from moot.runtime.operations.ask import relay
from moot.runtime.operations.recorded import recorded
from moot.runtime.operations.user_tools import UserTools
from moot.runtime.state import RunState
from moot.store.database import retry_unavailable
from moot.telemetry import span
from moot.tools.toolbox import Toolbox
from moot.tools.types import (
    Answer,
    CutOff,
    Elicitation,
    Expired,
    InputNeeded,
    Pause,
    Resume,
    TokenRefused,
    Tool,
    ToolError,
)

Progress = Callable[[str], Awaitable[None]]

_MOST_LEGS = 32


class OutcomeUnknown(Failed):
    """Some work may or may not have been done. Doing it again is for a person to decide."""

    outcome_unknown = True


class _Stop(msgspec.Struct, omit_defaults=True):
    """How a leg ended without a result: in questions, or else unable to go on from the last."""

    pause: Pause | None = None


async def call_tool(
    run: RunState, key: str, name: str, arguments: dict[str, Any], progress: Progress
) -> Reply:
    """Runs inside the recorded operation `key`. Raises Failed or ToolError."""
    tools = UserTools(run, key)
    tool = await tools.find(name)
    return await _ToolCall(run, key, tools, tool, whole_numbers(arguments), progress).finish()


async def list_tools(run: RunState) -> list[Tool]:
    """A list that may wait for the user's consent is an operation. Raises Failed."""

    async def perform(key: str) -> list[Tool]:
        try:
            return await UserTools(run, key).tools()
        except ToolError as error:
            raise Failed(str(error)) from error

    if not run.runtime.toolbox.user_servers:
        return await perform("")
    return await recorded(run, "find", "tools", None, perform, list[Tool])


class _ToolCall:
    def __init__(
        self,
        run: RunState,
        key: str,
        tools: UserTools,
        tool: Tool,
        arguments: dict[str, Any],
        progress: Progress,
    ) -> None:
        self._run, self._key, self._tools, self._tool = run, key, tools, tool
        self._arguments, self._progress = arguments, progress
        self._repeatable = tool.read_only or tool.idempotent
        self._asked = count(1)
        self._given: list[tuple[Elicitation, Answer]] = []  # since the call last began
        self._spare: dict[str, list[Answer]] = defaultdict(list)  # from before that
        self._pauses: list[Pause] = []

    async def finish(self) -> Reply:
        resume = None
        for leg in range(_MOST_LEGS):
            end = self._run.replay.noted(keys.leg_mark(self._key, Mark.LEG, leg), _Stop)
            if end is None:
                outcome = await self._perform(leg, resume)
                if isinstance(outcome, Reply):
                    return outcome
                await self._record(keys.leg_mark(self._key, Mark.LEG, leg), end := outcome)
            if end.pause is None:
                await self._begin_again()
                resume = None
            else:
                self._pauses.append(pause := end.pause)
                answers = {name: await self._answer(q) for name, q in pause.questions.items()}
                if pause.afresh and any(each.action != "accept" for each in answers.values()):
                    raise Failed(
                        f"The tool {self._tool.name} did not run: its request was declined"
                    )
                resume = None if pause.afresh else Resume(pause, answers)
        raise Failed(f"The tool {self._tool.name} asked more than {_MOST_LEGS} times in one call")

    async def _perform(self, leg: int, resume: Resume | None) -> Reply | _Stop:
        tool, mark = self._tool, keys.leg_mark(self._key, Mark.STARTED, leg)
        if not self._repeatable and self._run.replay.noted(mark, bool):
            raise OutcomeUnknown(
                f"The tool {tool.name} was cut off by a restart, so its outcome is unknown; "
                "it is not called again, since it does not declare itself idempotent"
            )
        return await self._tools.use(tool.server, partial(self._send, mark, resume))

    async def _send(self, mark: str, resume: Resume | None, toolbox: Toolbox) -> Reply | _Stop:
        run, tool = self._run, self._tool
        if not self._repeatable:
            await self._record(mark, True)
        (scope := run.replay.tree.current).is_unrepeatable = not self._repeatable
        with span(f"tool {tool.name}", tool=tool.name) as current:
            meta = {
                **current.headers,
                "moot/user": run.spec.caller.user,
                "moot/agent": run.runtime.name,
            }
            try:
                return await toolbox.call(
                    f"{tool.server}.{tool.name}",
                    self._arguments,
                    progress=self._progress,
                    meta=meta,
                    resume=resume,
                    wanted=self._is_wanted,
                )
            except TokenRefused:
                await self._record(mark, False)  # The server has not acted.
                raise
            except InputNeeded as needed:
                return _Stop(needed.pause)
            except Expired:
                await self._progress(f"The server no longer has the paused call to {tool.name}")
                return _Stop()
            except asyncio.CancelledError:
                if not self._repeatable:
                    run.note_unknown_outcome()
                raise
            except CutOff as error:
                raise OutcomeUnknown(f"{error}; its outcome is unknown") from None
            finally:
                scope.is_unrepeatable = False

    async def _answer(self, question: Elicitation) -> Answer:
        from moot.tools.elicitation import elicit  # It brings jsonschema, which is slow to import.

        spare = self._spare[digest(question)]
        answer = spare.pop(0) if spare else await elicit(self._tool.name, question, self._ask)
        self._given.append((question, answer))
        return answer

    async def _begin_again(self) -> None:
        """Keep the answers for when the tool repeats its questions, if it may run again at all."""
        from moot.tools.form import confirm

        name, (first, *later) = self._tool.name, self._pauses
        # Since MCP 2026 a server runs a tool from the top for each answer anyway, so up to its
        # first question the tool has to bear repeating.
        if not self._repeatable and (first.held or later):
            text = (
                f"The call to {name} was lost while it waited for your answer. It can run again "
                "with that answer, but would repeat whatever it did before it asked. Run it again?"
            )
            allowed, _ = await confirm(self._ask, text, name, self._arguments)
            if not allowed:
                raise OutcomeUnknown(
                    f"The tool {name} was cut off while it waited for an answer, and was not run "
                    "again; what it did before it asked is unknown"
                )
        for question, answer in reversed(self._given):
            self._spare[digest(question)].insert(0, answer)
        self._given, self._pauses = [], []

    async def _ask(self, part: Part) -> Message:
        return await relay(self._run, keys.question(self._key, "tool", next(self._asked)), [part])

    async def _record(self, mark: str, value: Any) -> None:
        self._run.replay.mark(mark, value)
        await self._run.journal.sync()

    async def _is_wanted(self) -> bool:
        row = await retry_unavailable(lambda: self._run.runtime.tasks.get(self._run.row.id))
        return row is not None and row.state not in ENDED
