"""Defines the tools that an MCP host sees, and how an agent's reply looks to it."""

import base64
from importlib.metadata import version
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from mcp import types as mcp
from mcp.server.lowlevel import Server
from msgspec import Meta, Struct

from moot.client.reply import Reply
from moot.protocol.codec import dumps
from moot.protocol.consent import has_consent_link
from moot.protocol.lifecycle import ENDED, WAITING, pause_of
from moot.protocol.types import Part, TaskState

_INSTRUCTIONS = (
    "A mesh of agents. find_agents shows who can do what. send_message gives a job to one, or to "
    "the best match if none is named. Pass context_id back to go on with a conversation, and "
    "task_id to answer an agent's question."
)

# Hosts commonly give up on a call after a minute.
Wait = Annotated[float, Meta(ge=0, le=3600, description="Seconds to wait for the task to settle.")]
TaskId = Annotated[str, Meta(description="A task_id from an earlier result.")]


class FindAgents(Struct, forbid_unknown_fields=True):
    """Find agents by what they can do, best first. With no query, list them."""

    query: Annotated[str, Meta(description="What you need done, in plain words.")] = ""
    tag: Annotated[str, Meta(description="Only agents that have a skill with this tag.")] = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 5


class SendMessage(Struct, forbid_unknown_fields=True):
    """Give an agent a job, or answer its question, and wait for the result."""

    text: str = ""
    data: Annotated[
        dict[str, Any] | list[Any] | None,
        Meta(description="Structured input, such as the arguments in a skill's input_schema."),
    ] = None
    agent: Annotated[str, Meta(description="From find_agents. Default: the best match.")] = ""
    skill: Annotated[str, Meta(description="One of the agent's skills, by id.")] = ""
    task_id: Annotated[str, Meta(description="The task whose question this answers.")] = ""
    question_id: Annotated[str, Meta(description="The question that this answers.")] = ""
    context_id: Annotated[str, Meta(description="The conversation to go on with.")] = ""
    message_id: Annotated[str, Meta(description="Repeat it to retry without a second run.")] = ""
    wait: Wait = 50


class GetTask(Struct, forbid_unknown_fields=True):
    """Fetch a task's state and result, waiting if it is still at work."""

    task_id: TaskId
    wait: Wait = 50


class CancelTask(Struct, forbid_unknown_fields=True):
    """Stop a task, and whatever it has delegated."""

    task_id: TaskId


ARGUMENTS: dict[str, type[Struct]] = {
    "find_agents": FindAgents,
    "send_message": SendMessage,
    "get_task": GetTask,
    "cancel_task": CancelTask,
}


def server(call_tool: Any) -> Server[Any]:
    tools = [_tool(name, kind) for name, kind in ARGUMENTS.items()]

    async def list_tools(context: Any, params: Any) -> mcp.ListToolsResult:
        return mcp.ListToolsResult(tools=tools)

    return Server(
        "moot",
        version=version("moot"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def _tool(name: str, kind: type[Struct]) -> mcp.Tool:
    schema = msgspec.json.schema(kind)["$defs"][kind.__name__]
    del schema["title"]
    hints = mcp.ToolAnnotations(read_only_hint=kind in (FindAgents, GetTask))
    description = schema.pop("description")
    return mcp.Tool(name=name, description=description, input_schema=schema, annotations=hints)


def refusal(reason: str) -> mcp.CallToolResult:
    return mcp.CallToolResult(content=[mcp.TextContent(text=reason)], is_error=True)


def structured(value: dict[str, Any]) -> mcp.CallToolResult:
    text = mcp.TextContent(text=dumps(value).decode())
    return mcp.CallToolResult(content=[text], structured_content=value)


def result(reply: Reply, *, canceling: bool = False) -> mcp.CallToolResult:
    """Hosts show a model either the content or the structure, so each tells the whole."""
    ids = {"agent": reply.agent, "task_id": reply.task_id, "context_id": reply.context_id}
    about = {**{key: value for key, value in ids.items() if value}, "state": reply.state.label}
    if reply.state in WAITING and has_consent_link(reply.parts):
        about["next"] = "Show the user the link. Once they have used it, call get_task."
    elif reply.state in WAITING:
        about["next"] = "Answer with send_message and this task_id."
        if reply.question_id:
            about["question_id"] = reply.question_id
            about["next"] = "Answer with send_message, this task_id and this question_id."
    elif reply.state not in ENDED and "held" in pause_of(reply.metadata):
        about["next"] = "The task is held until an operator resumes it. Tell the user."
    elif reply.state not in ENDED:
        about["next"] = "Call get_task with this task_id."
    data = [part.data for part in reply.parts if part.data is not None]
    failed = reply.state in ENDED and reply.state is not TaskState.COMPLETED and not canceling
    return mcp.CallToolResult(
        content=[*map(_content, reply.parts), mcp.TextContent(text=dumps(about).decode())],
        structured_content={**about, "text": reply.text, "data": data},
        is_error=failed,
    )


def _content(part: Part) -> mcp.ContentBlock:
    kind, name = part.media_type or None, part.filename or "file"
    if part.url is not None:
        return mcp.ResourceLink(uri=part.url, name=name, mime_type=kind)
    if part.bytes is None:
        return mcp.TextContent(text=dumps(part.data).decode() if part.text is None else part.text)
    encoded = base64.b64encode(part.bytes).decode()
    if part.media_type.startswith("image/"):
        return mcp.ImageContent(data=encoded, mime_type=part.media_type)
    if part.media_type.startswith("audio/"):
        return mcp.AudioContent(data=encoded, mime_type=part.media_type)
    uri = f"moot:///{quote(name, safe='')}"
    return mcp.EmbeddedResource(
        resource=mcp.BlobResourceContents(uri=uri, blob=encoded, mime_type=kind)
    )


def trace_of(params: mcp.CallToolRequestParams) -> dict[str, str]:
    """MCP carries its trace context in `_meta`, since stdio has no headers."""
    meta: dict[str, Any] = dict(params.meta or {})
    if not isinstance(parent := meta.get("traceparent"), str):
        return {}
    state = meta.get("tracestate")
    return {"traceparent": parent, "tracestate": state if isinstance(state, str) else ""}
