"""The mesh as an MCP server."""
