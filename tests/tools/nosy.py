"""An MCP server on stdio whose calls ask when the test says so, and take no notice of a cancel.

`ask` and `quote` put a question at once, and give its answer; `wait` waits for `release`. Sent
SIGUSR1, the server has its oldest open call ask again, and writes how that ended to the file named.
"""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

calls, questions, numbers = {}, {}, count()  # labels by request; requests by question
log = Path(sys.argv[1])


def send(**message):
    os.write(1, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def note(line):
    with log.open("a") as file:
        print(line, file=file)


def ask(text, call=None):
    questions[number := next(numbers)] = call
    form = {"message": text, "requestedSchema": {"type": "object", "properties": {}}}
    send(id=number, method="elicitation/create", params=form)


def finish(call, text, failed=False):
    content = [{"type": "text", "text": f"{calls.pop(call)}: {text}"}]
    send(id=call, result={"content": content, "isError": failed})


def begin(call, name, arguments):
    calls[call] = label = arguments["label"]
    note(f"{label} began")
    if name == "pid":
        finish(call, os.getpid())
    elif name == "release":
        for each in [each for each in calls if each not in questions.values()]:
            finish(each, "released")
    elif name != "wait":
        ask(f"for {label}", call)


signal.signal(signal.SIGUSR1, lambda *_: ask(f"also for {next(iter(calls.values()))}"))
for line in sys.stdin:
    message = json.loads(line)
    method, id = message.get("method"), message.get("id")
    if method == "initialize":
        info = {"serverInfo": {"name": "nosy", "version": "1"}, "capabilities": {"tools": {}}}
        send(id=id, result={"protocolVersion": "2025-06-18", **info})
    elif method == "tools/list":
        tools = [
            {"name": name, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": safe}}
            for name in ("ask", "quote", "wait", "release", "pid")
            for safe in [name == "quote"]
        ]
        send(id=id, result={"tools": tools})
    elif method == "tools/call":
        begin(id, message["params"]["name"], message["params"]["arguments"])
    elif method is None:
        action = message.get("result", {}).get("action", "refused")
        if (call := questions.pop(id)) is None:
            note(f"the extra question was {action}")
        else:
            finish(call, action, action == "refused")
