"""Lets operators read, cancel and resume any task in the mesh, and keeps the list current."""
