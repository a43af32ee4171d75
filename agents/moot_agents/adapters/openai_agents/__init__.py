"""Runs an agent of the OpenAI Agents SDK as a Moot agent."""
