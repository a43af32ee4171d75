"""Shows what a task did, from its log and its records."""
