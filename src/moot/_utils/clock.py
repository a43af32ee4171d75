"""Times as the store keeps them: whole microseconds since the epoch."""

import time
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def micros(moment: datetime) -> int:
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


def micros_now() -> int:
    return time.time_ns() // 1000


def moment_of(stamp: int) -> datetime:
    return _EPOCH + stamp * _MICROSECOND
