"""Circuits as edits, against plain transformers, and the same on every path."""

from dataclasses import replace

import pytest
import torch

from tests.checkpoints import FAMILIES
from tests.circuits import oracle
from tests.plain import STEM, TEXT, close, picture
from vlmlens import Site, ablate, answer_logprob, at, edit_grid, evaluate, generate_grid, logit_attribution, logit_diff
from vlmlens._activations.units import Units
from vlmlens._activations.wiring import UnitKind, Wiring
from vlmlens._model.identity import ModelIdentity
from vlmlens.circuits import Circuit, Pairs, Region, Route, faithfulness, trace_flow

LEAD = logit_diff("red", "blue")


def random_ranking(model, kind, seed=0):
    wiring = Wiring.of(model.cfg)
    scores = torch.randn(len(Region), wiring.count(UnitKind(kind)), generator=torch.Generator().manual_seed(seed))
    return Circuit._ranking(Units(UnitKind(kind), wiring), scores, ModelIdentity.of(model))


def prompts(model, *seeds):
    return [model.prepare(TEXT, picture(seed), prefill=STEM) for seed in seeds]


def ragged_pairs(model):
    """Rows of different lengths and numbers of pictures; a source that is longer, and one that is shorter."""
    sizes = [[(70, 50)], [(40, 90), (64, 64)], [(70, 50)]]
    base, source = (
        model.prepare(
            texts, [[picture(seed + row, size) for size in each] for row, each in enumerate(sizes)], prefill="a"
        )
        for seed, texts in (
            (0, [TEXT, "What color?", "Describe the red square."]),
            (9, [TEXT, "What is the color?", "Describe it."]),
        )
    )
    return Pairs.of(base, source, ["red", "purple", "blue"], ["blue", "pink", "green"])


@pytest.mark.parametrize("family", FAMILIES)
def test_patched_edges_equal_a_sum_of_senders_in_transformers(model, plain):
    base, source = prompts(model, 0, 1)
    _, in_source = oracle.run(plain, plain.encode([picture(1)]))
    for seed, share in enumerate((0.05, 0.5)):
        circuit = random_ranking(model, "edges", seed).top(share=share)
        expected, _ = oracle.run(plain, plain.encode([picture(0)]), map(str, circuit.units), in_source)
        with model.edited(circuit.remove(source)):
            close(evaluate(model, base, LEAD)[0], expected)
    assert abs(expected - evaluate(model, base, LEAD)) > 1e-3


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe"])
def test_a_circuit_that_never_meets_the_input_knows_nothing_of_it(model):
    base, source = prompts(model, 0, 1)
    every_edge = random_ranking(model, "edges").top(share=1)
    is_kept = torch.tensor([edge.sender.role == "mlp" for edge in every_edge.units])
    with model.edited(replace(every_edge, members=every_edge.members[is_kept]).keep(source)):
        disconnected = model(base)
    close(disconnected, model(source), 1e-3)


@pytest.mark.parametrize(("kind", "activation"), [("heads", "z"), ("neurons", "mlp_post")])
def test_kept_heads_and_neurons_equal_transformers(model, plain, kind, activation):
    base, source = prompts(model, 0, 1)
    circuit = random_ranking(model, kind).top(share=0.4)
    theirs = plain.record(plain.encode([picture(1)]), activation)

    def patch_the_rest(layer):
        rest = [unit for unit in range(theirs[0].shape[2]) if (layer, unit) not in circuit.units]
        return activation, layer, lambda x: x.index_copy_(2, torch.tensor(rest, dtype=int), theirs[layer][:, :, rest])

    with model.edited(circuit.keep(source)):
        close(evaluate(model, base, LEAD)[0], plain.lead(plain.encode([picture(0)]), *map(patch_the_rest, range(4))))


@pytest.mark.parametrize("family", ["qwen3_vl", "llava", "idefics2"])
@pytest.mark.parametrize("kind", ["heads", "neurons", "edges"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_units_are_exactly_the_whole_model(checkpoint, model, family, kind, dtype):
    model = type(model).from_pretrained(checkpoint(family), dtype=dtype)
    pairs = ragged_pairs(model)
    ranking = random_ranking(model, kind)
    with model.edited(ranking.top(share=1).keep(pairs.source)):
        edited = model(pairs.base)
    assert edited[pairs.base.mask].equal(model(pairs.base)[pairs.base.mask])
    assert faithfulness(model, ranking, pairs, shares=[0, 1]).circuit.mean.tolist() == [0, 1]


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize("kind", ["heads", "edges"])
def test_no_units_are_the_source_even_if_it_has_another_length(model, kind):
    pairs = ragged_pairs(model)
    with model.edited(random_ranking(model, kind).top(0).keep(pairs.source)):
        emptied = evaluate(model, pairs.base, pairs.metric)
    close(emptied, evaluate(model, pairs.source, pairs.metric))


@pytest.mark.parametrize("kind", ["heads", "neurons", "edges"])
def test_one_result_under_edited_in_a_grid_in_a_curve_alone_and_chunked(model, kind):
    pairs = ragged_pairs(model)
    ranking = random_ranking(model, kind)
    edits = {share: ranking.top(share=share).keep(pairs.source) for share in (0, 0.5)}
    grid = edit_grid(model, pairs.base, edits, metric=pairs.metric)
    close(edit_grid(model, pairs.base, edits, metric=pairs.metric, memory=1).scores, grid.scores)
    for row in range(len(pairs)):
        with model.edited(ranking.top(share=0.5).keep(pairs[row].source)):
            close(evaluate(model, pairs[row].base, pairs[row].metric)[0], grid.baseline[row] + grid.scores[row, 1])

    empty, half = grid.scores.mean(0)
    whole = ranking.top(share=0.5).score(model, pairs)
    chunked = faithfulness(model, ranking, pairs, shares=[0.5], memory=1)
    close(whole.circuit.mean[0], (half - empty) / -empty, atol=1e-3)
    close(chunked.circuit.mean, whole.circuit.mean, atol=1e-3)
    close(chunked.random.mean, whole.random.mean, atol=1e-3)


@pytest.mark.parametrize("kind", ["heads", "edges"])
def test_an_answers_own_tokens_are_patched_but_generated_ones_are_not(model, kind):
    base, source = prompts(model, 0, 1)
    nothing = random_ranking(model, kind).top(0).keep(source)
    with model.edited(nothing):
        patched = evaluate(model, base, answer_logprob("purple"))
        written = model.generate(base, max_new_tokens=4)
        assert model.generate(base, max_new_tokens=4, use_cache=False) == written
        first = model.generate(base, max_new_tokens=1)
    close(patched, evaluate(model, source, answer_logprob("purple")))
    assert first == model.generate(source, max_new_tokens=1)
    assert generate_grid(model, base, {"none": nothing}, max_new_tokens=4)["none"] == written


def test_flow_equals_transformers(model, plain):
    base, source = prompts(model, 0, 1)
    pairs = Pairs.of(base, source, "red", "blue", objects=[at.box(2, 2, 20, 20)])
    flow = trace_flow(model, pairs, window=3)
    encoding = plain.encode([picture(0)])
    theirs = plain.record(plain.encode([picture(1)]), "resid_pre")
    assert pairs.select(Region.OBJECT).equal(base.select(at.box(2, 2, 20, 20)))
    assert pairs.select(Region.OBJECT, Region.REST_OF_THE_PICTURE).equal(base.select(at.image()))
    assert Region.WHOLE_PICTURE not in flow.patching
    for region, curve in flow.patching.items():
        tokens = pairs.select(region)
        hook = "resid_pre", 2, lambda x, tokens=tokens: x.copy_(torch.where(tokens[..., None], theirs[2], x))
        close(curve.mean[2], plain.lead(encoding) - plain.lead(encoding, hook))

    visible = torch.ones(base.shape[1], base.shape[1]).tril().bool()
    visible[-1, base.select(at.image())[0]] = False

    def cut(module, args, options):
        return args, options | {"attention_mask": visible[None, None]}

    handles = [block.self_attn.register_forward_pre_hook(cut, with_kwargs=True) for block in plain.layers[1:]]
    cut_lead = plain.lead(encoding)
    for handle in handles:
        handle.remove()
    close(flow.knock_out[Route.PICTURE_TO_LAST_TOKEN].mean[2], plain.lead(encoding) - cut_lead)


def test_overlap_by_region_has_its_closed_form(model):
    scores = torch.zeros(2, len(Region), 16)
    row = list(Region).index
    scores[0, row(Region.OBJECT), :4] = scores[1, row(Region.WHOLE_PICTURE), 3:7] = 1
    scores[:, row(Region.LAST_TOKEN), 8:12] = 1
    like = random_ranking(model, "heads")
    first, second = (Circuit._ranking(like._among, each, like.identity) for each in scores)
    overlaps = first.top(4).compare(second.top(4))
    assert overlaps == {"all": (1, 1 / 7, 1 / 7), "picture": (1, 1 / 7, 1 / 7), "last token": (4, 1, 1 / 7)}


def test_mistakes_are_named(model, load, tmp_path):
    base, source = prompts(model, 0, 1)
    circuit = random_ranking(model, "edges").top(5)
    pairs = Pairs.of(base, source, "red", "blue")
    with pytest.raises(ValueError, match="Resize the source"):
        Pairs.of(base, model.prepare(TEXT, picture(1, (200, 200))), "red", "blue")
    with pytest.raises(ValueError, match="not this model"), load("llava").edited(circuit.keep(source)):
        pass
    with pytest.raises(ValueError, match="overwrites the residual"), model.edited(ablate(Site("resid_pre", layers=1))):
        circuit.score(model, pairs)
    with pytest.raises(ValueError, match="would not sum"), model.edited(circuit.keep(source)):
        logit_attribution(model, base, "red")
    with pytest.raises(ValueError, match=r"0\.1 for 10%"):
        circuit.top(share=10)
    with pytest.raises(ValueError, match="kind of unit"):
        circuit.compare(random_ranking(model, "heads").top(2))
    edit_grid(model, base, {"x": circuit.keep(source)}, metric=LEAD).save(tmp_path / "sweep")
    with pytest.raises(ValueError, match="holds no Circuit; open it with Sweep"):
        Circuit.load(tmp_path / "sweep")
