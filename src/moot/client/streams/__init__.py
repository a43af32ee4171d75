"""Following a task's events exactly, across connections."""
