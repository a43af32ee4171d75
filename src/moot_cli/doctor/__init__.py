"""`moot doctor` checks a mesh, and says what to fix."""
