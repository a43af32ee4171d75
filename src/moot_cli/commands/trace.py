"""`moot trace` fetches and shows a task's tree of calls."""

import asyncio
from typing import Annotated
from urllib.parse import quote

import typer

from moot._utils.periodic import cancel_all
from moot.protocol.errors import A2AError, NotFound, TaskNotFound, TimedOut, UsageError
from moot.runtime.inspection.models import Node
from moot.settings import GATEWAY
from moot_cli.access import Access, is_url
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit
from moot_cli.state import listening
from moot_cli.trace_view import show_tree

_GATEWAY_TIMEOUT = 20  # The gateway itself gives up on its agents well before this.
_AGENT_TIMEOUT = 5


def trace(
    task_id: Annotated[str, typer.Argument(metavar="TASK_ID", help="The task's id.")],
    agent: Annotated[
        str | None,
        typer.Option(
            "--agent", "-a", metavar="NAME|URL", help="The task's agent. [default: search for it]"
        ),
    ] = None,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Show what a task did: its steps, its model and tool calls, and the tasks that it opened."""
    if not (task_id := task_id.strip()).isprintable() or not task_id.strip("."):
        raise UsageError("that is not a task's id; `moot task list` shows yours")
    root = asyncio.run(fetch_trace(Access(state, gateway, token), task_id, agent))
    if output is not Format.TEXT:
        emit(root, output)
        return
    show_tree(root)


async def fetch_trace(access: Access, task_id: str, agent: str | None) -> Node:
    path = f"/traces/{quote(task_id, safe='')}"
    local = listening(access.state)
    is_alone = not access.gateway and GATEWAY not in local
    if agent and (is_url(agent) or (is_alone and agent in local)):
        url, _, name = access.url_of(agent).rstrip("/").partition("/agents/")
        return await _get(
            access, url, f"{path}?agent={name}", _GATEWAY_TIMEOUT if name else _AGENT_TIMEOUT
        )
    if is_alone and local and not agent:
        return await _search(access, [each.url for each in local.values()], path)
    query = f"?agent={quote(agent, safe='')}" if agent else ""
    return await _get(access, access.gateway_url(), path + query, _GATEWAY_TIMEOUT)


async def _search(access: Access, urls: list[str], path: str) -> Node:
    """Among agents that `moot serve` runs with no gateway."""
    refusal: A2AError = TaskNotFound()
    asking = [asyncio.create_task(_get(access, url, path, _AGENT_TIMEOUT)) for url in urls]
    try:
        for answer in asyncio.as_completed(asking):
            try:
                return await answer
            except (TaskNotFound, NotFound):
                pass
            except A2AError as error:
                refusal = error
    finally:
        await cancel_all(asking)
    raise refusal


async def _get(access: Access, url: str, path: str, seconds: float) -> Node:
    try:
        async with asyncio.timeout(seconds), access.registry(url) as service:
            return await service.request("GET", path, Node)
    except TimeoutError:
        raise TimedOut(f"no trace came within {seconds} s; see `moot status`") from None
