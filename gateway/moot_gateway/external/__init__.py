"""Lists and connects to external agents, which are those of other vendors."""
