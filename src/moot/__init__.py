"""Moot: an A2A agent mesh."""
