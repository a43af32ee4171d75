"""Forwards the A2A operations to an instance of an agent."""
