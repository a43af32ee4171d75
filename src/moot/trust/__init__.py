"""Keys, card signatures, tokens and callers."""
