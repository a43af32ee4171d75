"""Serves the A2A operations over JSON-RPC, HTTP+JSON and gRPC."""
