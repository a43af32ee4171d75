"""Asks a model. Each request is recorded, charged to the budget, retried and perhaps cached."""

import asyncio
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import msgspec

from moot import Context, Failed
from moot.kit import Tool, UsageError, digest, dumps, span
from moot_agents.model.completion import Completion
from moot_agents.model.errors import ModelError
from moot_agents.model.exchange import Exchange
from moot_agents.model.options import ModelOptions, read_options
from moot_agents.model.schemas import SchemaMismatch, read_json

if TYPE_CHECKING:
    from moot_agents.model.endpoint import Endpoint

Messages = Sequence[Mapping[str, Any]]
Schema = Mapping[str, Any] | None

_MOST_REPAIRS = 2


class Model:
    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self._endpoint: Endpoint | None = None

    @classmethod
    def from_entry(cls, value: Any, where: str) -> "Model":
        """From a model's name or its table. Raises UsageError, and contacts nobody."""
        options = read_options(value, where)
        if find_spec("openai") is None:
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
    ) -> Completion:
        """The model's next message. Each request is a recorded step. Raises Failed.

        With `stream`, the text also goes to `ctx.write` as it comes. With `schema`, an answer
        is JSON that fits it, in `data`, and is not streamed; a mismatch goes back to be corrected.
        """
        if schema is None:
            return await self._step(ctx, self._request(messages, tools, None), None, stream)
        messages = _asking_for(schema, messages)
        for _ in range(1 + _MOST_REPAIRS):
            completion = await self._step(
                ctx, self._request(messages, tools, schema), schema, False
            )
            try:
                if not completion.calls:
                    completion.data = read_json(completion.text, schema)
                return completion
            except UsageError as error:
                raise self._failure(error) from None
            except SchemaMismatch as mismatch:
                problem = str(mismatch)
            correction = f"That does not fit the schema: {problem}. Give the corrected JSON alone."
            messages = [*messages, completion.message, {"role": "user", "content": correction}]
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
        self, ctx: Context, request: dict[str, Any], schema: Schema, stream: bool
    ) -> Completion:
        async def ask(request: dict[str, Any]) -> Completion:
            try:
                with span(f"model {self.options.name}", model=self.options.name):
                    return await self._cached(ctx, request, schema, stream)
            except (ModelError, UsageError) as error:
                raise self._failure(error) from None

        return msgspec.convert(
            await ctx.step(f"model {self.options.name}", ask, request), Completion
        )

    async def _cached(
        self, ctx: Context, request: dict[str, Any], schema: Schema, stream: bool
    ) -> Completion:
        endpoint, lifetime = await self._connect(), self.options.cache
        key = f"model/{digest([endpoint.url, endpoint.name, request])}" if lifetime else ""
        if key and (note := await ctx.notes.get(key)).version:
            completion = msgspec.convert(note.value, Completion)
            if stream:
                await ctx.write(completion.text)
            return completion
        completion = await Exchange(ctx, endpoint, request, stream).run(self.options.retry_for)
        if key and _is_usable(completion, schema):
            await ctx.notes.put(key, completion, ttl=lifetime)
        return completion

    async def _connect(self) -> "Endpoint":
        loop = asyncio.get_running_loop()
        if self._endpoint is None or self._endpoint.loop is not loop:
            # In a thread, since the import takes over a second and leases must be renewed.
            module = await asyncio.to_thread(import_module, "moot_agents.model.endpoint")
            if self._endpoint is None or self._endpoint.loop is not loop:
                self._endpoint = module.Endpoint(self.options)
        assert self._endpoint is not None
        self._endpoint.loop = loop
        return self._endpoint

    def _failure(self, reason: object) -> Failed:
        return Failed(f"The model {self.options.name} failed: {reason}")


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
