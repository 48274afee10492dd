"""Anyone's dictionary in every feature tool, against torch hooks on plain transformers."""

from contextlib import contextmanager

import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig

import vlmlens as vl
from tests.learning.published import SIZE, WIDTH, gemma_scope, sparsify
from tests.plain import STEM, TEXT, close, picture
from vlmlens import Site

METRIC = vl.logit_diff("red", "blue")
LAYOUTS = {
    "resid_post/layer_1": ("", ""),
    "attn_out/layer_1": ("self_attn.o_proj", "self_attn.o_proj"),
    "transcoder/layer_1": ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    "transcoder/layer_1_affine": ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    "layers.1": ("", ""),
}


@pytest.fixture
def family():
    return "gemma3"


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def sae(layout, tmp_path):
    return sparsify(tmp_path, layout).to(torch.float32) if "." in layout else gemma_scope(tmp_path, layout)


@contextmanager
def rewritten(plain, layout, change):
    """`change` gets what the dictionary reads, and what stands where it writes."""
    reader, writer = map(plain.layers[1].get_submodule, LAYOUTS[layout])
    if "attn_out" in layout:
        with reader.register_forward_pre_hook(lambda _, args: change(args[0], args[0])):
            yield
        return
    read = []
    with (
        reader.register_forward_hook(lambda _, args, x: read.append(x)),
        writer.register_forward_hook(lambda _, args, y: change(read[-1], y)),
    ):
        yield


def test_every_tool(model, plain, sae, layout, tmp_path):
    inputs, source = (model.prepare(TEXT, picture(seed), prefill=STEM) for seed in (0, 1))

    def lead(change, seed=0):
        with rewritten(plain, layout, change):
            return plain.lead(plain.encode([picture(seed)]))

    def less(shares):
        return lambda x, y: y - (shares * sae.encode(x)) @ sae.W_dec

    def under(edit):
        return vl.edit_grid(model, inputs, {0: edit}, metric=METRIC).scores[0, 0] + lead(lambda x, y: y)

    found = vl.feature_attribution(model, sae, inputs, metric=METRIC, rescore=1)
    gates = torch.zeros(SIZE, requires_grad=True)
    close(found.scores[0], torch.autograd.grad(lead(less(gates)), gates)[0])
    (feature,) = found.top(1, by="absolute")
    ablated = lead(less(torch.eye(SIZE)[feature]))
    close(found.exact.scores[0, 0] + found.baseline[0], ablated)
    circuit = vl.Circuit.of(model, features=[feature], saes=sae)
    close(under(vl.ablate(circuit)), ablated)

    theirs = []
    lead(lambda x, y: theirs.append(sae.encode(x)[..., feature, None]), seed=1)
    patched = lead(lambda x, y: y + (theirs[0] - sae.encode(x)[..., feature, None]) * sae.W_dec[feature])
    close(under(vl.patch(circuit, source)), patched)
    assert len(vl.feature_circuit(model, sae, vl.Pairs.of(inputs, source, "red", "blue"), size=3) | circuit) >= 3

    vl.TrainedSae.of(model, sae, inputs).save(tmp_path / "sae.safetensors")
    adopted = vl.TrainedSae.load(tmp_path / "sae.safetensors")
    close(under(adopted.splice()), lead(lambda x, y: sae(x)))
    close(under(vl.splice_sae(adopted.site, sae)), lead(lambda x, y: sae(x)))
    close(under(adopted.steer(feature)), lead(lambda x, y: y + adopted.largest[feature] * sae.W_dec[feature]))
    (described,) = vl.describe_features(model, sae, iter([inputs]), features=feature)
    close(adopted.largest[feature], described.examples[0].value)


def test_a_dictionary_in_bfloat16_serves_as_it_is_loaded(model, tmp_path):
    inputs = model.prepare(TEXT, picture(0), prefill=STEM)
    rough, precise = (
        vl.feature_attribution(model, sparsify(tmp_path, "layers.1.mlp").to(dtype), inputs, metric=METRIC).scores[0]
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert torch.cosine_similarity(rough, precise, dim=0) > 0.95


@pytest.mark.parametrize("norm", ["constant_norm_rescale", "layer_norm"])
def test_a_dictionary_that_norms_its_input_is_ablated_at_its_true_scale(model, norm):
    sae = StandardSAE(StandardSAEConfig(WIDTH, SIZE, normalize_activations=norm))
    sae.cfg.metadata.hook_name = "blocks.1.hook_resid_pre"
    by_codes = vl.splice_sae(
        Site("resid_pre", layers=1), sae, edit_features=lambda x: x * (torch.arange(SIZE) != 3), keep_error=True
    )
    edits = {"ours": vl.TrainedSae.of(model, sae).ablate(3), "sae-lens's": by_codes}
    close(*vl.edit_grid(model, model.prepare(TEXT), edits, metric=METRIC).scores[0])


@pytest.mark.parametrize(
    ("hook", "width", "message"),
    [
        (None, WIDTH, "names the hook None"),
        ("blocks.9.hook_resid_pre", WIDTH, "no layer 9"),
        ("hook_embed", 8, "vectors of 8"),
    ],
)
def test_a_dictionary_of_another_model_is_refused(model, hook, width, message):
    sae = StandardSAE(StandardSAEConfig(width, SIZE))
    sae.cfg.metadata.hook_name = hook
    with pytest.raises(ValueError, match=message):
        vl.feature_attribution(model, sae, model.prepare(TEXT), metric=METRIC)
