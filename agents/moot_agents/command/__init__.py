"""Runs a program for a task."""
