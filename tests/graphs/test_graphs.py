"""Attribution graphs against plain transformers, closed forms and a planted path."""

import re

import pytest
import torch
from torch.nn.functional import normalize, silu

import vlmlens as vl
from tests.checkpoints import EVERY_PART
from tests.learning.published import gemma_scope
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import HookedVLM, at

METRIC = vl.logit_diff("red", "blue")


@pytest.fixture
def inputs(model):
    return model.prepare(TEXT, picture(0), prefill=STEM)


def zeroing(nodes):
    return [("mlp_post", n, lambda x, p=position, u=unit: x[0, p, u].zero_()) for n, position, unit in nodes.tolist()]


def test_effects_are_real_ablations_in_transformers(model, plain, inputs):
    graph = vl.attribution_graph(model, inputs, metric=METRIC, size=12)
    encoding = plain.encode([picture(0)])
    whole = plain.lead(encoding)
    close(graph.effects, torch.stack([whole - plain.lead(encoding, hook) for hook in zeroing(graph.nodes)]))
    close(whole - plain.lead(encoding, *zeroing(graph.nodes[:10])), graph.lost[10])
    assert graph.lost[12] > 3 * graph.lost_by_chance.abs().max()
    assert list(graph.frame().columns[:4]) == ["layer", "position", "unit", "effect"] and len(graph.frame()) == 13


def test_a_neurons_input_has_its_closed_form(model, inputs):
    graph = vl.attribution_graph(model, inputs, metric=METRIC, size=5)
    _, cache = model.run_with_cache(inputs, names_filter=lambda name: ".mlp.hook_pre" in name)
    for found, (layer, position, unit) in zip(graph.edges.input, graph.nodes.tolist(), strict=False):
        gate, linear = (cache[f"blocks.{layer}.mlp.hook_pre{end}"][0, position, unit] for end in ("", "_linear"))
        slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
        close(found, (slope * gate + silu(gate)) * linear)
    close(graph.edges.input[-1], graph.baseline)


@pytest.mark.parametrize("family", [*EVERY_PART, "idefics3"])
@pytest.mark.parametrize("with_transcoders", [False, True])
def test_edges_and_errors_sum_to_each_input(checkpoint, family, with_transcoders, tmp_path):
    model = HookedVLM.from_pretrained(checkpoint(family))
    for name, weights in model.original_model.get_decoder().named_parameters():
        if name.endswith(".bias"):
            weights.data.zero_()
    transcoders = (
        [gemma_scope(tmp_path, f"transcoder/layer_{n}") for n in range(len(model.blocks))] if with_transcoders else None
    )
    inputs = model.prepare(TEXT, picture(0), prefill=STEM)
    graph = vl.attribution_graph(model, inputs, metric=vl.answer_logprob("purple"), transcoders=transcoders, size=6)
    edges = graph.edges
    summed = edges.nodes.sum(1) + edges.tokens.sum(1) + edges.pruned.sum(1) + edges.errors.sum(1)
    close(summed, edges.input, 1e-4)
    assert edges.input.abs().max() > 0.1 and edges.nodes.any() and edges.tokens.any()
    assert ("feature" in graph.kinds) == with_transcoders


def test_an_edge_is_what_the_target_loses_when_all_else_is_held(model, inputs):
    graph = vl.attribution_graph(model, inputs, metric=METRIC, size=10, memory=1)
    source = int(graph.edges.nodes[-1].abs().argmax())
    layer, position, unit = graph.nodes[source].tolist()
    held = ("hook_pattern", "hook_scale", "mlp.hook_post")
    _, cache = model.run_with_cache(inputs, names_filter=lambda name: name.endswith(held) and "vision" not in name)
    cache[f"blocks.{layer}.mlp.hook_post"][0, position, unit] = 0
    logits = model.run_with_hooks(inputs, fwd_hooks=[(list(cache), lambda x, hook: cache[hook.name])])[0, -1]
    lead = logits[model.to_single_token(" red")] - logits[model.to_single_token(" blue")]
    close(graph.edges.nodes[-1, source], graph.baseline - lead)


def test_a_planted_path_is_recovered(checkpoint):
    """One image token wakes a neuron. Attention carries that to a neuron at the last token, which says "red"."""
    plain = Plain.load(checkpoint("llava"))
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    red, blue = (model.W_U[:, model.to_single_token(word)] for word in (" red", " blue"))
    answer = normalize((red - blue) * model.ln_final.w, dim=0)
    mark, message, carried = torch.linalg.qr(torch.stack([answer, *torch.eye(len(answer))[:3]], 1)).Q.T[1:]
    first, mover, last = plain.layers[0].mlp, plain.layers[1].self_attn, plain.layers[2].mlp
    for layer in plain.layers:
        layer.mlp.down_proj.weight.data *= 0.01
        layer.self_attn.o_proj.weight.data *= 0.01
    for mlp, unit, reads, writes in ((first, 7, mark, 30 * message), (last, 11, carried, answer)):
        mlp.gate_proj.weight.data[unit] = mlp.up_proj.weight.data[unit] = reads
        mlp.down_proj.weight.data[:, unit] = writes
    mover.q_proj.weight.data.zero_()
    mover.v_proj.weight.data[0] = message
    mover.o_proj.weight.data[:, 0] = 30 * carried
    inputs = model.prepare(TEXT, picture(0), prefill=STEM)
    patch = int((inputs.image_index[0] >= 0).nonzero()[5])
    cleared = vl.remove_subspace(vl.Site("embed"), torch.stack([mark, message, carried]))
    with model.edited(cleared + vl.add(vl.Site("embed", where=patch), 10 * mark)):
        graph = vl.attribution_graph(model, inputs, metric=METRIC, size=10)
    nodes = graph.nodes.tolist()
    early, late = nodes.index([0, patch, 7]), nodes.index([2, inputs.shape[1] - 1, 11])
    assert {early, late} == {0, 1}
    assert graph.edges.tokens[early].argmax() == patch and graph.by_position[late].argmax() == patch
    assert graph.edges.nodes[late].argmax() == early and graph.edges.nodes[-1].argmax() == late


def test_the_page_shows_the_graphs_own_numbers(model, browse, tmp_path):
    inputs = model.prepare("<b>red</b></script>", picture(0), prefill=STEM)
    vl.attribution_graph(model, inputs, metric=METRIC, size=40).save(tmp_path / "graph.safetensors")
    graph = vl.AttributionGraph.load(tmp_path / "graph.safetensors")
    vl.graph_page(graph).save(tmp_path / "graph.html")
    chosen = int(graph.nodes[:30, 0].argmax())

    def numbers(texts):
        return torch.tensor([float(re.search(r"[-+]?[\d.]+(e-\d+)?", text)[0]) for text in texts])

    def check(page):
        assert page.locator(".node").count() == 31 and page.locator("b").count() == 0
        assert f"these 30 remove {graph.lost[30]:+.3g}" in page.inner_text("#kept")
        page.click(f"[data-node='{chosen}']")
        incoming = torch.cat([graph.edges.nodes[chosen], graph.edges.tokens[chosen]])
        for shown, exact in (
            ("#sources > *", incoming[incoming.abs().topk(6).indices]),
            ("#targets > *", graph.edges.nodes[-1, chosen, None]),
            (".cell", graph.by_position[chosen][inputs.image_index[0] >= 0]),
        ):
            torch.testing.assert_close(numbers(page.locator(shown).all_text_contents()), exact, rtol=6e-3, atol=1e-6)
        page.locator("#targets button").first.press("Enter")
        assert page.inner_text("#summary") == "Chosen: the metric"

    browse(tmp_path / "graph.html", check)


def test_the_command(vlmlens, checkpoint, tmp_path):
    picture(0).save(tmp_path / "a.png")
    status, printed, _ = vlmlens(f"graph a.png red --size 3 --model {checkpoint('idefics2')}")
    assert status == 0 and "the strongest 3 lose" in printed and (tmp_path / "graph.html").exists()


def test_nodes_lie_where_they_are_asked_for_and_a_batch_is_refused(model, inputs):
    assert (vl.attribution_graph(model, inputs, metric=METRIC, size=3, where=at.image()).frame().image == 0).all()
    with pytest.raises(ValueError, match="one answer"):
        vl.attribution_graph(model, model.prepare(["a", "b"]), metric=METRIC)
