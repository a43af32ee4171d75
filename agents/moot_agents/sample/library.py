"""Serves the documents in the working directory over MCP."""

from dataclasses import dataclass
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

from moot_agents.sample.passage_index import PassageIndex
from moot_agents.sample.passages import Passage

_MAX_QUESTION, _MAX_PASSAGES = 4096, 10
_READ_ONLY = ToolAnnotations(read_only_hint=True, open_world_hint=False)

server = MCPServer("library", log_level="WARNING")
index = PassageIndex(Path.cwd())


@dataclass
class Findings:
    documents: int
    passages: list[Passage]


# The tools are coroutines so that they run one at a time, as the index requires.


@server.tool(annotations=_READ_ONLY)
async def search(question: str, limit: int = 3) -> Findings:
    """Find the passages that best answer a question, each with its file and lines."""
    documents = index.refresh()
    limit = max(1, min(limit, _MAX_PASSAGES))
    return Findings(documents, index.search(question[:_MAX_QUESTION], limit))


@server.tool(annotations=_READ_ONLY)
async def opening() -> Findings:
    """Give the passage with which the folder introduces itself."""
    return Findings(index.refresh(), index.opening())


if __name__ == "__main__":
    server.run()
