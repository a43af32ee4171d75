"""Publishes the mesh as a catalogue, and imports other catalogues."""
