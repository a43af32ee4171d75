"""Copies SDK agents so that their model and tool calls become a task's recorded steps.

The SDK's own loop runs again from the top after a crash or an answer, and is given the records.
"""

import copy
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from agents.tool_context import ToolContext
from openai.types.responses import Response, ResponseCompletedEvent, ResponseIncompleteEvent

import agents as sdk
from moot import Context, Exhausted, Failed
from moot_agents.adapters.conversation import as_json, bad_counts, cut_short
from moot_agents.adapters.openai_agents.finish_reasons import noting_endings
from moot_agents.model.charges import Counts, charge_for, size_of
from moot_agents.model.completion import estimate_tokens
from moot_agents.parts import Chunks
from moot_agents.prices import FREE, Prices

_CUT_SHORT = "The model's reply was cut short"
_End = ResponseCompletedEvent | ResponseIncompleteEvent


class Recorder:
    def __init__(self, ctx: Context, config: sdk.RunConfig, prices: Prices) -> None:
        self.ctx, self._config, self.prices = ctx, config, prices
        self.copies: dict[int, tuple[sdk.Agent[Any], sdk.Agent[Any]]] = {}
        self.said = ""  # the text that was streamed last
        self.counted = 0  # how many of the tokens in the SDK's own count have been charged

    def copy(self, agent: sdk.Agent[Any]) -> sdk.Agent[Any]:
        """The agent, and likewise those that it hands off to."""
        if id(agent) in self.copies:
            return self.copies[id(agent)][1]
        chosen = self._config.model or agent.model
        provider = self._config.model_provider
        model = chosen if isinstance(chosen, sdk.Model) else provider.get_model(chosen)
        # Text must not be out before a guardrail has had its say, and JSON is sent as data.
        held = (
            self._config.output_guardrails
            or agent.output_guardrails
            or agent.output_type not in (None, str)
            or any(
                guardrail.run_in_parallel
                for guardrail in (*agent.input_guardrails, *(self._config.input_guardrails or ()))
            )
        )
        settings = agent.model_settings
        if settings.include_usage is None:  # Otherwise only OpenAI's own endpoint is asked for it.
            settings = replace(settings, include_usage=True)
        twin = agent.clone(model=_Recorded(self, model, not held), model_settings=settings)
        self.copies[id(agent)] = agent, twin  # Held, so that no other object takes its id.
        twin.tools = [self._tool(each) for each in agent.tools]
        twin.handoffs = [self._handoff(each) for each in agent.handoffs]
        from_servers = twin.get_mcp_tools

        async def get_mcp_tools(run_context: sdk.RunContextWrapper[Any]) -> list[sdk.Tool]:
            return [self._tool(each) for each in await from_servers(run_context)]

        twin.get_mcp_tools = get_mcp_tools  # type: ignore[method-assign]
        return twin

    def _handoff(self, target: Any) -> Any:
        if isinstance(target, sdk.Agent):
            return self.copy(target)

        async def hand_off(context: sdk.RunContextWrapper[Any], arguments: str) -> Any:
            return self.copy(await target.on_invoke_handoff(context, arguments))

        twin = copy.copy(target)
        twin.on_invoke_handoff = hand_off
        return twin

    def _tool(self, tool: sdk.Tool) -> sdk.Tool:
        if not isinstance(tool, sdk.FunctionTool):
            return tool

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            async def perform(call_id: str, arguments: str) -> Any:
                result = await tool.on_invoke_tool(context, arguments)
                # An agent used as a tool adds its tokens to the run's count.
                if (more := context.usage.total_tokens - self.counted) > 0:
                    self.counted += more
                    tokens, _ = charge_for(FREE, 0, 0, Counts(more), is_whole=True)
                    await self.ctx.spend(tokens=tokens)
                return as_json(result)

            return await self.ctx.step(tool.name, perform, context.tool_call_id, arguments)

        twin = copy.copy(tool)
        twin.on_invoke_tool = invoke
        return twin


class _Recorded(sdk.Model):
    def __init__(self, recorder: Recorder, model: sdk.Model, shown: bool) -> None:
        self._recorder, self._model, self._shown = recorder, model, shown

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def get_retry_advice(self, request: sdk.ModelRetryAdviceRequest) -> sdk.ModelRetryAdvice | None:
        return self._model.get_retry_advice(request)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._model._cleanup_on_run_end(owner)

    async def get_response(self, *args: Any, **kwargs: Any) -> sdk.ModelResponse:
        return await self._model.get_response(*args, **kwargs)  # A task's own run always streams.

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        recorder, errors = self._recorder, []

        async def attempt() -> dict[str, Any] | None:
            said: list[str] = []
            endings: list[str] = []
            model = noting_endings(self._model, endings)
            try:
                event = await self._listen(model.stream_response(*args, **kwargs), args[:2], said)
            except Failed:
                raise
            except Exception as error:
                if failure := bad_counts(error):
                    raise failure from None
                if said:  # Another attempt would say it again.
                    raise Failed(_CUT_SHORT) from None
                # Not recorded: it may quote the key, and the SDK's retries need the real one.
                errors.append(error)
                return None
            record = as_json(event.model_dump(by_alias=True, exclude_unset=True, warnings=False))
            usage = event.response.usage
            reported = usage.total_tokens if usage else 0
            if isinstance(event, ResponseIncompleteEvent):
                details = event.response.incomplete_details
                raise cut_short(details and details.reason) or Failed(_CUT_SHORT)
            # The SDK calls a chat completion whole when its stream just stops.
            if model is not self._model and not endings:
                raise Failed(_CUT_SHORT)
            # The SDK reports a refusal itself, with the model's words.
            if not _is_refusal(event) and (failure := cut_short(*endings, event.response.status)):
                raise failure
            return {"event": record, "said": "".join(said), "tokens": reported}

        while (record := await recorder.ctx.step("model", attempt)) is None:
            if errors:
                raise errors[0]
        recorder.said = record["said"] or recorder.said
        recorder.counted += record["tokens"]
        yield ResponseCompletedEvent.construct(**record["event"])

    async def _charge(self, prompt: Any, written: str, response: Response | None = None) -> None:
        counts = Counts()
        if response and (usage := response.usage):
            cached = getattr(usage.input_tokens_details, "cached_tokens", 0)
            counts = Counts(usage.total_tokens, usage.input_tokens, cached)
        name = str(getattr(self._model, "model", "") or (response and response.model) or "")
        price, asked = self._recorder.prices.get(name, FREE), estimate_tokens(as_json(prompt))
        tokens, cost = charge_for(price, asked, size_of(written), counts, is_whole=bool(response))
        await self._recorder.ctx.spend(tokens=tokens, cost=cost, model=name)

    async def _listen(self, events: Any, prompt: Any, said: list[str]) -> _End:
        last: _End | None = None
        chunks, deltas = Chunks(), list[str]()

        async def say(text: str) -> None:
            if text:
                gap = "\n\n" if self._recorder.said and not said else ""
                said.append(text)
                await self._recorder.ctx.write(gap + text)

        try:
            async with aclosing(events):
                async for event in events:
                    if isinstance(delta := getattr(event, "delta", None), str):
                        deltas.append(delta)
                    if event.type == "response.output_text.delta" and self._shown:
                        await say(chunks.add(event.delta or ""))
                    elif isinstance(event, ResponseIncompleteEvent):
                        last = event
                        break
                    elif isinstance(event, ResponseCompletedEvent):
                        last = event
            await say(chunks.rest())
            if last is None:
                raise Failed(_CUT_SHORT)
        except BaseException:
            if deltas:
                with suppress(Exhausted):
                    await self._charge(prompt, "".join(deltas))
            raise
        written = "".join(deltas) or str(as_json(last.response.output))  # It may have come whole.
        await self._charge(prompt, written, last.response)
        return last


def _is_refusal(event: ResponseCompletedEvent) -> bool:
    output = event.response.output
    has_text = any(map(sdk.ItemHelpers.extract_text, output))
    return not has_text and any(map(sdk.ItemHelpers.extract_refusal, output))
