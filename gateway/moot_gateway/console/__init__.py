"""Serves the web console: static pages, and the few routes that they need beyond the API."""
