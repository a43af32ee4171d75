from moot import Agent, Context

agent = Agent("word-count", "Counts the words in a text.")


@agent.skill(tags=["text"], examples=["how many words are in this paragraph?"])
async def count_words(ctx: Context) -> str:
    """Count the words in a text."""
    text = ctx.text or (await ctx.ask("Which text?")).text
    return f"{len(text.split())} words"
