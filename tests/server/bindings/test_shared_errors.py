import asyncio

from moot.protocol.errors import Unavailable
from moot.server.bindings.http import free_frames
from moot.store.database import retry_unavailable


async def test_answering_with_a_commits_error_leaves_its_other_writers_running():
    commit, attempts = asyncio.get_running_loop().create_future(), []

    async def write():
        attempts.append(None)
        return await commit if len(attempts) == 1 else "stored"

    journal = asyncio.create_task(retry_unavailable(write))
    commit.set_exception(error := Unavailable("The store is down"))
    await asyncio.sleep(0)  # The journal has the error, and waits to try again.
    free_frames(error)
    assert await asyncio.wait_for(journal, 10) == "stored"
