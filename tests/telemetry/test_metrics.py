"""/metrics, with several services in one process."""

import httpx
import pytest
from msgspec.structs import replace

from moot import Agent, Client, MootError
from moot.protocol.errors import Unavailable
from moot.server.agent_app import running_agent
from moot.telemetry.metrics import MOST_SERIES, Metrics
from moot.testing import serve
from moot.trust.tokens import MESH, issue
from tests.support.waiting import eventually
from tests.telemetry.office import clerk, scrape


async def test_each_service_counts_its_own_work(mesh):
    await mesh.send("clerk count", "manager", skill="delegate")
    await mesh.send("go", "manager", skill="cope")
    await mesh.send("absent", "manager", skill="notify")
    async with mesh.client("manager") as client:
        with pytest.raises(MootError):
            await client.get("no-such-task")
    await mesh.http.post(f"{mesh.url}/rpc", json={})

    gateway = await scrape(mesh, mesh.url)
    assert gateway("moot_requests_total", outcome="ok") == 3
    assert gateway("moot_requests_total", operation="GetTask", outcome="task_not_found") == 1
    assert gateway("moot_request_duration_seconds_bucket", le="+Inf") == 4
    assert gateway("moot_request_duration_seconds_sum") > 0
    assert gateway("moot_refusals_total", reason="unauthenticated") == 1
    assert gateway("moot_registry_agents", status="healthy") == 2
    assert gateway("moot_registry_instances") == 2

    manager = await scrape(mesh, mesh.urls["manager"])
    assert manager("moot_tasks_total") == manager("moot_tasks_total", state="completed") == 3
    assert manager("moot_task_duration_seconds_count", skill="cope") == 1
    assert manager("moot_tokens_total") == 105
    assert manager("moot_operations_total", kind="call", target="clerk", outcome="failed") == 1
    assert manager("moot_operations_total", kind="step", target="") == 3

    other = await scrape(mesh, mesh.urls["clerk"])
    assert other("moot_tasks_total", skill="refuse", state="failed") == 1
    assert other("moot_tokens_total") == 20
    await reaches(mesh, mesh.urls["manager"], moot_outbox_backlog=1)


async def test_tokens_spent_before_a_question_are_counted_once():
    agent = Agent("spender")

    @agent.skill
    async def spend(ctx):
        for tokens in (1, 10):
            await ctx.spend(tokens=tokens)
            await ctx.ask("More?")
        await ctx.spend(tokens=100)

    async with serve(agent) as client, httpx.AsyncClient() as http:
        task_id = (await client.send("go")).task_id
        for _ in range(2):
            await client.send("yes", task_id=task_id)
        scraped = (await http.get(f"{client.url}/metrics")).text
    assert 'moot_tokens_total{skill="spend"} 111.0' in scraped


async def reaches(mesh, url, **wanted):
    async def holds():
        total = await scrape(mesh, url)
        return all(total(name) == value for name, value in wanted.items())

    await eventually(holds, what=str(wanted))


async def test_queue_streams_and_recoveries(mesh):
    settings = replace(mesh.settings, max_running=1, lease=2)
    async with running_agent(clerk("busy"), settings) as host:
        url = host.addresses.local.url
        async with Client(url, token=mesh.token("caller-a")) as client:
            stream = client.stream("go", skill="ponder")
            await anext(stream)
            queued = await client.send("go", skill="ponder", wait=False)
            await reaches(mesh, url, moot_running_tasks=1, moot_queued_tasks=1, moot_open_streams=1)
            await stream.aclose()
            await client.cancel(queued.task_id)
        await reaches(mesh, url, moot_queued_tasks=0, moot_open_streams=0, moot_recoveries_total=0)
        total = await scrape(mesh, url)
        assert total("moot_tasks_total", state="canceled") == 1
        assert total("moot_requests_total", operation="SendStreamingMessage", outcome="canceled")
    async with running_agent(clerk("busy"), settings) as host:
        await reaches(mesh, host.addresses.local.url, moot_recoveries_total=1)


async def test_who_may_scrape(mesh):
    scraper = {
        "authorization": f"Bearer {issue(mesh.folder, 'scraper', metrics=True, lifetime=600)}"
    }
    for url, audience in ((mesh.url, MESH), (mesh.urls["clerk"], "clerk")):
        assert (await mesh.http.get(f"{url}/metrics")).status_code == 401
        refused = await mesh.http.get(f"{url}/metrics", headers=mesh.headers("caller-a", audience))
        assert refused.status_code == 403 and "--metrics" in refused.text
        assert (await mesh.http.get(f"{url}/metrics", headers=scraper)).status_code == 200
    async with serve(clerk()) as client, httpx.AsyncClient() as http:
        assert "moot_open_streams 0" in (await http.get(f"{client.url}/metrics")).text


async def test_labels_are_bounded_and_an_outage_costs_only_its_own_gauge():
    async def broken():
        raise Unavailable

    metrics = Metrics()
    counter = metrics.counter("calls_total", "Calls.", "to")
    histogram = metrics.histogram("seconds", "Times.", "to")
    metrics.gauge("backlog", "Owed.", broken)
    for number in range(MOST_SERIES + 7):
        counter.add((f'"\n{number}',))
        histogram.observe((str(number),), 1)
    lines = (await metrics.scrape()).decode().splitlines()
    assert sum(line.startswith("calls_total") for line in lines) == MOST_SERIES + 1
    assert {'calls_total{to="other"} 7.0', 'seconds_bucket{le="1.0",to="other"} 7.0'} <= set(lines)
    assert not any(line.startswith("backlog") for line in lines)
