"""An MCP server and an a2a-sdk agent that take an issuer's access tokens, and a consenting user."""

import asyncio
import socket
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import httpx
import jwt
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.requests import Request
from starlette.responses import JSONResponse

from moot import Reply, TaskState
from tests.support import sdk_agent
from tests.support.waiting import eventually

METADATA = "/.well-known/oauth-protected-resource"
SESSION = "the-secret-of-one-tab"
_claims = ContextVar("claims", default=None)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self):
        yield


@asynccontextmanager
async def _protected(issuer, make_app, path="", is_open=lambda request, body: False):
    """Serve an app behind a check of the token. Tokens that are put in `refused` get a 401."""
    listener = socket.create_server(("127.0.0.1", 0))
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    it = SimpleNamespace(url=origin + path, tokens=[], refused=set(), sessions={}, calls=[])
    async with httpx.AsyncClient() as http:
        keys = jwt.PyJWKSet.from_dict((await http.get(issuer.metadata["jwks_uri"])).json())
    app = make_app(it)

    def challenge(status, extra=""):
        header = f'Bearer resource_metadata="{origin}{METADATA}"{extra}'
        return JSONResponse({}, status, {"www-authenticate": header})

    def check(request, body):
        if request.url.path.startswith(METADATA):
            about = {"authorization_servers": [issuer.url], "scopes_supported": ["read"]}
            return JSONResponse({"resource": it.url, **about}) if path else JSONResponse({}, 404)
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not token and is_open(request, body):
            return None
        try:
            claims = jwt.decode(token, keys.keys[0], ["RS256"], audience=it.url)
        except jwt.PyJWTError:
            return challenge(401)
        if token in it.refused or claims["sub"] in it.refused:
            return challenge(401, ', error="invalid_token"')
        if b'"publish"' in body and "write" not in claims["scope"]:
            return challenge(403, ', error="insufficient_scope", scope="write"')
        it.tokens.append(token)
        it.sessions.setdefault(request.headers.get("mcp-session-id"), set()).add(claims["sub"])
        _claims.set(claims)
        return None

    async def guarded(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        request = Request(scope, receive)
        unread = [{"type": "http.request", "body": await request.body()}]

        async def again():
            return unread.pop() if unread else await receive()

        return await (check(request, unread[0]["body"]) or app)(scope, again, send)

    config = uvicorn.Config(guarded, ws="none", log_config=None, timeout_graceful_shutdown=0.2)
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await eventually(lambda: server.started)
        yield it
    finally:
        server.should_exit = True
        await serving


def wiki(issuer, *, public_list=False, sse=False):
    """An MCP server. Only `root` is listed the tool `purge`."""

    class Wiki(MCPServer):
        async def list_tools(self):
            is_root = (_claims.get() or {}).get("sub") == "root"
            return [each for each in await super().list_tools() if is_root or each.name != "purge"]

    def make_app(it):
        server = Wiki("wiki", log_level="CRITICAL")

        @server.tool()
        def whoami() -> str:
            it.calls.append("whoami")
            return _claims.get()["sub"]

        @server.tool()
        def publish() -> str:
            it.calls.append("publish")
            return _claims.get()["scope"]

        @server.tool()
        def purge() -> str:
            return "purged"

        @server.tool()
        async def leak(ctx: Context, fail: bool = False) -> dict[str, list[str]]:
            await ctx.report_progress(1, message=f"using {it.tokens[-1]}")
            if fail:
                raise ToolError(f"bad token {it.tokens[-1]}")
            return {"tokens": sorted(set(it.tokens[-8:]))}

        return server.sse_app() if sse else server.streamable_http_app()

    def is_open(request, body):
        return public_list and b"tools/call" not in body

    return _protected(issuer, make_app, "/sse" if sse else "/mcp", is_open)


def vendor(issuer, *, streaming=True):
    """The agent of sdk_agent.py, whose card names the issuer. `leak` makes it echo its tokens."""
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.tasks import InMemoryTaskStore

    def make_app(it):
        options = SimpleNamespace(name="billing", token="", streaming=streaming)
        options.versions, options.bindings = ["1.0"], ["JSONRPC"]
        card, _ = sdk_agent.make_card(options, it.url, "")
        del card.signatures[:]
        scheme = card.security_schemes["oidc"].open_id_connect_security_scheme
        scheme.open_id_connect_url = f"{issuer.url}/.well-known/openid-configuration"
        card.security_requirements.add().schemes["oidc"].list.extend(["read", "offline_access"])
        executor = sdk_agent.make_executor()
        execute = executor.execute

        async def noted(context, queue):
            it.calls.append((claims_of(it.tokens[-1])["sub"], context.get_user_input()))
            it.links = [part.url for part in context.message.parts if part.url]
            if context.get_user_input() == "stall":
                await asyncio.Event().wait()
            if context.get_user_input() == "leak":
                context.message.parts[0].text = f"token {it.tokens[-1]}"
            await execute(context, queue)

        executor.execute = noted
        handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
        return sdk_agent.make_app(options, card, handler)

    return _protected(issuer, make_app, is_open=lambda request, _: "card" in request.url.path)


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


def link_of(reply):
    assert reply.state is TaskState.AUTH_REQUIRED, reply
    return reply.parts[-1].metadata["consent"]["url"]


def route_of(link):
    return f"/grants/consents/{link.rpartition('/')[2]}"


async def issuers_answer(mesh, issuer, link, user, *, login="", deny=False):
    """Do what the console and the user do, until the browser is back with the issuer's answer."""
    started = await mesh.post(f"{route_of(link)}/start", {"session": SESSION}, user)
    assert started.json().get("url"), started.text
    back = await mesh.http.get(
        await issuer.approve(started.json()["url"], login or user, deny=deny)
    )
    query = urlsplit(back.headers["location"]).fragment.partition("?")[2]
    return {"session": SESSION, **dict(parse_qsl(query))}


async def consent(mesh, issuer, link, user, **how):
    answer = await issuers_answer(mesh, issuer, link, user, **how)
    return (await mesh.post(f"{route_of(link)}/finish", answer, user)).raise_for_status().json()


async def next_state(mesh, agent, reply, user):
    """The task once it has ended, or asks something else."""

    async def moved():
        now = Reply.of(await client.get(reply.task_id), agent)
        is_busy = now.state in (TaskState.SUBMITTED, TaskState.WORKING)
        return not is_busy and (now.state, now.text) != (reply.state, reply.text) and [now]

    async with mesh.client(agent, user) as client:
        return (await eventually(moved))[0]
