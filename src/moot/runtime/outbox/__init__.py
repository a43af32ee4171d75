"""Delivers what tasks owe the outside world, and retries until it arrives."""
