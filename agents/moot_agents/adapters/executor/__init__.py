"""Runs an `AgentExecutor` of the a2a-sdk as a Moot agent."""
