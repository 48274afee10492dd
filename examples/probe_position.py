"""In which layers does the last token know which side the missing object is on?"""

import argparse
from itertools import permutations

from vlmlens import HookedVLM, Site, analysis, at, collect
from vlmlens.tasks import Item, Scene

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
model = HookedVLM.from_pretrained(parser.parse_args().model).without_splitting()

images, stems, sides, pictures = [], [], [], []
for number, (left, right) in enumerate(permutations(["red", "green", "blue", "yellow"], 2)):
    items = Item(left, "circle", (68, 196, 188, 316)), Item(right, "circle", (324, 196, 444, 316))
    images += [Scene(512, items).draw()] * 2
    stems += [f"In this image there is a {item.name} and a" for item in items]
    sides += ["right", "left"]
    pictures += [number, number]

inputs = model.prepare(["Describe the image."] * len(images), images, prefill=stems)
found = collect(model, inputs, Site("resid_post", where=at.last))
for layer in found.layers:
    print(layer, analysis.probe(found.in_layer(layer)[:, 0], sides, groups=pictures, folds=4).accuracy)
