"""Serves the mesh to chat clients, in the form of OpenAI's Chat Completions API."""
