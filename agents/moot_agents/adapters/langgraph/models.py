"""Listens to the models that a graph's nodes call: streams their text, and charges their tokens."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langgraph.constants import TAG_NOSTREAM

from moot import Context, Exhausted, Failed
from moot.kit import well_formed
from moot_agents.adapters.conversation import cut_short
from moot_agents.adapters.langgraph.records import GraphLog, TokensRecord
from moot_agents.model.charges import Charge, Counts, charge_for, size_of
from moot_agents.model.completion import estimate_tokens
from moot_agents.parts import Chunks
from moot_agents.prices import FREE, Prices

_ENDING_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")


@dataclass(eq=False)
class _Reply:
    place: str  # the nodes that it is made in, each with its task's id
    shown: bool
    prompt: list[BaseMessage]
    model: str
    streamed: list[str] = field(default_factory=list)  # its text and its calls' arguments
    unsaid: list[str] = field(default_factory=list)
    chunks: Chunks = field(default_factory=Chunks)


class ModelListener(AsyncCallbackHandler):
    """One reply streams at a time. Those of parallel nodes follow it whole, never mixed in."""

    raise_error = True  # A spent budget must stop the node.

    def __init__(
        self, ctx: Context, log: GraphLog, stream: bool | Collection[str], prices: Prices
    ) -> None:
        self._ctx, self._log, self._stream, self._prices = ctx, log, stream, prices
        self._replies: dict[UUID, _Reply] = {}
        self._speaker: _Reply | None = None
        self._waiting: list[str] = []
        self._unsaved: list[tuple[str, str]] = []
        self._spoke = False
        self.said: list[str] = []
        self.errors: list[BaseException] = []
        self.last_reply: BaseMessage | None = None  # the latest shown, or else the latest
        self._has_shown = False

    def said_by(self, task: str) -> list[str]:
        own = [each for each in self._unsaved if task in each[0]]
        for each in own:
            self._unsaved.remove(each)
        return [text for _, text in own]

    async def say(self, text: str) -> None:
        self.said.append(text)
        self._waiting.append(text)
        if self._speaker is None:
            await self.clear_floor()

    async def clear_floor(self) -> None:
        self._speaker = None
        text, self._waiting = "\n\n".join(self._waiting), []
        if text:
            await self._begin(text)

    async def _begin(self, text: str) -> None:
        gap, self._spoke = "\n\n" if self._spoke else "", True
        await self._ctx.write(gap + text)

    def new_turn(self) -> None:
        """What follows an answer is an artifact of its own."""
        self._spoke = False

    async def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        place, wanted = (metadata or {}).get("langgraph_checkpoint_ns", ""), self._stream
        nodes = [each.partition(":")[0] for each in place.split("|")]
        shown = wanted if isinstance(wanted, bool) else any(node in wanted for node in nodes)
        model = str((metadata or {}).get("ls_model_name") or "")
        self._replies[run_id] = _Reply(
            place, shown and TAG_NOSTREAM not in (tags or ()), messages[0], model
        )

    async def on_llm_new_token(self, token: Any, *, run_id: UUID, **kwargs: Any) -> None:
        chunk, reply = kwargs.get("chunk"), self._replies.get(run_id)
        text = str(chunk.text) if chunk else token
        if reply:
            calls = getattr(getattr(chunk, "message", None), "tool_call_chunks", ())
            reply.streamed += [text, *(call["args"] or "" for call in calls)]
        if reply and reply.shown and (text := reply.chunks.add(text)):
            await self._log.on_loop(self._hear(reply, text))

    async def _hear(self, reply: _Reply, text: str) -> None:
        if self._speaker is reply:
            await self._ctx.write(text)
            return
        reply.unsaid.append(text)
        if self._speaker is None:
            self._speaker = reply
            await self._begin("".join(reply.unsaid))

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        reply, best = self._replies.pop(run_id, None), response.generations[0][0]
        if reply and isinstance(best, ChatGeneration):
            await self._log.on_loop(self._end(reply, best.message))

    async def _end(self, reply: _Reply, message: BaseMessage) -> None:
        text = well_formed(str(message.text))
        if (text or flaw(message)) and (reply.shown or not self._has_shown):
            self.last_reply, self._has_shown = message, reply.shown
        if reply.shown and text:
            if rest := reply.chunks.rest():
                await self._hear(reply, rest)
            self._unsaved.append((reply.place, text))
            if self._speaker is reply:
                self.said.append(text)
            else:
                await self.say(text)
        await self._give_way(reply)
        usage = getattr(message, "usage_metadata", None)
        tokens, cost = self._used(reply, text + _calls_of(message), usage)
        await self._log.add(TokensRecord(tokens, charged=True, cost=str(cost), model=reply.model))
        if reply.streamed and _has_no_ending(message):
            raise Failed("The model's reply was cut short: its stream ended early")
        # LangChain completes a streamed call's JSON, so half of an amount would reach the tool.
        if getattr(message, "tool_calls", None) and (failure := flaw(message)):
            raise failure

    async def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self.errors.append(error)
        if reply := self._replies.get(run_id):
            await self._log.on_loop(self._give_way(reply))

    async def charge_unfinished(self) -> None:
        """Charge an estimate for each reply that an error or a cancel has cut off."""
        while self._replies:
            if (reply := self._replies.popitem()[1]).streamed:
                tokens, cost = self._used(reply, "".join(reply.streamed))
                # A run that is over raises this, and the other replies are still to be charged.
                with suppress(asyncio.CancelledError, Exhausted):
                    await self._ctx.spend(tokens=tokens, cost=cost, model=reply.model)

    def _used(self, reply: _Reply, written: str, usage: Any = None) -> Charge:
        """A reply that was cut off has no `usage`."""
        prompt = estimate_tokens([[each.content, _calls_of(each)] for each in reply.prompt])
        usage = usage or {}
        cached = (usage.get("input_token_details") or {}).get("cache_read")
        counts = Counts(usage.get("total_tokens"), usage.get("input_tokens"), cached)
        price = self._prices.get(reply.model, FREE)
        return charge_for(price, prompt, size_of(written), counts, is_whole=bool(usage))

    async def _give_way(self, reply: _Reply) -> None:
        if self._speaker is reply:
            await self.clear_floor()


def _calls_of(message: BaseMessage) -> str:
    return "".join(f"{call['name']}{call['args']}" for call in getattr(message, "tool_calls", ()))


def _has_no_ending(message: BaseMessage) -> bool:
    """These vendors always say how a reply ended, but their clients let a stream just stop."""
    about = message.response_metadata
    is_said = any(map(about.get, _ENDING_KEYS)) or about.get("status") not in (None, "in_progress")
    return about.get("model_provider") in ("openai", "anthropic") and not is_said


def flaw(message: BaseMessage) -> Failed | None:
    """Why a model's message is no whole answer, if it is not. Each vendor has a key of its own."""
    about = message.response_metadata
    endings = [about.get(key) for key in _ENDING_KEYS]
    blocks = [each.get("type") for each in message.content if isinstance(each, dict)]
    # Only the normalized reason tells of a streamed refusal, whose own ending is "stop".
    signs = [*endings, *blocks, about.get("normalized_finish_reason")]
    if message.additional_kwargs.get("refusal") or any("refusal" in str(each) for each in signs):
        return Failed("The model declined to answer")
    # vLLM gives the stop string or token that it met as `stop_reason`, beside `finish_reason`.
    ending = next(filter(None, endings), None)
    return cut_short((about.get("incomplete_details") or {}).get("reason"), ending)
