"""The gateway: registry, search and forwarding."""
