"""Implements the router, which passes each message to the agent that fits it."""
