"""The agents that the tests of the Try page talk to."""

from moot import Agent, Context
from moot.tools.form import confirm


def office():
    agent = Agent("office", "Runs errands.")

    @agent.skill()
    async def purge(ctx: Context):
        """Delete two files, each with leave."""
        gone = [n for n in "ab" if (await confirm(ctx.ask, "Allow?", "delete", {"path": n}))[0]]
        return f"Deleted [{' '.join(gone)}]"

    @agent.skill()
    async def nap(ctx: Context):
        """Sleep for a day."""
        await ctx.sleep(86_400)

    return agent
