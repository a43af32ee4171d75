"""An agent that does with its memory whatever it is sent."""

import msgspec

from moot import Agent, Context, TaskState

agent = Agent("keeper", "Keeps memories.")


@agent.skill
async def use(ctx: Context, calls: list, shared: str = ""):
    """Make each call, and give all their results. The verb "ask" waits for the caller."""
    memory, results = ctx.memory.shared(shared) if shared else ctx.memory, []
    for verb, arguments, keywords in calls:
        if verb == "ask":
            await ctx.ask("Go on?")
        else:
            results.append(await getattr(memory, verb)(*arguments, **keywords))
    return {"results": msgspec.to_builtins(results)}


def call(verb, *arguments, **keywords):
    return [verb, arguments, keywords]


class Keeper:
    def __init__(self, client, shared=""):
        self.client, self.shared = client, shared

    async def send(self, *calls):
        return await self.client.send({"calls": calls, "shared": self.shared})

    async def do(self, *calls):
        reply = await self.send(*calls)
        assert reply.state is TaskState.COMPLETED, reply.text
        return reply.data["results"]

    async def add(self, text, **keywords):
        return (await self.do(call("add", text, **keywords)))[0]

    async def forget(self, memory_id):
        return (await self.do(call("forget", memory_id)))[0]

    async def search(self, text, limit=10):
        return texts((await self.do(call("search", text, limit)))[0])

    async def list(self):
        return texts((await self.do(call("list")))[0])


def texts(memories):
    return [each["text"] for each in memories]
