"""Go through transformers' image-text types, and write the table of docs/reference/model-types.md."""

import tempfile
from pathlib import Path

import transformers
from vlmlens_adapters import ADAPTERS

from tests.model_types.verifying import TYPES, VERIFIED, check_boxes, check_equal, loaded, refusal

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "model-types.md"


def verified(model_type):
    with tempfile.TemporaryDirectory() as folder:
        model, plain = loaded(model_type, folder)
        check_equal(model, plain)
        adapter = model.adapter
        if not adapter.placeless:
            check_boxes(model)
    abilities = [model_type in ADAPTERS, not adapter.placeless, model.cfg.n_vision_layers]
    abilities += ["two images" not in adapter.unverified, adapter.takes_video and "video" not in adapter.unverified]
    return ["Yes" if each else "" for each in abilities]


rows = {model_type: verified(model_type) for model_type in VERIFIED}
reasons = {model_type: refusal(model_type) for model_type in TYPES if model_type not in rows}
assert all(reasons.values()), [model_type for model_type, reason in reasons.items() if not reason]
lines = [
    "# Model types",
    "",
    f"Of the {len(TYPES)} image-text types in transformers {transformers.__version__}, {len(rows)} give logits within "
    "1e-4 of transformers' own, on tiny **random** weights with transformers' own processors.",
    f"In {sum(bool(row[1]) for row in rows.values())} of them, the tokens' boxes were checked by painting a spot. "
    "[Models](models.md) says what an adapter is. `python -m tests.model_types` writes this page.",
    "",
    "| `model_type` | Own adapter | Boxes | Hooks in the tower | Several pictures | Video |",
    "|---|---|---|---|---|---|",
    *(f"| `{model_type}` | {' | '.join(row)} |" for model_type, row in rows.items()),
    "",
    "## Refused",
    "",
    "Each reason is the first that is found in the type's default config. A checkpoint with another decoder may load.",
    "",
    "| `model_type` | Why |",
    "|---|---|",
    *(f"| `{model_type}` | {reason[0].upper()}{reason[1:]} |" for model_type, reason in reasons.items()),
]
PAGE.write_text("\n".join(lines) + "\n")
