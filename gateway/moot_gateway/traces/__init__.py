"""Shows a task's tree of calls, joined from its agents' records."""
