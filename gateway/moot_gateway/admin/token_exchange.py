"""Exchanges a caller's credential for a token that only one agent takes (RFC 8693)."""

import time
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from moot.protocol.errors import Forbidden, Unauthenticated
from moot.server.bindings.http import http_call, json_response, read_body
from moot.server.endpoints import endpoint
from moot.server.pipeline import RequestPipeline
from moot.settings import GATEWAY
from moot.trust import tokens
from moot.trust.keys import NAME
from moot_gateway.mesh_keyring import MeshKeyring

_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
_ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"
_EXCHANGED_LIFETIME = 3600
_LARGEST_FORM = 32 * 1024
_NO_STORE = {"cache-control": "no-store"}


class TokenExchange:
    """Serves `POST /auth/token`."""

    def __init__(self, pipeline: RequestPipeline, keys: MeshKeyring) -> None:
        self._pipeline, self._keys = pipeline, keys

    def routes(self) -> list[Route]:
        return [Route("/auth/token", endpoint(self._exchange), methods=["POST"])]

    async def _exchange(self, request: Request) -> Response:
        """With no `subject_token`, the request's own credentials count."""
        form = dict(parse_qsl((await read_body(request, _LARGEST_FORM)).decode("latin-1")))
        call, agent = http_call(request), form.get("audience", "")
        if subject := form.get("subject_token"):
            call.headers = {**call.headers, "authorization": f"Bearer {subject}"}
        await self._pipeline.admit(call)
        if call.caller.is_agent or not call.caller.issuer:
            raise (Forbidden if call.caller.issuer else Unauthenticated)(
                "Only a user's credential can be exchanged"
            )
        if form.get("grant_type") != _EXCHANGE:
            return _oauth_error("unsupported_grant_type", f"grant_type must be {_EXCHANGE}")
        is_agent = NAME.fullmatch(agent) and agent != GATEWAY
        if not (is_agent and self._pipeline.guard.allows(call.caller, agent)):
            return _oauth_error("invalid_target", "audience must name an agent that you may call")
        expires = min(call.proof.expires, time.time() + _EXCHANGED_LIFETIME)
        token = tokens.for_caller(
            self._keys.signer.key, call.proof._replace(expires=expires), agent
        )
        call.reached = agent
        self._pipeline.accepted(call, "token-exchange")
        answer = {
            "access_token": token,
            "issued_token_type": _ACCESS_TOKEN,
            "token_type": "Bearer",
            "expires_in": int(expires - time.time()),
        }
        return json_response(answer, headers=_NO_STORE)


def _oauth_error(error: str, description: str) -> Response:
    return json_response({"error": error, "error_description": description}, 400, _NO_STORE)
