"""Adapters serve other frameworks' agents. Only its own adapter imports a framework."""
