"""The Agent Card: its model, and how it is read and written."""
