"""Serves what the outside world sends to waiting tasks: answers and callbacks."""
