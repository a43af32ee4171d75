"""Serves the route that opens a link, and those that pass a request on to an instance as it is."""

import asyncio
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import httpx
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from moot._utils.periodic import until_first
from moot.client.transports.pool import failure
from moot.mesh.peers import CALLEE_AUTHORIZATION
from moot.protocol.codec import invalid
from moot.protocol.errors import (
    A2AError,
    Forbidden,
    Retryable,
    Unauthenticated,
    Unavailable,
    Unreachable,
)
from moot.server.address import authority, check_url
from moot.server.bindings.http import error_response, http_call
from moot.server.endpoints import admitted, agent_of, call_of, endpoint, operator_of
from moot.server.link.connection import SUBPROTOCOL, Headers, Link, LinkLost
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext
from moot.server.tls_mode import is_private
from moot.settings import GATEWAY
from moot.trust import tokens
from moot.trust.callers import OPERATOR, SCOPE
from moot.trust.keys import NAME
from moot.trust.oidc import UnknownKey
from moot_gateway.links.exchange import NoLink
from moot_gateway.links.hub import DOWN, HOP_AUDIENCE, HOP_HEADER, LOST, Holder, LinkHub
from moot_gateway.links.relay import Relay
from moot_gateway.proxy.balancer import Balancer
from moot_gateway.proxy.drain import Drain
from moot_gateway.registry.models import LINK_SCHEME, link_id
from moot_gateway.registry.registry import Registry

_VERBS = ["GET", "POST", "PUT", "PATCH", "DELETE"]
_CREDENTIALS = (b"authorization", b"x-api-key", b"cookie", CALLEE_AUTHORIZATION.encode())


class LinkApi:
    """Takes agents' links, and relays requests from agents, operators and other replicas."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        hub: LinkHub,
        *,
        http: httpx.AsyncClient,
        signer: tokens.Signer,
        registry: Registry,
        balancer: Balancer,
        drain: Drain,
    ) -> None:
        self._pipeline, self._hub, self._settings = pipeline, hub, pipeline.settings
        self._http, self._signer, self._drain = http, signer, drain
        self._registry, self._balancer = registry, balancer
        own = self._settings.replica_url
        self._replica_url = own and check_url(own, "replica_url")

    def routes(self) -> list[BaseRoute]:
        return [
            WebSocketRoute("/registry/links/{name}/{instance}", self.open_link),
            Route("/relay/{name}/{store}/rpc", endpoint(self.for_agent), methods=["POST"]),
            Route("/relay/{name}/{store}/files/{token}", endpoint(self.for_agent)),
            Route("/relay/{name}/{store}/files/{token}/proof", endpoint(self.for_agent)),
            Route("/relay/{name}/{store}/{path:path}", endpoint(self.for_operator), methods=_VERBS),
            Route("/links/{link}/{path:path}", endpoint(self.for_replica), methods=_VERBS),
        ]

    async def open_link(self, socket: WebSocket) -> None:
        name, instance = socket.path_params["name"], socket.path_params["instance"]
        call = http_call(socket)
        try:
            await self._admit_link(call, name, instance)
        except A2AError as error:
            await socket.send_denial_response(error_response(error))
            return
        await socket.accept(SUBPROTOCOL)
        self._pipeline.accepted(call, "link")
        period = self._settings.keep_alive
        link = Link(partial(_send, socket), partial(_receive, socket), period)
        if returned := self._registry.instance(name, instance):
            returned.answered()
        holding = self._hub.hold(link_id(name, instance), link, self._as_holder(socket), period)
        with suppress(LinkLost):
            await until_first(holding, self._until_revoked(call))
        if ended := self._registry.instance(name, instance):
            ended.is_reached = False  # Its next renewal has it probed.

    async def _admit_link(self, call: CallContext, name: str, instance: str) -> None:
        await self._pipeline.admit(call)
        caller = call.caller
        if not caller.is_agent or caller.subject != name or caller.on_behalf_of:
            error = (
                Forbidden(f"Only the key of the agent {name[:64]} may open its link")
                if caller.issuer
                else Unauthenticated("The gateway does not know this key yet")
            )
            self._pipeline.refused(call, error, "link")
            raise error
        if not NAME.fullmatch(instance):
            raise invalid("instance", "it must be 1 to 64 letters, digits, dots or dashes")
        if self._drain.draining:
            raise Unavailable("The gateway is shutting down")

    async def _until_revoked(self, call: CallContext) -> None:
        while not self._pipeline.guard.keyring.revokes(call.proof):
            await asyncio.sleep(min(self._settings.keep_alive, 1))

    def _as_holder(self, socket: WebSocket) -> Holder:
        """The address at which the link arrived is most likely one that other replicas reach."""
        settings = self._settings
        scheme = "https" if socket.scope["scheme"] == "wss" else "http"
        if self._replica_url:
            return Holder(self._replica_url)
        is_named = settings.tls_cert and not is_private(GATEWAY, settings)
        hostname = urlsplit(settings.public_url).hostname if is_named else ""
        return Holder(f"{scheme}://{authority(*socket.scope['server'])}", hostname or "")

    async def for_agent(self, request: Request) -> Response:
        """Pass on one agent's request to another, which checks and audits it as a direct one."""
        await agent_of(self._pipeline, request)
        if not (token := request.headers.get(CALLEE_AUTHORIZATION)):
            raise invalid(CALLEE_AUTHORIZATION, "this header must have the token for the callee")
        return self._to_store(request, token, only_linked=False)

    async def for_operator(self, request: Request) -> Response:
        """Pass on an operator's request to any route of an agent that has no port."""
        caller, call = await operator_of(self._pipeline, request), call_of(request)
        self._pipeline.accepted(call, "relay")
        token = self._signer.header(
            request.path_params["name"],
            caller=replace(caller, scopes=(SCOPE, OPERATOR)),
            credential=call.proof.credential,
        )
        return self._to_store(request, token, only_linked=True)

    def _to_store(self, request: Request, token: str, *, only_linked: bool) -> Response:
        name, store = request.path_params["name"], request.path_params["store"]
        agent = self._registry.agents.get(name)
        instances = self._balancer.for_location(agent, store, runs=False) if agent else []
        usable = (each for each in instances if each.presence.is_linked or not only_linked)
        if agent is None or agent.is_external or (instance := next(usable, None)) is None:
            raise Unreachable(f"No such instance of {name[:64]} is running")

        async def forward(outgoing: httpx.Request) -> httpx.Response:
            self._balancer.attempting(instance)
            response = await self._http.send(outgoing, stream=True)
            instance.answered()
            return response

        def failed(error: BaseException) -> Response:
            if isinstance(cause := failure(error, instance.presence.url), Retryable):
                self._balancer.failed(agent, instance, cause)
            return error_response(Unavailable(f"The agent {name} does not answer"))

        headers: Headers = [each for each in request.headers.raw if each[0] not in _CREDENTIALS]
        headers.append((b"authorization", token.encode("latin-1")))
        url = instance.presence.url + _path_after(request, 3)
        return Relay(url, headers, forward, failed, self._settings)

    async def for_replica(self, request: Request) -> Response:
        """Pass on another replica's request over a link that this one holds."""
        if not await self._is_replica(request.headers.get(HOP_HEADER, "")):
            await admitted(self._pipeline, request)
            raise Forbidden("Only a replica of this gateway may do this")

        def failed(error: BaseException) -> Response:
            return Response(None, 502, {HOP_HEADER: DOWN if isinstance(error, NoLink) else LOST})

        url = f"{LINK_SCHEME}://{request.path_params['link']}{_path_after(request, 2)}"
        return Relay(url, request.headers.raw, self._hub.send_here, failed, self._settings)

    async def _is_replica(self, header: str) -> bool:
        guard = self._pipeline.guard
        try:
            token = tokens.bearer_of(header)
            try:
                claims = tokens.verified_claims(token, guard.keyring, [HOP_AUDIENCE])
            except UnknownKey:  # That replica may have rotated the key a moment ago.
                await guard.refresh_keys()
                claims = tokens.verified_claims(token, guard.keyring, [HOP_AUDIENCE])
        except Unauthenticated:
            return False
        # The gateway also signs callers' tokens, which have one of these claims.
        return claims["iss"] == GATEWAY and not claims.keys() & {"scope", "caller"}


def _path_after(request: Request, segments: int) -> str:
    """Return the rest of the path as it was sent, so that an escaped slash stays one."""
    raw: str = request.scope["raw_path"].decode("latin-1")
    return "/" + "/".join(raw.split("/")[segments + 1 :])


async def _send(socket: WebSocket, message: bytes) -> None:
    try:
        await socket.send_bytes(message)
    except (WebSocketDisconnect, RuntimeError):  # uvicorn raises the latter once it has closed it.
        raise LinkLost("the connection was closed") from None


async def _receive(socket: WebSocket) -> bytes:
    message: bytes | None = (await socket.receive()).get("bytes")
    if message is None:
        raise LinkLost("the connection was closed")
    return message
