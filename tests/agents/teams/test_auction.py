import asyncio

import pytest

from moot import Client, Failed, MootError, Rejected, TaskState
from moot.protocol.extensions import AUCTION
from moot.testing import serve
from tests.agents.teams.mesh import member, mesh_of, outcome, raising, record_of, team
from tests.support.model_server import ModelServer
from tests.support.sdk_agent import sdk_agent
from tests.support.waiting import eventually


def bidder(name, bid, answer=None):
    agent = member(name, answer)
    agent.bid(bid if callable(bid) else lambda: bid)
    return agent


def acts(record):
    return [f"{each['member']} {each['act']}" for each in record["acts"]]


async def test_the_best_fit_wins_and_the_loser_runs_nothing():
    cook = member("cook", description="Gives recipes for soup and bread.")
    vet = member("vet", description="Treats a sick cat or dog.")
    reply, record = await outcome([team("auction", ["cook", "vet"]), cook, vet], "my cat is sick")
    assert reply.text == "vet was here"
    assert (cook.heard, len(vet.heard)) == ([], 1)
    assert acts(record) == [
        "cook propose",
        "vet propose",
        "vet accept-proposal",
        "vet inform",
        "cook reject-proposal",
    ]


async def test_load_decides_between_equals():
    release = asyncio.Event()
    a, b = member("a", lambda ctx: release.wait()), member("b")
    async with serve(team("auction", [{"skill": "work"}]), a, b) as client:
        await client.send("job", wait=False)
        await eventually(lambda: a.heard)
        assert (await client.send("job")).text == "b was here"
        release.set()


async def test_the_next_bidder_stands_in_and_late_bids_are_ignored():
    async def dawdle():
        await asyncio.sleep(600)

    bidders = [
        bidder("late", dawdle),
        bidder("shy", None),
        bidder("cheap", lambda ctx, usual: -len(ctx.text)),
        bidder("clumsy", 9, raising(Failed("dropped it"))),
    ]
    auction = team("auction", [each.name for each in bidders], bid_timeout=2)
    reply, record = await outcome([auction, *bidders])
    assert reply.text == "cheap was here"
    assert acts(record)[4:] == [
        "clumsy accept-proposal",
        "clumsy failure",
        "cheap accept-proposal",
        "cheap inform",
    ]
    assert "within 2 s" in record["acts"][0]["reason"]


async def test_work_that_gives_no_result_is_not_awarded_again():
    quiet, spare = bidder("quiet", 2, lambda ctx: None), bidder("spare", 1)
    reply, _ = await outcome([team("auction", ["quiet", "spare"]), quiet, spare])
    assert (reply.state, reply.text, spare.heard) == (TaskState.COMPLETED, "Done by quiet.", [])


async def test_when_nobody_bids_each_reason_is_given():
    bidders = [bidder("busy", raising(Rejected("on holiday"))), bidder("odd", "high")]
    reply, _ = await outcome([team("auction", ["busy", "odd", "ghost"]), *bidders])
    assert reply.state is TaskState.FAILED
    assert all(each in reply.text for each in ("on holiday", "no bid from odd", "'ghost'"))


async def test_any_client_can_call_for_proposals_and_no_act_but_the_award_runs_a_skill():
    vet = member("vet", description="Treats a sick cat or dog.")
    async with serve(vet) as client:

        async def act(name, text="a sick cat"):
            return await client.send(text, metadata={AUCTION: {"act": name}})

        fitting, unfitting = await act("cfp"), await act("cfp", "file taxes")
        assert fitting.metadata[AUCTION]["bid"] > unfitting.metadata[AUCTION]["bid"] > 0
        assert not (await act("reject-proposal")).task_id
        with pytest.raises(MootError, match="act"):
            await act("haggle")
        assert [task async for task in client.tasks()] == vet.heard == []
        assert (await act("accept-proposal")).text == "vet was here"


async def test_a_model_rates_the_fit():
    async with ModelServer({"fit": {"a": 0.1, "b": 0.9}}) as model:
        auction = team("auction", ["a", "b"], model=model.entry())
        reply, _ = await outcome([auction, member("a"), member("b")])
    assert reply.text == "b was here"


async def test_another_vendor_s_agent_is_sent_nothing_but_an_award(tmp_path):
    picky = bidder("picky", lambda ctx: None if "echo" in ctx.text else 5)
    with sdk_agent(bindings=["JSONRPC"]) as foreign:
        toml = f'agents.foreign = {{url = "{foreign.url}", allow_unsigned = true}}'
        agents = team("auction", ["foreign", "picky"]), picky
        async with mesh_of(tmp_path, *agents, toml=toml) as mesh:
            await mesh.listed("foreign")
            client = mesh.client("team")
            lost = await client.send("anything")
            assert "foreign propose" in acts(await record_of(client, lost))
            assert (await client.send("echo this")).text == "echo this"
            async with Client(foreign.url) as direct:
                assert [task.history[0].text async for task in direct.tasks()] == ["echo this"]


async def test_turning_the_losers_down_cannot_use_up_the_budget():
    agents = [team("auction", ["a", "b"]), bidder("a", 2), bidder("b", 1)]
    reply, record = await outcome(agents, max_calls=3)
    assert (reply.state, reply.text) == (TaskState.COMPLETED, "a was here")
    assert acts(record)[-1] == "a inform"
