"""Charges what tasks use, and holds users to their quotas."""
