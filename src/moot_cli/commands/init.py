"""`moot init` writes a moot.toml and one agent to edit."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from moot.match.embedder import check_extra
from moot.protocol.errors import UsageError
from moot.settings import BEST_MODEL, LIGHT_MODEL
from moot_cli.options import DEFAULT_STATE, State
from moot_cli.output import say

_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MESH = f"""\
# `moot up` runs a gateway, and each agent below as a process of its own.

[settings]
# The model that matches requests to skills. Keep one of these lines.
# The most accurate in English; a download of 440 MB:
search_model = "{BEST_MODEL}"
# For requests in some 50 languages, whatever the language of the cards; 480 MB:
# search_model = "{_MULTILINGUAL}"
# English, about ten times as fast and a little less accurate; 23 MB:
# search_model = "{LIGHT_MODEL}"
# An embeddings endpoint, at OPENAI_BASE_URL and with OPENAI_API_KEY:
# search_model = "openai:text-embedding-3-small"

[agents.greeter]
run = "greeter.py"

# An MCP server is an agent too, with no code:
#
# [agents.git]
# mcp = {{ command = "mcp-server-git", arguments = {{ repo_path = "." }}, read_only = true }}
"""

_AGENT = '''\
from moot import Agent, Context

agent = Agent("greeter", "Greets people by name.")


# The docstring, tags and examples go in the agent's card, where the mesh finds the skill by them.
@agent.skill(tags=["greeting"], examples=["say hello to Ada", "greet my friend"])
async def greet(ctx: Context) -> str:
    """Say hello to someone."""
    name = ctx.text.removeprefix("say hello to ").removeprefix("greet ")
    if not name:
        name = (await ctx.ask("Whom shall I greet?")).text
    return f"Hello, {name}!"
'''


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write.")] = Path(),
    state: State = DEFAULT_STATE,
) -> None:
    """Write a moot.toml and one agent to edit. No file is ever overwritten."""
    files = {folder / "moot.toml": _MESH, folder / "greeter.py": _AGENT}
    for path in files:
        if path.exists() or path.is_symlink():
            raise UsageError(f"{path} already exists, so nothing was written; give another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise UsageError(f"{folder} is a file; give a folder") from None
    for path, text in files.items():
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        say(f"Wrote {path}")
    try:
        check_extra()
    except UsageError as error:
        say(f"\nRequests are routed by their words, since {error}.")
    else:
        say(f"\nRequests are routed in English, by {BEST_MODEL}.")
        say("For other languages or a lighter model, choose another search_model in moot.toml.")
    enter = "" if folder.samefile(".") else f"cd {shlex.quote(str(folder))} && "
    option = "" if state == DEFAULT_STATE else f" --state {shlex.quote(str(state))}"
    say(f"\nStart the mesh:       {enter}moot up --reload{option}")
    say(f'In another terminal:  {enter}moot send -a greeter "say hello to Ada"{option}')
