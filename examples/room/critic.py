"""One agent that plays whichever role the room gives it."""

import re

from moot import Agent, Context

agent = Agent("critic", "Comments on a piece of writing.")

FAULTS = {
    "editor": ("Cut", r"\b(very|really|just|quite|basically)\b"),
    "proofreader": ("Written twice", r"\b(\w+) \1\b"),
}


@agent.skill
async def comment(ctx: Context) -> str:
    team = ctx.message.metadata.get("team", {})
    posts = team.get("posts") or [{"speaker": "", "text": ctx.text}]
    draft = next((post for post in reversed(posts) if post["speaker"] not in FAULTS), posts[-1])
    advice, pattern = FAULTS[team.get("member", "editor")]
    found = re.findall(pattern, draft["text"], re.IGNORECASE)
    return f"{advice}: {', '.join(found)}." if found else "Nothing to change."
