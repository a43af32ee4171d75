"""Translates a recorded request into pydantic-ai's messages, settings and tools."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from moot_agents.model.options import SETTINGS, Api
from moot_agents.model.tool_schemas import acceptable

REASONING = "reasoning_fields"
"""The key in a reply's `provider_details` for what a chat completions endpoint wants back."""


def messages(chat: Sequence[Mapping[str, Any]], provider: str) -> list[ai.ModelMessage]:
    translated: list[ai.ModelMessage] = []
    tools: dict[str, str] = {}
    for message in chat:
        if message["role"] == "assistant":
            translated.append(response := _response(message, provider))
            tools = {call.tool_call_id: call.tool_name for call in response.tool_calls}
        elif translated and isinstance(last := translated[-1], ai.ModelRequest):
            last.parts = [*last.parts, _request_part(message, tools)]
        else:
            translated.append(ai.ModelRequest([_request_part(message, tools)]))
    return translated


def _request_part(message: Mapping[str, Any], tools: Mapping[str, str]) -> ai.ModelRequestPart:
    content = message["content"]
    if message["role"] == "system":
        return ai.SystemPromptPart(content)
    if message["role"] == "tool":
        return ai.ToolReturnPart(tools[message["tool_call_id"]], content, message["tool_call_id"])
    if isinstance(content, list):
        content = [
            each["text"]
            if each["type"] == "text"
            else ai.BinaryContent.from_data_uri(each["image_url"]["url"])
            for each in content
        ]
    return ai.UserPromptPart(content)


def _response(message: Mapping[str, Any], provider: str) -> ai.ModelResponse:
    if original := message.get("original"):
        (response,) = ai.ModelMessagesTypeAdapter.validate_python([original])
        assert isinstance(response, ai.ModelResponse)
        return response
    text = message["content"]
    parts: list[ai.ModelResponsePart] = [] if text is None else [ai.TextPart(text)]
    parts += [
        ai.ToolCallPart(
            call["function"]["name"],
            call["function"]["arguments"],
            call["id"],
            provider_name=provider,
            provider_details=_only(call, "extra_content") or None,
        )
        for call in message.get("tool_calls", ())
    ]
    details = {REASONING: _only(message, "reasoning_content")}
    return ai.ModelResponse(parts, provider_name=provider, provider_details=details)


def _only(table: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {key: table[key]} if key in table else {}


def settings(fields: Mapping[str, Any], api: Api) -> dict[str, Any]:
    """Return the settings for a request's fields. A field with no setting is sent as it is."""
    if api == "chat":
        return {"extra_body": dict(fields)}
    # Like chat completions, the Responses API is to keep no copy unless the entry asks for one.
    translated: dict[str, Any] = {"openai_store": False} if api == "responses" else {}
    for name, value in fields.items():
        if name == "reasoning_effort" and api == "responses":
            translated["openai_reasoning_effort"] = value
        elif name == "reasoning_effort":
            translated["thinking"] = value != "none" and value
        elif name == "stop" and isinstance(value, str):
            translated["stop_sequences"] = [value]
        elif name in SETTINGS and not isinstance(value, dict):
            translated[SETTINGS[name]] = value
        else:
            translated.setdefault("extra_body", {})[name] = value
    return translated


def parameters(
    tools: Sequence[Mapping[str, Any]], schema: dict[str, Any] | None
) -> ModelRequestParameters:
    # Strict mode would change what a schema allows. Moot checks the values itself.
    definitions = [
        ToolDefinition(
            name=function["name"],
            description=function["description"],
            parameters_json_schema=acceptable(function["parameters"]),
            strict=False,
        )
        for function in (tool["function"] for tool in tools)
    ]
    if schema is None:
        return ModelRequestParameters(function_tools=definitions)
    output = OutputObjectDefinition(schema, name="answer", strict=False)
    return ModelRequestParameters(output_mode="native", output_object=output)
