"""Runs the processes of a local mesh, and keeps them running."""
