"""Runs a file of cases against agents, and reports how they did."""
