"""Which heads carry an object's colour to the last token?"""

import argparse

from vlmlens import HookedVLM, at, logit_diff, patch_sweep, plots
from vlmlens.tasks import Item, Scene

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
model = HookedVLM.from_pretrained(parser.parse_args().model).without_splitting()


def scene_with(color):
    items = Item("red", "square", (68, 196, 188, 316)), Item(color, "circle", (324, 196, 444, 316))
    stem = "In this image there is a red square and a"
    return model.prepare("Describe the image.", Scene(512, items).draw(), prefill=stem)


metric = logit_diff("green", "blue")
sweep = patch_sweep(model, scene_with("blue"), scene_with("green"), "z", where=at.last, metric=metric)
print(sweep.frame().nlargest(5, "score").to_string(index=False))
plots.head_map(sweep).write_html("head_sweep.html")
print("Wrote head_sweep.html")
