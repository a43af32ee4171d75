"""Log lines carry their task and trace, and a caller's text stays text."""

import io
import json
import logging
import os
import pty
import subprocess
import sys

import pytest

from moot import Agent, Context
from moot.telemetry import log, trace_headers
from moot.telemetry.logs import JsonLines, Readable
from moot.testing import serve

HOSTILE = "a\x1b[2J\x9b1m\r\n12:00:00 error   forged\u2028b\u202ec\x85d"


@pytest.fixture(scope="module")
async def logged():
    """What each formatter wrote while a handler logged and raised its caller's text."""
    agent = Agent("parrot", "Repeats.")

    @agent.skill
    async def repeat(ctx: Context):
        log.warning("heard %s \udc80", ctx.text)
        await ctx.artifact(trace_headers()["traceparent"][3:35])
        raise ValueError(ctx.text)

    handlers = [logging.StreamHandler(io.StringIO()) for _ in range(2)]
    for handler, formatter in zip(handlers, [JsonLines(), Readable(colour=False)], strict=True):
        handler.setFormatter(formatter)
        log.addHandler(handler)
    log.propagate = False  # pytest's workers could not report the lone surrogate.
    try:
        async with serve(agent) as client:
            task = await client.get((await client.send(HOSTILE)).task_id)
    finally:
        log.propagate = True
        for handler in handlers:
            log.removeHandler(handler)
    return task.id, task.artifacts[0].parts[0].text, *(h.stream.getvalue() for h in handlers)


def test_json_lines(logged):
    task_id, trace_id, text, _ = logged
    assert all(line.isprintable() for line in text.split("\n"))
    heard, failure = map(json.loads, text.splitlines())
    assert heard["message"] == f"heard {HOSTILE} ?"
    assert failure["error"].endswith(HOSTILE)
    assert {(each["task"], each["trace"]) for each in (heard, failure)} == {(task_id, trace_id)}


def test_readable_lines(logged):
    task_id, trace_id, _, text = logged
    assert all(line.isprintable() for line in text.split("\n"))
    heard, failure = [line for line in text.splitlines() if not line.startswith("    | ")]
    assert r"warning heard a\x1b[2J\x9b1m\r" in heard
    assert failure.endswith(f"task={task_id}  trace={trace_id}")


def test_a_terminal_gets_the_readable_form_and_a_pipe_json():
    script = "from moot.telemetry import *; set_up_logging('info'); log.warning('x' * 10**6)"
    command, plain = [sys.executable, "-c", script], {**os.environ, "NO_COLOR": "1"}
    piped = subprocess.run(command, capture_output=True).stderr
    assert json.loads(piped)["level"] == "warning" and len(piped) < 5000
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stderr=theirs, env=plain), os.fdopen(ours, "rb") as terminal:
        os.close(theirs)
        assert terminal.readline()[8:20] == b" warning xxx"
