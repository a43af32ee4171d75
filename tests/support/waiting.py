"""Waiting on conditions."""

import asyncio
import inspect
import time


async def eventually(check, timeout=60, what=""):
    """Give the first true value of `check`, which may be async."""
    end = time.monotonic() + timeout
    while True:
        value = check()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < end, f"still waiting for {what or check} after {timeout} s"
        await asyncio.sleep(0.02)
