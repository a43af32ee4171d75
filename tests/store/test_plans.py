"""A page costs PostgreSQL the same, however many tasks there are."""

from contextlib import aclosing

import asyncpg

from moot.protocol.types import ListTasksRequest
from moot.store.connect import connect
from moot.store.paging import page_arguments

FILL = """
INSERT INTO moot_tasks (id, agent, owner, context_id, state, updated_at, seq, origin)
SELECT n, 'a', 'ann', n, 'COMPLETED', n, 1, '' FROM generate_series(1, 3000) AS n;
ANALYZE moot_tasks
"""


async def test_a_page_of_a_callers_tasks_reads_no_more_than_it_gives(postgres):
    values = {"agent": "a", "owner": "ann", **page_arguments(ListTasksRequest(page_size=50))}
    async with aclosing(await connect(postgres)) as database:
        text, names = database.statements["list_tasks"]
    connection = await asyncpg.connect(postgres)
    try:
        await connection.execute(FILL)
        plan = await connection.fetch(f"EXPLAIN ANALYZE {text}", *(values[each] for each in names))
    finally:
        await connection.close()
    scans = [line for (line,) in plan if " on moot_tasks" in line]
    assert sum(int(line.rpartition("rows=")[2].split()[0].split(".")[0]) for line in scans) == 51
