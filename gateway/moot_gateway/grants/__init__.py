"""Keeps users' OAuth grants, and gets their consent."""
