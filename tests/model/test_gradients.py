"""A graph is built only when something could receive a gradient, and then the gradient is that of autograd."""

import pytest
import torch

import vlmlens as vl
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import HookedVLM, Site, at

NAME = "blocks.1.attn.hook_z"


@pytest.fixture
def inputs(model):
    return model.prepare(TEXT, picture(0), prefill=STEM)


@pytest.fixture
def expected(plain):
    """The gradient of red's lead over blue, at the heads of layer 1."""
    shift = torch.zeros(1, plain.encode([picture(0)])["input_ids"].shape[1], 4, 16, requires_grad=True)
    plain.lead(plain.encode([picture(0)]), ("z", 1, lambda z: z.add_(shift))).backward()
    return shift.grad


def lead(model, logits):
    return logits[0, -1, model.to_single_token(" red")] - logits[0, -1, model.to_single_token(" blue")]


def test_a_plain_run_builds_no_graph(model, inputs):
    assert not model(inputs).requires_grad and not model.run_with_cache(inputs)[0].requires_grad
    with model.edited(vl.ablate(Site("z", layers=1))):
        assert not model(inputs).requires_grad


def test_a_raw_hook_may_ask_for_a_gradient(model, inputs, expected):
    seen = []
    logits = model.run_with_hooks(inputs, fwd_hooks=[(NAME, lambda z, hook: seen.append(z))])
    close(torch.autograd.grad(lead(model, logits), seen)[0], expected)


def test_a_torch_hook_may_too(model, inputs, expected):
    seen = []
    with model.blocks[1].attn.o_proj.register_forward_pre_hook(lambda module, args: seen.append(args[0])):
        close(torch.autograd.grad(lead(model, model(inputs)), seen)[0], expected.flatten(2))


def test_a_backward_hook_fires(model, inputs, expected):
    seen = []
    lead(model, model.run_with_hooks(inputs, bwd_hooks=[(NAME, lambda grad, hook: seen.append(grad))])).backward()
    close(seen[0], expected)


def test_an_edits_value_gets_a_gradient_on_every_step(model, inputs, expected):
    vector = torch.zeros(4, 16, requires_grad=True)
    edit = vl.add(Site("z", layers=1, where=at.last), vector)
    for steps in (1, 2):
        with model.edited(edit):
            lead(model, model(inputs)).backward()
        close(vector.grad, steps * expected[0, -1])


@pytest.mark.parametrize("name", ["layers.1.mlp.up_proj.weight", "embed_tokens.weight"])
def test_a_trainable_weight_gets_a_gradient(checkpoint, name):
    plain = Plain.load(checkpoint("llava"))
    weight = plain.hf.get_decoder().get_parameter(name).requires_grad_()
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    ours = torch.autograd.grad(lead(model, model(model.prepare(TEXT, picture(0), prefill=STEM))), weight)
    close(ours[0], torch.autograd.grad(plain.lead(plain.encode([picture(0)])), weight)[0])


@pytest.mark.parametrize("outer", [torch.enable_grad, torch.no_grad])
def test_backward_takes_a_metric(model, inputs, expected, outer):
    with outer():
        _, cache = model.run_with_cache(inputs, names_filter=NAME, backward=vl.logit_diff("red", "blue"))
    close(cache[f"{NAME}_grad"], expected)


def test_an_in_place_hook_works_with_backward(model, plain, inputs):
    def silence(z, hook):
        z[:, :, 0][hook.select(at.last)] = 0

    with model.hooks([("blocks.2.attn.hook_z", silence)]):
        _, cache = model.run_with_cache(inputs, backward=lambda logits: lead(model, logits))
    shift = torch.zeros_like(cache[NAME], requires_grad=True)
    hooks = ("z", 1, lambda z: z.add_(shift)), ("z", 2, lambda z: z[:, -1, 0].zero_())
    plain.lead(plain.encode([picture(0)]), *hooks).backward()
    close(cache[f"{NAME}_grad"], shift.grad)


def test_inference_mode_is_named_and_its_inputs_still_serve(model, expected):
    metric = vl.logit_diff("red", "blue")
    with torch.inference_mode():
        inputs = model.encode(model.prepare(TEXT, picture(0), prefill=STEM))
        with pytest.raises(ValueError, match="inference_mode"):
            model.run_with_cache(inputs, backward=metric)
        with pytest.raises(ValueError, match="inference_mode"):
            vl.attribution_sweep(model, inputs, inputs, "z", metric=metric)
    close(model.run_with_cache(inputs, backward=metric)[1][f"{NAME}_grad"], expected)


@pytest.mark.parametrize("orthonormal", [True, False])
def test_a_subspaces_basis_gets_the_gradient_of_the_closed_form(model, plain, inputs, orthonormal):
    basis = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    basis = (torch.linalg.qr(basis.T).Q.T if orthonormal else basis).clone().requires_grad_()
    source = plain.record(plain.encode([picture(1)]), "resid_pre")[2]

    def swapped(x):
        x.add_((source - x) @ basis.T @ torch.linalg.solve(basis @ basis.T, basis))

    edit = vl.swap_subspace(Site("resid_pre", layers=2), model.prepare(TEXT, picture(1), prefill=STEM), basis)
    for _ in range(2):
        (wanted,) = torch.autograd.grad(plain.lead(plain.encode([picture(0)]), ("resid_pre", 2, swapped)), basis)
        with model.edited(edit):
            close(torch.autograd.grad(lead(model, model(inputs)), basis)[0], wanted)
        basis.data += 0.05 * wanted
