"""Makes a program's output the task's result: streamed text if it is UTF-8, and else a file."""

import asyncio
import codecs
from collections.abc import AsyncIterator

from moot import Context, Failed, Part
from moot_agents.command.program import Program

# Streamed text cannot be taken back, and many kinds of file begin with text, such as PDF.
_FIRST_WAIT = 0.25  # seconds
_LONGEST_CHUNK = 64 * 1024


async def relay_output(ctx: Context, program: Program, given: AsyncIterator[bytes]) -> None:
    """Run the program. What it wrote is kept even if it fails."""
    output = _Output(ctx)
    running = asyncio.create_task(program.run(given, output.add))
    running.add_done_callback(lambda _: output.arrived.set())
    try:
        await output.arrived.wait()
        await asyncio.wait([running], timeout=_FIRST_WAIT)
        while not running.done():
            output.arrived.clear()
            await output.stream()
            await output.arrived.wait()
        await running
    except Failed:
        await output.finish(is_whole=False)
        raise
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
    await output.finish(is_whole=True)


class _Output:
    def __init__(self, ctx: Context) -> None:
        self.arrived = asyncio.Event()
        self._ctx = ctx
        self._bytes = bytearray()
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._decoded = 0
        self._is_text, self._has_begun = True, False

    async def add(self, chunk: bytes) -> None:
        self._bytes += chunk
        self.arrived.set()

    async def stream(self, *, final: bool = False) -> None:
        """Write the text that has come since the last call, unless the output is not text."""
        if not self._is_text:
            return
        new, self._decoded = self._bytes[self._decoded :], len(self._bytes)
        try:
            text = self._decoder.decode(new, final)
        except UnicodeDecodeError:
            self._is_text = False
            return
        shown = text if self._has_begun else text.removeprefix("\ufeff")
        self._has_begun |= bool(text)
        for start in range(0, len(shown), _LONGEST_CHUNK):
            await self._ctx.write(shown[start : start + _LONGEST_CHUNK])

    async def finish(self, *, is_whole: bool) -> None:
        # Text that was cut off may end in the middle of a character.
        await self.stream(final=is_whole)
        if not self._is_text:
            file = Part(bytes=bytes(self._bytes), media_type="application/octet-stream")
            await self._ctx.artifact(file, "result")
