"""Calls an agent with a2a-sdk 0.3 and prints what it saw. Arguments: URL TOKEN TRANSPORT TEXT."""

import asyncio
import json
import sys

import grpc
import httpx
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory, create_text_message_object
from a2a.types import TaskIdParams, TaskQueryParams

url, token, transport, text = sys.argv[1:]


class _Bearer:
    async def intercept_unary_unary(self, proceed, details, request):
        metadata = grpc.aio.Metadata(
            *(details.metadata or ()), ("authorization", f"Bearer {token}")
        )
        return await proceed(details._replace(metadata=metadata), request)

    intercept_unary_stream = intercept_unary_unary


class Unary(_Bearer, grpc.aio.UnaryUnaryClientInterceptor):
    pass


class Streaming(_Bearer, grpc.aio.UnaryStreamClientInterceptor):
    pass


def channel(address):
    target = address.removeprefix("grpc://")
    return grpc.aio.insecure_channel(target, interceptors=[Unary(), Streaming()])


def result(task):
    return "".join(part.root.text for each in task.artifacts or () for part in each.parts)


async def send(client, words, task=None):
    message = create_text_message_object(content=words)
    if task:
        message.task_id, message.context_id = task.id, task.context_id
    seen = [task async for task, _ in client.send_message(message)]
    return seen[-1], len(seen)


async def main():
    headers = {"authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(headers=headers, timeout=60) as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        plain, streaming = (
            ClientFactory(
                ClientConfig(
                    streaming=streams,
                    httpx_client=http,
                    grpc_channel_factory=channel,
                    supported_transports=[transport],
                )
            ).create(card)
            for streams in (False, True)
        )
        sent, _ = await send(plain, text)
        streamed, events = await send(streaming, text)
        asked, _ = await send(streaming, "ask")
        question = asked.status.message.parts[0].root.text
        answered, _ = await send(plain, "this one", asked)
        waiting, _ = await send(plain, "ask")
        canceled = await plain.cancel_task(TaskIdParams(id=waiting.id))
        seen = {
            "sent": result(sent),
            "stored": result(await plain.get_task(TaskQueryParams(id=sent.id))),
            "streamed": result(streamed),
            "events": events,
            "question": question,
            "answered": result(answered),
            "canceled": canceled.status.state.value == "canceled",
        }
        print(json.dumps(seen))


asyncio.run(main())
