"""One page that joins a picture, a prompt and an answer with what the model did inside.

`measuring.py` runs the model, `packing.py` turns the numbers into the page's data, and `assets/` is the page itself.
"""
