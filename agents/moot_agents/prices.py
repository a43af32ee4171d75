"""Turns a model's tokens into money."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any

from msgspec import Meta, Struct

from moot.kit import read_table

_PerMillion = Annotated[float, Meta(ge=0, le=1e6)]


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """What a million tokens cost. Cached input may have a price of its own."""

    input: _PerMillion
    output: _PerMillion
    cached_input: _PerMillion | None = None

    def of(self, input_tokens: int, output_tokens: int, cached: int = 0) -> Decimal:
        """Return the cost of one reply. The `cached` tokens are among its input tokens."""
        cached = 0 if self.cached_input is None else max(min(cached, input_tokens), 0)
        parts = (
            (input_tokens - cached, self.input),
            (output_tokens, self.output),
            (cached, self.cached_input or 0),
        )
        return Decimal(sum(max(count, 0) * Decimal(str(rate)) for count, rate in parts)).scaleb(-6)


FREE = Price(0, 0)
Prices = Mapping[str, Price]


def read_prices(given: Mapping[str, Mapping[str, Any]] | None) -> Prices:
    """Check the prices that an adapter is given, by model. Raises UsageError."""
    return {name: read_table(each, Price, f"prices.{name}") for name, each in (given or {}).items()}
