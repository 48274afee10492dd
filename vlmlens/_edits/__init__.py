"""Edits as data, and how they compile to hooks."""
