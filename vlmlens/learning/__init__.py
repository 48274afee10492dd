"""Whatever is fitted to a model: subspaces, steering vectors, lenses and sparse autoencoders.

`training.py` is the one loop, and `prefix.py` spares it the layers below an edit. `edited_rows.py` joins the two to a
metric. `splitting.py` holds rows out, and `saving.py` ties what was learned to its model.
"""
