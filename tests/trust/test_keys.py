"""Joining, rotating and revoking. Each agent has a state folder of its own, as on another host."""

import asyncio
import os
import shutil

import pytest
from msgspec.structs import replace

from moot import Client
from moot.protocol.errors import Forbidden, MootError, Unauthenticated, UsageError
from moot.trust.invites import Invite
from moot.trust.keys import Key, key_path, own_key, read_keys, rotate, write_private
from moot.trust.signing import sign_card
from moot.trust.tokens import Signer
from tests.support import scripted
from tests.support.waiting import eventually
from tests.trust.mesh import agent, provider


async def invited(mesh, name, **settings):
    invite = await mesh.moot("invite", name)
    await mesh.join(name, invite=invite, state=str(mesh.folder / name), **settings)
    return invite


async def test_an_invite_enrols_one_key_once(mesh):
    await mesh.gateway()
    invite, thief = await invited(mesh, "front"), str(mesh.folder / "other")
    assert (await mesh.say(mesh.proxied("front"), mesh.token("reader"))).text == "reader for reader"
    assert not key_path(mesh.state, "front").exists()
    own = mesh.folder / "front"
    with pytest.raises(UsageError, match="that gateway's host"):
        await mesh.moot("token", "reader", state=own)
    with pytest.raises(Unauthenticated):
        await mesh.moot("send", "-a", "front", "hello", state=own)
    assert not key_path(own, "gateway").exists()  # It would count as the key that was pinned.
    await mesh.stop("front")

    async def refused(cause, invite, name="front"):
        with pytest.raises(UsageError, match=cause):
            await mesh.lone(agent(name), join=mesh.url(), invite=invite, state=thief)

    await refused("has been used", invite)
    await refused("is for front", invite, "back")
    await refused("damaged", invite[:-30])
    await refused("has expired", await mesh.moot("invite", "front", "--expires", "0.001"))
    withdrawn = await mesh.moot("invite", "front")
    await mesh.moot("keys", "revoke", withdrawn)
    await refused("revoked", withdrawn)
    stranger = Key().jwk
    elsewhere = replace(
        Invite.read(await mesh.moot("invite", "b")), x=stranger["x"], y=stranger["y"]
    )
    await refused("not the gateway that made", elsewhere.text(), "b")

    await mesh.join("front", invite=invite, state=str(mesh.folder / "front"))
    events = [row["event"] for row in await mesh.rows("audit", "-a", "front", "--outcome", "ok")]
    assert events[:3] == ["invite", "enrol", "register"]
    assert events.count("enrol") == 1


async def test_rotation_fails_no_call(mesh):
    await mesh.gateway()
    for name in ("front", "back", "asleep"):
        await invited(mesh, name)
    await mesh.stop("asleep")
    early, replies = mesh.token("reader"), []
    old = read_keys(key_path(mesh.folder / "front", "front"))[0].kid

    async def call_all_along():
        async with Client(mesh.proxied("front"), token=early) as client:
            while True:
                replies.append((await client.send("to back hello", skill="who")).text)

    calling = asyncio.create_task(call_all_along())
    new = await mesh.moot("keys", "rotate", "front", state=mesh.folder / "front")
    await mesh.moot("keys", "rotate", "asleep", state=mesh.folder / "asleep")
    await mesh.moot("keys", "rotate", "gateway")

    async def has_signed_anew():
        assert not calling.done(), calling.exception()
        return new in [row["credential"] for row in await mesh.rows("audit", "-a", "back")]

    await eventually(has_signed_anew)
    await mesh.moot("keys", "revoke", old)
    seen = len(replies)
    await eventually(lambda: calling.done() or len(replies) > seen + 10)
    assert calling.cancel(), calling.exception()
    assert set(replies) == {"agent:front for reader"}

    # It missed the gateway's rotation, and the gateway has missed its own.
    await mesh.join("asleep", state=str(mesh.folder / "asleep"))
    assert await mesh.status(mesh.url("asleep"), mesh.token("reader")) == 200
    retiring = [row for row in await mesh.rows("keys", "list") if row["status"] == "retiring"]
    await mesh.moot("keys", "revoke", next(r["id"] for r in retiring if r["name"] == "gateway"))
    await mesh.until_status(mesh.url("back"), early, 401)
    reply = await mesh.say(mesh.proxied("front"), mesh.token("reader"), "to back hello")
    assert reply.text == "agent:front for reader"
    with pytest.raises(Forbidden, match="no key"):
        await mesh.moot("keys", "revoke", "gateway")


async def test_a_revocation_reaches_replicas_and_agents_and_outlasts_the_gateway(mesh, store_url):
    await mesh.gateway(store=store_url)
    await mesh.gateway(name="replica", store=store_url)
    await invited(mesh, "front", join=mesh.url("replica"))
    kept, lost, url = mesh.token("reader"), mesh.token("leaver"), mesh.url("front")
    async with Client(url, token=lost) as client:
        events = client.stream("count", skill="who")
        await anext(events)
        await mesh.moot("keys", "revoke", "leaver")
        with pytest.raises(Unauthenticated, match="revoked"):
            async for _ in events:
                pass
    assert await mesh.status(url, mesh.token("leaver")) == 200
    await eventually(lambda: mesh.rows("audit", "--caller", "leaver", "--outcome", "refused"))
    await asyncio.gather(*map(mesh.stop, ("gateway", "replica", "front")))
    await mesh.lone(agent("front"), join=mesh.url("replica"), state=str(mesh.folder / "front"))
    assert [await mesh.status(mesh.url("front"), token) for token in (kept, lost)] == [200, 401]


async def test_a_revoked_caller_and_a_revoked_agent_can_be_let_in_again(mesh):
    await mesh.gateway()
    await invited(mesh, "front")
    url = mesh.proxied("front")
    await mesh.say(url, mesh.token("reader"))
    before = mesh.token("reader")
    await mesh.moot("keys", "revoke", "reader")
    await mesh.until_status(mesh.url("front"), before, 401)
    assert (await mesh.say(url, mesh.token("reader"))).text == "reader for reader"

    await mesh.moot("keys", "revoke", "front")
    await mesh.until_status(mesh.url("front"), mesh.token("reader"), 503)  # Its keyring is stale.
    await asyncio.gather(*map(mesh.stop, ("gateway", "front")))
    await mesh.lone(agent("front"), join=mesh.url(), state=str(mesh.folder / "front"))
    assert await mesh.status(mesh.url("front"), mesh.token("reader")) == 503
    await mesh.stop("front")
    await mesh.gateway()
    (key,) = read_keys(key_path(mesh.folder / "front", "front"))
    own = Signer("front", key).header("gateway").removeprefix("Bearer ")
    with pytest.raises(Unauthenticated, match=f"{key.kid} has been revoked"):
        await mesh.say(mesh.url(), own)
    with pytest.raises(UsageError, match="moot keys rotate"):
        await invited(mesh, "front")
    await mesh.moot("keys", "rotate", "front", state=mesh.folder / "front")
    await invited(mesh, "front")
    assert await mesh.status(mesh.url("front"), mesh.token("reader")) == 200
    await asyncio.gather(*map(mesh.stop, ("gateway", "front")))
    await mesh.lone(agent("front"), join=mesh.url(), state=str(mesh.folder / "front"))
    assert await mesh.status(mesh.url("front"), mesh.token("reader")) == 200


async def test_mounted_keys_work_until_they_are_revoked(mesh):
    made, own = mesh.folder / "made", mesh.folder / "own"
    for name in ("gateway", "front"):
        await mesh.moot("keys", "new", name, state=made)
    for state, name in ((mesh.state, "gateway"), (own, "front")):
        (state / "keys").mkdir(parents=True)
        shutil.copy(key_path(made, name), state / "keys")
    (mesh.state / "trusted").symlink_to(made / "trusted")
    (own / "trusted").symlink_to(mesh.folder / "absent")  # Not even root can write there.
    await mesh.gateway(registration_lease=0.5)
    await mesh.join("front", state=str(own))
    assert [row["verified"] for row in await mesh.rows("agents")] == [True]

    write_private(key_path(own, "front"), (new := Key()).pem())  # The secret is replaced outright.

    async def is_enrolled():
        return new.kid in [row["id"] for row in await mesh.rows("keys", "list")]

    await eventually(is_enrolled)
    token = mesh.token("operator", operator=True)
    (made / "trusted" / "broken.json").write_text("{")  # It must not hold up a revocation.
    assert "front's agent" in await mesh.moot("keys", "revoke", "front", "--token", token)

    async def is_unlisted():
        return not await mesh.rows("agents")

    await eventually(is_unlisted)


async def test_a_vendors_keys_verify_cards_and_do_nothing_else(mesh):
    await mesh.gateway()
    key, card = Key(), {}

    async def serve(peer):
        return await scripted.respond(card)(peer)

    async with provider() as site, scripted.scripted(serve) as vendor:
        card.update(sign_card(scripted.card(vendor.url), [key]))
        with pytest.raises(MootError, match="not trusted"):
            await mesh.moot("register", vendor.url, "--name", "outside")
        site.keys = []
        with pytest.raises(MootError, match="no public key"):
            await mesh.moot("keys", "trust", "vendor", f"{site.url}/keys")
        site.keys = [key.jwk]
        assert key.kid in await mesh.moot("keys", "trust", "vendor", f"{site.url}/keys")
        await mesh.moot("register", vendor.url, "--name", "outside")
        assert [row["verified"] for row in await mesh.rows("agents")] == [True]
        await mesh.moot("keys", "revoke", "vendor")

        async def is_unlisted():
            return not await mesh.rows("agents")

        await eventually(is_unlisted, 30)

    (file := mesh.folder / "key.pem").write_bytes((other := Key()).pem())
    token = Signer("vendor", other).header("gateway").removeprefix("Bearer ")
    await mesh.moot("keys", "trust", "vendor", file)
    assert await mesh.status(mesh.url(), token) == 401
    await mesh.moot("keys", "trust", "vendor", file, "--agent")
    assert await mesh.status(mesh.url(), token) == 200


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize(("mode", "owner"), [(0o700, 10001), (0o777, 0)])
def test_a_key_that_root_rotates_goes_to_the_owner_of_a_private_folder(tmp_path, mode, owner):
    own_key(tmp_path, "desk")
    os.chown(tmp_path / "keys", 10001, 10001)
    (tmp_path / "keys").chmod(mode)
    rotate(tmp_path, "desk")
    assert key_path(tmp_path, "desk").stat().st_uid == owner
