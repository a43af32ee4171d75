"""Answers from the documents in the working directory, through the `library` MCP server."""

import sys

from moot import Agent, Context, Failed, Part, Reply
from moot_agents.card_files import ready_made
from moot_agents.sample.markdown import cite

# -P keeps the folder that is being read off the import path.
_LIBRARY = {"command": sys.executable, "args": ["-P", "-m", "moot_agents.sample.library"]}

agent = Agent("librarian", card=ready_made("librarian"), mcp={"library": _LIBRARY})


@agent.skill()
async def search_documents(ctx: Context, limit: int = 3) -> Part:
    question = ctx.text.strip() or (await ctx.ask("What would you like to know?")).text
    return _answer(await ctx.tool("search", {"question": question, "limit": limit}))


@agent.skill()
async def describe_project(ctx: Context) -> Part:
    return _answer(await ctx.tool("opening", {}))


def _answer(found: Reply) -> Part:
    """The passages as Markdown for people, and in the part's metadata for agents."""
    if not found.data["documents"]:
        raise Failed("this folder has no documents (Markdown, reStructuredText or plain text)")
    text = "\n".join(map(cite, found.data["passages"])) or "The documents do not mention that.\n"
    return Part(text=text, media_type="text/markdown", metadata=found.data)
