"""Moot's side of `bench.steps`: passes a text through ten recorded steps."""

from moot import Agent, Context

agent = Agent("stepper", "Passes a text through ten steps.")


async def step(text: str) -> str:
    return text


@agent.skill
async def ten_steps(ctx: Context) -> str:
    text = ctx.text
    for _ in range(10):
        text = await ctx.step("step", step, text)
    return text
