"""Calls to an agent whose only instance is being replaced."""

import asyncio
import time
from unittest.mock import Mock, patch

import pytest

from moot import Agent, Context
from moot import TaskState as S
from moot_gateway.registry import restarts
from tests.gateway.mesh import running_mesh

callee = Agent("callee")


@callee.skill
async def greet(ctx: Context):
    return "hello"


def caller(began):
    agent = Agent("caller")

    @agent.skill
    async def relay(ctx: Context, target: dict[str, str]):
        began.set()
        return (await ctx.call("hi", **target)).text

    return agent


@pytest.mark.parametrize(
    ("target", "with_gateway"), [({"agent": "callee"}, False), ({"skill": "greet"}, True)]
)
async def test_a_call_waits_for_an_agent_that_restarts(tmp_path, target, with_gateway):
    began = asyncio.Event()
    async with running_mesh(tmp_path, caller(began), auth=True) as mesh:
        for _ in range(2):  # The second time, the caller remembers the old address.
            await (await mesh.add(callee)).aclose()
            if with_gateway:
                await mesh.restart()
            began.clear()
            sending = asyncio.create_task(mesh.send({"target": target}, "caller"))
            await began.wait()
            assert not (await asyncio.wait([sending], timeout=0.3))[0]
            again = await mesh.add(callee)
            assert (await sending).text == "hello"
            await again.aclose()


async def test_a_caller_that_is_back_first_after_a_long_stop_waits(tmp_path):
    began = asyncio.Event()
    async with running_mesh(tmp_path, auth=True) as mesh:
        await (await mesh.add(callee)).aclose()
        with patch.object(restarts, "time", Mock(wraps=time)) as clock:
            clock.monotonic = lambda: time.monotonic() + 3600
            await mesh.add(caller(began))
            sending = asyncio.create_task(mesh.send({"target": {"agent": "callee"}}, "caller"))
            await began.wait()
            assert not (await asyncio.wait([sending], timeout=0.3))[0]
            await mesh.add(callee)
            assert (await sending).text == "hello"


async def test_a_call_to_an_agent_that_stays_away_fails(tmp_path):
    async with running_mesh(tmp_path, caller(asyncio.Event()), reconnect_timeout=0.5) as mesh:
        await (await mesh.add(callee)).aclose()
        for name in ("callee", "stranger"):
            reply = await mesh.send({"target": {"agent": name}}, "caller")
            assert (reply.state, reply.text) == (S.FAILED, f"No running agent is named {name!r}")
