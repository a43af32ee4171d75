"""What the rest of Moot knows of a tool. Importing this does not import `mcp`."""

from typing import Any

from msgspec import Struct

from moot.protocol.errors import MootError


class Tool(Struct, frozen=True):
    """One tool of an MCP server. `read_only` and `idempotent` are the server's own claims."""

    name: str
    server: str
    title: str = ""
    description: str = ""
    input_schema: dict[str, Any] = {}
    read_only: bool = False
    idempotent: bool = False


class ToolError(MootError):
    """A tool could not be called or reported an error; the text is the reason."""
