"""Where the model looked: saliency maps, attention sinks, and the heads that localise a phrase.

`saliency.py` is the entry, and `words.py` repeats it for each word of an answer. The methods are in `attention.py`,
`embeddings.py`, `grad_cam.py` and `occlusion.py`. `passes.py` holds the runs that they share.
"""
