"""Puts a caller's text into a URL."""

from urllib.parse import quote


def path_segment(text: str) -> str:
    """Escape one segment of a path. A dot is escaped too, since `..` would reach another route."""
    return quote(text, safe="", errors="replace").replace(".", "%2E")
