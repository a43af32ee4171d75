"""The other sides of `bench.steps`: the same ten steps on DBOS and on Temporal.

Each runs behind a bare Starlette route, so it pays nothing for A2A. The message's id names the
workflow, as it identifies a task in Moot. Run as
`python -m bench.engines` with `dbos STORE_URL [wal]` or `temporal ADDRESS [local]`.
It prints where it listens.
"""

import asyncio
import json
import socket
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing

import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

# Plain workflows cost DBOS less CPU than `async` ones, and more threads than these save none.
_THREADS = 4


@asynccontextmanager
async def dbos(url, journal=""):
    from dbos import DBOS, SetWorkflowID

    if journal == "wal":
        # The file remembers this. DBOS itself leaves SQLite on its slower rollback journal.
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.step()
    def step(text):
        return text

    @DBOS.workflow()
    def ten_steps(text):
        for _ in range(10):
            text = step(text)
        return text

    def run(name, text):
        with SetWorkflowID(name):
            return ten_steps(text)

    DBOS.launch()
    with ThreadPoolExecutor(_THREADS) as pool:
        yield lambda name, text: asyncio.wrap_future(pool.submit(run, name, text))


@asynccontextmanager
async def temporal(address, local=""):
    from temporalio.client import Client
    from temporalio.worker import UnsandboxedWorkflowRunner, Worker

    from bench.temporal_workflow import TenSteps, step

    client = await Client.connect(address)
    worker = Worker(
        client,
        task_queue="bench",
        workflows=[TenSteps],
        activities=[step],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )

    def run(name, text):
        return client.execute_workflow(
            TenSteps.run,
            args=[text, bool(local)],
            id=name,
            task_queue="bench",
            request_eager_start=True,
        )

    async with worker:
        yield run


async def main(engine, *arguments):
    async def send(request):
        body = await request.json()
        message = body["params"]["message"]
        text = await run(message["messageId"], message["parts"][0]["text"])
        artifact = {"artifactId": "a", "parts": [{"text": text}]}
        task = {"id": "t", "status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": [artifact]}
        return JSONResponse({"jsonrpc": "2.0", "id": body["id"], "result": {"task": task}})

    async with {"dbos": dbos, "temporal": temporal}[engine](*arguments) as run:
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        print(json.dumps(f"127.0.0.1:{listener.getsockname()[1]}"), flush=True)
        app = Starlette(routes=[Route("/rpc", send, methods=["POST"])])
        config = uvicorn.Config(app, log_level="error", lifespan="off", timeout_keep_alive=600)
        await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
