"""Decides when a worker may start a task, and keeps the worker's lease."""
