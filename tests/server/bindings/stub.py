"""A scripted pipeline behind the three bindings, on real sockets."""

import asyncio
import socket
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import grpc
import httpx
import uvicorn
from starlette.applications import Starlette

from moot.client.transports.in_flight import InFlight
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards import model as c
from moot.server.bindings import grpc as grpc_binding
from moot.server.bindings import jsonrpc, rest
from moot.settings import Settings

NOW = datetime(2030, 1, 2, 3, 4, 5, 678000, tzinfo=UTC)
CARD = c.Card(
    name="stub",
    description="Answers from a script.",
    version="1",
    supported_interfaces=[
        c.Interface("http://127.0.0.1:1/rpc", c.JSONRPC, version) for version in ("1.0", "0.3")
    ],
    capabilities=c.Capabilities(True, True, extended_agent_card=True),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[c.Skill("echo", "Echo", "Repeats a text.", ["text"])],
    security_schemes={"bearer": {"httpAuthSecurityScheme": {"scheme": "bearer"}}},
    security_requirements=[{"schemes": {"bearer": {"list": ["call"]}}}],
)


def task(parts=(), state=t.TaskState.COMPLETED, task_id="task-1"):
    artifacts = [t.Artifact("result", list(parts))] if parts else []
    status = t.TaskStatus(state, timestamp=NOW)
    return t.Task(id=task_id, context_id="context-1", status=status, artifacts=artifacts)


def chunk(*parts):
    update = t.ArtifactUpdate("task-1", "context-1", t.Artifact("result", list(parts)), append=True)
    return t.Event(artifact_update=update)


def events(parts):
    done = t.StatusUpdate("task-1", "context-1", task().status)
    return [
        t.Event(task=task(state=t.TaskState.WORKING)),
        chunk(*parts),
        t.Event(status_update=done),
    ]


class StubPipeline:
    """Echoes what it is sent, unless a test sets `refusal`, `failure` or `script`."""

    def __init__(self, **limits):
        self.settings = Settings(**limits)
        self.in_flight = InFlight(self.settings)
        self.reset()

    def reset(self):
        self.refusal = self.failure = self.script = None
        self.ready = True
        self.admitted, self.invoked = [], []
        self.closed = asyncio.Event()

    @property
    def call(self):
        return self.invoked[-1][0]

    @property
    def request(self):
        return self.invoked[-1][1]

    async def identify(self, call):
        return ""

    async def admit(self, call):
        self.admitted.append(call.agent)
        if self.refusal:
            raise self.refusal

    async def invoke(self, call, operation, request):
        self.invoked.append((call, request))
        call.activated = tuple(call.extensions)
        if self.failure:
            raise self.failure
        if operation.streams:
            sent = request.message.parts if operation is op.STREAM else [t.Part(text="more")]
            return self._stream(sent, self.closed)
        return _answer(operation, request)

    async def _stream(self, parts, closed):
        try:
            frames = [t.Frame(str(n), event) for n, event in enumerate(events(parts), 1)]
            yield frames[:1]
            if self.script:
                async for batch in self.script():
                    yield batch
            yield frames[1:]
        finally:
            await asyncio.sleep(0.001)  # Clean-up that waits must get to finish.
            closed.set()


def _answer(operation, request):
    match operation:
        case op.SEND:
            return t.Event(task=task(request.message.parts))
        case op.GET_TASK | op.CANCEL:
            return task(state=t.TaskState.CANCELED, task_id=request.id)
        case op.LIST_TASKS:
            return t.TaskPage([task()], "next", 1, 2)
        case op.CREATE_PUSH:
            return request
        case op.GET_PUSH:
            return t.PushConfig("http://127.0.0.1:1/hook", request.id, request.task_id)
        case op.LIST_PUSH:
            return t.PushConfigPage([t.PushConfig("http://127.0.0.1:1/hook", "a", request.task_id)])
    return CARD if operation is op.EXTENDED_CARD else t.Empty()


def application(pipeline):
    return Starlette(
        routes=[
            route
            for prefix in ("", "/agents/{agent}")
            for binding in (jsonrpc, rest)
            for route in binding.routes(pipeline, prefix)
        ]
    )


@asynccontextmanager
async def serving(**limits):
    """Gives the pipeline, with `url`, `http` (a client) and `channel` set on it."""
    pipeline = StubPipeline(**limits)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        pipeline.port = listener.getsockname()[1]
        pipeline.url = f"http://127.0.0.1:{pipeline.port}"
        config = uvicorn.Config(application(pipeline), log_config=None, lifespan="off")
        config.load()
        web = uvicorn.Server(config)
        web.lifespan = config.lifespan_class(config)
        await web.startup([listener])
        server = grpc_binding.create_server(pipeline, lambda: pipeline.ready)
        pipeline.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        try:
            async with (
                httpx.AsyncClient(base_url=pipeline.url, timeout=30) as pipeline.http,
                grpc.aio.insecure_channel(pipeline.address) as pipeline.channel,
            ):
                yield pipeline
        finally:
            await server.stop(None)
            await web.shutdown([listener])
