"""API keys, outside issuers, browsers, and the credentials that Moot shows to others."""

import asyncio
import time

import jwt
import pytest

from moot import Agent, Client, Context
from moot.client.secrets import Outbound, unquoted
from moot.client.transports.pool import open_http
from moot.protocol.errors import Forbidden, MootError, Unauthenticated, Unreachable, UsageError
from moot.settings import Settings, read_table
from moot.trust.rules import read_rules
from tests.support.waiting import eventually
from tests.trust.mesh import agent, bearer, provider


async def test_an_api_key_is_the_same_caller_as_a_token_and_is_not_stored(office):
    key, url = await office.moot("keys", "api-key", "holder"), office.proxied("front")
    task = (await office.say(url, office.token("holder"))).task_id
    for binding in ("jsonrpc", "rest", "grpc"):
        async with Client(url, headers={"x-api-key": key}, binding=binding) as client:
            assert (await client.get(task)).id == task
            assert set((await client.card()).security_schemes) == {"bearer", "apiKey", "oidc-corp"}
    # Another process reads them: closing a store's file here would drop this one's locks on it.
    search = await asyncio.create_subprocess_exec("grep", "-rqF", key, office.state)
    assert await search.wait() == 1


async def test_outside_tokens_are_checked(office):
    corp, url = office.corp, office.proxied("front")
    assert (await office.say(url, corp.token("reader"))).text == "corp:reader for corp:reader"
    claims = jwt.decode(corp.token("reader"), options={"verify_signature": False})
    bad = [
        corp.token("reader", aud="other"),
        corp.token("reader", exp=time.time() - 1),
        corp.token("reader", nbf=time.time() + 3600),
        corp.token("reader", iss="https://other.example"),
        corp.token("two\nlines"),
        corp.token("reader")[:-6] + "AAAAAA",
        jwt.encode(claims, None, "none"),
        jwt.encode(claims, b"\0" * 32, "HS256", {"kid": corp.kid}),
    ]
    assert await asyncio.gather(*(office.status(url, each) for each in bad)) == [401] * len(bad)
    for changes, cause in [({"iss": f"{corp.url}/"}, "issuer"), ({"nbf": 2**32}, "clocks")]:
        with pytest.raises(Unauthenticated, match=cause):
            await office.say(url, corp.token("reader", **changes))
    with pytest.raises(Forbidden, match="with the scopes a2a:payroll"):
        await office.say(office.url("front"), office.token("clerk", only=["payroll"]))
    posing = corp.token("operator", scope="a2a operator")
    assert await office.status(office.proxied("unnamed"), posing) == 403


async def test_an_issuers_new_key_is_taken_up_at_once(office):
    office.corp.rotate()
    assert await office.status(office.url("front"), office.corp.token("reader")) == 200


async def test_a_lone_agent_takes_every_kind_of_caller_and_can_revoke_them(mesh):
    async with provider() as corp:
        needs = {"scopes": ["desk"], "claims": {"groups": "staff"}}
        table = {"issuer": corp.url, "audience": "mesh", **needs}
        await mesh.lone(agent("alone"), read_rules({"auth": {"oidc": {"corp": table}}}))
        url, key = mesh.url("alone"), await mesh.moot("keys", "api-key", "holder")
        outside = corp.token("reader", scope="openid desk", groups=["staff"])
        token = mesh.token("reader")
        for good in (key, outside, token):
            assert await mesh.status(url, good) == 200
        for bad in ("", corp.token("reader", scope="desk"), corp.token("x", groups=["staff"])):
            assert await mesh.status(url, bad) == 401
        for what, credential in ((key, key), ("corp:reader", outside), (token, token)):
            await mesh.moot("keys", "revoke", what)
            assert await mesh.status(url, credential) == 401
        assert await mesh.status(url, mesh.token("reader")) == 200
        assert len(await mesh.rows("audit", "--event", "revoke")) == 3


async def test_a_credential_pasted_with_its_header_is_revoked_and_not_kept(office):
    key = await office.moot("keys", "api-key", "careless")
    with pytest.raises(UsageError, match="no such API key"):
        await office.moot("keys", "revoke", key[:-1])
    refused = await office.http.post(
        f"{office.url()}/admin/revocations",
        json={"what": key},
        headers=bearer(office.token("operator", operator=True)),
    )
    assert refused.status_code == 400
    await office.moot("keys", "revoke", f"Authorization: Bearer {key}")
    with pytest.raises(Unauthenticated, match="has been revoked"):
        await office.say(office.proxied("front"), key)
    assert key[:-1] not in await office.moot("audit", "-ojsonl")
    assert [r["status"] for r in await office.rows("keys") if r["name"] == "careless"] == [
        "revoked"
    ]


async def test_a_command_that_would_only_seem_to_work_is_refused(office):
    for line, cause in [
        (["keys", "revoke", "corp:*"], "wildcard"),
        (["keys", "revoke", "group:staff"], "revoke nothing"),
        (["keys", "revoke", "clerk,guest"], "revoke nothing"),
        (["keys", "revoke", "--all"], "no such option"),
        (["keys", "revoke", "absent.pem"], "cannot read"),
        (["keys", "revoke", office.token("reader")[:200]], "damaged"),
        (["keys", "certificate", "reader", office.folder / "absent/a.pem"], "cannot write"),
        (["token", "clerk, guest"], "','"),
        (["token", "guest via front"], "' via '"),
        (["invite", "gateway"], "gateway's own"),
        (["invite", "late", "--expires", "8d"], "at most 7d"),
    ]:
        with pytest.raises(MootError, match=cause):
            await office.moot(*line)


async def test_a_blocking_send_gives_no_result_to_a_caller_revoked_meanwhile(mesh):
    made, token = Agent("alone", "Outlasts its caller."), mesh.token("leaver")

    @made.skill()
    async def who(ctx: Context) -> str:
        """Have the caller revoked."""
        await mesh.moot("keys", "revoke", "leaver")
        return "confidential"

    await mesh.lone(made, auth=True)
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "hello"}]}
    answer = await mesh.http.post(
        f"{mesh.url('alone')}/rest/message:send",
        json={"message": message},
        headers={"a2a-version": "1.0", **bearer(token)},
    )
    assert answer.status_code == 401


async def test_a_secret_that_its_service_quotes_is_blanked(monkeypatch):
    monkeypatch.setenv("VENDOR_TOKEN", "open-sesame")
    give = Outbound(token="${VENDOR_TOKEN}", headers={"x-plan": "basic"}).provider(None)
    with pytest.raises(Unauthenticated) as refusal, unquoted(give):
        raise Unauthenticated(f"basic plan refuses {(await give())['authorization']}")
    assert str(refusal.value) == "basic plan refuses Bearer ***"


async def test_a_web_page_cannot_drive_an_open_service(mesh):
    await mesh.lone(agent("open"), cors_origins=("https://app.example",))
    url = mesh.url("open")
    for headers, status in [
        ({}, 200),
        ({"host": "localhost:9000"}, 200),
        ({"origin": url}, 200),
        ({"origin": "https://app.example"}, 200),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "page.example", "origin": "http://page.example"}, 403),
        ({"host": "127.0.0.1.page.example"}, 403),
    ]:
        response = await mesh.http.get(
            f"{url}/rest/tasks", headers={"a2a-version": "1.0", **headers}
        )
        assert response.status_code == status, headers
    # A key made now would still count after the service was closed.
    asked = {"name": "visitor", "hash": "0" * 64}
    assert (await mesh.http.post(f"{url}/admin/api-keys", json=asked)).status_code == 401


async def test_an_open_gateway_neither_makes_strangers_operators_nor_opens_a_closed_agent(mesh):
    await mesh.gateway(auth=False, public_url="https://mesh.example")
    await mesh.join("front", auth=True)
    assert (await mesh.http.get(f"{mesh.url()}/admin/audit")).status_code == 401
    assert await mesh.status(mesh.url("front"), "") == 401
    body = {"message": {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "hello"}]}}
    sent = await mesh.http.post(f"{mesh.proxied('front')}/rest/message:send", json=body)
    assert sent.is_error


@pytest.mark.parametrize("in_body", [False, True])
async def test_client_credentials_are_fetched_once_and_renewed(tmp_path, monkeypatch, in_body):
    monkeypatch.setattr("moot.client.secrets._AFTER_REFUSAL", 0)
    (secret := tmp_path / "secret").write_text("open-sesame\n")
    async with provider() as issuer, open_http(Settings()) as http:
        issuer.in_body, issuer.lifetime = in_body, 3600 if in_body else 2
        outbound = Outbound(
            token_url=f"{issuer.url}/token",
            client_id="client",
            client_secret=f"${{file:{secret}}}",
            scopes=("read",),
        )
        give = outbound.provider(http)
        given = await asyncio.gather(*(give() for _ in range(10)))
        assert given[0] == given[-1] == {"authorization": "Bearer read-1"}

        async def is_renewed():
            return await give() != given[0]

        if in_body:  # This token has an hour left, but its service no longer takes it.
            with pytest.raises(Unauthenticated), unquoted(give):
                raise Unauthenticated
        await eventually(is_renewed, 30)
        secret.write_text("wrong-sesame")
        with pytest.raises(Unauthenticated, match="invalid_client") as refusal:
            await outbound.provider(http)()
        assert "sesame" not in str(refusal.value)
        issuer.down = True
        with pytest.raises(Unreachable):
            await outbound.provider(http)()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"token": "sesame"}, "may not hold the secret"),
        ({"token": "${UNSET_TOKEN:-sesame}"}, "may not hold the secret"),
        ({"headers": {"X-API-Key": "sesame"}}, "may not hold the secret"),
        ({"token": "${UNSET_TOKEN}"}, "UNSET_TOKEN is not set"),
        ({"token": "${TWO_LINES}"}, "one line"),
        ({"client_id": "client"}, "needs all of"),
        ({"token_url": "http://a.example", "client_id": "c", "client_secret": "${X}"}, "https"),
    ],
)
def test_a_mistake_in_credentials_is_named_and_shows_no_secret(monkeypatch, table, cause):
    monkeypatch.setenv("TWO_LINES", "sesame\nsesame")
    with pytest.raises(UsageError, match=cause) as mistake:
        read_table(table, Outbound, "credentials").provider(None)
    assert "sesame" not in str(mistake.value)


async def test_mcp_names_its_issuer_and_takes_tokens_for_its_own_url_only(office):
    url, corp = office.url(), office.corp
    forged = {"host": "other.example", "x-forwarded-host": "other.example"}
    challenge = (await office.http.post(f"{url}/mcp", headers=forged)).headers["www-authenticate"]
    address = f"{url}/.well-known/oauth-protected-resource/mcp"
    assert challenge == f'Bearer realm="a2a", resource_metadata="{address}", scope="openid"'
    metadata = (await office.http.get(address, headers=forged)).json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (f"{url}/mcp", [corp.url])
    assert await office.status(url, corp.token("reader", aud=f"{url}/mcp")) == 200
    foreign = bearer(corp.token("reader", aud="http://other.example/mcp"))
    refused = await office.http.post(f"{url}/mcp", headers=forged | foreign)
    assert 'error="invalid_token"' in refused.headers["www-authenticate"]
