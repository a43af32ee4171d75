"""Copies whole stores, between SQLite and PostgreSQL or within either."""
