"""Times a filtered page of an agent's tasks as its store grows, and what listing costs a send.

    python bench/listing.py [--sizes 100000 1000000]

The SQLite store is filled by SQL, as if by 1,000 tasks a second. Each request has one word that all
have, and one of 1,000 others.
"""

import argparse
import asyncio
import sqlite3
import statistics
import tempfile
import time
from contextlib import aclosing, closing
from datetime import UTC, datetime
from pathlib import Path

from moot.protocol.codec import dumps
from moot.protocol.types import Event, Message, Part, Role, Task, TaskState, TaskStatus, new_id
from moot.store.connect import connect
from moot.store.listing import Listing, TaskQuery
from moot.store.request_index import PERIOD
from moot.store.tasks import Status, TaskRow, Tasks

START = 1_700_000_000
FILL = """
WITH RECURSIVE numbers (n) AS (SELECT :first UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :end)
INSERT INTO moot_tasks
    (id, agent, owner, user_name, context_id, state, parked, updated_at, seq, origin)
SELECT printf('%036d', n), 'desk', json_array('moot', 'u' || (n % 19), ''),
       'u' || (n % 19), n,
       CASE WHEN n % 50 = 0 THEN 'FAILED' WHEN n % 1000 = 1 THEN 'WORKING' ELSE 'COMPLETED' END,
       CASE WHEN n % 1000 = 1 THEN 'held' END, (:start * 1000 + n) * 1000, 1, x'7b7d'
FROM numbers
"""
REQUESTS = """
INSERT INTO moot_requests
SELECT id, agent, '', 0, json_array('order', 'w' || (id % 1000)), updated_at, updated_at / :period
FROM moot_tasks WHERE id >= printf('%036d', :first)
"""
WORDS = """
INSERT OR IGNORE INTO moot_words SELECT agent, value, period FROM moot_requests, json_each(words)
WHERE task_id >= printf('%036d', :first)
"""
QUERIES = {
    "no filter": TaskQuery(),
    "failed": TaskQuery(status="failed"),
    "held": TaskQuery(status="held"),
    "one user's failed": TaskQuery(status="failed", user="u7"),
    "failed, long ago": TaskQuery(status="failed", until=datetime.fromtimestamp(START + 9, UTC)),
    "a common word": TaskQuery(words="order"),
    "two words": TaskQuery(words="order w7"),
    "a word, failed": TaskQuery(words="order", status="failed"),
}
REQUEST = "Please refund order {} for the blue kettle that arrived broken last week"


def fill(path, first, end):
    with closing(sqlite3.connect(path)) as store, store:
        store.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -400000")
        store.execute(FILL, {"first": first, "end": end, "start": START})
        store.execute(REQUESTS, {"first": first, "period": PERIOD})
        store.execute(WORDS, {"first": first})
        store.execute("DELETE FROM moot_unindexed")


async def time_pages(folder, sizes):
    path = Path(folder, "pages.db")
    async with aclosing(await connect(f"sqlite:///{path}")) as database:
        listing = Listing(database, "desk")
        for first, size in zip([0, *sizes], sizes, strict=False):
            fill(path, first, size)
            for name, query in QUERIES.items():
                times = []
                for _ in range(21):
                    began = time.process_time()
                    found = await listing.select(query, 50)
                    assert len(await listing.rows([task_id for _, task_id in found])) == 50
                    times.append(time.process_time() - began)
                print(f"{size:>9,} {name:18} {statistics.median(times) * 1e3:6.2f} ms", flush=True)


async def time_writes(folder, *, has_listing, count=3200):
    """Return the CPU microseconds to store and end a task, 32 at once, and then to index it."""
    path = Path(folder, f"{new_id()}.db")
    async with aclosing(await connect(f"sqlite:///{path}")) as database:
        if not has_listing:
            with closing(sqlite3.connect(path)) as store:
                store.executescript(
                    "DROP INDEX moot_tasks_of_agent; DROP INDEX moot_tasks_of_user;"
                    "DROP TRIGGER moot_index_later"
                )
        tasks = Tasks(database, "desk")

        async def one(number):
            row = TaskRow(new_id(), "o", new_id(), TaskState.WORKING, 1, 1, 0, b"{}")
            message = Message(new_id(), Role.USER, [Part(text=REQUEST.format(number))])
            task = Task(id=row.id, status=TaskStatus(row.state), history=[message])
            status, body = Status(row.state, number, "w"), dumps([Event(task)])
            await tasks.create(row, new_id(), status, body, user="u")
            await tasks.append(row.id, 1, 2, Status(TaskState.COMPLETED, number, None), b"[]")

        began = time.process_time()
        for first in range(0, count, 32):
            await asyncio.gather(*map(one, range(first, first + 32)))
        stored = time.process_time()
        await Listing(database, "desk").requests.catch_up(count)
        return (stored - began) / count * 1e6, (time.process_time() - stored) / count * 1e6


async def main(sizes):
    with tempfile.TemporaryDirectory() as folder:
        for has_listing in (False, True):
            runs = [await time_writes(folder, has_listing=has_listing) for _ in range(3)]
            storing, indexing = map(statistics.median, zip(*runs, strict=True))
            print(f"listing {has_listing}: {storing:.0f} µs to store, {indexing:.0f} µs to index")
        await time_pages(folder, sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    asyncio.run(main(parser.parse_args().sizes))
