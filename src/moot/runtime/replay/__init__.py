"""Records what a handler does, and takes a rerun down the same path. Start at engine.py."""
