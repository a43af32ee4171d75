"""What is charged, and that nothing is charged twice."""

import asyncio
from decimal import Decimal

import pytest

from moot import Agent, Context
from moot._utils.money import billionths, money_text
from moot.protocol.errors import UsageError
from moot.protocol.extensions import BUDGET
from moot_agents import ModelAgent
from tests.support.model_server import ModelServer, Says
from tests.support.runtime import crash, resume, serving, skip
from tests.support.subject import output, task_when
from tests.support.waiting import eventually


async def charged(runtime):
    rows = await runtime.tasks.usage.rows()
    return {row.model: (row.tokens, money_text(row.cost)) for row in rows if row.model}


async def test_waits_and_dry_runs_add_nothing_and_a_crash_only_what_it_cut_off():
    agent, attempts = Agent("spender", "Spends."), []

    @agent.skill()
    async def work(ctx: Context) -> str:
        """Work."""

        async def finished():
            await ctx.spend(tokens=1, model="finished")

        async def waiting():
            await ctx.spend(tokens=10, model="waiting")
            await ctx.sleep(3600)
            await ctx.spend(tokens=10, model="waiting")

        async def cut_off():
            await ctx.spend(tokens=100, model="cut off")
            attempts.append(1)
            if len(attempts) == 1:
                await asyncio.Event().wait()

        for _ in range(3):
            await ctx.spend(cost=0.1, model="outside")
        await ctx.step("finished", finished)
        await ctx.step("cut off", cut_off)
        await ctx.step("waiting", waiting)
        await ctx.ask("Go on?")
        await ctx.spend(cost=0.1, model="outside")
        return "done"

    async with serving(agent) as served:
        client, runtime = served.client, served.runtime
        task_id = (await client.send("go", wait=False)).task_id
        await eventually(lambda: attempts)
        await crash(served.worker, task_id)

        async def is_parked(reason):
            return (await runtime.tasks.get(task_id)).parked == reason

        await eventually(lambda: is_parked("suspended"))
        skip(served, hours=1)
        await eventually(lambda: is_parked("asking"))
        assert (await client.send("yes", task_id=task_id)).text == "done"
        assert await charged(runtime) == {
            "outside": (0, "0.40"),
            "finished": (1, "0.00"),
            "cut off": (200, "0.00"),
            "waiting": (20, "0.00"),
        }
        assert sum(row.tasks for row in await runtime.tasks.usage.rows()) == 1


@pytest.mark.parametrize("left", ["for an answer", "held"])
async def test_a_waiting_steps_tokens_count_once_however_its_run_ends(left):
    agent, runs = Agent("spender", "Spends."), []

    @agent.skill()
    async def work(ctx: Context) -> None:
        """Work."""

        async def waiting():
            await ctx.spend(tokens=10, model="m")
            await ctx.ask("Go on?")
            await ctx.sleep(3600)

        async def beside():
            await ctx.step("varies", int, left == "held" and len(runs) == 2)
            while left == "for an answer" and len(runs) == 1:
                await ctx.step("busy", asyncio.sleep, 0.01)

        runs.append(1)
        await asyncio.gather(ctx.step("waiting", waiting), beside())

    async with serving(agent, replay=False) as served:
        client = served.client
        task_id = (await client.send("go")).task_id
        await client.send("yes", task_id=task_id, wait=False)
        if left == "held":
            assert "held" in (await client.result(task_id)).metadata
            await resume(served.worker, task_id)
        await client.skip(3600)
        assert (await client.result(task_id)).metadata[BUDGET]["tokens"] == 10
        assert await charged(served.runtime) == {"m": (10, "0.00")}


async def test_a_bad_amount_is_refused_and_charges_nothing():
    agent, nan = Agent("spender", "Spends."), float("nan")
    bad = [{"cost": each} for each in (nan, -0.01, float("inf"), Decimal("sNaN"), "1,5", True, 1e7)]
    bad += [{"tokens": each} for each in (nan, -1, float("inf"), 2**63)]

    @agent.skill()
    async def work(ctx: Context) -> str:
        """Work."""
        for amounts in bad:
            with pytest.raises(ValueError, match="must be a number from 0"):
                await ctx.spend(**{"tokens": 1, "cost": 1, **amounts}, model="m")
        return "refused"

    async with serving(agent) as served:
        assert (await served.client.send("go")).text == "refused"
        assert await charged(served.runtime) == {}
    assert money_text(billionths(1.5e-7, "cost", 1)) == "0.00000015"


def model_agent(server, price):
    return ModelAgent("helper", "Helps.", model=server.entry(name="m", price=price), agents=False)


def graph_agent(server, price):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph

    from moot_agents import from_langgraph

    model = ChatOpenAI(model="m", base_url=server.url, api_key="k", stream_usage=True)

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_edge(START, "think")
    return from_langgraph(graph, "helper", prices={"m": price})


def sdk_agent(server, price):
    import openai

    import agents as sdk
    from moot_agents import from_openai_agent

    model = sdk.OpenAIChatCompletionsModel(
        "m", openai.AsyncOpenAI(base_url=server.url, api_key="k")
    )
    return from_openai_agent(sdk.Agent("helper", model=model), prices={"m": price})


@pytest.mark.parametrize("make", [model_agent, graph_agent, sdk_agent])
async def test_a_models_tokens_are_priced(make):
    async with ModelServer(Says("Hello.", tokens=1001)) as server:
        for price in ({"input": -1, "output": 1}, {"input": float("nan"), "output": 1}, {"in": 1}):
            with pytest.raises(UsageError, match="price"):
                make(server, price)
        async with serving(make(server, {"input": 0.075, "output": 0.3})) as served:
            assert (await served.client.send("Hi")).text == "Hello."
            assert await charged(served.runtime) == {"m": (1001, "0.0000753")}


@pytest.mark.parametrize("make", [model_agent, graph_agent, sdk_agent])
async def test_a_reply_that_is_cancelled_is_charged_for_what_had_arrived(make):
    said = Says("elephants " * 201, hold=asyncio.Event(), held=200)
    async with (
        ModelServer(said) as server,
        serving(make(server, {"input": 1, "output": 1})) as served,
    ):
        task_id = (await served.client.send("Hi", wait=False)).task_id
        await task_when(served.client, task_id, lambda task: output(task).count("eleph") == 200)
        await served.client.cancel(task_id)
        [(tokens, cost)] = (await eventually(lambda: charged(served.runtime))).values()
    assert 490 < tokens < 800  # 2,000 characters and the prompt
    assert Decimal(cost) == Decimal(tokens) / 10**6


async def test_a_task_that_is_cancelled_while_it_is_suspended_says_what_it_used():
    agent = Agent("spender", "Spends.")

    @agent.skill()
    async def work(ctx: Context) -> None:
        """Work."""
        await ctx.spend(tokens=7)
        await ctx.sleep(3600)

    async with serving(agent) as served:
        task_id = (await served.client.send("go", wait=False)).task_id
        await task_when(served.client, task_id, lambda task: "waiting" in task.metadata)
        await eventually(lambda: not served.worker.runs)
        assert (await served.client.cancel(task_id)).metadata[BUDGET]["tokens"] == 7


async def test_a_charge_in_a_finally_block_counts_at_a_cancel_and_not_at_a_wait():
    agent, working = Agent("spender", "Spends."), []

    @agent.skill()
    async def work(ctx: Context) -> None:
        """Work."""
        tokens = 1
        try:
            await ctx.ask("Go on?")
            working.append(tokens := 10)
            await asyncio.Event().wait()
        finally:
            await ctx.spend(tokens=tokens, model="m")

    async with serving(agent) as served:
        task_id = (await served.client.send("go")).task_id
        await served.client.send("yes", task_id=task_id, wait=False)
        await eventually(lambda: working)
        await served.client.cancel(task_id)
        assert await eventually(lambda: charged(served.runtime)) == {"m": (10, "0.00")}
