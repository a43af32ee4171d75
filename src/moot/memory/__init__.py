"""Finds the memories that bear on a text."""
