"""The mesh as a catalogue, and the import of other catalogues."""
