"""Runs an agent's handlers so that no accepted task is lost."""
