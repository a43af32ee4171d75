"""Takes messages and cancels in, and stores them before anything else happens."""
