"""When to try again, apart from the waiting."""

import random
from collections.abc import Iterator
from itertools import count


def delay(attempt: int, first: float, most: float) -> float:
    """Seconds to wait after failure number `attempt` (from 0): doubling, capped and jittered."""
    return min(first * 2.0 ** min(attempt, 60), most) * random.uniform(0.5, 1)


def delays(first: float, most: float) -> Iterator[float]:
    return (delay(attempt, first, most) for attempt in count())
