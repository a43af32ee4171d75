import asyncio

import pytest
from msgspec.structs import replace

from moot.protocol.errors import UnsupportedOperation
from moot_gateway.app import running_gateway
from moot_gateway.registry import search
from moot_gateway.router import corrections
from tests.cli.command import moot
from tests.gateway.mesh import ROUTE, payroll, running_mesh, travel, weather
from tests.support.embeddings import serving_embeddings
from tests.support.waiting import eventually

PATH = "/admin/corrections"
WRONG = "is my rainy day bonus forecast to arrive?"
PARAPHRASE = "when is the rainy day bonus forecast to arrive"


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corrections")
    async with running_mesh(folder, weather(), travel(), payroll(), auth=True) as mesh:
        yield mesh


@pytest.fixture
async def mesh(shared):
    yield shared
    for each in await listed(shared):
        await remove(shared, each["id"])


async def listed(mesh):
    return (await mesh.get(PATH)).raise_for_status().json()


async def remove(mesh, id):
    return await mesh.http.delete(f"{mesh.url}{PATH}/{id}", headers=mesh.headers())


async def correct(mesh, **body):
    return (await mesh.post(PATH, body)).raise_for_status().json()


async def routed(mesh, text, **options):
    return (await mesh.send(text, **options)).metadata[ROUTE]["agent"]


async def best(mesh, text, url=""):
    address = f"{url or mesh.url}/registry/find"
    found = (await mesh.http.post(address, json={"text": text}, headers=mesh.headers())).json()
    return found["method"], next((each["name"] for each in found["agents"]), "")


async def test_a_correction_moves_the_request_and_its_like_until_it_is_removed(mesh):
    reply = await mesh.send(WRONG)
    assert reply.metadata["agent"] == await routed(mesh, PARAPHRASE) == "weather"
    made = await correct(mesh, task=reply.task_id, agent="payroll")
    assert (made["text"], made["skill"], made["user"]) == (WRONG, "payslip", "caller-a")
    assert await routed(mesh, WRONG) == await routed(mesh, PARAPHRASE) == "payroll"
    assert await routed(mesh, "is rain forecast to arrive in Oslo?") == "weather"
    assert await listed(mesh) == [made]
    assert (await remove(mesh, made["id"])).status_code == 200
    assert (await remove(mesh, made["id"])).status_code == 404
    assert await routed(mesh, WRONG) == "weather"
    audit = (await mesh.get("/admin/audit")).text
    assert '"correct"' in audit and '"uncorrect"' in audit and "bonus" not in audit


async def test_a_second_correction_of_a_request_replaces_the_first(mesh):
    await correct(mesh, text=WRONG, agent="payroll")
    await correct(mesh, text=WRONG.upper(), skill="pollen")
    assert [(each["agent"], each["skill"]) for each in await listed(mesh)] == [
        ("weather", "pollen")
    ]


async def test_a_request_that_none_fits_is_not_even_a_follow_up(mesh):
    await correct(mesh, text=WRONG, none=True)
    first = await mesh.send("will it rain in Oslo?")
    assert await routed(mesh, PARAPHRASE, context_id=first.context_id) == ""


async def test_a_lone_agent_does_not_get_what_none_fits(tmp_path):
    config = {"router": {"unmatched": "refuse"}}
    async with running_mesh(tmp_path, weather(), auth=True) as mesh:
        await correct(mesh, text=WRONG, none=True)
        assert await routed(mesh, WRONG) == ""
        mesh.config = config
        await mesh.restart()
        with pytest.raises(UnsupportedOperation, match="No agent fits"):
            await mesh.send(WRONG)


async def test_replicas_share_corrections_and_an_erasure_removes_them(mesh, monkeypatch):
    monkeypatch.setattr(corrections, "PERIOD", 0.05)
    async with running_gateway(replace(mesh.settings, port=0), {}) as replica:

        async def replica_finds(agent):
            return await best(mesh, WRONG, replica.addresses.local.url) == ("lexical", agent)

        reply = await mesh.send(WRONG, caller="dana")
        await correct(mesh, task=reply.task_id, agent="payroll")
        await eventually(lambda: replica_finds("payroll"))
        (await mesh.post("/admin/erasures", {"user": "dana"})).raise_for_status()
        await eventually(lambda: replica_finds("weather"))
    assert await listed(mesh) == []


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"text": WRONG}, "name the right agent or skill"),
        ({"text": WRONG, "agent": "payroll", "none": True}, "name the right agent or skill"),
        ({"agent": "payroll"}, "either a task's id or a request's text"),
        ({"text": "?!", "none": True}, "no words"),
        ({"text": "a" * 2001, "none": True}, "longer than 2000"),
        ({"text": WRONG, "agent": "payrol"}, "payroll"),
        ({"text": WRONG, "agent": "payroll", "skill": "pollen"}, "pollen"),
        ({"text": WRONG, "skill": "juggle"}, "no agent has"),
        ({"task": "absent", "none": True}, "TASK_NOT_FOUND"),
    ],
)
async def test_a_bad_correction_is_refused_with_its_cause(mesh, body, said):
    answer = await mesh.post(PATH, body)
    assert answer.is_client_error and said in answer.text
    assert await listed(mesh) == []


async def test_at_the_limit_only_a_replacement_is_taken(mesh, monkeypatch):
    monkeypatch.setattr(corrections, "MAX_CORRECTIONS", 1)
    await correct(mesh, text=WRONG, none=True)
    assert "remove some first" in (await mesh.post(PATH, {"text": "hi", "none": True})).text
    assert (await correct(mesh, text=WRONG, agent="payroll"))["agent"] == "payroll"


async def test_search_outlives_an_endpoint_that_is_down_or_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_FIRST_PAUSE", 0.02)
    with serving_embeddings() as endpoint:
        endpoint.status = 503
        settings = {"search_model": endpoint.model, "auth": True}
        async with running_mesh(tmp_path, weather(), **settings) as mesh:

            async def ranks_by_meaning():
                return await best(mesh, "regen") == ("semantic", "weather")

            await correct(mesh, text="zug", skill="pollen")
            endpoint.status = 200
            await eventually(ranks_by_meaning)
            endpoint.status = 500
            await mesh.add(payroll())
            assert await best(mesh, "my payslip") == ("lexical", "payroll")
            endpoint.status = 200
            await eventually(ranks_by_meaning)
            endpoint.size = 128
            assert await best(mesh, "my payslip") == ("lexical", "payroll")
            await eventually(ranks_by_meaning)
            assert await best(mesh, "my payslip") == ("semantic", "payroll")
            assert (await mesh.find(text="train"))["weather"]["skill"] == "pollen"


async def test_the_command_adds_lists_and_removes(mesh):
    async def run(*arguments, caller="operator"):
        access = {"MOOT_GATEWAY": mesh.url, "MOOT_TOKEN": mesh.token(caller)}
        return await asyncio.to_thread(moot, mesh.folder, "correction", *arguments, **access)

    add = "add", (await mesh.send(WRONG)).task_id, "--agent", "payroll"
    assert "Only an operator" in (await run(*add, caller="caller-a")).stderr
    assert "go to payroll/payslip" in (await run(*add)).stdout
    [made] = await listed(mesh)
    assert made["id"] in (await run("list")).stdout
    assert (await run("remove", made["id"])).returncode == 0
    assert await listed(mesh) == []
