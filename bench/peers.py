"""The other sides of the comparison: the same agent on a2a-sdk, and servers that do no work.

The SDK gets its best settings: uvloop, httptools, tracing off, no store copying, SQLite in WAL.
Run as `python -m bench.peers floor|default|legacy [STORE_URL]`; it prints where it listens.
"""

import asyncio
import json
import logging
import os
import socket
import sys

import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

GRPC_OPTIONS = [("grpc.enable_channelz", 0)]


def executor():
    from a2a.helpers.proto_helpers import new_task_from_user_message
    from a2a.server.agent_execution import AgentExecutor
    from a2a.server.tasks import TaskUpdater
    from a2a.types import Part

    class Echo(AgentExecutor):
        async def execute(self, context, event_queue):
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
            task = TaskUpdater(event_queue, context.task_id, context.context_id)
            await task.start_work()
            text = context.get_user_input()
            verb, *numbers = text.split()
            if verb != "chunks":
                await task.add_artifact([Part(text=text)], "result")
            else:
                pause = float(numbers[1])
                for number in range(int(numbers[0])):
                    await task.add_artifact([Part(text=f"{number} ")], "result", append=number > 0)
                    if pause:
                        await asyncio.sleep(pause)
            await task.complete()

        async def cancel(self, context, event_queue):
            await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    return Echo()


async def task_store(url):
    from a2a.server.tasks import DatabaseTaskStore, InMemoryTaskStore
    from sqlalchemy import text
    from sqlalchemy.ext.asyncio import create_async_engine

    if not url:
        return InMemoryTaskStore(use_copying=False)
    if url.startswith("sqlite"):
        engine = create_async_engine(
            url.replace(":", "+aiosqlite:", 1), connect_args={"timeout": 60}
        )
        async with engine.connect() as connection:
            await connection.execute(text("PRAGMA journal_mode = WAL"))
    else:
        engine = create_async_engine(url.replace(":", "+asyncpg:", 1), pool_size=32)
    store = DatabaseTaskStore(engine)
    await store.initialize()
    return store


async def sdk(kind, store_url=""):
    os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"
    logging.disable(logging.WARNING)  # Its card is never served, so it may be incomplete.
    import grpc
    from a2a import types
    from a2a.server import request_handlers, routes
    from a2a.types import a2a_pb2_grpc

    card = types.AgentCard(name="echo", capabilities=types.AgentCapabilities(streaming=True))
    make = getattr(request_handlers, f"{kind.title()}RequestHandler")
    handler = make(executor(), await task_store(store_url), card)
    rpc = grpc.aio.server(options=GRPC_OPTIONS)
    a2a_pb2_grpc.add_A2AServiceServicer_to_server(request_handlers.GrpcHandler(handler), rpc)
    port = rpc.add_insecure_port("127.0.0.1:0")
    await rpc.start()
    return routes.create_jsonrpc_routes(handler, "/rpc"), rpc, port


async def bare_route(request):
    body = await request.json()
    artifact = {"artifactId": "a", "parts": body["params"]["message"]["parts"]}
    task = {"id": "t", "status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": [artifact]}
    return JSONResponse({"jsonrpc": "2.0", "id": body["id"], "result": {"task": task}})


async def floor():
    import grpc
    from a2a import types

    async def bare_method(request, context):
        status = types.TaskStatus(state=types.TaskState.TASK_STATE_COMPLETED)
        artifact = types.Artifact(artifact_id="a", parts=request.message.parts)
        return types.SendMessageResponse(
            task=types.Task(id="t", status=status, artifacts=[artifact])
        )

    send = grpc.unary_unary_rpc_method_handler(
        bare_method,
        types.SendMessageRequest.FromString,
        types.SendMessageResponse.SerializeToString,
    )
    service = grpc.method_handlers_generic_handler("lf.a2a.v1.A2AService", {"SendMessage": send})
    rpc = grpc.aio.server(handlers=[service], options=GRPC_OPTIONS)
    port = rpc.add_insecure_port("127.0.0.1:0")
    await rpc.start()
    return [Route("/rpc", bare_route, methods=["POST"])], rpc, port


async def main(kind, *store):
    routes, _rpc, grpc_port = await (floor() if kind == "floor" else sdk(kind, *store))
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    where = {
        "url": f"http://127.0.0.1:{listener.getsockname()[1]}",
        "grpc": f"127.0.0.1:{grpc_port}",
    }
    print(json.dumps(where), flush=True)
    config = uvicorn.Config(
        Starlette(routes=routes),
        log_level="error",
        lifespan="off",
        backlog=4096,
        timeout_keep_alive=600,
    )
    await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
