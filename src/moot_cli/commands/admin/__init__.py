"""The commands for a mesh's keys, users, usage and stores."""
