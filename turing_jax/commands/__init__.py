"""Flags in, one call, errors to one line."""
