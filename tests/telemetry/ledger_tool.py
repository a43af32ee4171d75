"""An MCP server that starts at once. Its tool `look_up` gives the `_meta` it was called with."""

import json
import sys

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("look_up", "jam")]


def answer(method, params):
    if method == "initialize":
        info = {"name": "ledger", "version": "1"}
        return {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        return {"tools": TOOLS}
    if params.get("name") == "jam":
        return {"content": [{"type": "text", "text": "the drawer is stuck"}], "isError": True}
    return {"content": [], "structuredContent": params.get("_meta", {})}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        if request["method"] == "server/discover":
            reply = {"error": {"code": -32601, "message": "Method not found"}}
        else:
            reply = {"result": answer(request["method"], request.get("params", {}))}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
