"""Where the model looked: saliency maps, attention sinks, and the heads that localise a phrase.

`saliency.py` is the entry, and `words.py` repeats it for each word of an answer. The default method is in
`tower_gradient.py`, and each other kind has its own file. `cells.py` carries scores between patches, tokens and pixels.
"""
