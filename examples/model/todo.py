"""An MCP server with a to-do list, kept in todo.txt."""

from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("todo", log_level="WARNING")
LIST = Path("todo.txt")


def items() -> list[str]:
    return LIST.read_text(encoding="utf-8").splitlines() if LIST.exists() else []


def keep(lines: list[str]) -> None:
    LIST.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def list_items() -> str:
    """Show the to-do list."""
    return "\n".join(items()) or "The list is empty."


@server.tool()
async def add_item(item: str) -> str:
    """Put an item on the to-do list."""
    keep([*items(), " ".join(item.split())])
    return "Added."


@server.tool()
async def remove_item(item: str) -> str:
    """Take an item off the to-do list."""
    if item not in items():
        raise ToolError(f"{item!r} is not on the list")
    keep([each for each in items() if each != item])
    return "Removed."


if __name__ == "__main__":
    server.run()
