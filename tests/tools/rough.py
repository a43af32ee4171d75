"""An ill-mannered MCP server that starts in milliseconds, for tests that need many starts.

It prints a banner on stdout, lists one tool to a page, leaves a child holding its pipes, and with
`stubborn` ignores both the end of its input and SIGTERM. With `only-if FILE` it needs that file.
With `modern` it knows only the protocol version that has no handshake.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

TOOLS = ["pids", "die", "die_once", "flood", "environment", "echo", "grow"]
MODERN = {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def describe(name):
    taken = ["text", "folder"] if name == "echo" else []
    properties = {key: {"type": "string"} for key in taken}
    schema = {"type": "object", "properties": properties, "required": taken}
    hints = {"readOnlyHint": name in ("pids", "echo"), "idempotentHint": name == "die_once"}
    return {"name": name, "inputSchema": schema, "annotations": hints}


def call(name, arguments):
    if name == "die_once" and not Path(arguments["marker"]).exists():
        Path(arguments["marker"]).touch()
        name = "die"
    if name == "die":
        sys.exit(f"out of luck with {os.environ.get('API_KEY')}")
    if name == "grow":
        TOOLS.append("grown")
        send(method="notifications/tools/list_changed")
    if name == "flood":
        return {"text": "x" * 100_000}
    if name == "environment":
        return {**os.environ, "cwd": str(Path.cwd())}
    return {"pids": [os.getpid(), child.pid]} if name == "pids" else arguments


def answer(method, params):
    if method == "server/discover":
        return {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
    if method == "initialize":
        info = {"name": "rough", "version": "1"}
        return {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        page = int(params.get("cursor", 0))
        more = {"nextCursor": str(page + 1)} if page + 1 < len(TOOLS) else {}
        return {"tools": [describe(TOOLS[page])], **more}
    return {"content": [], "structuredContent": call(params["name"], params.get("arguments", {}))}


if "only-if" in sys.argv and not Path(sys.argv[-1]).exists():
    sys.exit("the database is missing")
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
with Path(os.environ.get("STARTS", os.devnull)).open("a") as starts:
    print(os.getpid(), file=starts)
child = subprocess.Popen(["sleep", "120"], stdin=subprocess.DEVNULL)
print("Welcome to the rough server!", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    if "modern" in sys.argv and request["method"] == "initialize":
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
    elif "id" in request:
        result = answer(request["method"], request.get("params", {}))
        send(id=request["id"], result=result | (MODERN if "modern" in sys.argv else {}))
if "stubborn" in sys.argv:
    time.sleep(120)
