"""Long work: its progress, sharing it among processes, and keeping it on disk. Nothing here knows a model."""
