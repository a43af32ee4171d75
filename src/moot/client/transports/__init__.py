"""A transport carries requests to an agent. There is one kind for each binding."""
