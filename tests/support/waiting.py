"""Waiting on conditions."""

import asyncio
import inspect
import time


async def eventually(check, timeout=60, what=""):
    """Give the first true value of `check`, which may be async."""
    start = time.monotonic()
    while True:
        value = check()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        waited = time.monotonic() - start
        assert waited < timeout, f"still waiting for {what or check} after {timeout} s"
        await asyncio.sleep(min(0.02 + waited / 8, 0.15))  # A check may cost a request.
