"""Lets operators list, read, cancel and resume tasks, at an agent or at a gateway."""
