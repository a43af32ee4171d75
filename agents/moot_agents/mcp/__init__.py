"""Serves the tools of MCP servers as an agent's skills."""
