"""Runs the `moot` command as a user would."""

import json
import os
import subprocess
import time
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile

import psutil

from tests.support.forks import spawn
from tests.support.services import ROOT


def environment(**extra):
    clean = {key: text for key, text in os.environ.items() if not key.startswith("MOOT_")}
    # With the PYTHONPATH of `Services`, one fork server suits both.
    return clean | {"MOOT_SEARCH_MODEL": "none", "PYTHONPATH": str(ROOT)} | extra


def moot(folder, *arguments, stdin="", **variables):
    with TemporaryFile() as given, TemporaryFile() as out, TemporaryFile() as errors:
        given.write(stdin.encode())
        given.seek(0)
        process = spawn(arguments, folder, environment(**variables), given, out, errors)
        try:
            code = process.wait(120)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, code, _text(out), _text(errors))


def _text(file):
    file.seek(0)
    return file.read().decode().replace("\r\n", "\n")


def refusal(done, code=2):
    """The one line that a command failed with."""
    assert (done.returncode, done.stdout) == (code, ""), done.stderr
    [line] = done.stderr.splitlines()
    return line


def until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def url_of(unheard):
    """Bind a socket without listening on it, so that its URL is sure to refuse connections."""
    unheard.bind(("127.0.0.1", 0))
    return f"http://127.0.0.1:{unheard.getsockname()[1]}"


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Running:
    """A command in the background, with all its output in one file."""

    def __init__(self, process, folder, path):
        self.process, self.folder, self._path = process, folder, path

    @property
    def output(self):
        return self._path.read_text(errors="replace")

    def wait_for(self, text, times=1):
        until(lambda: self.process.poll() is not None or self.output.count(text) >= times)
        assert self.output.count(text) >= times, self.output

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def status(self):
        rows = json.loads(moot(self.folder, "status", "-o", "json").stdout)
        return {row["name"]: row for row in rows}


@contextmanager
def background(folder, *arguments, **variables):
    path = folder / f"output-{time.monotonic_ns()}.txt"
    with path.open("wb") as file, open(os.devnull) as nothing:  # noqa: PTH123
        process = spawn(arguments, folder, environment(**variables), nothing, file, file)
    try:
        yield Running(process, folder, path)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()


@contextmanager
def up(folder, *arguments, **variables):
    with background(folder, "up", "--port", "0", *arguments, **variables) as mesh:
        mesh.wait_for("The mesh is up")
        yield mesh
