"""Runs a LangGraph graph as an agent."""
