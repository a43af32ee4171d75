"""`python -m tests.agents.teams.host STATE GATEWAY teams|victim TIMEOUT`, for a test to kill.

All five teams share one process, so that one kill hits a task of every kind.
"""

import asyncio
import sys
from contextlib import AsyncExitStack

from moot.server.agent_app import running_agent
from tests.agents.teams.mesh import member, settings_for, team

KINDS = {
    "lead": {},
    "pipeline": {},
    "debate": {"rounds": 0},
    "auction": {"bid_timeout": 60, "members": ["steady", "victim", "spare"]},
    "room": {"gate": "turns", "max_turns": 2, "people": ["caller-a"]},
}


def agents(which, timeout):
    if which == "teams":
        both = {"members": ["steady", "victim"], "timeout": timeout}
        return [team(kind, name=kind, **both | keys) for kind, keys in KINDS.items()]

    async def wait_for_the_test(ctx):
        return (await ctx.call(ctx.message.metadata["team"]["name"], agent="brake")).text

    return [member("victim", wait_for_the_test)]


async def main(state, gateway, which, timeout):
    settings = settings_for(state, join=gateway, lease=1, reconnect_timeout=1)
    async with AsyncExitStack() as stack:
        for agent in agents(which, float(timeout)):
            await stack.enter_async_context(running_agent(agent, settings))
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
