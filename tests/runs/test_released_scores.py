"""A method gives what it gave in the last release, unless that was a fault."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.checkpoints import FAMILIES
from tests.plain import close
from tests.runs.released_scores import scores

RELEASED = load_file(Path(__file__).parent / "format_2" / "scores.safetensors")
SIDE_PATHS = ["qwen3_vl", "qwen3_vl_moe", "gemma4", "gemma4_moe"]
LINEAR_ATTENTION = ["qwen3_5", "qwen3_5_moe"]
MENDED = {
    "flow at the picture": SIDE_PATHS,
    "attention_shift": LINEAR_ATTENTION,
    "attention_x_gradient": LINEAR_ATTENTION,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_are_those_of_the_release(model, family):
    for name, found in scores(model).items():
        if family not in MENDED.get(name, ()):
            released = RELEASED[f"{family}/{name}"]
            assert found.isnan().equal(released.isnan()), name
            close(found.nan_to_num(), released.nan_to_num(), 2e-4 * max(1, float(released.nan_to_num().abs().max())))
