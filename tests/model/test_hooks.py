import pytest
import torch
from transformer_lens import ActivationCache

from tests.plain import STEM, TEXT, close, picture
from vlmlens import HookedVLM, at

Z = "blocks.1.attn.hook_z"


@pytest.fixture
def inputs(model):
    return model.prepare(TEXT, picture(0), prefill=STEM)


def test_mistakes_are_named(model, inputs):
    with pytest.raises(ValueError, match=Z):
        model.run_with_hooks(inputs, fwd_hooks=[("blocks.1.attn.hook_zz", lambda x, hook: x)])
    with pytest.raises(ValueError, match="nearest"):
        model.run_with_cache(inputs, names_filter="blocks.1.hook_z")
    with pytest.raises(ValueError, match="matches no hook"):
        model.run_with_cache(inputs, names_filter=lambda name: False)
    with pytest.raises(ValueError, match="already encoded"):
        model.run_with_cache(model.encode(inputs), names_filter="vision.hook_projected")
    watched = model.hooks([("vision.hook_projected", lambda x, hook: x)])
    with pytest.raises(ValueError, match=r"pass over .*hook_projected.*; run unencoded inputs"), watched:
        model.encode(inputs)
    with pytest.raises(TypeError, match="leave the images behind"):
        model(inputs.tokens)


def test_nested_contexts_restore_exactly_what_was_there(model, inputs):
    calls = []
    with model.hooks([(Z, lambda x, hook: calls.append("outer"))], [(Z, lambda x, hook: calls.append("back"))]):
        with pytest.raises(ZeroDivisionError):
            model.run_with_hooks(inputs, fwd_hooks=[(Z, lambda x, hook: 1 / 0)], bwd_hooks=[(Z, lambda x, hook: 1 / 0)])
        model(inputs).sum().backward()
    assert not model(inputs).requires_grad  # no hook is left that could ask for a gradient
    assert calls == ["outer", "outer", "back"]


def test_gradients_equal_autograd_on_transformers(model, plain, inputs):
    nudge = torch.zeros(1, inputs.shape[1], 4, 16, requires_grad=True)
    plain.logits(plain.encode([picture(0)]), ("z", 1, lambda x: x.add_(nudge)))[0, -1, 7].backward()
    _, cache = model.run_with_cache(inputs, names_filter=Z, backward=lambda logits: logits[0, -1, 7])
    close(cache[Z + "_grad"], nudge.grad)
    seen = []
    model.run_with_hooks(inputs, bwd_hooks=[(Z, lambda grad, hook: seen.append(grad))])[0, -1, 7].backward()
    close(seen[0], nudge.grad)


def test_a_slice_cuts_positions_and_owns_its_bytes(model, inputs):
    (_, whole), (_, cut) = model.run_with_cache(inputs), model.run_with_cache(inputs, pos_slice=at.last)
    assert isinstance(cut, ActivationCache)
    close(cut["rot_k", 1], whole["rot_k", 1][:, -1:])
    close(cut["pattern", 1], whole["pattern", 1][:, :, -1:])
    assert cut[Z].untyped_storage().nbytes() == cut[Z].numel() * 4 and cut[Z].grad_fn is None
    assert model.hook_dict["vision.blocks.2.attn.hook_z"].layer() == 2


@pytest.mark.parametrize("name", ["hook_k", "hook_v"])
def test_a_key_value_head_serves_only_its_group(model, inputs, name):
    def flip(x, hook):
        x[:, :, 1] *= -1

    _, clean = model.run_with_cache(inputs, names_filter=Z)
    with model.hooks([(f"blocks.1.attn.{name}", flip)]):
        _, edited = model.run_with_cache(inputs, names_filter=Z)
    assert ((clean[Z] - edited[Z]).abs().amax((0, 1, 3)) > 1e-6).tolist() == [False, False, True, True]


def test_float16_patterns_stay_finite(checkpoint):
    model = HookedVLM.from_pretrained(checkpoint("qwen2_vl"), dtype=torch.float16)
    with model.hooks([(["blocks.0.attn.hook_q", "blocks.0.attn.hook_k"], lambda x, hook: x * 1000)]):
        logits, cache = model.run_with_cache(model.prepare(TEXT))
    assert cache["attn_scores", 0].max() > 65504 and cache["pattern", 0].isfinite().all() and logits.isfinite().all()
