"""Gives memory its vectors, and lets it work by words while the search model cannot be had."""

import asyncio
import math
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from moot.match.texts import MAX_TEXT
from moot.protocol.errors import Unavailable, UsageError
from moot.telemetry import log, log_failure

if TYPE_CHECKING:
    from moot.match.embedder import Embedder

_FIRST_WAIT = 120  # seconds for which operations wait for the model, which may be downloading
_RETRY_AFTER = 30


class Vector(NamedTuple):
    """A packed vector. It may be compared only with those whose embedder has the same identity."""

    identity: str
    packed: bytes


class Embedding:
    """The model is loaded on first use, so that an agent with no memories never pays for it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._embedder: Embedder | None = None
        self._loading: Future[None] | None = None
        self._wait_until = 0.0
        self._load_at = 0.0  # when it is next to be loaded, which is never while all is well

    @property
    def identity(self) -> str:
        """That of the latest embedder, or empty if there has been none."""
        return self._embedder.identity if self._embedder else ""

    async def embed(self, text: str, *, is_query: bool = False) -> Vector | None:
        """Return a text's vector, or None if there is no model or it is failing."""
        from moot.memory.vectors import pack

        if (embedder := await self._working_embedder()) is None:
            return None
        try:
            rows = await asyncio.to_thread(embedder.vectors, [text[:MAX_TEXT]], queries=is_query)
        except Unavailable as error:
            # Loading it again also finds the model that an endpoint may have changed to.
            self._load_at = time.monotonic() + _RETRY_AFTER
            log.warning("memory works by words for now: %s", error)
            return None
        return Vector(embedder.identity, pack(rows[0]))

    async def _working_embedder(self) -> "Embedder | None":
        now = time.monotonic()
        if now >= self._load_at and (self._loading is None or self._loading.done()):
            self._wait_until = self._wait_until or now + _FIRST_WAIT
            self._loading = Future()
            self._loading.set_running_or_notify_cancel()
            # A download must not keep the agent from stopping, as a pool's thread would.
            threading.Thread(target=self._load, args=(self._loading,), daemon=True).start()
        if self._loading and not self._loading.done() and now < self._wait_until:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._wait_until - now):
                    await asyncio.wrap_future(self._loading)
        return self._embedder if self._load_at == math.inf else None

    def _load(self, done: Future[None]) -> None:
        from moot.match.embedder import load

        retry_after = math.inf
        try:
            self._embedder = load(self._name, None)
        except UsageError as reason:
            log.info("memory works by words: %s", reason)
            if self._embedder or reason.is_transient:
                retry_after = _RETRY_AFTER
        except Exception as error:
            log_failure("the search model could not be loaded", error)
        self._load_at, self._wait_until = time.monotonic() + retry_after, -math.inf
        done.set_result(None)
