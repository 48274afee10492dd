"""Tiny checkpoints that answer a table, and one whose only way from the picture to the answer is planted."""

import csv

import numpy as np
import torch
from PIL import Image

from tests.plain import Plain
from vlmlens import HookedVLM, Task

PLANTED_HEAD = (1, 2)
COLORS = {"red": (220, 20, 20), "green": (20, 200, 20), "blue": (20, 20, 220)}
QUESTIONS = ["What color is it?", "What color is the object in this image?"]


def write_table(folder, rows=18, sizes=((64, 64),)):
    """Noisy pictures of one colour each, with two questions of different lengths and a box."""
    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    with open(folder / "task.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "question", "answer", "box"])
        for row in range(rows):
            name, color = list(COLORS.items())[row % 3]
            width, height = sizes[row % len(sizes)]
            pixels = np.array(color) + rng.integers(-15, 15, (height, width, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{row}.png")
            table.writerow([f"{row}.png", QUESTIONS[row // 3 % 2], name, "4, 4, 20, 20"])
    return folder / "task.csv"


def taught(checkpoint, table, folder, *, planted=False):
    """A copy whose unembedding is fitted so that it writes each row's answer and stops."""
    plain = Plain.load(checkpoint)
    hf = plain.hf
    if planted:
        _plant(plain)
    model = HookedVLM.from_hf(hf, plain.processor).without_splitting()
    states = []
    targets = []
    rows = Task.of(table).examples
    for example in [*rows, *(row.source for row in rows if row.source and row.source.answer)]:
        images = [picture.load() for picture in example.pictures]
        inputs = model.prepare(example.question, images, prefill=example.prefill)
        answer = inputs.rows[0].vocabulary.encode_after("a", f" {example.answer}")
        _, cache = model.run_with_cache(inputs.extended([answer]), names_filter="ln_final.hook_normalized")
        states.append(cache["ln_final.hook_normalized"][0, -len(answer) - 1 :] * model.ln_final.w)
        targets += [*answer, plain.processor.tokenizer.eos_token_id]

    weights = torch.zeros_like(hf.lm_head.weight, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=300, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = torch.nn.functional.cross_entropy(torch.cat(states) @ weights.T, torch.tensor(targets))
        value = value + 1e-6 * weights.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    hf.lm_head.weight = torch.nn.Parameter(weights.detach())
    if getattr(hf.config.get_text_config(), "final_logit_softcapping", None):
        hf.config.get_text_config().final_logit_softcapping = 30.0  # or the fitted logits would all lie at the cap
    hf.config.tie_word_embeddings = hf.config.get_text_config().tie_word_embeddings = False
    hf.save_pretrained(folder)
    plain.processor.save_pretrained(folder)
    return str(folder)


def _plant(plain):
    """One head attends evenly and writes strongly. Every other head and MLP writes faintly, but not nothing."""
    layer, head = PLANTED_HEAD
    ours = slice(head * plain.d_head(layer), (head + 1) * plain.d_head(layer))
    attention = plain.layers[layer].self_attn
    for block in plain.layers:
        block.self_attn.o_proj.weight *= 0.02
        block.mlp.down_proj.weight *= 0.02
    attention.o_proj.weight[:, ours] *= 100
    attention.q_proj.weight[ours] = 0
    if attention.q_proj.bias is not None:
        attention.q_proj.bias[ours] = 0
