"""Other vendors' agents, listed and called through the gateway."""
