"""Reading a large table, and scoring one under edits."""

import json
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import Timing, memory_growth, show, timed
from tests.benchmarks.subjects import small
from tests.plain import picture
from vlmlens import HookedVLM, Site, Task, ablate, score_task

PICTURES = sorted(Path(__file__).parents[2].glob("examples/colors/pictures/*.png"))[:4]
THINGS = ["circle", "square", "triangle", "star", "dog", "car"]
HEADS = [(12, 1), (18, 4), (23, 2), (26, 0)]
N_TOKENS = 3


def evaluation(device):
    """Scoring 4 pictures with 6 questions each on SmolVLM-256M, plainly and also with each of 4 heads ablated"""
    plain = small(device)
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    questions = [f"Is there a {thing} in the image? Answer yes or no." for thing in THINGS]
    task = Task.of([{"image": path, "question": text, "answer": "yes"} for path in PICTURES for text in questions])

    def ours(heads):
        edits = {str(head): ablate(Site("z", heads=[head])) for head in heads}
        return list(score_task(model, task, edits=edits, blank=False, max_new_tokens=N_TOKENS).frame().reply)

    def theirs(row, head):
        encoding = plain.encode([row.pictures[0].load()], row.question, None).to(device)
        with plain.hooked(*[("z", head[0], lambda z: z[:, :, head[1]].zero_())] if head else []):
            return plain.generate(encoding, N_TOKENS)

    ours([]), theirs(task.examples[0], None)
    checked = range(0, len(task), 5)  # the loop's time is scaled up from these rows
    loops = [[timed(lambda r=row, h=head: theirs(task.examples[r], h)) for row in checked] for head in (None, *HEADS)]
    for title, heads in {"No edits": [], "Four edits": HEADS}.items():
        seconds, (replies, *_) = zip(*(timed(lambda h=heads: ours(h)) for _ in range(3)), strict=True)
        runs = loops[: 1 + len(heads)]
        same = [replies[n * len(task) + row] for n in range(len(runs)) for row in checked]
        if same != [reply for run in runs for _, reply in run]:
            raise SystemExit("transformers writes other replies than vlmlens")
        loop = Timing.of([len(task) * sum(time for time, _ in row) for row in zip(*runs, strict=True)])
        show(f"{title}: vlmlens", Timing.of(seconds))
        show(f"{title}: the usual transformers loop", loop, Timing.of(seconds), "same replies")


def reading(device):
    """Reading POPE's lines, with ten questions for each picture file"""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        picture(0).save(folder / "first.png")
        for number in range(20_000):
            (folder / f"{number}.png").hardlink_to(folder / "first.png")
        kept = []  # so that no table reuses the memory of the one before
        for count in (20_000, 200_000):
            rows = ({"image": f"{n // 10}.png", "text": f"Is there a thing {n}?", "label": "no"} for n in range(count))
            (folder / "table.json").write_text("\n".join(map(json.dumps, rows)))
            with memory_growth("cpu") as peak:
                seconds, task = timed(lambda: Task.of(folder / "table.json"))
            kept.append(task)
            print(f"  {len(task):,} rows: {seconds:.1f} s, {peak[0] / 2**20:.0f} MiB")
