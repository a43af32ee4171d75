"""External agents: those of other vendors, which the gateway lists and calls for its callers."""
