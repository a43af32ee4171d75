"""Ready-made agents, written on Moot's public API."""
