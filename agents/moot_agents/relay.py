"""Giving another agent's result as one's own."""

from collections.abc import Sequence

from moot import Context, Part


async def relay(ctx: Context, parts: Sequence[Part]) -> None:
    """Two texts in a row go into two artifacts, since in one they would run together."""
    groups: list[list[Part]] = []
    for part in parts:
        if not groups or (part.text is not None and groups[-1][-1].text is not None):
            groups.append([])
        groups[-1].append(part)
    for group in groups:
        await ctx.artifact(group, name="result")
