"""Keeps what a graph has done so far as the task's own records.

A handler reruns from the top, but a graph goes on from its checkpoint and skips finished nodes.
So all that those nodes did (checkpoints, text, tokens, calls) is appended to one list, which a
rerun reads back before it starts the graph. Each entry is a step: it is written only by the task's
owner, and goes when the task does.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from moot import Context
from moot_agents.adapters.conversation import as_json

T = TypeVar("T")
Typed = tuple[str, bytes]  # a value as LangGraph's serializer gives it


class CheckpointRecord(Struct, tag="checkpoint"):
    namespace: str
    id: str
    parent: str | None
    checkpoint: Typed
    metadata: Typed
    changed: dict[str, Typed]  # the channels with a new value
    numbers: list[tuple[str, str, int]] = []  # those that branches were given since the last entry


class WritesRecord(Struct, tag="writes"):
    namespace: str
    checkpoint: str
    task: str
    path: str
    writes: list[tuple[str, Typed]]
    said: list[str]
    numbers: list[tuple[str, str, int]] = []


class TokensRecord(Struct, tag="tokens"):
    tokens: int
    charged: bool = False  # Whether the entry's own step charged them, as its record does again.
    cost: str = "0"
    model: str = ""


class CallRecord(Struct, tag="call"):
    key: str


class PendingInterrupt(Struct):
    id: str
    prompt: Any
    schema: dict[str, Any] | None


class PauseRecord(Struct, tag="pause"):
    checkpoint: str
    questions: list[PendingInterrupt]  # none at a breakpoint
    next: list[str]


GraphRecord = CheckpointRecord | WritesRecord | TokensRecord | CallRecord | PauseRecord


class GraphLog:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._loop = asyncio.get_running_loop()
        self._order = asyncio.Lock()

    async def read(self) -> AsyncIterator[GraphRecord]:
        """The entries of earlier runs. Read them all before adding any."""
        ended = False

        async def end() -> Any:  # Runs where there is no record yet, and leaves an empty one.
            nonlocal ended
            ended = True

        while not ended:
            if entry := await self._ctx.step("entry", end):
                yield msgspec.convert(entry, GraphRecord)

    async def add(self, entry: GraphRecord) -> None:
        async def give() -> Any:
            if isinstance(entry, TokensRecord):
                await self._ctx.spend(tokens=entry.tokens, cost=entry.cost, model=entry.model)
            return as_json(msgspec.to_builtins(entry))

        async def store() -> None:
            async with self._order:
                await self._ctx.step("entry", give)

        # An entry given up halfway would leave a gap, which a rerun would take for the end.
        await asyncio.shield(store())

    async def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Do this in the task's event loop: a plain node runs in a thread, with its own."""
        if asyncio.get_running_loop() is self._loop:
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def from_thread(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            blocks_loop = asyncio.get_running_loop() is self._loop
        except RuntimeError:
            blocks_loop = False
        if blocks_loop:
            work.close()
            raise RuntimeError("an async node must use `await ….ainvoke(…)`, not `invoke`")
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
