"""Keeps the counters and histograms of one service, and writes them in Prometheus's form.

They are plain dictionaries, which cost a request far less than locked metric objects would.
prometheus_client only writes them out, and is not imported before the first scrape.
"""

import asyncio
import os
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING, TypeAlias

from moot.protocol.errors import Unavailable
from moot.settings import WORKER

if TYPE_CHECKING:
    from prometheus_client.core import Metric

Labels: TypeAlias = tuple[str, ...]
Reading: TypeAlias = float | Mapping[Labels, float]

MOST_SERIES = 500  # for each metric; any more are counted together, with "other" for each label
_GAUGE_TIMEOUT = 2  # A gauge waits this many seconds for the store.
_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900)


class Counter:
    """Keeps a total for each set of labels."""

    def __init__(self, name: str, about: str, labels: Labels = ()) -> None:
        self._header = name, about
        self._labels = labels
        self._values: dict[Labels, float] = {} if labels else {(): 0}

    def add(self, labels: Labels = (), amount: float = 1) -> None:
        values = self._values
        if labels not in values and len(values) >= MOST_SERIES:
            labels = ("other",) * len(labels)
        values[labels] = values.get(labels, 0) + amount

    def family(self) -> "Metric":
        from prometheus_client.core import CounterMetricFamily

        family = CounterMetricFamily(*self._header, labels=self._labels)
        for labels, value in self._values.items():
            family.add_metric(labels, value)
        return family


class Histogram:
    """Counts durations in buckets, for each set of labels."""

    def __init__(self, name: str, about: str, labels: Labels) -> None:
        self._header = name, about
        self._labels = labels
        self._rows: dict[Labels, list[float]] = {}  # a count for each bucket, then the sum

    def observe(self, labels: Labels, seconds: float) -> None:
        row = self._rows.get(labels)
        if row is None:
            if len(self._rows) >= MOST_SERIES:
                labels = ("other",) * len(labels)
            row = self._rows.setdefault(labels, [0] * (len(_BOUNDS) + 2))
        row[bisect_left(_BOUNDS, seconds)] += 1
        row[-1] += seconds

    def family(self) -> "Metric":
        from prometheus_client.core import HistogramMetricFamily

        family = HistogramMetricFamily(*self._header, labels=self._labels)
        bounds = [*(str(float(bound)) for bound in _BOUNDS), "+Inf"]
        for labels, (*counts, total) in self._rows.items():
            family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
        return family


class Timer:
    """Records how often something ended in each way, and how long it took."""

    def __init__(self, count: Counter, duration: Histogram) -> None:
        self.count, self._duration = count, duration

    def record(self, labels: Labels, outcome: str, seconds: float) -> None:
        self.count.add((*labels, outcome))
        self._duration.observe(labels, seconds)


class Gauge:
    """A value that is read at each scrape, so that it costs nothing in between."""

    def __init__(
        self,
        name: str,
        about: str,
        read: Callable[[], Reading | Awaitable[Reading]],
        labels: Labels,
    ) -> None:
        self._header = name, about
        self._read, self._labels = read, labels

    async def family(self) -> "Metric":
        from prometheus_client.core import GaugeMetricFamily

        family = GaugeMetricFamily(*self._header, labels=self._labels)
        # While the store is down, the other figures are needed all the more.
        with suppress(Unavailable, TimeoutError):
            reading = self._read()
            if isinstance(reading, Awaitable):
                reading = await asyncio.wait_for(reading, _GAUGE_TIMEOUT)
            values = reading if isinstance(reading, Mapping) else {(): reading}
            for labels, value in values.items():
                family.add_metric(labels, value)
        return family


class Metrics:
    """Holds one service's metrics."""

    def __init__(self) -> None:
        self._kept: list[Counter | Histogram] = []
        self._gauges: list[Gauge] = []

    def counter(self, name: str, about: str, *labels: str) -> Counter:
        self._kept.append(counter := Counter(name, about, labels))
        return counter

    def histogram(self, name: str, about: str, *labels: str) -> Histogram:
        self._kept.append(histogram := Histogram(name, about, labels))
        return histogram

    def gauge(
        self, name: str, about: str, read: Callable[[], Reading | Awaitable[Reading]], *labels: str
    ) -> None:
        self._gauges.append(Gauge(name, about, read, labels))

    async def scrape(self) -> bytes:
        """Return every metric, with the process's own, in Prometheus's text format."""
        from prometheus_client import PROCESS_COLLECTOR, generate_latest

        families = [await gauge.family() for gauge in self._gauges]
        families += [each.family() for each in self._kept]
        families += PROCESS_COLLECTOR.collect()
        if worker := os.environ.get(WORKER):  # A scrape reaches any one: keep their series apart.
            for sample in (sample for family in families for sample in family.samples):
                sample.labels["worker"] = worker
        return generate_latest(_Scrape(families))


class _Scrape:
    def __init__(self, families: "list[Metric]") -> None:
        self._families = families

    def collect(self) -> "Iterator[Metric]":
        return iter(self._families)
