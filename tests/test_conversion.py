"""numpy, torch, pandas and `datasets` values act as the Python ones, across the public surface."""

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset

import vlmlens as vl
from tests.plain import STEM, TEXT, close, picture
from vlmlens import Site, analysis, at

CONTAINERS = {
    "list": list,
    "numpy": np.array,
    "numpy scalars": lambda values: list(np.array(values)),
    "objects": lambda values: np.array(values, dtype=object),
    "pandas": lambda values: pd.Series(values, index=range(len(values), 0, -1)),
    "nullable pandas": lambda values: pd.Series(values).convert_dtypes(),
    "datasets": lambda values: Dataset.from_dict({"column": values})["column"],
    "torch": torch.tensor,
    "torch scalars": lambda values: list(torch.tensor(values)),
}
in_every_container = pytest.mark.parametrize("held", CONTAINERS.values(), ids=CONTAINERS)
in_every_text_container = pytest.mark.parametrize(
    "held", [pytest.param(held, id=name) for name, held in CONTAINERS.items() if "torch" not in name]
)
for_every_integer = pytest.mark.parametrize("whole", [np.int64, np.uint8, np.int8, torch.tensor, np.array])


@pytest.fixture
def batch(model):
    return model.prepare([TEXT, "red", "a blue star"], [picture(n) for n in range(3)], prefill=STEM)


@in_every_container
def test_booleans_are_a_mask(model, batch, held):
    mask = [False, False, True]
    assert batch[held(mask)].rows == batch.rows[2:]
    values = vl.collect(model, batch, Site("z", layers=held([False, True, False, True]), where=at.last))
    assert values.layers == (1, 3) and torch.equal(values[held(mask)].values, values.values[2:])
    sweep = vl.ablation_sweep(model, batch, "mlp_out", layers=held([*mask, True]), metric=vl.kl_divergence())
    assert sweep.axes["layer"] == [2, 3]
    columns = [column in (1, 4) for column in range(batch[0].shape[1])]
    assert batch[0].select(held(columns))[0].tolist() == columns
    _, cache = model.run_with_cache(batch[0], names_filter="hook_embed", pos_slice=held(columns))
    assert cache["hook_embed"].shape[1] == 2


@in_every_container
def test_a_mask_of_another_length_is_refused(model, batch, held):
    with pytest.raises((ValueError, IndexError), match="mask"):
        batch[held([True, False])]
    with pytest.raises(ValueError, match="mask"):
        vl.collect(model, batch, Site("z", layers=held([True, False])))


def test_a_comparison_keeps_the_right_rows_and_heads(model, batch):
    margin = vl.evaluate(model, batch, vl.logit_margin("red"))
    assert batch[margin == margin.max()].rows == (batch.rows[int(margin.argmax())],)
    scores = torch.zeros(4, 4)
    scores[2, 1] = scores[3, 0] = 1
    assert list(Site("z", heads=scores > 0).heads) == [(2, 1), (3, 0)]


@in_every_container
def test_integers_are_indices(model, batch, held):
    assert batch[held([2, 0])].rows == (batch.rows[2], batch.rows[0])
    assert batch.select(held([-3, -1])).equal(batch.select([-3, -1]))
    assert vl.collect(model, batch, Site("z", layers=held([1, 0]))).layers == (0, 1)
    assert batch.select(at.box(*held([10, 10, 30, 30]))).equal(batch.select(at.box(10, 10, 30, 30)))
    by_id = vl.evaluate(model, batch, vl.logit_diff(held([30, 31, 32]), 40))
    close(by_id, model(batch)[[0, 1, 2], -1, [30, 31, 32]] - model(batch)[:, -1, 40])


@for_every_integer
def test_one_integer_of_any_type(model, batch, whole):
    assert batch[whole(1)].rows == batch.rows[1:2]
    assert batch.select(whole(2)).equal(batch.select(2)) and batch.select(whole(2)).sum() == 3
    assert batch.select(at.image(whole(0))[whole(1)].shift(whole(1))).equal(batch.select(at.image(0)[2]))
    assert batch.str_tokens(whole(1)) == batch.str_tokens(1)
    assert vl.collect(model, batch, Site("z", heads=[(whole(2), whole(1))])).layers == (2,)
    assert vl.logit_lens(model, batch, k=whole(2), layers=whole(1)).tokens.shape == (3, 1, 1, 2)
    sampling = {"temperature": 1.0, "top_p": 0.9}
    assert model.generate(batch, max_new_tokens=whole(3), seed=whole(5), top_k=whole(9), **sampling) == model.generate(
        batch, max_new_tokens=3, seed=5, top_k=9, **sampling
    )


@pytest.mark.parametrize("memory", [2e9, np.float32(1e6), np.int64(10**6), torch.tensor(1e6)])
def test_memory_is_any_number(model, batch, memory):
    site = Site("z", where=at.last)
    close(vl.collect(model, batch, site, memory=memory).values, vl.collect(model, batch, site).values)


@pytest.mark.parametrize("mistake", [1.5, "1", True, [1.5], None])
def test_what_is_no_index_is_refused(batch, mistake):
    with pytest.raises((TypeError, ValueError, IndexError)):
        batch[mistake]


@in_every_text_container
def test_columns_of_text(model, batch, held):
    images = [picture(n) for n in range(3)]
    prepared = model.prepare(held([TEXT, "red", "a blue star"]), images, prefill=held([STEM] * 3))
    assert prepared.tokens.equal(batch.tokens)
    words = ["red", "blue", "red"]
    close(
        vl.evaluate(model, batch, vl.answer_logprob(held(words))), vl.evaluate(model, batch, vl.answer_logprob(words))
    )
    values = vl.collect(model, batch, Site("z", where=at.last))
    means = values.class_means(held(words))
    close(means[np.str_("red")].values, values.values[[0, 2]].mean(0, keepdim=True))
    close(means[held(words)].values, means[words].values)


@in_every_container
def test_analysis_takes_any_container(held):
    hits = [True, False, True, True, False, True]
    groups = [0, 0, 1, 1, 2, 3]
    for interval, values in ((analysis.proportion, hits), (analysis.bootstrap, [0.5, 1.0, 2.0, 4.0, 3.0, 1.0])):
        found = interval(held(values), groups=held(groups))
        expected = interval(torch.tensor(values), groups=groups)
        close(torch.stack([found.mean, found.low, found.high]), [expected.mean, expected.low, expected.high])


@pytest.mark.parametrize(
    ("corners", "convention"),
    [((0.5, 0.5, 0.9, 0.9), "normalised"), ((40, 30, 10, 10), "width, height"), ((300, 200, 900, 700), "0 to 1000")],
)
def test_a_box_in_another_convention_is_named(batch, corners, convention):
    with pytest.raises(ValueError, match=convention):
        batch.select(at.box(*corners))


@pytest.mark.parametrize(("background", "named"), [(np.nan, "NaN"), (0.001, "threshold"), (-5, "threshold")])
def test_a_mask_whose_background_is_not_zero_is_refused(background, named):
    mask = np.full((50, 70), background, dtype=float)
    mask[:10, :10] = 1
    with pytest.raises(ValueError, match=named):
        at.mask(mask)


def test_tokens_are_never_paired_in_another_order_than_written(model):
    inputs = model.prepare(TEXT, [picture(0), picture(1)], prefill=STEM)
    metric = vl.logit_diff("red", "blue")
    for where, crosswise in [([-8, -9], [-9, -8]), (at.image(0) | at.image(1), at.image(1) | at.image(0))]:
        with pytest.raises(ValueError, match="different orders"):
            vl.patch_sweep(model, inputs, inputs, "resid_pre", where=where, source_where=crosswise, metric=metric)
        with pytest.raises(ValueError, match="different orders"):
            edit = vl.patch(Site("resid_pre", where=where), inputs, source_where=crosswise)
            vl.edit_grid(model, inputs, {"crossed": edit}, metric=metric)


def test_a_tower_sweep_is_labelled_by_patch(model, batch):
    sweep = vl.ablation_sweep(
        model, batch[0], "vision.resid_pre", layers=0, where=at.all[2:4], by_position=True, metric=vl.kl_divergence()
    )
    drawn = vl.plots.sweep_map(sweep, inputs=batch).to_json()
    assert "patch 2" in drawn and "patch 3" in drawn


def test_scores_in_bytes_are_no_mask_but_soft_edges_and_labels_are(batch):
    in_box = batch.select(at.box(0, 0, 10, 10))
    mask = np.zeros((50, 70))
    mask[:10, :10] = np.linspace(0.4, 1, 10)
    assert batch.select(at.mask(mask)).equal(in_box)
    assert batch.select(at.mask((10 * mask).astype(int))).equal(in_box)
    scores = np.where(mask > 0, 250, 1).astype(np.uint8)
    scores[-1, -1] = 0
    with pytest.raises(ValueError, match="threshold"):
        at.mask(scores)


@pytest.mark.parametrize("far", [9999, np.inf])
def test_a_box_may_run_up_to_the_corner(batch, far):
    assert batch.select(at.box(40, 30, far, far)).equal(batch.select(at.box(40, 30, 70, 50)))


def test_missing_values_are_not_data(model, batch):
    with pytest.raises(ValueError, match="masked entries"):
        analysis.bootstrap(np.ma.masked_greater([1.0, 2, 3, 1000], 10))
    with pytest.raises(ValueError, match="row 1 is missing"):
        vl.collect(model, batch, Site("z", where=at.last)).class_means(pd.Series([1, np.nan, np.nan]))
    with pytest.raises(ValueError, match="row 2 is missing"):
        analysis.probe(torch.eye(3), pd.Series(["a", "b", pd.NA], dtype="string"))


def test_a_probe_takes_labels_of_several_parts():
    labels = [("red", 1), ("blue", 0)] * 6
    found = analysis.probe(torch.tensor([[float(side)] for _, side in labels]), labels, folds=2)
    assert found.classes == [("blue", 0), ("red", 1)] and found.correct.all() and found.directions[0, 0] > 0


def test_a_tensor_in_a_list_of_numbers_keeps_its_gradient(model, batch):
    alpha = torch.tensor(0.5, requires_grad=True)
    with model.edited(vl.add(Site("resid_pre", layers=1), torch.arange(64.0), alpha=[alpha, 0.0, 1])):
        assert torch.autograd.grad(model(batch)[0, -1, 5], alpha)[0] != 0


def test_another_default_dtype_changes_no_score(model, batch):
    def scores():
        return vl.patch_sweep(model, batch, batch[[1, 2, 0]], "z", where=at.last, metric=vl.kl_divergence()).scores

    expected = scores()
    torch.set_default_dtype(torch.float64)
    try:
        close(scores(), expected)
    finally:
        torch.set_default_dtype(torch.float32)
