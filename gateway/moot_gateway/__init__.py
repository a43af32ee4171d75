"""Implements the gateway: registry, search and forwarding."""
