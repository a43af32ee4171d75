"""A webhook does not outlive the right to it."""

import asyncio
from contextlib import aclosing, suppress

import pytest

from moot import Agent, Client, Context
from moot.protocol.errors import Unauthenticated
from moot.server.admin.keyring_manager import KeyringManager
from moot.store.connect import connect
from moot.trust.callers import Caller
from moot.trust.keyring import identity
from moot.trust.tokens import Signer
from tests.support.waiting import eventually
from tests.support.webhook import receiver
from tests.trust.mesh import bearer

LOOPBACK = ("127.0.0.1",)


@pytest.fixture
def release():
    return asyncio.Event()


@pytest.fixture
def slow(release):
    made = Agent("slow", "Outlasts its caller.")

    @made.skill()
    async def work(ctx: Context) -> str:
        """Answer once the test lets it."""
        await release.wait()
        return f"result of {ctx.text}"

    return made


async def post(mesh, url, token, body):
    headers = {"a2a-version": "1.0", **bearer(await mesh.token_at(url, token))}
    return (await mesh.http.post(url, json=body, headers=headers)).raise_for_status().json()


async def send(mesh, url, token, text, hook):
    message = {"messageId": text, "role": "ROLE_USER", "parts": [{"text": text}]}
    asked = {"returnImmediately": True, "taskPushNotificationConfig": {"url": hook.url}}
    body = {"message": message, "configuration": asked}
    return (await post(mesh, f"{url}/rest/message:send", token, body))["task"]["id"]


async def given_up(mesh, name, task):
    async def look():
        async with Client(mesh.url("slow"), token=mesh.token(name)) as client:
            with suppress(Unauthenticated):  # This token was made just before the revocation.
                return (await client.get(task)).metadata.get("undelivered")

    return await eventually(look)


async def test_a_revoked_callers_webhooks_stop_and_its_later_tasks_have_theirs(mesh, slow, release):
    token = mesh.token("leaver")  # It makes the key that the agent is to trust.
    await mesh.lone(slow, auth=True, webhook_allow=LOOPBACK)
    async with receiver() as hook:
        task = await send(mesh, mesh.url("slow"), token, "before", hook)
        await eventually(lambda: hook.received)
        await mesh.moot("keys", "revoke", "leaver")
        release.set()
        assert "was revoked" in (await given_up(mesh, "leaver", task))[0]["error"]
        await send(mesh, mesh.url("slow"), mesh.token("leaver"), "after", hook)
        await eventually(lambda: "result of after" in str(hook.bodies))
        assert "result of before" not in str(hook.bodies)


@pytest.mark.parametrize(("way", "kind"), [("url", "token"), ("proxied", "api-key")])
async def test_a_revoked_credential_takes_only_its_own_webhooks(mesh, slow, release, way, kind):
    await mesh.gateway()
    await mesh.join(slow, webhook_allow=LOOPBACK)
    url, kept = getattr(mesh, way)("slow"), mesh.token("holder")
    is_token = kind == "token"
    lost = mesh.token("holder") if is_token else await mesh.moot("keys", "api-key", "holder")
    async with receiver() as own, receiver() as other:
        opened = await send(mesh, url, lost, "theirs", other)
        task = await send(mesh, url, kept, "mine", own)
        configs = f"{url}/rest/tasks/{task}/pushNotificationConfigs"
        await post(mesh, configs, lost, {"id": "added", "url": other.url})
        await mesh.moot("keys", "revoke", lost)
        await mesh.until_status(mesh.url("slow"), lost, 401)
        release.set()
        await eventually(lambda: "result of mine" in str(own.bodies))
        for each, config in ((opened, opened), (task, "added")):
            (stopped,) = await given_up(mesh, "holder", each)
            assert (stopped["id"], "was revoked" in stopped["error"]) == (config, True)
        assert "result of" not in str(other.bodies)

        await post(mesh, configs, kept, {"id": "added", "url": other.url})
        await eventually(lambda: "result of mine" in str(other.bodies))


async def test_a_policy_that_shuts_a_caller_out_stops_its_webhooks(mesh, slow, release, caplog):
    await mesh.gateway()
    await mesh.join(slow, webhook_allow=LOOPBACK)
    url = mesh.url("slow")
    async with receiver() as hook:
        for name in ("leaver", "stayer"):
            await send(mesh, url, mesh.token(name), name, hook)
        await mesh.stop("gateway")
        await mesh.gateway('[policy.agents.slow]\ncallers = ["stayer"]')
        await mesh.until_status(url, mesh.token("leaver"), 403)
        release.set()
        await eventually(lambda: "result of stayer" in str(hook.bodies))
        await eventually(lambda: "leaver may no longer call this agent" in caplog.text)
        assert "result of leaver" not in str(hook.bodies)


@pytest.mark.parametrize("where", ["agent", "replica"])
async def test_no_post_starts_once_a_revocation_is_confirmed(mesh, slow, release, caplog, where):
    token = mesh.token("leaver")
    seldom = {"trust_refresh": 600, "registration_lease": 2400}
    if where == "agent":  # The revocation is made at one gateway, and the agent hears from another.
        await mesh.gateway(**seldom)
        await mesh.join(slow, webhook_allow=LOOPBACK, **seldom)
        await mesh.gateway(name="other", **seldom)
    else:  # The revocation is made by a replica, which shares only the store.
        await mesh.lone(slow, auth=True, webhook_allow=LOOPBACK, **seldom)
        settings = mesh.hosts["slow"].settings
    async with receiver() as hook:
        await send(mesh, mesh.url("slow"), token, "before", hook)
        await eventually(lambda: len(hook.received) == 2)
        if where == "agent":
            operator = mesh.token("boss", operator=True)
            await post(mesh, f"{mesh.url('other')}/admin/revocations", operator, {"what": "leaver"})
        else:
            async with aclosing(await connect(settings.store_url("slow"))) as database:
                replica = KeyringManager(
                    settings, database, Signer("slow", identity(mesh.state, "slow"))
                )
                await replica.revoke(Caller("moot", "boss"), "leaver")
        release.set()
        await eventually(lambda: "leaver was revoked" in caplog.text)
        assert hook.attempts == 2


async def test_a_post_waits_while_the_gateway_cannot_say_what_is_revoked(mesh, slow, release):
    await mesh.gateway()
    await mesh.join(slow, webhook_allow=LOOPBACK, delivery_attempts=1)
    token = mesh.token("stayer")
    assert await mesh.status(mesh.url("slow"), token) == 200
    await mesh.stop("gateway")
    release.set()
    async with receiver() as hook, Client(mesh.url("slow"), token=token) as client:
        task = await send(mesh, mesh.url("slow"), token, "later", hook)

        async def has_result():
            return (await client.get(task)).artifacts

        await eventually(has_result)
        assert not hook.attempts
        await mesh.gateway()
        await eventually(lambda: "result of later" in str(hook.bodies))
