"""The CPU that spans and metrics add to a request that runs one task, with export off."""

import statistics
import time

from moot.protocol.types import TaskState
from moot.runtime.metrics import TaskMetrics
from moot.telemetry import Telemetry, trace_headers

LOOPS, REQUESTS = 7, 10_000


def microseconds_per_request() -> float:
    telemetry = Telemetry()
    meters = TaskMetrics(telemetry.metrics)
    began = time.process_time()
    for _ in range(REQUESTS):
        with telemetry.request("SendMessage", "JSONRPC", {}):
            stored = trace_headers()
        with telemetry.resume("task echo", stored, task="id") as span:
            meters.settled("echo", TaskState.COMPLETED, 0.001)
            span.note(state=TaskState.COMPLETED.label)
    return (time.process_time() - began) / REQUESTS * 1e6


if __name__ == "__main__":
    print(f"{statistics.median(microseconds_per_request() for _ in range(LOOPS)):.1f} µs")
