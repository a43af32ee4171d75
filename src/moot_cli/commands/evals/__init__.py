"""`moot eval` and `moot eval add`."""
