"""Which heads read a word that is printed in a picture, and does the answer need them?"""

import argparse

from PIL import Image, ImageDraw

from vlmlens import Edit, HookedVLM, Site, at, generate_grid, logit_diff, patch, patch_sweep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
model = HookedVLM.from_pretrained(parser.parse_args().model).without_splitting()


def printed(word):
    image = Image.new("RGB", (384, 384), "white")
    ImageDraw.Draw(image).text((192, 192), word, fill="black", font_size=96, anchor="mm")
    return image


words = ["cat", "dog", "star", "moon"]
data = model.encode(model.prepare(["What is the word?"] * 4, list(map(printed, words)), prefill="The word is"))

# Find the heads on two words, and test them on the other two.
sweep = patch_sweep(model, data[[0, 1]], data[[1, 0]], "z", where=at.last, metric=logit_diff(words[1::-1], words[:2]))
print("Top heads:", sweep.top(5))
edits = {f"top {k} patched": patch(Site("z", heads=sweep.top(k), where=at.last), data[[3, 2]]) for k in (4, 16)}
for label, texts in generate_grid(model, data[2:], {"unedited": Edit(), **edits}, max_new_tokens=2).items():
    print(f"{label}: {texts}")
