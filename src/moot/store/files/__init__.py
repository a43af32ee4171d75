"""Keeps the content of files, which is too large for a task's log."""
