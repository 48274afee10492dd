"""The decoder, its hooks, and `HookedVLM` around them."""
