import asyncio
import time
from pathlib import Path

import pytest

from moot.match.embedder import load
from moot.protocol.cards.model import Provider, Skill
from moot.protocol.errors import Forbidden, TooLarge, UsageError
from moot.settings import LIGHT_MODEL
from tests.cli import command
from tests.gateway.mesh import ROUTE, payroll, running_mesh, travel, weather
from tests.support.scripted import card, respond, scripted
from tests.support.waiting import eventually

NOWHERE = "http://agent.invalid"

GREETER = """
from moot import Agent

agent = Agent("greeter", "{description}")
agent.skill(id="greet", examples=["{example}"])(lambda ctx: "Hello")
"""


async def test_each_filter_narrows_a_list_and_a_search(tmp_path):
    scan = Skill("scan", "Scan", "Read a snow photo.", ["Images"], input_modes=["image/*"])
    plain = {"default_input_modes": ["text/plain"], "default_output_modes": ["text/plain"]}
    skill = {"id": "ski", "name": "Ski", "description": "Report the snow.", "tags": ["outdoors"]}
    vendors = {**card(NOWHERE), "skills": [skill], "defaultOutputModes": ["text/csv"]}
    async with scripted(respond(vendors)) as host:
        config = {"agents": {"vendor": {"url": host.url, "allow_unsigned": True}}}
        async with running_mesh(tmp_path, config=config) as mesh:
            await mesh.pretend(weather(), NOWHERE, **plain)
            acme = Provider("Acme", "https://example.org")
            await mesh.pretend(payroll(), NOWHERE, skills=[scan], provider=acme, **plain)
            await eventually(lambda: mesh.find(name="vendor"))
            for wanted, expected in [
                ({"tag": "outdoors"}, {"weather", "vendor"}),
                ({"tag": "images"}, {"payroll"}),
                ({"skill": "ski"}, {"vendor"}),
                ({"skill": "forecast", "tag": "health"}, set()),
                ({"media_type": "image/png"}, {"payroll"}),
                ({"media_type": "text/csv"}, {"vendor"}),
                ({"binding": "rest"}, {"weather", "payroll"}),
                ({"binding": "JSONRPC"}, {"weather", "payroll", "vendor"}),
                ({"provider": "acme"}, {"payroll"}),
                ({"verified": True, "tag": "outdoors"}, {"weather"}),
                ({"verified": False}, {"vendor"}),
            ]:
                assert set(await mesh.find(**wanted)) == expected, wanted
                assert set(await mesh.find(text="snow", **wanted)) == expected, wanted


async def test_callers_find_and_reach_only_what_they_may_use(tmp_path):
    rules = {
        "*": {"callers": ["*"]},
        "travel": {"callers": ["caller-a"]},
        "weather": {"skills": {"forecast": ["*"], "pollen": ["caller-a"]}, "listed": True},
    }
    agents, config = (weather(), travel(), payroll()), {"policy": {"agents": rules}}
    async with running_mesh(tmp_path, *agents, config=config, auth=True) as mesh:
        assert list(await mesh.find("caller-a", tag="outdoors")) == ["travel", "weather"]
        found = await mesh.find("caller-b", tag="outdoors")
        assert [skill["id"] for skill in found.pop("weather")["card"]["skills"]] == ["forecast"]
        assert found == await mesh.find("caller-b", tag="health") == {}
        wish = "book a flight; how bad is the pollen count?"
        asking = {"name": "find_agents", "arguments": {"query": wish}}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": asking}

        async def shown_to(caller):
            answers = [
                await mesh.post("/registry/find", {"text": wish}, caller),
                await mesh.post("/search", {"query": {"text": wish}}, caller),
                await mesh.post("/mcp", call, caller),
                await mesh.get("/agents", caller),
                await mesh.get("/.well-known/ard.json", caller),
            ]
            return [each.raise_for_status().text for each in answers]

        assert all("travel" in text and "pollen" in text for text in await shown_to("caller-a"))
        texts = await shown_to("caller-b")
        texts.append((await mesh.get("/agents/weather/history", "caller-b")).text)
        texts.append(public := (await mesh.http.get(f"{mesh.url}/.well-known/ard.json")).text)
        reply = await mesh.send("book a flight", caller="caller-b")
        texts.append(f"{reply.text} {reply.metadata}")
        assert not any("travel" in text or "pollen" in text for text in texts)
        assert ("weather" in public, "payroll" in public) == (True, False)
        assert (await mesh.get("/agents/travel/history", "caller-b")).status_code == 404
        assert (await mesh.get("/agents/travel@1.0.0/rest/tasks", "caller-b")).status_code == 403
        assert (await mesh.send("book a flight", "travel@1.0.0")).text == "Window or aisle?"


async def test_the_commands_filter_and_show_a_history(mesh):
    async def moot(*arguments):
        flags = ["--gateway", mesh.url, "--token", mesh.token("caller-a")]
        done = await asyncio.to_thread(command.moot, Path(), *arguments, *flags)
        assert done.returncode == 0, done.stderr
        return done.stdout

    listed, history = await asyncio.gather(
        moot(
            "search", "snow on my flight", "--skill", "forecast", "--binding", "grpc", "--verified"
        ),
        moot("agents", "--history", "weather"),
    )
    assert [line.split()[:2] for line in listed.splitlines()[1:]] == [["weather", "forecast"]]
    assert history.splitlines()[1].startswith("1.0.0")


async def test_a_refused_card_leaves_the_index_as_it_was(tmp_path):
    async with running_mesh(tmp_path, max_card=20_000) as mesh:
        await mesh.pretend(weather(), NOWHERE)
        before = await mesh.find(text="snow")
        with pytest.raises(TooLarge):
            await mesh.pretend(weather(), NOWHERE, description="snow " * 5000)
        with pytest.raises(Forbidden, match="belongs to another key"):
            await mesh.pretend(weather(), NOWHERE, folder=tmp_path / "other", description="Other")
        assert await mesh.find(text="snow") == before != {}


async def test_a_history_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("moot_gateway.registry.registry._MOST_CARDS", 3)
    async with running_mesh(tmp_path) as mesh:
        for number in range(5):
            await mesh.pretend(weather(), NOWHERE, instance="one", description=f"Number {number}")
        await mesh.restart()
        history = (await mesh.get("/agents/weather/history")).json()
    assert (len(history), history[0]["card"]["description"]) == (3, "Number 4")


async def test_with_a_model_the_gateway_finds_and_routes_by_meaning(tmp_path):
    model = LIGHT_MODEL
    try:
        await asyncio.to_thread(load, model, None)
    except UsageError as error:
        pytest.skip(str(error))
    async with running_mesh(tmp_path, weather(), travel(), search_model=model) as mesh:

        async def has_model():
            return (await mesh.post("/registry/find", {})).json()["method"] == "semantic"

        await eventually(has_model)
        await mesh.add(payroll())
        assert next(iter(await mesh.find(text="how much did I earn?"))) == "payroll"
        reply = await mesh.send("is a storm coming?")
        assert (reply.metadata["agent"], reply.metadata[ROUTE]["method"]) == ("weather", "semantic")
        for vague in ("and the day after?", "are you sure?", "thanks", "tell me more"):
            later = await mesh.send(vague, context_id=reply.context_id)
            assert later.metadata["agent"] == "weather", vague
        for text, agent in [
            ("show my payslip", "payroll"),
            ("and tomorrow?", "payroll"),
            ("will it snow?", "weather"),
        ]:
            later = await mesh.send(text, context_id=reply.context_id)
            assert later.metadata["agent"] == agent, text


async def test_only_an_address_that_nobody_serves_is_said_to_fall_silent(tmp_path, caplog):
    async with running_mesh(tmp_path, registration_lease=1) as mesh:
        await mesh.pretend(weather(), NOWHERE, instance="before-the-restart")
        await mesh.pretend(payroll(), NOWHERE)

        async def only_weather_is_left():
            await mesh.pretend(weather(), NOWHERE, instance="after-the-restart")
            return list(await mesh.find()) == ["weather"]

        await eventually(only_weather_is_left)
        silent = [line for line in caplog.messages if "fell silent" in line]
    assert silent == [f"payroll at {NOWHERE} fell silent"]


async def test_cards_refresh_the_dead_drop_out_and_the_registry_outlasts_a_restart(services):
    """Real processes, and the default lease."""
    source = services.folder / "greeter.py"
    source.write_text(GREETER.format(description="Says hello.", example="say hello"))
    gateway = await services.gateway()
    agent = await services.agent(source, join=gateway)
    source.write_text(GREETER.format(description="Welcomes guests.", example="welcome a guest"))
    await agent.crash_and_restart()
    await eventually(lambda: services.listed(gateway, text="guests"), what="the new card")

    agent.pause()  # It cannot register again, so what the gateway lists comes from its store.
    await gateway.crash_and_restart()
    began = time.monotonic()
    listed = await services.listed(gateway, text="guests")
    assert listed["greeter"]["card"]["description"] == "Welcomes guests."
    while await services.listed(gateway):
        assert time.monotonic() - began < 15
        await asyncio.sleep(0.25)
    agent.resume()
    await eventually(lambda: services.listed(gateway), what="it to come back")
