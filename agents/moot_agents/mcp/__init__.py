"""An agent whose skills are the tools of MCP servers."""
