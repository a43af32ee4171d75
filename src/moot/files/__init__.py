"""Passes stored files between services, and to callers, as links."""
