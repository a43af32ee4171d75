"""An operator's retry: a new task that starts with some of the records of one that has ended."""
