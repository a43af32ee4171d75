"""Holds the three bindings. Each only decodes a request, passes it on and encodes the response."""
