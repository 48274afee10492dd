"""Draw a small task for `vlmlens run discover`: two shapes a picture, and a question about the colour of one."""

import argparse
import csv
import random
from pathlib import Path

from vlmlens.tasks import Item, Scene

COLORS = ["red", "green", "blue", "yellow", "purple"]
SHAPES = ["circle", "square", "triangle", "star"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path(__file__).parent / "colors")
parser.add_argument("--rows", type=int, default=40)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
rng = random.Random(options.seed)


def box(side):
    x = 128 * side + rng.randint(8, 40)
    y = rng.randint(24, 152)
    return x, y, x + 80, y + 80


(options.out / "pictures").mkdir(parents=True, exist_ok=True)
with open(options.out / "task.csv", "w", newline="") as file:
    table = csv.writer(file, lineterminator="\n")
    table.writerow(["image", "question", "answer", "x0", "y0", "x1", "y1"])
    for row in range(options.rows):
        kinds = zip(rng.sample(COLORS, 2), rng.sample(SHAPES, 2), rng.sample([0, 1], 2), strict=True)
        asked, other = (Item(color, shape, box(side)) for color, shape, side in kinds)
        name = f"pictures/{row:02}.png"
        Scene(256, (asked, other)).draw().save(options.out / name, optimize=True)
        table.writerow([name, f"What color is the {asked.shape}?", asked.color, *asked.box])
print(f"Wrote {options.out / 'task.csv'}")
