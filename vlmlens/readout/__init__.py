"""Reading a run: metrics and lenses."""
