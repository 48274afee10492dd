"""Five published interventions, scored on yes-or-no questions about photographs."""

import torch

from tests.benchmarks.subjects import SMALL, photographs
from vlmlens import (
    HookedVLM,
    Site,
    Task,
    ablate,
    at,
    contrast_logits,
    drop_tokens,
    noise_pixels,
    project_out,
    scale_attention,
    score_task,
    studies,
)
from vlmlens._stimuli.objects import halves, objects_in, objects_to_point_at, with_article
from vlmlens.tasks import generator

N_TUNING = 40


def questions(scenes, names):
    """For each photograph, one object that is there and one that is not. Both rows have the first one's box."""
    rows = []
    for number, scene in enumerate(scenes):
        shown = objects_to_point_at(scene)[0]
        box = max(shown.boxes, key=lambda box: (box[2] - box[0]) * (box[3] - box[1]))
        present = {each.name for each in objects_in(scene)}
        absent = str(generator(0, "absent", number).choice([name for name in names if name not in present]))
        for name, answer in ((shown.name, "yes"), (absent, "no")):
            question = f"Is there {with_article(name)} in the image? Answer yes or no."
            rows.append(
                {"image": scene.path, "question": question, "answer": answer, "box": box, "name": name, "truth": answer}
            )
    return rows


def candidates(model, rows):
    """By method and strength: the edit, with its control where `evaluate` cannot draw one."""
    words = torch.stack(
        [model.W_U[:, model.tokenizer.encode(f" {row['name']}", add_special_tokens=False)].mean(1) for row in rows]
    )
    later = range(2, model.cfg.n_layers)
    no_picture = contrast_logits(drop_tokens(at.image(), after_layer=0), alpha=0.1)
    random_keys = at.random(like=at.question, among=at.image())
    return {
        "object ablation": {None: ablate(Site("embed", where=at.object))},
        "VCD": {
            alpha: (
                contrast_logits(noise_pixels(strength=1), alpha=alpha),
                contrast_logits(ablate(Site("embed", where=random_keys)), alpha=alpha),
            )
            for alpha in (0.5, 1, 2)
        },
        "PAI": {
            factor: (
                scale_attention(at.last, at.image(), factor, layers=later) + no_picture,
                scale_attention(at.last, at.question, factor, layers=later) + no_picture,
            )
            for factor in (1.5, 2, 4)
        },
        "FastV": {keep: drop_tokens(at.image(), after_layer=2, keep=keep) for keep in (0.1, 0.25, 0.5)},
        "ProjectAway": {
            layer: project_out(Site("resid_post", layers=layer, where=at.image()), words) for layer in (5, 15, 22)
        },
    }


def interventions(device):
    """Object ablation, VCD, PAI, FastV and ProjectAway on SmolVLM-256M"""
    model = HookedVLM.from_pretrained(SMALL, device=device).without_splitting()
    scenes = [scene for half in halves(photographs(), 0, 500) for scene in half if objects_to_point_at(scene)]
    names = [each.name for scene in scenes for each in objects_in(scene)]  # so that common objects are drawn more often
    rows = questions(scenes, names)
    tuning, test = rows[: 2 * N_TUNING], rows[2 * N_TUNING :]

    tried = {
        (method, strength): edit[0] if isinstance(edit, tuple) else edit
        for method, edits in candidates(model, tuning).items()
        for strength, edit in edits.items()
        if len(edits) > 1
    }
    scored = score_task(
        model, Task.of(tuning), edits={str(key): tried[key] for key in tried}, blank=False, max_new_tokens=2
    )
    changes = {key: float(scored.change(str(key)).mean) for key in tried}
    print("  Changes in accuracy on the tuning photographs:", changes, flush=True)

    chosen = {}
    for method, edits in candidates(model, test).items():
        sign = -1 if method == "ProjectAway" else 1  # its aim is to make an object vanish
        strength = max(edits, key=lambda strength: sign * changes.get((method, strength), 0))
        chosen[f"{method}, {strength}"] = edits[strength]
    print(
        studies.evaluate(
            model, task=Task.of(test), edits=chosen, max_new_tokens=2, out="results/interventions", overwrite=True
        )
    )
