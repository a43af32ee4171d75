"""Ways into the mesh other than A2A."""
