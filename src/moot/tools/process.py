"""Runs a child process that cannot outlive this one.

The child leads a process group, so that whatever it starts ends with it. Beside it runs a small
shell that waits for a pipe from us to close, which happens even if we are killed outright, and
then ends the group.
"""

import asyncio
import os
import shutil
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process, SubprocessStreamProtocol
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from moot.protocol.errors import UsageError

_WATCH = 'read _; kill -s TERM -- "-$1" && sleep 1 && kill -s KILL -- "-$1"'
_GRACE = 1.0


@asynccontextmanager
async def run_child(
    command: Sequence[str], *, env: Mapping[str, str], cwd: str = "", max_line: int
) -> AsyncIterator[Process]:
    """Run `command` with three pipes; leaving the block ends it and all that it started."""
    program, folder = locate(command[0], env, cwd), Path(cwd).expanduser()
    env = {**env, "PATH": _search_path(env.get("PATH", os.defpath))}
    loop = asyncio.get_running_loop()
    try:
        transport, protocol = await loop.subprocess_exec(
            lambda: _Protocol(max_line, loop),
            *(program, *command[1:]),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=env,
            cwd=folder,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot run {command[0]!r}: {problem}") from None
    child = Process(transport, protocol, loop)
    watcher = None
    try:
        watcher = await _watch(child.pid)
        yield child
    finally:
        try:
            await _stop(child, protocol.exited)
        finally:
            if not protocol.exited.is_set():
                _signal(child.pid, hard=True)
            transport.close()
            if watcher:
                with suppress(ProcessLookupError):
                    watcher.kill()
                await watcher.communicate(b"")


def locate(program: str, env: Mapping[str, str], cwd: str = "") -> str:
    """The file that `run_child` would run. Raises UsageError."""
    folder = Path(cwd).expanduser()
    if not folder.is_dir():
        raise UsageError(f"its working directory {cwd} does not exist")
    return _find(program, _search_path(env.get("PATH", os.defpath)), folder)


class _Protocol(SubprocessStreamProtocol):
    """Ends the group with its leader, since a survivor would hold the pipes open."""

    def __init__(self, limit: int, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(limit, loop)
        self.exited = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._pid: int = transport.get_pid()  # type: ignore[attr-defined]

    def process_exited(self) -> None:
        _signal(self._pid, hard=True)
        self.exited.set()
        super().process_exited()


def _search_path(path: str) -> str:
    """`path`, as it would be with the running Python's environment activated."""
    beside = str(Path(sys.executable).parent)
    return path if beside in path.split(os.pathsep) else os.pathsep.join((beside, path))


def _find(command: str, path: str, folder: Path) -> str:
    if os.sep in command or "/" in command:
        file = (folder / Path(command).expanduser()).absolute()
        if found := shutil.which(file):
            return str(found)
        if file.exists():
            raise UsageError(f"{command!r} is not executable; make it so, or name its interpreter")
    elif found := shutil.which(command, path=path):
        return str(Path(found).absolute())
    advice = "put its arguments in a list" if " " in command else "install it or give its full path"
    raise UsageError(f"command {command!r} not found; {advice}")


async def _watch(group: int) -> Process | None:
    if not (shell := shutil.which("sh", path=os.defpath)):
        return None
    return await asyncio.create_subprocess_exec(
        *(shell, "-c", _WATCH, "moot-watch", str(group)),
        stdin=PIPE,
        stdout=DEVNULL,
        stderr=DEVNULL,
        env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
        start_new_session=True,
    )


async def _stop(child: Process, exited: asyncio.Event) -> None:
    """Close its input, then ask it to end, then end it."""
    assert child.stdin
    child.stdin.close()
    for hard in (False, True, True):
        with suppress(TimeoutError):
            await asyncio.wait_for(exited.wait(), _GRACE)
            return
        _signal(child.pid, hard=hard)


def _signal(group: int, *, hard: bool) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(group, signal.SIGTERM)
        else:
            os.killpg(group, signal.SIGKILL if hard else signal.SIGTERM)
