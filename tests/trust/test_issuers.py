"""Tokens as Keycloak, Entra and Google write them."""

import pytest

from moot.protocol.errors import Revoked, Unauthenticated, UsageError
from moot.trust.rules import read_rules
from tests.trust.mesh import Mesh, bearer, provider

ADDRESS = "a@example.com"
TABLES = {
    "mail": 'subject_claim = "email"',
    "login": 'subject_claim = "preferred_username"',
    "one": f'claims = {{ email = "{ADDRESS}" }}',
    "realm": 'claims = { "realm_access.roles" = "staff" }',
    "client": 'claims = { resource_access."desk.app".roles = "clerk" }',
    "spaced": 'claims = { "https://example.com/roles" = "staff" }',
    "signin": "id_tokens = true",
    "mesh": "",
}


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    """Each table has its own name as its audience."""
    async with provider() as corp, Mesh(tmp_path_factory.mktemp("issuers")) as made:
        toml = "".join(
            corp.table(name, more).replace('"mesh"', f'"{name}"') for name, more in TABLES.items()
        )
        for name, issuer in [("bare", ""), ("full", "https://")]:
            toml += f'[auth.oidc.{name}]\nissuer = "{issuer}accounts.google.com"\n'
            toml += f'audience = "{name}"\njwks_url = "{corp.url}/keys"\n'
        made.corp = corp
        await made.gateway(toml)
        await made.join("front")
        yield made


async def user(mesh, token):
    """Whom the agent takes the token for, or why it refuses it."""
    try:
        return (await mesh.say(mesh.proxied("front"), token)).text.partition(" for ")[0]
    except Unauthenticated as refusal:
        return str(refusal)


async def test_an_address_counts_only_if_its_issuer_vouches_for_it(mesh):
    corp, mail = mesh.corp, {"aud": "mail", "email": ADDRESS}
    for token in (
        corp.entra(**mail, xms_edov=True),
        corp.entra(**mail, xms_edov="1"),
        corp.keycloak(**mail, email_verified=True),
        corp.token("x", **mail, email_verified="true"),
    ):
        assert await user(mesh, token) == f"mail:{ADDRESS}"
    for token in (
        corp.entra(**mail),
        corp.entra(**mail, xms_edov=False),
        corp.entra(**mail, xms_edov="0"),
        corp.entra(**mail, xms_edov=False, email_verified=True),
        corp.keycloak(**mail),
        corp.token("x", **mail, email_verified="False"),
        corp.keycloak(aud="one", email=ADDRESS),
        corp.keycloak(aud="login", email=ADDRESS, preferred_username=ADDRESS),
    ):
        assert "is not verified" in await user(mesh, token)
    named = corp.keycloak(aud="login", email=ADDRESS, preferred_username="reader")
    assert await user(mesh, named) == "login:reader"


async def test_only_an_access_token_is_taken_for_one(mesh):
    corp = mesh.corp
    assert await user(mesh, corp.keycloak(nonce="n")) == "mesh:f81d4fae"
    assert await user(mesh, corp.entra()) == "mesh:AAAAAIkz"
    assert await user(mesh, corp.entra(scp=None, roles=["daemon"])) == "mesh:AAAAAIkz"
    for token in (
        corp.keycloak("ID"),
        corp.entra("id"),
        corp.token("x", token_use="id"),
        corp.token("x", nonce="n"),
    ):
        assert "is an ID token" in await user(mesh, token)
    assert await user(mesh, corp.keycloak("ID", aud="signin")) == "signin:f81d4fae"
    for kind in ("Refresh", "Offline", "Logout", "DPoP"):
        assert "(typ)" in await user(mesh, corp.keycloak(kind, aud="signin"))


async def test_a_nested_claim_can_be_required(mesh):
    corp, roles = mesh.corp, {"https://example.com/roles": ["staff"]}
    for name in ("realm", "client", "spaced"):
        assert await user(mesh, corp.keycloak(aud=name, **roles)) == f"{name}:f81d4fae"
    for access in ({"roles": ["staffer"]}, {"roles": "the staff"}, ["staff"], None):
        refusal = await user(mesh, corp.keycloak(aud="realm", realm_access=access))
        assert "required here: realm_access.roles" in refusal


@pytest.mark.parametrize("wanted", [{}, ["staff"], 1.5])
def test_a_requirement_that_is_no_single_value_is_refused(wanted):
    table = {"issuer": "https://a.example", "audience": "a", "claims": {"a": {"b": wanted}}}
    with pytest.raises(UsageError, match=r"claims\.a\.b must be"):
        read_rules({"auth": {"oidc": {"corp": table}}})


async def test_google_has_two_names(mesh):
    for table in ("bare", "full"):
        for issuer in ("accounts.google.com", "https://accounts.google.com"):
            assert await user(mesh, mesh.corp.google(aud=table, iss=issuer)) == f"{table}:10769150"
    plain = mesh.corp.google(aud="full", iss="http://accounts.google.com")
    assert "issuer (iss)" in await user(mesh, plain)


async def test_the_log_says_once_why_a_token_was_refused(mesh, caplog):
    token = mesh.corp.keycloak(aud=None)
    for _ in range(3):
        assert await mesh.status(mesh.url(), token) == 401
    assert caplog.text.count("refused a token: The token has no aud claim") == 1
    assert f"iss='{mesh.corp.url}'" in caplog.text
    assert not any(part in caplog.text for part in token.split("."))


async def test_a_token_is_not_refused_for_want_of_its_issuers_keys(tmp_path):
    async with provider() as corp, Mesh(tmp_path) as mesh:
        corp.down = True
        await mesh.gateway(corp.table())
        url, headers = f"{mesh.url()}/console/api/me", bearer(corp.token("ann"))
        unchecked = await mesh.http.get(url, headers=headers)
        assert (unchecked.status_code, "until corp has" in unchecked.text) == (503, True)
        corp.down = False
        assert (await mesh.http.get(url, headers=headers)).json()["name"] == "corp:ann"


async def test_a_revocation_has_a_code_of_its_own_on_every_binding(mesh):
    token, key = mesh.token("leaver"), await mesh.moot("keys", "api-key", "leaver")
    await mesh.moot("keys", "revoke", "leaver")
    for credential in (token, key):
        for binding in ("jsonrpc", "rest", "grpc"):
            with pytest.raises(Revoked):
                await mesh.say(mesh.proxied("front"), credential, binding=binding)
    answer = await mesh.http.get(f"{mesh.url()}/rest/tasks", headers=bearer(token))
    assert answer.status_code == 401
    assert answer.json()["error"]["details"][0]["reason"] == "CREDENTIALS_REVOKED"
    with pytest.raises(Unauthenticated) as refusal:
        await mesh.say(mesh.proxied("front"), mesh.token("late", lifetime=-5))
    assert not isinstance(refusal.value, Revoked)
