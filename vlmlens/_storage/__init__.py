"""Stored files: writing and checking them, the values that they hold, and older formats."""
