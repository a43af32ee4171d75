"""Says what a model's reply costs, for the model layer and the framework adapters alike."""

from decimal import Decimal
from typing import Any, NamedTuple

from moot.kit import log
from moot_agents.prices import Price

_MOST_TOKENS = 10**8  # No model reads or writes this many in one request.


class Counts(NamedTuple):
    """The tokens that an endpoint has reported. They may be anything at all."""

    total: Any = 0
    input: Any = 0
    cached: Any = 0


class Charge(NamedTuple):
    tokens: int
    cost: Decimal


def charge_for(
    price: Price, prompt: int, written: int, counts: Counts, *, is_whole: bool
) -> Charge:
    """Return the endpoint's own count for a whole reply, and otherwise at least an estimate.

    `prompt` is from `estimate_tokens`, and `written` is how many bytes of the reply have come.
    """
    total, given, cached = numbers = [each or 0 for each in counts]
    if not all(isinstance(each, int) and 0 <= each <= _MOST_TOKENS for each in numbers):
        total = given = cached = 0
        if is_whole:
            log.warning(
                "the model's endpoint reported impossible token counts, so an estimate is charged"
            )
    given = given or prompt
    tokens = total if total and is_whole else max(total, given + written // 3)
    given = min(given, tokens)
    return Charge(tokens, price.of(given, tokens - given, cached))


def size_of(text: str) -> int:
    return len(text.encode(errors="replace"))
