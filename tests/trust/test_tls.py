import asyncio
import ssl

import httpx
import pytest

from moot import Client
from moot.protocol.errors import Unauthenticated, Unreachable, UsageError
from moot.trust import tls
from moot.trust.authority import Authority
from moot.trust.keys import Key
from tests.support.services import AGENTS
from tests.support.waiting import eventually
from tests.trust.mesh import Mesh, agent

BINDINGS = ("jsonrpc", "rest", "grpc")


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setenv("MOOT_RECONNECT_TIMEOUT", "0")


@pytest.fixture(scope="module")
async def mutual(tmp_path_factory):
    """Agents that were given nothing but an invite."""
    async with Mesh(tmp_path_factory.mktemp("mutual")) as mesh:
        await mesh.gateway(auth=False, mtls=True)
        for name in ("front", "back"):
            invite = await mesh.moot("invite", name)
            await mesh.join(name, invite=invite, state=str(mesh.folder / name))
        mesh.ca = tls.ca_path(mesh.state)
        yield mesh


async def certificate(mesh, name):
    return await mesh.moot("keys", "certificate", name, mesh.folder / f"{name}.pem")


async def test_a_certificate_is_one_caller_on_every_binding(mutual):
    shown = {"ca": mutual.ca, "cert": await certificate(mutual, "reader")}
    direct, url = mutual.url("front"), mutual.proxied("front")
    assert direct.startswith("https://") and url.startswith("https://")
    for binding in BINDINGS:
        assert (
            await mutual.say(direct, None, binding=binding, **shown)
        ).text == "reader for reader"
        reply = await mutual.say(url, None, "to back hello", binding=binding, **shown)
        assert reply.text == "agent:front for reader"
    # A handshake leaves the agent nothing to show to others.
    assert "needs proof" in (await mutual.say(direct, None, "to back hello", **shown)).text
    assert (await mutual.say(url, mutual.token("clerk"), **shown)).text == "clerk for clerk"


async def test_mutual_tls_is_enforced_as_the_card_says(mutual):
    url, token = mutual.url("front"), mutual.token("reader")
    async with Client(url, ca=mutual.ca) as client:
        requirements = (await client.card()).security_requirements
    assert [set(each["schemes"]) for each in requirements] == [{"bearer", "mtls"}, {"mtls"}]
    for binding in BINDINGS:
        with pytest.raises(Unreachable if binding == "grpc" else Unauthenticated):
            await mutual.say(url, token, binding=binding, ca=mutual.ca)
    with pytest.raises(Unreachable, match="cannot trust"):
        await mutual.say(url, token)
    with pytest.raises(Unauthenticated):  # An agent's certificate does not stand in for its token.
        await mutual.say(url, None, ca=mutual.ca, cert=mutual.folder / "back/tls/back.pem")


async def test_a_certificate_can_be_revoked(mutual):
    shown = {"ca": mutual.ca, "cert": await certificate(mutual, "leaver")}
    await mutual.moot("keys", "revoke", "leaver")
    with pytest.raises(Unauthenticated, match="revoked"):
        await mutual.say(mutual.proxied("front"), None, binding="grpc", **shown)
    (mutual.folder / "leaver.pem").unlink()
    await certificate(mutual, "leaver")  # most often within the second of the revocation
    assert (await mutual.say(mutual.proxied("front"), None, **shown)).text == "leaver for leaver"


async def test_a_certificate_is_revoked_by_its_file_or_its_serial_as_openssl_shows_it(mutual):
    file = await certificate(mutual, "by-file")
    assert "by-file's certificate" in await mutual.moot("keys", "revoke", file)
    await certificate(mutual, "by-serial")
    (id,) = [row["id"] for row in await mutual.rows("keys") if row["name"] == "by-serial"]
    shown = f"serial={id.upper().zfill(40)}"
    assert "by-serial's certificate" in await mutual.moot("keys", "revoke", shown)


async def test_an_agent_gets_a_certificate_only_for_hosts_that_it_was_granted(mutual):
    own = {"state": str(mutual.folder / "far"), "public_url": "https://far.example"}
    invite = await mutual.moot("invite", "far")
    with pytest.raises(UsageError, match="--hostname"):
        await mutual.lone(agent("far"), join=mutual.url(), invite=invite, **own)
    invite = await mutual.moot("invite", "far", "--hostname", "far.example")
    await mutual.lone(agent("far"), join=mutual.url(), invite=invite, **own)
    assert tls.Issued(mutual.folder / "far", "far").serves(["far.example"])


async def test_a_lost_certificate_is_replaced_with_no_restart(mutual):
    issued = tls.Issued(mutual.folder / "back", "back")
    issued.path.unlink()
    await eventually(lambda: issued.serves(["127.0.0.1"]))
    pem = issued.path.read_text()
    address = ("127.0.0.1", mutual.hosts["back"].addresses.port)

    async def is_served():
        return await asyncio.to_thread(ssl.get_server_certificate, address) in pem

    await eventually(is_served)


async def test_the_operators_own_certificates_and_client_ca(mesh):
    ca, key, files = Authority(mesh.folder / "theirs"), Key(), mesh.folder
    public = key.private.public_key()
    (files / "ca.pem").write_text(ca.pem)
    (files / "key.pem").write_bytes(key.pem())
    (files / "server.pem").write_text(ca.for_service("web", public, ["127.0.0.1"]))
    (files / "client.pem").write_text(ca.for_caller("operator", public, 600) + key.pem().decode())
    own = {"tls_cert": str(files / "server.pem"), "client_ca": str(files / "ca.pem")}
    with pytest.raises(UsageError, match="with its unencrypted key"):
        await mesh.lone(agent("alone"), **own)
    (files / "other.pem").write_bytes(Key().pem())
    with pytest.raises(UsageError, match="is not that of"):
        await mesh.lone(agent("alone"), tls_key=str(files / "other.pem"), **own)
    await mesh.lone(agent("alone"), tls_key=str(files / "key.pem"), **own)
    shown = {"ca": files / "ca.pem", "cert": files / "client.pem"}
    for binding in BINDINGS:
        reply = await mesh.say(mesh.url("alone"), None, binding=binding, **shown)
        assert reply.text == "cert:operator for cert:operator"
    context = ssl.create_default_context(cafile=files / "ca.pem")
    async with httpx.AsyncClient(verify=context) as probe:
        assert (await probe.get(f"{mesh.url('alone')}/readyz")).status_code == 200


async def test_with_both_certificates_a_host_name_gets_the_operators_own(mesh):
    key, file = Key(), mesh.folder / "own.pem"
    own = Authority(mesh.folder / "theirs").for_service("web", key.private.public_key(), ["a.test"])
    file.write_text(own + key.pem().decode())
    await mesh.lone(agent("alone"), tls=True, tls_cert=str(file))
    context = ssl.create_default_context(cafile=tls.ca_path(mesh.state))
    port = mesh.hosts["alone"].addresses.port
    _, private = await asyncio.open_connection("127.0.0.1", port, ssl=context)
    private.close()
    context = ssl.create_default_context(cadata=Authority(mesh.folder / "theirs").pem)
    _, named = await asyncio.open_connection(
        "127.0.0.1", port, ssl=context, server_hostname="a.test"
    )
    assert named.get_extra_info("ssl_object").getpeercert(True) == ssl.PEM_cert_to_DER_cert(own)
    named.close()


async def test_an_agent_is_told_what_to_do_about_an_untrusted_gateway(mesh):
    key, ca = Key(), Authority(mesh.folder / "theirs")
    own, roots = mesh.folder / "own.pem", mesh.folder / "ca.pem"
    own.write_text(ca.for_service("web", key.private.public_key(), ["a.test"]) + key.pem().decode())
    roots.write_text(ca.pem)
    await mesh.gateway(tls_cert=str(own))
    with pytest.raises(UsageError, match=r"as --tls-ca$"):
        await mesh.lone(agent("front"), join=mesh.url(), tls=True)
    with pytest.raises(UsageError, match=r"valid for '127.0.0.1'; join by a name.*--public-url"):
        await mesh.lone(agent("front"), join=mesh.url(), tls=True, tls_ca=str(roots))


async def test_joining_takes_two_commands(services, tmp_path):
    gateway = await services.gateway("--auth", "--tls")
    mesh = Mesh(tmp_path)
    async with mesh:
        invite = await mesh.moot("invite", "subject")
        away = tmp_path / "away"
        await services.agent(AGENTS / "subject.py", "--invite", invite, join=gateway, state=away)
        (listed,) = await mesh.rows("agents")
    assert listed["verified"]
    assert listed["instances"][0]["url"].startswith("https://")


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_plain_public_url_for_a_tls_service_is_pointed_out(mesh, caplog, scheme):
    await mesh.gateway(tls=True, public_url=f"{scheme}://localhost:9")
    assert ("--public-url does not begin with https" in caplog.text) == (scheme == "http")
