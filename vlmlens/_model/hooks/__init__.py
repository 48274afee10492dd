"""Hook points, the register that describes them, the cache, and the hooks of the vision tower."""
