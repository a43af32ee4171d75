"""Moot beside DBOS and Temporal: server CPU for a task of 10 steps, interleaved in one run.

Moot runs on its default settings. It needs `pip install -c constraints.txt -e ".[bench]"`, and
Temporal's `temporal` command on the PATH. `python -m bench.steps sqlite` runs only that case.
"""

import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import uvloop

from bench.compare import doing, read_options, run
from bench.load import Caller, Target
from tests.support.postgres import local_server, new_database
from tests.support.services import ROOT

STEPPER = Path(__file__).with_name("stepper.py")


def start(bench, *command, **options):
    process = bench.stack.enter_context(subprocess.Popen(command, cwd=ROOT, **options))
    bench.stack.callback(process.kill)
    return process


def engine(bench, *arguments, also=()):
    command = sys.executable, "-m", "bench.engines", *arguments
    process = start(bench, *command, stdout=subprocess.PIPE)
    address = json.loads(process.stdout.readline())
    return Target(f"http://{address}", address, [process.pid, *also])


def temporal_target(bench, *options):
    """A worker and a development server of its own, both of which count."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = start(
        bench,
        *("temporal", "server", "start-dev", "--headless", "--log-level=never"),
        *("--ip=127.0.0.1", f"--port={port}", f"--db-filename={bench.folder}/temporal-{port}.db"),
        *("--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"),
        "--dynamic-config-value=system.enableActivityEagerExecution=true",
        "--dynamic-config-value=system.enableEagerWorkflowStart=true",
        stdout=subprocess.DEVNULL,
    )
    health = "temporal", "operator", "cluster", "health", f"--address=127.0.0.1:{port}"
    while subprocess.run(health, capture_output=True).returncode:
        assert server.poll() is None, "Temporal's server did not start"
        time.sleep(0.2)
    return engine(bench, "temporal", f"127.0.0.1:{port}", *options, also=[server.pid])


async def moot(bench, *others, **settings):
    return Target.of(await bench.services.agent(STEPPER, **settings), *others)


async def sqlite(bench):
    """A task of 10 steps on SQLite"""
    targets = {
        "Moot": await moot(bench),
        "DBOS, SQLite in WAL mode": engine(bench, "dbos", f"sqlite:///{bench.folder}/a.db", "wal"),
        "DBOS, SQLite as it comes": engine(bench, "dbos", f"sqlite:///{bench.folder}/b.db"),
    }
    return doing(Caller.send, targets)


async def postgres(bench):
    """A task of 10 steps on PostgreSQL, the database's CPU included"""
    ours, theirs = (bench.stack.enter_context(local_server(durable=True)) for _ in range(2))
    targets = {
        "Moot": await moot(bench, ours.pid, store=(await new_database(ours.url))[1]),
        "DBOS, PostgreSQL": engine(
            bench, "dbos", (await new_database(theirs.url))[1], also=[theirs.pid]
        ),
    }
    return doing(Caller.send, targets)


async def temporal(bench):
    """A task of 10 steps on SQLite, Temporal's server and worker both counted"""
    targets = {
        "Moot": await moot(bench),
        "Temporal, activities": temporal_target(bench),
        "Temporal, local activities": temporal_target(bench, "local"),
    }
    return doing(Caller.send, targets)


CASES = {case.__name__: case for case in (sqlite, postgres, temporal)}


def main():
    options = read_options(__doc__, CASES)
    for case in options.cases or CASES.values():
        if case is temporal and not shutil.which("temporal"):
            print(f"\n{case.__doc__}\n\nNot run: `temporal` is not on the PATH")
        else:
            uvloop.run(run(case, options.rounds, options.seconds))


if __name__ == "__main__":
    main()
