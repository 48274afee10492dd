"""Sites, edits, metrics, sweeps and attribution. Nothing here knows a task or a family."""
