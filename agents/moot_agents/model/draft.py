"""Holds one attempt's reply as it comes from pydantic-ai, and turns it into a completion."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from pydantic_ai import messages as ai
from pydantic_ai.models import StreamedResponse

from moot.kit import dumps, well_formed
from moot_agents.model.charges import Charge, Counts, charge_for, size_of
from moot_agents.model.completion import Completion, ToolCall, estimate_tokens, is_object
from moot_agents.parts import Chunks
from moot_agents.prices import Price

_LONGEST_WORD = 80


class Draft:
    """One attempt's reply so far. The endpoint sets `source` once the reply has begun."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        self.source: StreamedResponse | ai.ModelResponse | None = None
        self.prompt_tokens = estimate_tokens(request)
        self._size = 0
        self._chunks = Chunks()
        self._texts: list[str] = []

    @property
    def begun(self) -> bool:
        return self.source is not None

    @property
    def details(self) -> dict[str, Any]:
        return (self.source.provider_details if self.source else None) or {}

    @property
    def refusal(self) -> str:
        return str(self.details.get("refusal") or "")

    @property
    def finish(self) -> str:
        """The endpoint's word for how the reply ended. It is empty until the reply has ended."""
        if self.source is None:
            return ""
        known = self.source.finish_reason
        if known in ("length", "content_filter"):
            return known
        # The library calls a stream that just stops finished, so only the endpoint's word counts.
        unsaid = "stop" if isinstance(self.source, ai.ModelResponse) else ""
        return str(self.details.get("finish_reason") or ("error" if known == "error" else unsaid))

    @property
    def usage(self) -> dict[str, int]:
        """The tokens that the endpoint has reported, if any."""
        if self.source is None or self.source.usage.total_tokens <= 0:
            return {}
        usage = self.source.usage
        return {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}

    def charge(self, price: Price) -> Charge:
        """Return what the reply has cost so far."""
        if self.source is None:
            return Charge(0, Decimal(0))
        usage = self.source.usage
        counts = Counts(usage.total_tokens, usage.input_tokens, usage.cache_read_tokens)
        return charge_for(price, self.prompt_tokens, self._size, counts, is_whole=bool(self.finish))

    @property
    def facts(self) -> dict[str, Any]:
        """What the model's span says of the reply."""
        if self.source is None:
            return {}
        facts = {
            "response_model": self.source.model_name,
            "response_id": self.source.provider_response_id,
            "finish_reasons": self.finish and [well_formed(self.finish[:_LONGEST_WORD])],
        }
        return {name: value for name, value in facts.items() if value}

    def add(self, piece: object) -> str:
        """Take a part of the reply, or an addition to one, and return the text to show."""
        text = ""
        match piece:
            case ai.TextPart(content=written) | ai.TextPartDelta(content_delta=written):
                text = written
                self._count(text)
            case ai.ThinkingPart(content=thought) | ai.ThinkingPartDelta(content_delta=thought):
                self._count(thought)
            case ai.ToolCallPart(args=arguments) | ai.ToolCallPartDelta(args_delta=arguments):
                self._count(_as_text(arguments))
        self._texts.append(self._chunks.add(text))
        return self._texts[-1]

    def _count(self, text: str | None) -> None:
        self._size += size_of(text or "")

    def completion(self) -> Completion:
        assert self.source is not None
        response = self.source if isinstance(self.source, ai.ModelResponse) else self.source.get()
        text = "".join(self._texts).lstrip()
        calls = [
            ToolCall(
                well_formed(call.tool_call_id),
                well_formed(call.tool_name),
                _as_text(call.args),
                (call.provider_details or {}).get("extra_content"),
            )
            for call in response.tool_calls
        ]
        if not calls:
            return Completion(text)
        reasoning = well_formed(response.thinking or "")
        return Completion(text, calls, reasoning=reasoning, original=_serialized(response))


def _as_text(arguments: str | Mapping[str, Any] | None) -> str:
    if isinstance(arguments, Mapping):
        return dumps(well_formed(arguments)).decode()
    return str(well_formed(arguments or ""))


def _serialized(response: ai.ModelResponse) -> dict[str, Any]:
    # Endpoints refuse a conversation that holds broken arguments, even their own model's.
    parts = [
        replace(part, args="{}")
        if isinstance(part, ai.ToolCallPart) and not is_object(_as_text(part.args))
        else part
        for part in response.parts
    ]
    adapter = ai.ModelMessagesTypeAdapter
    # JSON cannot hold half of a surrogate pair, so the texts are repaired on the way.
    whole = adapter.validate_python(
        well_formed(adapter.dump_python([replace(response, parts=parts)], warnings=False))
    )
    plain: dict[str, Any] = adapter.dump_python(whole, mode="json")[0]
    return {name: value for name, value in plain.items() if value and name != "usage"}
