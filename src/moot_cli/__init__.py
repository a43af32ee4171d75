"""This package is the `moot` command."""
