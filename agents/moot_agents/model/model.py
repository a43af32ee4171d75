"""Asks a model. Each request is recorded, charged to the budget, retried and perhaps cached."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import msgspec

from moot import Context, Failed
from moot.kit import Tool, UsageError, digest, dumps, span, tls_context
from moot_agents.model.completion import Completion, estimate_tokens
from moot_agents.model.errors import ModelError, SmallWindow
from moot_agents.model.exchange import Exchange
from moot_agents.model.options import ModelOptions, read_options
from moot_agents.model.schemas import SchemaMismatch, read_json

if TYPE_CHECKING:
    from moot_agents.model.endpoint import Endpoint

Messages = Sequence[Mapping[str, Any]]
Schema = Mapping[str, Any] | None
_Builder = Callable[[int | None], dict[str, Any]]

_MOST_REPAIRS = 2
# OpenTelemetry's names for the provider and the operation, where they are not OpenAI's.
_SPAN_NAMES: dict[str | None, tuple[str, str]] = {
    "anthropic": ("anthropic", "chat"),
    "gemini": ("gcp.gemini", "generate_content"),
}


class Model:
    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self._endpoint: Endpoint | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._connecting = asyncio.Lock()

    @classmethod
    def from_entry(cls, value: Any, where: str) -> "Model":
        """From a model's name or its table. Raises UsageError, and contacts nobody."""
        options = read_options(value, where)
        if find_spec("pydantic_ai") is None:
            raise UsageError(f'{where}: models need an extra; run pip install ".[models]"')
        return cls(options)

    async def complete(
        self,
        ctx: Context,
        messages: Messages,
        *,
        tools: Sequence[Tool] = (),
        schema: Schema = None,
        stream: bool = False,
        within: Callable[[int], Messages] | None = None,
    ) -> Completion:
        """The model's next message. Each request is a recorded step. Raises Failed.

        With `stream`, the text also goes to `ctx.write` as it comes. With `schema`, an answer
        is JSON that fits it, in `data`, and is not streamed; a mismatch goes back to be corrected.
        `within` gives the messages again in at most so many tokens, for an endpoint whose window
        turns out to be too small for them.
        """
        corrections: list[Mapping[str, Any]] = []

        def request(room: int | None = None) -> dict[str, Any]:
            chosen = messages
            if room is not None and within is not None:
                chosen = within(room - estimate_tokens(request()) + estimate_tokens([*messages]))
            if schema is not None:
                chosen = _asking_for(schema, chosen)
            return self._request([*chosen, *corrections], tools, schema)

        if schema is None:
            return await self._step(ctx, request, None, stream)
        for _ in range(1 + _MOST_REPAIRS):
            completion = await self._step(ctx, request, schema, False)
            try:
                if not completion.calls:
                    completion.data = read_json(completion.text, schema)
                return completion
            except UsageError as error:
                raise self._failure(error) from None
            except SchemaMismatch as mismatch:
                problem = str(mismatch)
            correction = f"That does not fit the schema: {problem}. Give the corrected JSON alone."
            corrections += [completion.message, {"role": "user", "content": correction}]
            tools = ()
        raise self._failure(f"its answer does not fit the schema: {problem}")

    def _request(self, messages: Messages, tools: Sequence[Tool], schema: Schema) -> dict[str, Any]:
        request = {**self.options.parameters, "messages": list(messages)}
        if tools:
            return {**request, "tools": [_function(tool) for tool in tools]}
        request.pop("tool_choice", None)
        request.pop("parallel_tool_calls", None)
        # Never along with tools: a model that is held to a schema can no longer call one.
        if schema is not None:
            wanted = {"name": "answer", "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return request

    async def _step(
        self, ctx: Context, build: _Builder, schema: Schema, stream: bool
    ) -> Completion:
        name = self.options.name

        async def ask(request: dict[str, Any]) -> Any:
            provider, operation = _SPAN_NAMES.get(self.options.api, ("openai", "chat"))
            try:
                with span(
                    f"model {name}", model=name, provider=provider, operation=operation
                ) as current:
                    endpoint = await self._connect(ctx)
                    current.note(model=endpoint.name, host=endpoint.host, port=endpoint.port)
                    exchange = Exchange(ctx, endpoint, self.options.price, stream, current.note)
                    try:
                        completion = await self._cached(ctx, exchange, request, schema)
                    except SmallWindow as small:
                        completion = await self._cached(ctx, exchange, _less(build, small), schema)
                    return msgspec.to_builtins(completion)
            except (ModelError, UsageError) as error:
                raise self._failure(error) from None

        return msgspec.convert(await ctx.step(f"model {name}", ask, build(None)), Completion)

    async def _cached(
        self, ctx: Context, exchange: Exchange, request: dict[str, Any], schema: Schema
    ) -> Completion:
        endpoint, lifetime = exchange.endpoint, self.options.cache
        key = f"model/{digest([endpoint.url, endpoint.name, request])}" if lifetime else ""
        if key and (note := await ctx.notes.get(key)).version:
            completion = msgspec.convert(note.value, Completion)
            if exchange.stream:
                await ctx.write(completion.text)
            return completion
        completion = await exchange.run(request, self.options.retry_for)
        if key and _is_usable(completion, schema):
            await ctx.notes.put(
                key, msgspec.to_builtins(completion), ttl=lifetime, user=ctx.caller.user
            )
        return completion

    async def _connect(self, ctx: Context) -> "Endpoint":
        def connect() -> "Endpoint":
            from moot_agents.model.endpoint import Endpoint

            return Endpoint(self.options, tls_context(ctx))

        loop = asyncio.get_running_loop()
        if self._loop is not loop:
            self._endpoint, self._loop, self._connecting = None, loop, asyncio.Lock()
        async with self._connecting:
            if self._endpoint is None:
                # In a thread, since the imports take seconds and leases must be renewed.
                self._endpoint = await asyncio.to_thread(connect)
            return self._endpoint

    def _failure(self, reason: object) -> Failed:
        return Failed(f"The model {self.options.name} failed: {reason}")


def _less(build: _Builder, small: SmallWindow) -> dict[str, Any]:
    """Return a request that fits the window. If there is none, raise `small`."""
    room = small.room
    with suppress(Failed):
        # The builder goes by the plain estimate, so it may have to be given less than there is.
        while estimate_tokens(request := build(room)) <= room:
            if estimate_tokens(request, wary=True) <= small.room:
                return request
            room = room * 9 // 10
    raise small


def _is_usable(completion: Completion, schema: Schema) -> bool:
    """A bad answer in the cache would fail every task that asks the same."""
    if completion.calls or schema is None:
        return bool(completion.calls or completion.text)
    try:
        read_json(completion.text, schema)
    except SchemaMismatch:
        return False
    return True


def _function(tool: Tool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **tool.input_schema}
    about = tool.description or tool.title
    function = {"name": tool.name, "description": about, "parameters": parameters}
    return {"type": "function", "function": function}


def _asking_for(schema: Mapping[str, Any], messages: Messages) -> Messages:
    """Many chat templates take only one system message, so the demand joins the first."""
    demand = f"Give your final answer as JSON alone, fitting this schema: {dumps(schema).decode()}"
    first = messages[0] if messages else {}
    if first.get("role") == "system" and isinstance(first["content"], str):
        return [{**first, "content": f"{first['content']}\n\n{demand}"}, *messages[1:]]
    return [{"role": "system", "content": demand}, *messages]
