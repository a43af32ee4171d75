"""Takes one task through a graph: from its start, or from where an earlier run left it."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing, suppress
from contextvars import ContextVar
from typing import Any, TypeAlias, cast

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphRecursionError
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from moot import Context, Exhausted, Failed, Message, Part
from moot.kit import confirm, digest, dumps, yes_or_no
from moot_agents.adapters.conversation import as_json, endpoint_failure
from moot_agents.adapters.langgraph.branches import Branches
from moot_agents.adapters.langgraph.checkpointer import TaskCheckpointer
from moot_agents.adapters.langgraph.models import ModelListener, flaw
from moot_agents.adapters.langgraph.records import (
    CallRecord,
    GraphLog,
    PauseRecord,
    PendingInterrupt,
    TokensRecord,
    WritesRecord,
)
from moot_agents.adapters.langgraph.serializer import serializer_for
from moot_agents.model.schemas import SchemaMismatch, read_json
from moot_agents.prices import Prices

Graph: TypeAlias = Pregel[Any, Any, Any, Any]
current: ContextVar["GraphRun"] = ContextVar("graph_run")


class GraphRun:
    def __init__(
        self,
        ctx: Context,
        graph: Graph,
        config: RunnableConfig,
        stream: bool | Collection[str],
        prices: Prices,
    ) -> None:
        self.ctx, self.log = ctx, GraphLog(ctx)
        self.listener = ModelListener(ctx, self.log, stream, prices)
        self._branches = Branches(ctx.task_id)
        own = getattr(graph.checkpointer, "serde", None) or JsonPlusSerializer()
        self._checkpointer = TaskCheckpointer(
            self.log, self.listener.said_by, self._branches, serializer_for(ctx.task_id, own)
        )
        self._graph = graph.copy({"checkpointer": self._checkpointer})
        place = {"thread_id": ctx.task_id}
        self._config = merge_configs(config, {"configurable": place, "callbacks": [self.listener]})
        self._passed = ""  # the checkpoint of the latest pause
        self._results: dict[str, Any] = {}
        self._calls: Counter[str] = Counter()

    async def finish(self, given: Any) -> Any:
        """The graph's output. Each interrupt on the way is put to the caller."""
        current.set(self)
        self._branches.activate()
        await self._retrace()
        if await self._checkpointer.aget_tuple(self._config):
            await self._ask_at_breakpoint()
            given = None
        while True:
            output = await self._stream(given)
            state = await self._graph.aget_state(self._config)
            if not (state.next or state.interrupts):
                self._check_ending(output)
                return output
            await self._pause(state)
            given = None  # The graph goes on, and each interrupt finds its answer in the branches.

    def _check_ending(self, output: Any) -> None:
        """A graph may cap a reply on purpose, or go on after one. It may not end on one."""
        messages = output.get("messages") if isinstance(output, dict) else None
        last = messages[-1] if isinstance(messages, list) and messages else None
        reply = self.listener.last_reply
        # A node may have copied the reply's text into a message of its own.
        if isinstance(last, AIMessage) and (flaw(last) or not reply or last.text != reply.text):
            reply = last
        if reply and (failure := flaw(reply)):
            raise failure

    async def _retrace(self) -> None:
        async for entry in self.log.read():
            match entry:
                case TokensRecord():
                    if not entry.charged:
                        await self.ctx.spend(tokens=entry.tokens)
                case CallRecord():  # Its record charges the budget again.
                    self._results[entry.key] = await self.ctx.step("call", _recorded, entry.key)
                case PauseRecord():
                    await self._ask(entry)
                case _:
                    self._checkpointer.restore(entry)
                    for text in entry.said if isinstance(entry, WritesRecord) else ():
                        await self.listener.say(text)

    async def _ask_at_breakpoint(self) -> None:
        state = await self._graph.aget_state(self._config)
        guarded = self._graph.interrupt_before_nodes
        at_breakpoint = any(guarded == "*" or node in guarded for node in state.next)
        if at_breakpoint and _checkpoint(state) != self._passed:
            await self._pause(state)  # Going on would count as a yes.

    async def _stream(self, given: Any) -> Any:
        output = None
        # The listener has the messages; asking for them here is what makes the models stream.
        events: Any = self._graph.astream(
            given,
            self._config,
            stream_mode=["values", "custom", "messages"],
            output_keys=self._graph.output_channels,
            subgraphs=True,
            durability="sync",
        )
        try:
            async with aclosing(events):
                async for namespace, mode, value in events:
                    if mode == "custom":
                        await self.ctx.status(as_json(value))
                    elif mode == "values" and not namespace:
                        output = value
        except GraphRecursionError:
            raise Exhausted("The graph's recursion_limit was reached") from None
        except Exception as error:
            if error in self.listener.errors and (failure := endpoint_failure(error)):
                raise failure from None
            raise
        finally:
            await self.listener.charge_unfinished()
        await self.listener.clear_floor()
        return output

    async def _pause(self, state: StateSnapshot) -> None:
        questions = [
            PendingInterrupt(each.id, as_json(each.value), cast(Any, each.response_schema))
            for each in await self._branches.interrupts(state)
        ]
        pause = PauseRecord(_checkpoint(state), questions, list(state.next))
        await self.log.add(pause)
        await self._ask(pause)

    async def _ask(self, pause: PauseRecord) -> None:
        steps = ", ".join(pause.next)
        if not pause.questions:
            allowed, _ = await confirm(self.ctx.ask, f"Go on with {steps}?", steps, {})
            if not allowed:
                raise Failed(f"The caller stopped the graph before {steps}")
        for each in pause.questions:
            self._branches.add_answer(each, await _answer(self.ctx, each))
        self._passed = pause.checkpoint
        self.listener.new_turn()

    async def once(self, identity: Any, work: Callable[[], Awaitable[Any]]) -> Any:
        """Do something for a node, which gets the same result if it is run again."""

        async def perform(key: str) -> Any:
            return await work()

        base = digest(identity)
        self._calls[base] += 1
        key = f"{base}:{self._calls[base]}"
        if key not in self._results:
            self._results[key] = await self.ctx.step("call", perform, key)
            await self.log.add(CallRecord(key))
        return self._results[key]


async def _recorded(key: str) -> None:
    raise AssertionError(f"the call {key} is in the log, and so has a record")


async def _answer(ctx: Context, question: PendingInterrupt) -> Any:
    prompt = "Go on?" if question.prompt in (None, "") else question.prompt
    if question.schema is None:
        answer = await ctx.ask(prompt)
        return answer.text if answer.data is None else answer.data
    parts = [prompt, Part(data=question.schema, media_type="application/schema+json")]
    problem: list[str] = []
    while True:
        try:
            return _fitting(await ctx.ask([*problem, *parts]), question.schema)
        except SchemaMismatch as error:
            problem = [f"That answer does not fit: {error}"]


def _fitting(answer: Message, schema: dict[str, Any]) -> Any:
    """Text counts as a string if that fits, and else as the JSON that it holds."""
    if answer.data is not None:
        return read_json(dumps(answer.data).decode(), schema)
    if schema.get("type") == "boolean" and (verdict := yes_or_no(answer)) is not None:
        return verdict
    with suppress(SchemaMismatch):
        return read_json(dumps(answer.text).decode(), schema)
    return read_json(answer.text, schema)


def _checkpoint(state: StateSnapshot) -> str:
    return str(state.config["configurable"]["checkpoint_id"])
