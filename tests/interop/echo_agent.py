"""The agent that other SDKs call. Its card has what signers are known to disagree on."""

import asyncio

from moot import Agent, Context

agent = Agent(
    "Café",
    "Says it back.",
    extensions=[{"uri": "urn:example:odd", "required": False, "params": {"🙂": 0.000001}}],
)


@agent.skill(tags=["echo"], examples=["say it back"])
async def echo(ctx: Context):
    """Stream the text back word by word; or `ask`, or `wait SECONDS`."""
    text = (await ctx.ask("Which one?")).text if ctx.text == "ask" else ctx.text
    if text.startswith("wait "):
        await ctx.write("waiting ")
        await asyncio.sleep(float(text.removeprefix("wait ")))
        text = "done"
    first, *others = text.split(" ")
    for word in (first, *(f" {each}" for each in others)):
        await ctx.write(word)
