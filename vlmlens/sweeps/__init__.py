"""Many edits of the same rows, sharing the work that none of them changes."""
