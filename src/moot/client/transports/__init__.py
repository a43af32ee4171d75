"""Connections to an agent, one kind for each binding."""
