"""A loopback HTTP server that plays a script, down to the bytes: for agents that behave oddly.

A step is `async def step(peer)`. Each request takes the next one, and the last one repeats.
"""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace


@dataclass
class Peer:
    """One request, and the connection that it came on."""

    verb: str
    path: str
    headers: dict
    body: dict | None
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @property
    def method(self):
        return self.body["method"]

    def begin(self, status=200, headers=None):
        fields = {"transfer-encoding": "chunked", "connection": "close", **(headers or {})}
        lines = [f"HTTP/1.1 {status} Scripted", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
        self.writer.write("\r\n".join(lines).encode())

    async def write(self, chunk):
        """An empty chunk ends the response in good order. Without one, it is cut."""
        self.writer.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        await self.writer.drain()

    async def until_closed(self):
        await self.reader.read()


@asynccontextmanager
async def scripted(*steps, tls=None):
    """Yields the server's `url`, and the `requests` that it has had."""
    requests, handlers = [], []

    async def handle(reader, writer):
        handlers.append(asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            requests.append(peer := await _read(reader, writer))
            await steps[min(len(requests), len(steps)) - 1](peer)
        writer.close()

    server = await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls)
    url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield SimpleNamespace(url=url, requests=requests)
    finally:
        server.close()
        for handler in handlers:
            handler.cancel()
        await asyncio.gather(*handlers)


async def _read(reader, writer):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
    raw = await reader.readexactly(int(headers.get("content-length", 0)))
    return Peer(*first.split()[:2], headers, json.loads(raw) if raw else None, reader, writer)


@contextmanager
def dead_port():
    """A loopback port that refuses connections, and that no one else can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def respond(body=b"", status=200, **headers):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()

    async def step(peer):
        peer.begin(status, {name.replace("_", "-"): value for name, value in headers.items()})
        if raw:
            await peer.write(raw)
        if status != 304:
            await peer.write(b"")

    return step


def result(value):
    return respond({"jsonrpc": "2.0", "id": 1, "result": value})


def error(code, message="refused"):
    return {"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message}}


def sse(event, position=""):
    document = event if "jsonrpc" in event else {"jsonrpc": "2.0", "id": 1, "result": event}
    head = f"id: {position}\n" if position else ""
    return f"{head}data: {json.dumps(document, ensure_ascii=False)}\n\n".encode()


def stream(*events, then="end"):
    """Send events (or bytes, or pause for a number of seconds); then "end", "cut" or "hang"."""

    async def step(peer):
        peer.begin(200, {"content-type": "text/event-stream"})
        for event in events:
            if isinstance(event, float):
                await asyncio.sleep(event)
            else:
                await peer.write(event if isinstance(event, bytes) else sse(event))
        if then == "end":
            await peer.write(b"")
        elif then == "hang":
            await peer.until_closed()

    return step


async def hang_up(peer):
    pass


async def silence(peer):
    await peer.until_closed()


def card(url, *, binding="JSONRPC", version="1.0", tenant="", streaming=True, extensions=()):
    interface = {"url": url, "protocolBinding": binding, "protocolVersion": version}
    return {
        "name": "scripted",
        "description": "Plays a script.",
        "version": "1",
        "supportedInterfaces": [interface | {"tenant": tenant}],
        "capabilities": {"streaming": streaming, "extensions": [{"uri": u} for u in extensions]},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "play", "name": "Play", "description": "Play.", "tags": ["test"]}],
    }


def task(state, *texts, **more):
    """Task `t1`, with `texts` as the parts of its one artifact."""
    artifacts = [{"artifactId": "a", "parts": [{"text": text} for text in texts]}] if texts else []
    status = {"state": f"TASK_STATE_{state}"}
    return {"id": "t1", "contextId": "c1", "status": status, "artifacts": artifacts, **more}


def snapshot(state, *texts, **more):
    return {"task": task(state, *texts, **more)}


def status(state):
    return {"statusUpdate": {"taskId": "t1", "contextId": "c1", "status": task(state)["status"]}}


def chunk(text, append=True):
    artifact = {"artifactId": "a", "parts": [{"text": text}]}
    update = {"taskId": "t1", "contextId": "c1", "artifact": artifact, "append": append}
    return {"artifactUpdate": update}


def said(text):
    return {"messageId": f"m-{text}", "role": "ROLE_AGENT", "parts": [{"text": text}]}
