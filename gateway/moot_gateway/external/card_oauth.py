"""Completes an external agent's `oauth` table with what its card says."""

from msgspec.structs import replace

from moot.client.user_oauth import UserOAuth
from moot.protocol.cards.model import Card

_WELL_KNOWN = ("/.well-known/openid-configuration", "/.well-known/oauth-authorization-server")


def with_card(oauth: UserOAuth, card: Card) -> UserOAuth:
    """Take the issuer and the scopes from the card's first OAuth or OpenID Connect scheme."""
    for name, scheme in card.security_schemes.items():
        found = scheme.get("openIdConnectSecurityScheme") or scheme.get("oauth2SecurityScheme")
        if not found:
            continue
        issuer = str(found.get("openIdConnectUrl") or found.get("oauth2MetadataUrl") or "")
        for path in _WELL_KNOWN:
            issuer = issuer.replace(path, "")
        required = (each.get("schemes", {}).get(name, {}) for each in card.security_requirements)
        listed = next(filter(None, (each.get("list") for each in required)), None)
        scopes = oauth.scopes if oauth.scopes is not None or not listed else tuple(listed)
        return replace(oauth, issuer=oauth.issuer or issuer, scopes=scopes)
    return oauth
