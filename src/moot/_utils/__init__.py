"""Small helpers that know nothing of A2A."""
