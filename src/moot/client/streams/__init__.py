"""Follows a task's events across connections, so that none is lost or repeated."""
