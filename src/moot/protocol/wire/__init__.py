"""Translates the data model to and from two versions of A2A on three bindings."""
