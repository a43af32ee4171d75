"""What must hold when a chaos run is over. Each check yields one line for each problem."""

import sqlite3
from collections import Counter, defaultdict
from contextlib import closing

from moot.protocol import types as t
from moot.protocol.codec import convert
from moot.protocol.lifecycle import fold
from tests.chaos.jobs import CHILD, UNDO, outcome
from tests.chaos.outside import insist
from tests.support.postgres import run_sql

_ROWS = "SELECT id, agent, 'TASK_STATE_' || state, user_name FROM moot_tasks"


def effects(jobs, marks):
    """No effect runs again once it is recorded, and each result names the recorded runs."""
    recorded, begun = {}, set()
    for _, what, *step, run in sorted((float(at), *rest) for at, *rest in map(str.split, marks)):
        step = tuple(map(int, step))
        if what != "began" and recorded.setdefault(step, run) != run:
            yield f"step {step} gave two different results"
        elif what == "began" and step in recorded:
            yield f"step {step} ran again after it was recorded"
        elif what == "began":
            begun.add(step)
    for job in jobs:
        numbers = [job.number, job.number + CHILD] if job.kind == "call" else [job.number]
        runs = [recorded.get((number, step)) for number in numbers for step in range(3)]
        if job.runs not in (None, runs):
            yield f"job {job.number}: its result names runs that were not recorded"
        if (job.kind == "undo") != ((job.number, UNDO) in begun):
            yield f"job {job.number}: its undo ran wrongly, or not at all"


def webhooks(jobs, hook):
    """An event may come twice, but never out of order."""
    events, last = defaultdict(list), Counter()
    for headers, body in hook.received:
        (payload,) = body.values()
        task_id, position = payload.get("taskId") or payload["id"], int(headers["moot-position"])
        if position > last[task_id]:
            last[task_id] = position
            events[task_id].append(convert(body, t.Event))
    for job in jobs:
        got = events[job.task_id] if job.outcome else None
        if got is not None and not (got and got[0].task and outcome(fold(got)) == job.outcome):
            yield f"job {job.number}: its webhook does not add up to the stored task"


async def listing(mesh, expected):
    """The operator's list equals the stores, which hold each task once."""
    stored = {tuple(row) for row in await run_sql(mesh.postgres.url, _ROWS)}
    with closing(sqlite3.connect(mesh.services.state / "data" / "laptop.db")) as store:
        stored.update(store.execute(_ROWS))
    listed, query = [], {"limit": 100}
    while True:
        url = f"{mesh.url}/admin/tasks"
        page = (await insist(mesh.http, "GET", url, mesh.operator, params=query)).json()
        listed += [(row["id"], row["agent"], row["state"], row["user"]) for row in page["tasks"]]
        if not page["next"]:
            break
        query["cursor"] = page["next"]
    if sorted(listed) != sorted(stored):
        odd = sorted(stored.symmetric_difference(listed))[:3]
        yield f"the list has {len(listed)} tasks and the stores {len(stored)}; see {odd}"
    if len(stored) != expected:
        yield f"the stores have {len(stored)} tasks, and not {expected}"
