"""An agent on the official a2a-sdk, with a signed card: the peer that Moot is tested against.

Use `with sdk_agent(...) as agent`, or run `python -m tests.support.sdk_agent --help`. The process
prints one line of JSON, {"url", "grpc", "jwks"}, once it listens, and stops when stdin closes.

What it does depends on the message's text:

    message ...        answers with a bare Message, "echo: ..."
    status ...         completes with the rest as its status message, and no artifact
    chunks N [PAUSE]   streams "0 ", "1 ", ... as one artifact, PAUSE seconds apart
    ask                asks "Which one?", then treats the answer like any other message
    fail               fails with "It broke"
    hang               works until it is canceled
    anything else      completes with one artifact that holds the message's own parts
"""

import argparse
import asyncio
import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

BINDINGS = ("JSONRPC", "HTTP+JSON", "GRPC")
VERSIONS = ("1.0", "0.3")


@contextmanager
def sdk_agent(*, bindings=BINDINGS, versions=VERSIONS, streaming=True, name="sdk-echo", token=""):
    """Run the agent as a process. Yields its `url`, `grpc` address, `jwks` and `process`."""
    command = [sys.executable, "-m", "tests.support.sdk_agent", "--name", name]
    command += [f"--token={token}", "--bindings", *bindings, "--versions", *versions]
    command += [] if streaming else ["--no-streaming"]
    root, pipe = Path(__file__).parents[2], subprocess.PIPE
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe) as process:
        try:
            line = process.stdout.readline()
            assert line, "the a2a-sdk agent did not start"
            yield SimpleNamespace(**json.loads(line), process=process)
        finally:
            process.kill()


# The SDK is slow to import, so only the agent's own process does.


def make_executor():
    from a2a.helpers.proto_helpers import new_task_from_user_message, new_text_message
    from a2a.server.agent_execution import AgentExecutor
    from a2a.server.tasks import TaskUpdater
    from a2a.types import Part

    class Executor(AgentExecutor):
        async def execute(self, context, event_queue):
            verb, _, rest = context.get_user_input().partition(" ")
            if verb == "message":
                await event_queue.enqueue_event(new_text_message(f"echo: {rest}"))
                return
            if context.current_task is None:
                await event_queue.enqueue_event(new_task_from_user_message(context.message))
            task = TaskUpdater(event_queue, context.task_id, context.context_id)
            await task.start_work()
            if verb == "ask":
                await task.requires_input(task.new_agent_message([Part(text="Which one?")]))
            elif verb == "fail":
                await task.failed(task.new_agent_message([Part(text="It broke")]))
            elif verb == "status":
                await task.complete(task.new_agent_message([Part(text=rest)]))
            elif verb == "hang":
                await asyncio.Event().wait()
            elif verb == "chunks":
                count, _, pause = rest.partition(" ")
                for number in range(int(count)):
                    await task.add_artifact([Part(text=f"{number} ")], "result", append=number > 0)
                    await asyncio.sleep(float(pause or 0))
                await task.complete()
            else:
                await task.add_artifact(list(context.message.parts), "result")
                await task.complete()

        async def cancel(self, context, event_queue):
            await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    return Executor()


def make_card(options, url, grpc_address):
    """The signed card, and the key set that verifies it."""
    from a2a import types
    from a2a.utils.signing import create_agent_card_signer
    from cryptography.hazmat.primitives.asymmetric import ec
    from jwt.algorithms import ECAlgorithm

    urls = {"JSONRPC": f"{url}/rpc", "HTTP+JSON": f"{url}/rest", "GRPC": grpc_address}
    card = types.AgentCard(
        name=options.name,
        description="Echoes what it is sent.",
        version="1.0.0",
        supported_interfaces=[
            types.AgentInterface(url=urls[binding], protocol_binding=binding, protocol_version=each)
            for each in options.versions
            for binding in options.bindings
        ],
        capabilities=types.AgentCapabilities(streaming=options.streaming, push_notifications=True),
        default_input_modes=["text/plain", "application/json"],
        default_output_modes=["text/plain", "application/json"],
        skills=[types.AgentSkill(id="echo", name="Echo", description="Echo.", tags=["echo"])],
    )
    if options.token:
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes["bearer"].list.append("call")
    key = ec.generate_private_key(ec.SECP256R1())
    header = {"alg": "ES256", "kid": "sdk-key", "typ": "JOSE"}
    jwk = {**ECAlgorithm.to_jwk(key.public_key(), as_dict=True), "kid": "sdk-key", "alg": "ES256"}
    return create_agent_card_signer(key, header)(card), {"keys": [jwk]}


def make_app(options, card, handler):
    from a2a.server import routes
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse

    old = "0.3" in options.versions
    table = routes.create_agent_card_routes(card)
    if "JSONRPC" in options.bindings:
        table += routes.create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=old)
    if "HTTP+JSON" in options.bindings:
        table += routes.create_rest_routes(handler, enable_v0_3_compat=old, path_prefix="/rest")
    app = Starlette(routes=table)

    async def guarded(scope, receive, send):
        allowed = (b"authorization", f"Bearer {options.token}".encode()) in scope["headers"]
        await (app if allowed else PlainTextResponse("Unauthorized", 401))(scope, receive, send)

    return guarded if options.token else app


def make_grpc_server(token):
    import grpc

    async def refuse(_request, context):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Unauthorized")

    class Guard(grpc.aio.ServerInterceptor):
        async def intercept_service(self, continuation, handler_call_details):
            metadata = dict(handler_call_details.invocation_metadata)
            if metadata.get("authorization") == f"Bearer {token}":
                return await continuation(handler_call_details)
            return grpc.unary_unary_rpc_method_handler(refuse)

    return grpc.aio.server(interceptors=[Guard()] if token else [])


def add_grpc_services(options, server, handler):
    from a2a.compat.v0_3 import a2a_v0_3_pb2_grpc
    from a2a.compat.v0_3.grpc_handler import CompatGrpcHandler
    from a2a.server.request_handlers import GrpcHandler
    from a2a.types import a2a_pb2_grpc

    if "1.0" in options.versions:
        a2a_pb2_grpc.add_A2AServiceServicer_to_server(GrpcHandler(handler), server)
    if "0.3" in options.versions:
        a2a_v0_3_pb2_grpc.add_A2AServiceServicer_to_server(CompatGrpcHandler(handler), server)


async def serve(options):
    import uvicorn
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore

    listener = socket.create_server(("127.0.0.1", options.port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    grpc_server = make_grpc_server(options.token)
    grpc_address = f"127.0.0.1:{grpc_server.add_insecure_port('127.0.0.1:0')}"
    card, jwks = make_card(options, url, grpc_address)
    # Push configs are stored, but with no sender nothing is ever posted to them.
    pushes = InMemoryPushNotificationConfigStore()
    handler = DefaultRequestHandler(
        make_executor(), InMemoryTaskStore(), card, push_config_store=pushes
    )
    if "GRPC" in options.bindings:
        add_grpc_services(options, grpc_server, handler)
    await grpc_server.start()
    app = make_app(options, card, handler)
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=1)
    )

    def stop_at_end_of_input():
        server.should_exit = not sys.stdin.buffer.read1()

    asyncio.get_running_loop().add_reader(sys.stdin, stop_at_end_of_input)
    print(json.dumps({"url": url, "grpc": grpc_address, "jwks": jwks}), flush=True)
    await server.serve([listener])
    await grpc_server.stop(None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="An echo agent on the official a2a-sdk.")
    parser.add_argument("--bindings", nargs="+", choices=BINDINGS, default=BINDINGS)
    parser.add_argument("--versions", nargs="+", choices=VERSIONS, default=VERSIONS)
    parser.add_argument("--no-streaming", dest="streaming", action="store_false")
    parser.add_argument("--name", default="sdk-echo")
    parser.add_argument("--token", default="", help="require this bearer token, for the card too")
    parser.add_argument("--port", type=int, default=0)
    asyncio.run(serve(parser.parse_args()))
