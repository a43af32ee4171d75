"""Tells clients where to sign in: MCP hosts by RFC 9728, the console and `moot login` by a list.

The gateway is one protected resource, whose identifier is the URL of its /mcp. A token that an
issuer made for that resource counts like one for the issuer's configured audience.
"""

from starlette.requests import Request
from starlette.routing import Route

from moot.client.oauth import ISSUERS_PATH, SignInOption
from moot.protocol.errors import NotFound
from moot.server.address import Addresses
from moot.server.endpoints import endpoint
from moot.trust.guard import Guard
from moot.trust.oidc import Issuer

_METADATA = "/.well-known/oauth-protected-resource"
_MCP = "/mcp"


class Issuers:
    """Publishes the configured issuers that have a discovery document."""

    def __init__(self, guard: Guard, addresses: Addresses) -> None:
        self._guard, self._addresses = guard, addresses
        # No header adds to these, or a token for another host's /mcp could be brought here.
        own = addresses.advertised().url
        self._urls = (own, own.replace("://127.0.0.1:", "://localhost:"))
        self.resources = tuple(url + _MCP for url in self._urls)

    def routes(self) -> list[Route]:
        return [
            Route(_METADATA + "{path:path}", endpoint(self._metadata)),
            Route(ISSUERS_PATH, endpoint(self._list)),
        ]

    def url(self, request: Request) -> str:
        """Return the gateway's base URL, as issuers know it."""
        seen = self._addresses.seen_by(request).url
        return seen if seen in self._urls else self._urls[0]

    def options(self, request: Request) -> list[SignInOption]:
        """Return one option for each issuer. Of its tables, the one with fewest scopes counts."""
        tables: dict[str, list[tuple[str, Issuer]]] = {}
        for name, table in self._guard.keyring.issuers.items():
            if not table.jwks_url:
                tables.setdefault(table.issuer, []).append((name, table))
        return [_option(each, self.url(request) + _MCP) for each in tables.values()]

    def challenge(self, request: Request) -> str:
        """Return the WWW-Authenticate header of a 401 at /mcp."""
        fields = {"realm": "a2a"}
        if options := self.options(request):
            fields["resource_metadata"] = self.url(request) + _METADATA + _MCP
            fields["scope"] = " ".join(options[0].scopes)
            if "authorization" in request.headers:
                fields["error"] = "invalid_token"
        return "Bearer " + ", ".join(f'{name}="{value}"' for name, value in fields.items())

    async def _list(self, request: Request) -> list[SignInOption]:
        return self.options(request)

    async def _metadata(self, request: Request) -> dict[str, object]:
        options = self.options(request)
        if not options or request.path_params["path"] not in (
            "",
            _MCP,
            self._addresses.prefix + _MCP,
        ):
            raise NotFound(
                "No issuer signs users in to that resource; see [auth.oidc] in moot.toml"
            )
        return {
            "resource": options[0].resource,
            "resource_name": "Moot",
            "authorization_servers": [each.issuer for each in options],
            "scopes_supported": options[0].scopes,
            "bearer_methods_supported": ["header"],
        }


def _option(tables: list[tuple[str, Issuer]], resource: str) -> SignInOption:
    name, table = min(tables, key=lambda each: (len(each[1].scopes), len(each[1].claims)))
    client_id = table.client_id or next((t.client_id for _, t in tables if t.client_id), "")
    # An issuer may refuse a request that has no scope at all.
    scopes = table.sign_in_scopes or table.scopes or ["openid"]
    return SignInOption(name, table.issuer, scopes, resource, client_id, table.takes_id_tokens)
