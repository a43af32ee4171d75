"""Manages keys, signs cards, verifies tokens and decides what each caller may do."""
