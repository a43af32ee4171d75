"""An assistant that remembers what each user tells it. It needs no language model.

moot serve examples/assistant.py
moot send -a assistant "I prefer a window seat"
moot send -a assistant "Which seat do I like?"
"""

from moot import Agent, Context

agent = Agent("assistant", "Remembers your preferences, and recalls them when you ask.")


@agent.skill(examples=["I prefer a window seat", "Which seat do I like?"])
async def chat(ctx: Context) -> str:
    """Remember a statement, or answer a question from memory."""
    if not ctx.text.rstrip().endswith("?"):
        await ctx.memory.add(ctx.text)
        return "I will remember that."
    for memory in await ctx.memory.search(ctx.text, limit=1):
        return f"On {memory.when:%Y-%m-%d} you said: {memory.text}"
    return "You have told me nothing yet."
