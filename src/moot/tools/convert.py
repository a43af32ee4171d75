"""Converts MCP's tools and results to Moot's types."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from mcp import MCPError
from mcp import types as mcp
from mcp.shared.exceptions import UrlElicitationRequiredError

from moot.protocol.errors import UsageError
from moot.protocol.types import Part
from moot.protocol.wire.reading import from_base64
from moot.settings import unknown_name
from moot.tools.config import Server
from moot.tools.schemas import check_schema, schema_errors
from moot.tools.types import Answer, Elicitation, Pause, Tool, ToolError


def check_names(server: Server, listed: Sequence[mcp.Tool]) -> None:
    """Refuse an entry that names a tool or an argument which the server does not have."""
    tools = {tool.name for tool in listed}
    arguments = {name for tool in listed for name in tool.input_schema.get("properties", ())}
    for name in server.tools or ():
        if name not in tools and not server.oauth:  # Each user may be listed other tools.
            raise UsageError(f"tools: {unknown_name('tool', name, tools)}")
    for name in server.arguments:
        if name not in arguments:
            raise UsageError(f"arguments: {unknown_name('argument', name, arguments)}")


def offered(name: str, server: Server, listed: Sequence[mcp.Tool]) -> list[Tool]:
    """The tools that the entry lets through, without the arguments that it fixes."""
    tools = [_to_tool(name, server, tool) for tool in listed]
    return [
        tool
        for tool in tools
        if (server.tools is None or tool.name in server.tools)
        and tool.name not in server.exclude
        and (tool.read_only or not server.read_only)
    ]


def _to_tool(name: str, server: Server, tool: mcp.Tool) -> Tool:
    hints = tool.annotations or mcp.ToolAnnotations()
    schema, fixed = dict(tool.input_schema), server.arguments
    if "properties" in schema:
        schema["properties"] = {k: v for k, v in schema["properties"].items() if k not in fixed}
    if "required" in schema:
        schema["required"] = [key for key in schema["required"] if key not in fixed]
    return Tool(
        name=tool.name,
        server=name,
        title=tool.title or hints.title or "",
        description=tool.description or "",
        input_schema=schema,
        read_only=bool(hints.read_only_hint),
        idempotent=bool(hints.idempotent_hint),
    )


def check_result(result: mcp.CallToolResult, schema: dict[str, Any]) -> None:
    """Refuse a result that breaks its tool's `outputSchema`."""
    if "structured_content" not in result.model_fields_set:
        raise ToolError("it has an outputSchema, but gave no structured content")
    try:
        check_schema(schema, "outputSchema")
        problems = schema_errors(result.structured_content, schema)
    except UsageError:
        return  # The tool has run, and a schema that we cannot follow says nothing against it.
    if problems:
        raise ToolError(f"its result does not fit its outputSchema: {problems}")


def to_parts(result: mcp.CallToolResult) -> list[Part]:
    parts: list[Part] = []
    for block in result.content:
        part = _to_part(block)
        # A2A readers run adjacent text parts together, as chunks of one stream.
        if parts and _is_plain(parts[-1]) and _is_plain(part):
            part = Part(text=f"{parts.pop().text}\n{part.text}")
        parts.append(part)
    data = result.structured_content
    # Servers wrap a plain text result like this only because their schema must be an object.
    is_wrapped_text = len(parts) == 1 and _is_plain(parts[0]) and data == {"result": parts[0].text}
    if data is not None and not is_wrapped_text:
        parts.append(Part(data=data))
    return parts


def _is_plain(part: Part) -> bool:
    return part.text is not None and not part.metadata


def _to_part(block: mcp.ContentBlock) -> Part:
    if isinstance(block, mcp.TextContent):
        return Part(text=block.text)
    if isinstance(block, mcp.ImageContent | mcp.AudioContent):
        return Part(bytes=_decode(block.data), media_type=block.mime_type)
    if isinstance(block, mcp.ResourceLink):
        return Part(url=block.uri, filename=block.name, media_type=block.mime_type or "")
    resource = block.resource
    if isinstance(resource, mcp.TextResourceContents):
        part = Part(text=resource.text, media_type=resource.mime_type or "text/plain")
    else:
        media_type = resource.mime_type or "application/octet-stream"
        part = Part(bytes=_decode(resource.blob), media_type=media_type)
    part.filename = PurePosixPath(unquote(urlsplit(resource.uri).path)).name
    part.metadata = {"uri": resource.uri}
    return part


def _decode(text: str) -> bytes:
    # Some servers give a whole data URL.
    decoded = from_base64(text.partition(";base64,")[2] if text.startswith("data:") else text)
    if not isinstance(decoded, bytes) or (text.startswith("data:") and ";base64," not in text):
        raise ToolError("its result holds a file that is not valid base64")
    return decoded


def progress_text(done: float, total: float | None, message: str | None) -> str:
    return message or (f"{done:.10g} of {total:.10g}" if total else f"{done:.10g} done")


def to_question(asked: mcp.ElicitRequestParams) -> Elicitation:
    if isinstance(asked, mcp.ElicitRequestURLParams):
        return Elicitation(asked.message, url=asked.url)
    return Elicitation(asked.message, dict(asked.requested_schema))


def to_pause(result: mcp.InputRequiredResult) -> Pause:
    questions = {}
    for name, request in (result.input_requests or {}).items():
        if not isinstance(request, mcp.ElicitRequest):
            raise ToolError(f"it asks for {request.method}, which Moot does not offer")
        questions[name] = to_question(request.params)
    return Pause(questions, result.request_state)


def pause_of_refusal(error: MCPError) -> Pause | None:
    """MCP 2025 lets a server refuse a call until a person has been to some pages."""
    try:
        pages = UrlElicitationRequiredError.from_error(error.error).elicitations
    except (ValueError, AttributeError, TypeError):
        return None
    questions = {str(number): to_question(page) for number, page in enumerate(pages)}
    return Pause(questions, afresh=True) if questions else None


def from_answer(answer: Answer) -> mcp.ElicitResult:
    return mcp.ElicitResult(action=answer.action, content=answer.content)
