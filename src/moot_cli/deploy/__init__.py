"""`moot deploy` writes the files that run a mesh in containers."""
