"""Holds the ways into the mesh other than A2A."""
