from moot import Agent, Context

counter = Agent("counter", "Counts the words in a text.")
editor = Agent("editor", "Says whether a text is short enough for a headline.")


@counter.skill(tags=["text"], examples=["how many words are in this?"])
async def count_words(ctx: Context) -> str:
    """Count the words in a text."""
    return str(len(ctx.text.split()))


@editor.skill(tags=["headline"], examples=["is this headline too long?"])
async def check_headline(ctx: Context) -> str:
    """Say whether a headline is too long."""
    words = int((await ctx.call(ctx.text, agent="counter")).text)
    return f"{words} words: {'too long' if words > 8 else 'it fits'}"
