"""Defines the Agent Card, and reads and writes it."""
