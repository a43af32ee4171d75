"""Takes one task through one run of its handler. Start at run.py."""
