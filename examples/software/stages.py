"""Three stages with no model: they deal in functions of the form a * x**p + b."""

import re
from itertools import product

from moot import Agent, Context, Failed, Part, Rejected

specifier = Agent("specifier", "Turns a request for a function into a specification.")
writer = Agent("writer", "Writes a function to a specification.")
reviewer = Agent("reviewer", "Tests a function against its specification.")


def cases_in(text: str) -> list[tuple[int, int]]:
    return [(int(x), int(y)) for x, y in re.findall(r"(-?\d+) *-> *(-?\d+)", text)]


@specifier.skill
async def specify(ctx: Context) -> dict:
    request = ctx.message.parts[-1].text or ""
    name, colon, _ = request.partition(":")
    name = name if colon else (await ctx.ask("What is the function called?")).text
    return {"name": name.strip(), "cases": [f"{x} -> {y}" for x, y in cases_in(request)]}


@writer.skill
async def write(ctx: Context) -> list[Part]:
    """It is hasty: it heeds only the first case, and those that a review has pointed out."""
    reviews = [said.text for said in (*ctx.history, ctx.message) if "team" in said.metadata]
    cases = cases_in(ctx.data["cases"][0] + " ".join(["", *reviews]))
    small = sorted(range(-20, 21), key=abs)
    for p, a, b in product((1, 2, 3), small, small):
        if all(a * x**p + b == y for x, y in cases):
            source = f"def {ctx.data['name']}(x):\n    return {a} * x**{p} + {b}\n"
            file = Part(bytes=source.encode(), filename=f"{ctx.data['name']}.py")
            return [Part(text=source), file]
    raise Failed("no function that it can write fits those cases")


@reviewer.skill
async def review(ctx: Context) -> str:
    # The first part is the pipeline's brief, which quotes the specification. The work follows.
    brief, work = ctx.message.parts[0].text or "", ctx.message.parts[1].text or ""
    found = re.search(r"return (-?\d+) \* x\*\*(\d) \+ (-?\d+)", work)
    if found is None:
        raise Rejected("that is not a function that it can read")
    a, p, b = map(int, found.groups())
    wrong = [f"{x} -> {y}" for x, y in cases_in(brief) if a * x**p + b != y]
    return f"These cases fail: {', '.join(wrong)}" if wrong else "APPROVED"
