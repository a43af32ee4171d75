"""A webhook does not outlive the right to it."""

import asyncio
from contextlib import suppress

import pytest

from moot import Agent, Client, Context
from moot.protocol.errors import Unauthenticated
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
    headers = {"a2a-version": "1.0", **bearer(token)}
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
