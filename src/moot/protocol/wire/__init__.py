"""The wire forms: two versions of A2A on three bindings."""
