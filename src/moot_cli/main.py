"""Starts the `moot` command. It imports only the subcommand that was asked for, to start fast."""

import atexit
import gc
import os
import sys
from functools import cache, partial
from importlib import import_module
from typing import Annotated, Any

import typer

from moot_cli.exits import Exit, explain

# Name: (a function or a Typer group in this package, its line in `moot --help`).
COMMANDS = {
    "demo": ("commands.demo:demo", "Run the sample mesh on this folder, then stop."),
    "init": ("commands.init:init", "Write a moot.toml and one agent to edit."),
    "up": ("commands.up:up", "Run the gateway and every agent in moot.toml."),
    "status": ("commands.status:status", "Show what is up, and where."),
    "logs": ("commands.logs:logs", "Show the logs of the local mesh."),
    "console": ("commands.console:console", "Print a link that signs you in to the console."),
    "login": ("commands.login:login", "Sign in at a gateway's issuer."),
    "logout": ("commands.login:logout", "Forget and revoke that login."),
    "serve": ("commands.serve:serve", "Run one agent."),
    "gateway": ("commands.serve:gateway", "Run the gateway alone."),
    "agents": ("commands.find:agents", "List the agents in the mesh."),
    "search": ("commands.find:search", "Find agents by what they can do."),
    "send": ("commands.send:send", "Send one message and print the result."),
    "chat": ("commands.chat:chat", "Talk with an agent."),
    "task": ("commands.task:app", "Get, list, follow, cancel or repair tasks."),
    "eval": ("commands.evals.run:run", "Run a file of cases, and report how the answers did."),
    "eval add": ("commands.evals.add:add", "Turn a real task into a case."),
    "memory": ("commands.memory:app", "Show or delete what agents remember about you."),
    "token": ("commands.admin.token:token", "Print a bearer token for a caller."),
    "card": ("commands.card:app", "Get, check, sign or verify an Agent Card."),
    "route": ("commands.route:route", "Match queries against cards, offline."),
    "correction": ("commands.corrections:app", "Tell the router where a request belongs."),
    "register": ("commands.register:register", "Add another vendor's agent to the mesh."),
    "grants": ("commands.grants:grants", "List or revoke where agents may act as you."),
    "mcp": ("commands.mcp:mcp", "Offer the mesh to an MCP host, over stdio."),
    "keys": ("commands.admin.keys:app", "List, trust, rotate or revoke keys."),
    "invite": ("commands.admin.invite:invite", "Let an agent on another host join."),
    "audit": ("commands.admin.audit:audit", "Show who did what."),
    "erase": ("commands.admin.user_data:erase", "Remove a user's data from the mesh."),
    "export": ("commands.admin.user_data:export", "Print a user's data."),
    "usage": ("commands.admin.usage:usage", "Show tasks, tokens and money used, and quotas."),
    "trace": ("commands.trace:trace", "Show a task's tree of calls."),
    "backup": ("commands.admin.backup:backup", "Copy a running SQLite store."),
    "restore": ("commands.admin.backup:restore", "Bring a backup back."),
    "store": ("commands.admin.store:app", "Move a stopped mesh to another store, or start afresh."),
    "deploy": ("deploy.command:deploy", "Write Compose or Kubernetes files for a moot.toml."),
    "doctor": ("doctor.command:doctor", "Check a mesh, and say what to fix."),
}


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"moot {version('moot')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    """Moot is an A2A agent mesh. Try `moot demo`, then `moot init` and `moot up`."""


def _placeholder() -> None:
    """Stands in the list of commands for one that was not imported."""


def build(wanted: str) -> Any:
    """Return the command tree, with the command `wanted` loaded."""
    root = _tree(wanted)
    for command in root.commands.values():
        _complete(command)
    return root


@cache  # The copies of a fork server share it.
def _tree(wanted: str) -> Any:
    """Only help, and a name that is no command's, need the other commands listed."""
    app = typer.Typer(
        callback=_root,
        epilog="Each option is also a variable: --state is MOOT_STATE.",
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name, (target, summary) in COMMANDS.items():
        module, _, attribute = target.partition(":")
        command: Any = _placeholder
        if name == wanted:
            command = getattr(import_module(f"moot_cli.{module}"), attribute)
        elif wanted in COMMANDS:
            continue
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, short_help=summary)(command)
    return typer.main.get_command(app)


def _complete(command: Any) -> None:
    """Make each option a variable too: `--grpc-port` is MOOT_GRPC_PORT. Refuse empty values."""
    for option in command.params:
        if option.param_type_name == "option" or "TEXT" not in (option.metavar or ""):
            option.consume_value = partial(_unless_empty, option)
        flags = [flag for flag in option.opts if flag.startswith("--")]
        if flags and not option.envvar:
            option.envvar = "MOOT_" + flags[0][2:].upper().replace("-", "_")
        # It is named in help and errors only when it is set, and so may be what surprises the user.
        option.show_envvar = bool(option.envvar) and option.envvar in os.environ
    for each in getattr(command, "commands", {}).values():
        _complete(each)


def _unless_empty(option: Any, context: Any, given: dict[str, Any]) -> Any:
    """An unset shell variable must not select everything, or the default mesh, store or folder."""
    value = given.get(option.name)
    for each in value if isinstance(value, list | tuple) else [value]:
        if isinstance(each, str) and not each.strip():
            raise typer.BadParameter("it is empty")
    return type(option).consume_value(option, context, given)


def skip_needless_work() -> None:
    """Spare a short command the work that would be a third of its time."""
    gc.set_threshold(20_000, 10, 10)  # Importing makes many objects and little garbage.
    atexit.register(gc.freeze)  # The system frees the memory faster than the collector.
    # httpx imports its own command line, with rich and pygments, unless that import fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


def main() -> None:
    skip_needless_work()
    arguments = sys.argv[1:] or ["--help"]
    if (name := " ".join(arguments[:2])) in COMMANDS:  # A group could not also take a file.
        arguments[:2] = [name]
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A narrow encoding must not cost the user a result.
            stream.reconfigure(errors="backslashreplace")
    try:
        code = build(arguments[0]).main(arguments, prog_name="moot", standalone_mode=False)
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        code = Exit.INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = Exit.DONE
    except Exception as error:
        code = explain(error)
    sys.exit(int(code or 0))
