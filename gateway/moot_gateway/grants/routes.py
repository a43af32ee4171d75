"""Serves tokens to agents, and consents and grants to their users.

A consent's page is the console's, since that is where a browser proves whose it is. So the route
that the issuer redirects to does nothing but pass its query on to that page.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any
from urllib.parse import urlencode

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from moot._utils.clock import micros_now
from moot.client.user_oauth import check_transport
from moot.mesh.grants import (
    TOKEN_PATH,
    Access,
    GrantInfo,
    Revocation,
    TokenRequest,
    host_of,
)
from moot.protocol.errors import Forbidden, NotFound, Unauthenticated
from moot.server.address import Addresses
from moot.server.audit import Audit
from moot.server.bindings.http import json_response
from moot.server.endpoints import agent_of, as_invalid, caller_of, endpoint, read_json, read_query
from moot.server.pipeline import RequestPipeline
from moot.trust.callers import Caller
from moot_gateway.grants.grants import Grants
from moot_gateway.grants.models import CALLBACK_PATH, Consent, Target, Waiter

_LARGEST = 64 * 1024
_HEADERS = {"cache-control": "no-store", "referrer-policy": "no-referrer"}
_ID = re.compile(r"[0-9a-f]{32,64}")


class _Start(Struct):
    session: Annotated[str, Meta(pattern=r"^[\w-]{16,128}\Z")]  # Only this browser tab knows it.


class _Finish(_Start):
    issuer: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    query: str


class _ListQuery(Struct):
    all: bool = False


class GrantsApi:
    def __init__(
        self, pipeline: RequestPipeline, addresses: Addresses, audit: Audit, grants: Grants
    ) -> None:
        self._pipeline, self._guard, self._addresses = pipeline, pipeline.guard, addresses
        self._audit, self._grants = audit, grants

    def routes(self) -> list[Route]:
        return [
            _route("POST", TOKEN_PATH, self._token),
            _route("GET", "/grants", self._list),
            _route("DELETE", "/grants/{id}", self._revoke),
            _route("GET", "/grants/consents/{id}", self._consent),
            _route("POST", "/grants/consents/{id}/start", self._start),
            _route("POST", "/grants/consents/{id}/finish", self._finish),
            _route("POST", "/grants/consents/{id}/decline", self._decline),
            Route(CALLBACK_PATH + "/{issuer}", self._callback),
        ]

    async def _token(self, request: Request) -> Access:
        """The user and the agent come from the caller's proof, and never from the body."""
        call = await agent_of(self._pipeline, request)
        caller, asked = call.caller, await read_json(request, TokenRequest, _LARGEST)
        if problem := await self._grants.why_refused(caller, call.proof, "The server"):
            raise Forbidden(problem)
        with as_invalid("server"):
            check_transport(asked.server, "The server")
        return await self._grants.access(
            Target(caller.user, caller.subject, asked.server, asked.oauth),
            [Waiter(caller.subject, asked.task)] if asked.task else [],
            consent=asked.consent,
            declines=asked.declines,
            rejection=asked.rejection,
        )

    async def _list(self, request: Request) -> list[GrantInfo]:
        caller, everyone = await self._user(request), read_query(request, _ListQuery).all
        if everyone and not self._guard.is_named_operator(caller):
            raise Forbidden("Only an operator may list everyone's grants")
        found = await self._grants.listed("" if everyone else caller.user)
        found = [each for each in found if self._guard.in_scope(caller, each.agent, "")]
        for each in found:
            each.agent = self._agent_name(caller, each.agent)
        return sorted(found, key=lambda each: (each.user, each.agent, each.server))

    async def _revoke(self, request: Request) -> Revocation:
        caller = await self._user(request)
        grant = await self._grants.get(_id_in(request))
        if grant is None or not self._may_revoke(caller, grant.target):
            raise NotFound("There is no such grant")
        at_issuer = await self._grants.revoke(grant)
        await self._note(caller, "grant-revoked", grant.target)
        return Revocation(at_issuer)

    async def _consent(self, request: Request) -> dict[str, Any]:
        caller = await self._user(request)
        return self._shown(caller, await self._grants.consent_of(caller.user, _id_in(request)))

    async def _start(self, request: Request) -> dict[str, Any]:
        caller, consent = await self._user(request), _id_in(request)
        session = (await read_json(request, _Start, _LARGEST)).session
        gateway = self._addresses.seen_by(request).url
        url = await self._grants.start(caller.user, consent, gateway, session)
        asked = await self._grants.consent_of(caller.user, consent)
        return {**self._shown(caller, asked), "url": url}

    async def _finish(self, request: Request) -> dict[str, Any]:
        caller, consent = await self._user(request), _id_in(request)
        told = await read_json(request, _Finish, _LARGEST)
        gateway = self._addresses.seen_by(request).url
        callback = f"{gateway}{CALLBACK_PATH}/{told.issuer}?{told.query}"
        await self._grants.finish(caller.user, consent, callback, told.session)
        asked = await self._grants.consent_of(caller.user, consent)
        if asked.state == "granted":
            await self._note(caller, "grant", asked.target)
        return self._shown(caller, asked)

    async def _decline(self, request: Request) -> dict[str, Any]:
        caller, consent = await self._user(request), _id_in(request)
        await self._grants.decline(caller.user, consent)
        return self._shown(caller, await self._grants.consent_of(caller.user, consent))

    async def _callback(self, request: Request) -> Response:
        answer = urlencode({"issuer": request.path_params["issuer"], "query": request.url.query})
        return RedirectResponse(f"../../console#/consent?{answer}", 303, _HEADERS)

    async def _user(self, request: Request) -> Caller:
        caller = await caller_of(self._pipeline, request)
        if not caller.issuer:
            raise Unauthenticated("Grants belong to users; sign in, or give a token")
        if caller.is_agent or caller.on_behalf_of:
            raise Forbidden("Only a user may give, list or revoke grants")
        return caller

    def _may_revoke(self, caller: Caller, target: Target) -> bool:
        is_own = target.user == caller.user and self._guard.in_scope(caller, target.agent, "")
        return is_own or self._guard.is_named_operator(caller)

    def _shown(self, caller: Caller, asked: Consent) -> dict[str, Any]:
        is_late = asked.state == "pending" and asked.until <= micros_now()
        return {
            "agent": self._agent_name(caller, asked.target.agent),
            "server": host_of(asked.target.server),
            "state": "expired" if is_late else asked.state,
            "reason": asked.reason,
        }

    def _agent_name(self, caller: Caller, agent: str) -> str:
        return agent if self._guard.may_see(caller, agent) else ""

    async def _note(self, caller: Caller, event: str, target: Target) -> None:
        detail = f"{target.user} at {host_of(target.server)}"
        await self._audit.change(caller, event, agent=target.agent, detail=detail)


def _route(verb: str, path: str, handler: Callable[[Request], Awaitable[Any]]) -> Route:
    async def serve(request: Request) -> Response:
        return json_response(await handler(request), headers=_HEADERS)

    return Route(path, endpoint(serve), methods=[verb])


def _id_in(request: Request) -> str:
    """Return the id in the path. One that cannot be an id is replaced by one that is not found."""
    given: str = request.path_params["id"]
    return given if _ID.fullmatch(given) else ""
