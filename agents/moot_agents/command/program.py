"""Runs a program once: it writes the input, reads the output and ends it with the task."""

import asyncio
import os
import re
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from moot import Failed
from moot.kit import SECRET_NAME, UsageError, Variables, locate, log, log_failure, run_child, scrub

# Moot's settings hold its tokens and the store's password; the collector's headers hold a key.
_WITHHELD = re.compile(r"MOOT_.*|OTEL_EXPORTER_\w*HEADERS")
# Any of these may open the agent's store, so a program gets only those that its entry names.
_DATABASE = re.compile(r"PG[A-Z]+|POSTGRES(QL)?_\w+|(\w+_)?(DATABASE_\w+|DB_(PASS\w*|URL))")
_DATABASE_URL = re.compile(r"\bpostgres(ql)?(\+\w+)?://", re.IGNORECASE)
# Writing to a pipe, Python would hold its output back, and use the locale's encoding.
_DEFAULTS = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
_READ = 64 * 1024
_KEPT_REMARKS = 8 * 1024


@dataclass(frozen=True)
class Program:
    command: list[str]
    folder: Path
    env: dict[str, str]
    secrets: set[str]
    max_output: int

    @classmethod
    def find(
        cls, command: list[str], own: dict[str, str], folder: Path, max_output: int, where: str
    ) -> "Program":
        """Fill in the command's variables, and make sure that it can be run."""
        variables = Variables(where)
        command = [variables.fill(word) for word in command]
        given = _inherited() | variables.fill_table(own)
        env = {name: text for name, text in given.items() if not _WITHHELD.fullmatch(name)}
        secrets = variables.secrets | {
            text for name, text in env.items() if SECRET_NAME.search(name) and len(text) >= 8
        }
        if any("\0" in word for word in command):
            raise UsageError(f"{where}: command: a word holds a NUL; remove it")
        if not folder.is_dir():
            raise UsageError(f"{where}: cwd: there is no folder {folder}; check the path")
        try:
            locate(command[0], env, str(folder))
        except UsageError as error:
            raise UsageError(f"{where}: {scrub(str(error), secrets)}") from None
        return cls(command, folder, _DEFAULTS | env, secrets, max_output)

    async def run(
        self, given: bytes | AsyncIterator[bytes], heard: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """Hand `heard` each piece of output as it comes. Raises Failed unless it exits with 0."""
        remarks = bytearray()
        try:
            async with (
                run_child(
                    self.command, env=self.env, cwd=str(self.folder), max_line=_READ
                ) as child,
                asyncio.TaskGroup() as pipes,
            ):
                assert child.stdin and child.stdout and child.stderr
                pipes.create_task(_feed(child.stdin, given))
                pipes.create_task(_keep_end(child.stderr, remarks))
                try:
                    await self._listen(child.stdout, heard)
                    status = await child.wait()
                finally:  # Closing its input, which ends a server, would tell it nothing.
                    if child.returncode is None and os.name == "posix":
                        with suppress(OSError):
                            os.killpg(child.pid, signal.SIGTERM)
        except UsageError as error:
            raise self.failure("The program could not be started", str(error)) from None
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        lines = remarks.decode(errors="replace").splitlines()
        # A line that lost its start could hold half of a secret, which scrubbing would miss.
        said = " | ".join(lines[len(remarks) >= _KEPT_REMARKS :])
        if status:
            raise self.failure(f"The program {_fate(status)}", said or "it gave no reason")
        self.remark(said)

    async def _listen(
        self, output: asyncio.StreamReader, heard: Callable[[bytes], Awaitable[None]]
    ) -> None:
        room = self.max_output
        while chunk := await output.read(_READ):
            await heard(chunk[:room])
            room -= len(chunk)
            if room < 0:
                raise Failed(f"The program wrote more than max_output ({self.max_output} bytes)")

    def failure(self, reason: str, detail: str) -> Failed:
        """The caller gets the reason. The program's own words go only to the log."""
        log_id = log_failure(reason, RuntimeError(scrub(detail, self.secrets)))
        return Failed(f"{reason} (log id {log_id})")

    def remark(self, text: str) -> None:
        if text.strip():
            log.debug("the program said: %s", scrub(text, self.secrets)[:_KEPT_REMARKS])


def _inherited() -> dict[str, str]:
    return {
        name: text
        for name, text in os.environ.items()
        if not (_DATABASE.fullmatch(name) or _DATABASE_URL.search(text))
    }


async def _feed(pipe: asyncio.StreamWriter, given: bytes | AsyncIterator[bytes]) -> None:
    with suppress(OSError, RuntimeError):  # A program need not read its input.
        if isinstance(given, bytes):
            pipe.write(given)
        else:
            async for piece in given:
                pipe.write(piece)
                await pipe.drain()
        await pipe.drain()
    pipe.close()


async def _keep_end(pipe: asyncio.StreamReader, kept: bytearray) -> None:
    while chunk := await pipe.read(_READ):
        kept += chunk
        del kept[:-_KEPT_REMARKS]


def _fate(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was ended by signal {names.get(-status, -status)}"
