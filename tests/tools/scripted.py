"""An MCP server whose tool `say` replies with the very bytes that it is given, in Latin-1.

Run as a program, it speaks on stdio. `<ID>` in the bytes stands for the request's id.
"""

import json
import sys

MODERN = {"resultType": "complete", "cacheScope": "private"}


class Script:
    def __init__(self):
        self.pages = {None: {"tools": [tool("say")]}}
        self.ttl = 0
        self.listings = 0

    def reply(self, request):
        method, params = request["method"], request.get("params", {})
        if method == "tools/call":
            return params["arguments"]["raw"].replace("<ID>", str(request["id"])).encode("latin-1")
        result = {"capabilities": {"tools": {"listChanged": True}}}
        if method == "initialize":
            result |= {"protocolVersion": "2025-06-18", "serverInfo": {"name": "s", "version": "1"}}
        elif method == "tools/list":
            self.listings += 1
            result = self.pages.get(params.get("cursor"), self.pages[None])
        else:
            result["supportedVersions"] = ["2026-07-28"]
        if "io.modelcontextprotocol/protocolVersion" in params.get("_meta", {}):
            result = {**result, **MODERN, "ttlMs": self.ttl}
        return json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode()


def tool(name, **keys):
    return {"name": name, "inputSchema": {"type": "object"}, **keys}


if __name__ == "__main__":
    script = Script()
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            sys.stdout.buffer.write(script.reply(request) + b"\n")
            sys.stdout.flush()
