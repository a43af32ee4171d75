"""Finds the tasks of the whole mesh by asking the agents, whose stores are the truth."""
