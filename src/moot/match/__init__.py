"""Ranks skills against a text."""
