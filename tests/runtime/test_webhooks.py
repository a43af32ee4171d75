"""Push notifications. The guard is tested with a stubbed resolver, so nothing leaves loopback."""

import asyncio
import time

import httpx
import pytest
from aiohttp import web

from moot import Agent, Context
from moot import TaskState as S
from moot.client.transports.pool import open_http
from moot.protocol import errors
from moot.protocol.types import PushConfig, new_id
from moot.runtime.outbox.webhook_client import AllowedTargets, WebhookClient
from moot.settings import Settings
from moot.store.outbox import Webhook
from tests.support.runtime import serving, skip
from tests.support.subject import SUBJECT
from tests.support.waiting import eventually
from tests.support.webhook import receiver
from tests.trust.mesh import Mesh


async def send(agent, hook, **data):
    push = {"url": hook.url, "authentication": {"scheme": "Bearer", "credentials": "s3"}}
    message = {
        "messageId": new_id(),
        "role": "ROLE_USER",
        "parts": [{"data": data}],
        "metadata": {"skill": "chunks"},
    }
    body = {"message": message, "configuration": {"taskPushNotificationConfig": push}}
    async with httpx.AsyncClient(timeout=60) as http:
        return (await http.post(f"{agent.url}/rest/message:send", json=body)).json()["task"]


async def test_a_webhook_that_was_down_gets_everything_in_order_after_a_crash(services, store_url):
    agent = await services.agent(SUBJECT, store=store_url, webhook_allow="127.0.0.1", lease=1)
    async with receiver() as hook:
        hook.status = 503
        task = await send(agent, hook, count=10)
        assert task["status"]["state"] == S.COMPLETED, "a task never waits for its webhook"
        await eventually(lambda: hook.attempts >= 2)
        await agent.crash_and_restart()
        hook.status = 200
        await eventually(lambda: hook.has_state(S.COMPLETED))
    assert [int(headers["moot-position"]) for headers, _ in hook.received] == list(range(1, 14))
    assert {headers["authorization"] for headers, _ in hook.received} == {"Bearer s3"}
    assert hook.bodies[0]["task"]["id"] == task["id"]
    texts = [body["artifactUpdate"]["artifact"]["parts"][0]["text"] for body in hook.bodies[2:-1]]
    assert texts == [f"{number}," for number in range(10)]


async def test_what_was_given_up_is_on_the_task_and_redirects_are_not_followed(services):
    agent = await services.agent(SUBJECT, webhook_allow="localhost", delivery_attempts=2)
    async with receiver() as hook, agent.client() as client:
        hook.status = 307
        task = await send(agent, hook, count=1)

        async def given_up():
            return (await client.get(task["id"])).metadata.get("undelivered")

        assert await eventually(given_up) == [
            {
                "kind": "webhook",
                "id": task["id"],
                "after": "0",
                "attempts": 2,
                "error": "the webhook answered 307",
            }
        ]
        assert hook.attempts == 2


PRIVATE = [
    *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.0.1", "169.254.1.1", "100.64.0.1", "0.0.0.0"),
    *("224.0.0.1", "::1", "::", "fe80::1", "fc00::1", "fec0::1", "::ffff:127.0.0.1"),
    *("64:ff9b::a00:1", "2002:a00:1::"),
]


@pytest.mark.parametrize("address", PRIVATE)
async def test_a_name_that_resolves_to_a_private_address_is_never_dialled(address):
    async def resolver(host, port):
        return [address]

    with pytest.raises(errors.Forbidden, match="--webhook-allow"):
        # With no HTTP client, any attempt to dial would raise something else.
        await WebhookClient(None, AllowedTargets([]), resolver).post(
            PushConfig("http://hook.test/"), b"{}", {}
        )


async def test_the_address_that_was_checked_is_the_one_dialled():
    lookups = []

    async def resolver(host, port):
        lookups.append(host)
        return ["127.0.0.1"]

    async with receiver() as hook, open_http(Settings()) as http:
        config = PushConfig(hook.url.replace("127.0.0.1", "hook.test"))
        await WebhookClient(http, AllowedTargets(["hook.test"]), resolver).post(config, b"{}", {})
    assert lookups == ["hook.test"]
    assert hook.received[0][0]["host"].startswith("hook.test:")


@pytest.mark.parametrize(
    "url",
    [
        *("http://localhost/", "http://a.localhost./", "http://127.1/", "http://2130706433/"),
        *(
            "http://[::1]/",
            "http://0x7f.0.0.1/",
            "file:///tmp/x",
            "http://",
            "http://a:b@hook.test/",
        ),
    ],
)
def test_a_plainly_wrong_url_is_refused_at_once(url):
    with pytest.raises(errors.InvalidParams):
        AllowedTargets([]).check(PushConfig(url))


def test_allowances_and_credentials():
    targets = AllowedTargets(["10.0.0.0/24"])
    targets.check(PushConfig("https://hook.test/"))
    targets.check(PushConfig("http://10.0.0.7/"))
    for config in (
        PushConfig("http://10.0.1.7/"),
        PushConfig("https://hook.test/", token="a\r\nb: c"),
    ):
        with pytest.raises(errors.InvalidParams):
            targets.check(config)


@pytest.mark.parametrize("layout", ["ports", "paths"])
async def test_fifty_receivers_that_hang_delay_no_other(tmp_path, layout):
    hung, healthy = set(), asyncio.Queue()

    async def handle(request):
        if request.path == "/healthy":
            healthy.put_nowait(time.monotonic())
            return web.Response()
        hung.add(str(request.url))
        return await asyncio.Future()

    agent = Agent("brief", "Answers at once.")

    @agent.skill()
    async def answer(ctx: Context) -> str:
        """Say yes."""
        return "yes"

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    for _ in range(50 if layout == "ports" else 1):
        await web.TCPSite(runner, "127.0.0.1", 0).start()
    servers = [f"http://127.0.0.1:{port}" for _, port in runner.addresses]
    urls = [f"{servers[number % len(servers)]}/{number}" for number in range(50)]
    async with Mesh(tmp_path) as mesh:
        mesh.push_async_callback(runner.cleanup)
        await mesh.lone(agent, webhook_allow=("127.0.0.1",))
        http = await mesh.enter_async_context(open_http(Settings()))

        async def send_with(url):
            message = {"messageId": new_id(), "role": "ROLE_USER", "parts": [{"text": "go"}]}
            asked = {"taskPushNotificationConfig": {"url": url}}
            body = {"message": message, "configuration": asked}
            assert (await http.post(f"{mesh.url('brief')}/rest/message:send", json=body)).is_success

        for url in urls:
            await asyncio.gather(*(send_with(url) for _ in range(20)))
        began = time.monotonic()
        await send_with(f"{servers[0]}/healthy")
        assert await healthy.get() - began < 1
        await eventually(lambda: len(hung) == 50)


async def test_a_task_that_waited_for_its_turn_still_posts():
    agent = Agent("queue", "Takes turns.")

    @agent.skill(key=lambda ctx: "one")
    async def work(ctx: Context):
        """Work."""
        await ctx.sleep(float(ctx.text))

    async with receiver() as hook, serving(agent, webhook_allow=["127.0.0.1"]) as served:
        await served.client.send("60", wait=False)
        task_id = (await served.client.send("0", wait=False)).task_id
        webhook = Webhook(PushConfig(url=hook.url, id="hook", task_id=task_id), "1.0")
        await served.runtime.outbox.add_config(webhook, 1)
        await served.runtime.outbox.suspend()
        skip(served, minutes=2)
        await eventually(lambda: hook.has_state(S.COMPLETED))
