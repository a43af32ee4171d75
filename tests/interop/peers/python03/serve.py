"""An agent on a2a-sdk 0.3, with one transport. Arguments: TRANSPORT and `streaming` or `plain`.

It streams a text back word by word; or `ask`, or `wait`. It prints {"url"} once it listens.
"""

import asyncio
import json
import socket
import sys

import grpc
import uvicorn
from a2a.grpc.a2a_pb2_grpc import add_A2AServiceServicer_to_server
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2ARESTFastAPIApplication, A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentSkill, Part, TextPart
from a2a.utils import new_task

transport, mode = sys.argv[1:]


def parts(text):
    return [Part(root=TextPart(text=text))]


class Echo(AgentExecutor):
    async def execute(self, context, event_queue):
        if context.current_task is None:
            await event_queue.enqueue_event(new_task(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        text = context.get_user_input()
        if text == "ask":
            await task.requires_input(task.new_agent_message(parts("Which one?")), final=True)
            return
        if text == "wait":
            await asyncio.Event().wait()
        for number, word in enumerate(text.split(" ")):
            await task.add_artifact(parts(f" {word}" if number else word), "a", append=number > 0)
        await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


async def main():
    listener, rpc = socket.create_server(("127.0.0.1", 0)), grpc.aio.server()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    address = f"127.0.0.1:{rpc.add_insecure_port('127.0.0.1:0')}"
    card = AgentCard(
        name=f"Old {transport} {mode}",
        description="Says it back.",
        version="1",
        url=address if transport == "GRPC" else f"{url}/",
        preferred_transport=transport,
        capabilities=AgentCapabilities(streaming=mode == "streaming"),
        default_input_modes=["text"],
        default_output_modes=["text"],
        skills=[AgentSkill(id="echo", name="Echo", description="Echo.", tags=["echo"])],
    )
    handler = DefaultRequestHandler(Echo(), InMemoryTaskStore())
    add_A2AServiceServicer_to_server(GrpcHandler(card, handler), rpc)
    await rpc.start()
    kind = A2ARESTFastAPIApplication if transport == "HTTP+JSON" else A2AStarletteApplication
    config = uvicorn.Config(kind(card, handler).build(), log_level="error")
    print(json.dumps({"url": url}), flush=True)
    await uvicorn.Server(config).serve([listener])


asyncio.run(main())
