"""The inputs inside a saved lens or saliency map of format 2."""

from typing import Any

from torch import Tensor

from vlmlens._storage.values import built, from_png


def old_inputs(tensors: dict[str, Tensor], about: dict[str, Any]) -> Any:
    def under(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): values for name, values in tensors.items() if name.startswith(prefix)}

    vocabulary = built(
        "Vocabulary", definition=tensors["vocabulary"].numpy().tobytes().decode(), pad_id=about["pad_id"]
    )
    pictures = [_picture(under(f"picture {number} "), each) for number, each in enumerate(about["pictures"])]
    rows = []
    for number, notes in enumerate(about["rows"]):
        own = under(f"row {number} ")
        shown = {"pictures": tuple(pictures[place] for place in notes["pictures"]), "vocabulary": vocabulary}
        rows.append(built("Row", attention_groups=own.pop("groups", None), **own, **notes | shown))
    return built("Inputs", rows=tuple(rows))


def _picture(tensors: dict[str, Tensor], about: dict[str, Any]) -> Any:
    footage = None
    if notes := about.get("clip"):
        frames = tuple(from_png(tensors[f"frame {place}"]) for place in range(len(notes["indices"])))
        clip = built("Clip", frames=frames, **notes | {name: tuple(notes[name]) for name in ("indices", "times")})
        steps = {name: tensors[name] for name in ("token_steps", "patch_steps")}
        footage = built("Footage", clip=clip, frames_a_step=about["frames_a_step"], **steps)
    return built(
        "Picture",
        original=built("Original", image=from_png(tensors["image"])),
        key=about["key"],
        pixels={name: tensors[name] for name in about["pixels"]},
        token_boxes=tensors["token_boxes"],
        patch_boxes=tensors["patch_boxes"],
        footage=footage,
    )
