"""Drives tasks through two replicas and a gateway on PostgreSQL while things go wrong.

Processes are killed, stopped and frozen, PostgreSQL is crashed, and connections are cut. One
handler takes its process down, and another blocks its event loop for longer than a lease. Then it
checks that every acknowledged task ended with its exact result, that no recorded step ran again,
and that every stream and webhook was complete. The seed fixes the order of faults.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import aclosing, redirect_stdout, suppress
from dataclasses import dataclass, field
from io import StringIO
from itertools import chain
from pathlib import Path
from urllib.parse import urlsplit

from moot.client.cards import fetch_card
from moot.client.credentials import bearer
from moot.client.remote import Remote
from moot.client.transports.pool import open_http
from moot.mesh.peers import at
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.reader import read_card
from moot.protocol.codec import convert
from moot.protocol.errors import A2AError
from moot.protocol.lifecycle import ENDED, fold
from moot.settings import Settings
from tests.chaos.faults import Cutter, Faults
from tests.support.postgres import local_server
from tests.support.services import Services
from tests.support.waiting import eventually
from tests.support.webhook import receiver

WORKER = Path(__file__).with_name("worker.py")


@dataclass
class Job:
    number: int
    events: list = field(default_factory=list)
    error: str = ""
    stored: t.Task | None = None

    @property
    def asks(self):
        return self.number % 5 == 0

    @property
    def has_webhook(self):
        return self.number % 4 == 0


async def perform(remote, job, hook):
    data = t.Part(data={"job": job.number, "asks": job.asks})
    push = t.PushConfig(hook.url) if job.has_webhook else None
    request = t.SendRequest(
        t.Message(t.new_id(), t.Role.USER, [data], metadata={"skill": "work"}),
        t.SendConfiguration([], push),
    )
    try:
        for _ in range(1 + job.asks):
            async for frames in remote.stream(op.STREAM, request):
                job.events += [event for _, event in frames]
            task_id = job.events[0].task.id
            request = t.SendRequest(
                t.Message(t.new_id(), t.Role.USER, [t.Part(text="yes")], "", task_id)
            )
    except A2AError as error:
        job.error = f"{type(error).__name__}: {error}"


def check(jobs, marks, hook):
    """Everything that is wrong, one line each."""
    problems, recorded = [], {}
    for _, what, *step, run in sorted(
        (float(when), *rest) for when, *rest in map(str.split, marks)
    ):
        step = tuple(map(int, step))
        if what == "recorded" and recorded.setdefault(step, run) != run:
            problems.append(f"step {step} gave two different results")
        elif what == "began" and step in recorded:
            problems.append(f"step {step} ran again after it was recorded")
    for job in jobs:
        problems += [f"job {job.number}: {problem}" for problem in _check_job(job, recorded, hook)]
    return problems


def _check_job(job, recorded, hook):
    if job.error:
        yield f"its stream failed with {job.error}"
    task = job.stored
    if task is None or task.status.state is not t.TaskState.COMPLETED:
        yield f"it did not complete: {task and task.status}"
        return
    text = "yes;" * job.asks + "".join(f"{job.number}.{number}," for number in range(20))
    runs = {"runs": [recorded.get((job.number, step)) for step in range(3)]}
    if [artifact.text or artifact.parts[0].data for artifact in task.artifacts] != [text, runs]:
        yield f"its result is wrong: {[artifact.text for artifact in task.artifacts]}"
    views = {"stream": job.events}
    if job.has_webhook:
        views["webhook"] = _delivered(hook)[task.id]
    for name, events in views.items():
        seen = fold(events) if events and events[0].task else None
        if seen is None or (seen.status, seen.artifacts) != (task.status, task.artifacts):
            yield f"its {name} does not add up to the stored task"


def _delivered(hook):
    """Each task's events as they arrived. One may come twice, but never out of order."""
    events, last = defaultdict(list), Counter()
    for headers, body in hook.received:
        (payload,) = body.values()
        task_id, position = payload.get("taskId") or payload["id"], int(headers["moot-position"])
        if position > last[task_id]:
            last[task_id] = position
            events[task_id].append(convert(body, t.Event))
    return events


async def misbehave(remote, skill):
    """Return what is wrong with the way that a task of one of the two bad skills ended."""
    message = t.Message(t.new_id(), t.Role.USER, [t.Part(text="go")], metadata={"skill": skill})
    immediately = t.SendConfiguration(return_immediately=True)
    task = (await remote.call(op.SEND, t.SendRequest(message, immediately))).task
    while task.status.state not in ENDED:
        await asyncio.sleep(0.5)
        task = await remote.call(op.GET_TASK, t.GetTaskRequest(task.id))
    expected = t.TaskState.FAILED if skill == "crash" else t.TaskState.COMPLETED
    return [] if task.status.state is expected else [f"the {skill} task ended as {task.status}"]


async def drive(folder, postgres, tasks, seed, fencing=True, at_once=40, bad=(), **settings):
    """Return the problems that were found, and how often each fault was made."""
    jobs, marks = [Job(number) for number in range(tasks)], folder / "marks"
    shared = {**settings, "store": postgres.url}
    lease = Settings(**settings).lease
    own = {
        "CHAOS_BLOCK": 1.5 * lease,
        "webhook_allow": "127.0.0.1",
        "CHAOS_MARKS": marks,
        "CHAOS_NO_FENCING": "1" * (not fencing),
    }
    patient = Settings(reconnect_timeout=120, total_timeout=600)
    with Services(folder) as services:
        gateway = await services.gateway("--auth", **shared)
        replicas = [await services.agent(WORKER, join=gateway, **shared, **own) for _ in range(2)]
        async with receiver() as hook, open_http(patient) as http, aclosing(Cutter()) as cutter:
            token = bearer(services.token("chaos"))
            fetched = await fetch_card(
                http, f"{gateway.url}/agents/worker", settings=patient, credentials=token
            )
            through = await cutter.start(urlsplit(gateway.url).port)
            card = at(read_card(fetched.document)[0], f"{through}/agents/worker")
            remote = Remote(card, http, patient, credentials=token)
            faults = Faults(random.Random(seed), gateway, replicas, postgres, cutter, hook, lease)
            waiting = iter(jobs)

            async def caller():
                for job in waiting:
                    await perform(remote, job, hook)

            work = asyncio.gather(
                asyncio.gather(*(misbehave(remote, skill) for skill in bad)),
                *(caller() for _ in range(at_once)),
            )
            await faults.during(work)
            for job in jobs:
                if job.events:
                    job.stored = await remote.call(
                        op.GET_TASK, t.GetTaskRequest(job.events[0].task.id)
                    )
            await _until_quiet(hook, sum(job.has_webhook for job in jobs))
    problems = check(jobs, marks.read_text().splitlines(), hook)
    return [*chain(*work.result()[0]), *problems], faults.made


async def _until_quiet(hook, expected):
    def all_ended():
        updates = (body.get("statusUpdate", {}) for body in hook.bodies)
        ended = {
            u["taskId"] for u in updates if u and u["status"]["state"] == t.TaskState.COMPLETED
        }
        return len(ended) >= expected

    with suppress(AssertionError):  # `check` says which are missing.
        await eventually(all_ended)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-fencing", action="store_true", help="show that the checks can fail")
    options, began = parser.parse_args(), time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server(durable=True) as postgres,
        redirect_stdout(StringIO()),
    ):
        run = drive(
            Path(folder),
            postgres,
            options.tasks,
            options.seed,
            not options.no_fencing,
            bad=("crash", "block"),
        )
        problems, faults = asyncio.run(asyncio.wait_for(run, 900))
    print(*problems[:20], sep="\n")
    print(f"{options.tasks} tasks in {time.monotonic() - began:.0f} s; faults: {dict(faults)}")
    print(f"{len(problems)} problems")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
