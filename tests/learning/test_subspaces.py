"""Alignment search, against a planted subspace, plain gradient ascent and TransformerLens."""

import pytest
import torch
from transformer_lens.tools.analysis.interchange import fit_das

import vlmlens as vl
from tests.checkpoints import EVERY_PART
from tests.memory import Meter
from tests.plain import STEM, TEXT, close, picture
from vlmlens import HookedVLM, Site, at
from vlmlens._edits.changes import Rewrite
from vlmlens._edits.rules import Formula
from vlmlens._engine.prefix import Prefix
from vlmlens._inputs.splits import split_rows

METRIC = vl.logit_diff("red", "blue")
SITE = Site("resid_pre", layers=2, where=at.last)


def pairs(model, count):
    batches = [[picture(first + n) for n in range(count)] for first in (0, 100)]
    return [model.encode(model.prepare([TEXT] * count, images, prefill=STEM)) for images in batches]


def overlap(first, second):
    return float((first @ second.T).square().sum() / len(second))


class Planted:
    """Layer 2 writes each row's answer along `written`, amid loud noise. The logits read only that direction."""

    def __init__(self, model, count):
        rng = torch.Generator().manual_seed(0)
        self.written = torch.nn.functional.normalize(torch.randn(1, 64, generator=rng))
        self.signs = torch.randint(2, (count,), generator=rng) * 2 - 1
        noise = torch.randn(2, count, 64, generator=rng)
        noise -= noise @ self.written.T @ self.written
        self.base_states, source_states = noise + 2 * torch.stack([-self.signs, self.signs])[..., None] * self.written
        self.rows = pairs(model, count)
        keys = [row.pictures[0].key for rows in self.rows for row in rows.rows]
        states = dict(zip(keys, torch.cat([self.base_states, source_states]), strict=True))
        answer = model.W_U[:, model.to_single_token(" red")] - model.W_U[:, model.to_single_token(" blue")]
        answer = answer / model.ln_final.w
        unread = torch.linalg.svd((answer * model.ln_final.w**2)[None]).Vh[
            -1
        ]  # keeps the final norm from flattening the slope
        cursor = model.board.cursor

        def write(x):
            return torch.stack([states[row.pictures[0].key] for row in cursor.inputs.rows])[:, None].expand_as(x)

        def read(x):
            return (x @ self.written.T).tanh() * answer + 3 * unread

        self.edit = vl.Edit((Rewrite("write", Site("resid_post", layers=2, where=at.last), Formula(write)),))
        self.edit += vl.ablate(Site("attn_out", layers=3)) + vl.ablate(Site("mlp_out", layers=3))
        self.edit += vl.transform(Site("resid_post", layers=3), read)
        self.site = Site("resid_pre", layers=3, where=at.last)
        words = ["red" if sign > 0 else "blue" for sign in self.signs]
        self.metric = vl.logit_diff(words, [{"red": "blue", "blue": "red"}[word] for word in words])


def test_a_planted_subspace_is_recovered_and_its_controls_fail(model):
    planted = Planted(model, 64)
    with model.edited(planted.edit):
        found = vl.learn_subspace(model, planted.site, *planted.rows, metric=planted.metric, steps=40, batch_size=48)
    accuracy = {name: float(rate.mean) for name, rate in found.accuracy.items()}
    assert overlap(found.basis, planted.written) > 0.95
    assert accuracy["learned subspace"] == accuracy["whole activation"] == 1
    assert accuracy["random subspace"] == accuracy["no swap"] == 0 and accuracy["shuffled targets"] < 0.8
    assert found.accuracy["learned subspace"].n == len(found.held_out) == 16


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.slow
def test_the_defaults_match_gradient_ascent_at_its_best_rate(model, plain, rank):
    base, source = pairs(model, 4)
    theirs = vl.collect(model, source, SITE).values[:, 0, 0]
    ours = vl.collect(model, base, SITE).values[:, 0, 0]
    _, cache = model.run_with_cache(base, names_filter="blocks.2.hook_resid_pre")
    red, blue = plain.token("red"), plain.token("blue")

    def lead(basis):
        stream = cache["blocks.2.hook_resid_pre"].clone()
        stream[:, -1] += (theirs - ours) @ basis.T @ basis
        logits = model.run_with_hooks(base, fwd_hooks=[("blocks.2.hook_resid_pre", lambda x, hook: stream)])[:, -1]
        return (logits[:, red] - logits[:, blue]).mean()

    def by_hand(rate):
        free = torch.randn(64, rank, generator=torch.Generator().manual_seed(1), requires_grad=True)
        optimiser = torch.optim.Adam([free], rate, maximize=True)
        for _ in range(60):
            optimiser.zero_grad()
            lead(torch.linalg.qr(free).Q.T).backward()
            optimiser.step()
        return float(lead(torch.linalg.qr(free).Q.T).detach())

    basis = vl.learn_subspace(model, SITE, base, source, metric=METRIC, rank=rank, held_out=0).basis
    close(basis @ basis.T, torch.eye(rank), 1e-5)
    before = float(vl.evaluate(model, base, METRIC).mean())
    assert float(lead(basis)) - before > 0.99 * (max(map(by_hand, (0.1, 0.5))) - before) > 0


def test_transformer_lens_finds_the_same_subspace(model):
    base, source = pairs(model, 4)
    both = base + source
    words = [model.to_single_token(" red"), model.to_single_token(" blue")]

    def task_logits(rows):
        """Scaled down, so that its cross-entropy is linear in the logit difference, as our objective is."""
        return model(both[rows])[:, -1, words] * 0.01

    last = torch.full((4,), both.shape[1] - 1)
    arguments = torch.arange(4), torch.arange(4, 8), torch.zeros(4, dtype=torch.long), task_logits
    theirs = fit_das(
        model, SITE.hook_name(2), *arguments, rank=1, base_positions=last, source_positions=last, epochs=120, lr=0.03
    )
    ours = vl.learn_subspace(model, SITE, base, source, metric=METRIC, held_out=0)
    assert overlap(ours.basis, theirs.subspace.basis.detach().T) > 0.98


@pytest.mark.parametrize("family", EVERY_PART)
def test_the_scores_are_those_of_a_plain_run_in_any_memory(model):
    base, source = pairs(model, 4)
    site = Site("z", layers=3, where=at.text("red square") | at.last)
    metric = vl.answer_logprob(["red", "purple", "blue", "purple"])
    options = {"metric": metric, "rank": 2, "steps": 3, "held_out": [0, 1], "shuffled_control": False}
    found = vl.learn_subspace(model, site, base, source, **options)
    close(vl.learn_subspace(model, site, base, source, memory=1, **options).basis, found.basis, 2e-3)
    before = vl.evaluate(model, base, metric)
    for name, edit in {
        "learned subspace": found.swap(site, source),
        "whole activation": vl.patch(site, source),
    }.items():
        with model.edited(edit):
            close(found.gain[name].mean, (vl.evaluate(model, base, metric) - before)[:2].mean())
    assert not any(weights.grad is not None or weights.requires_grad for weights in model.parameters())


@pytest.mark.parametrize("site", [Site("vision.resid_post", layers=1), Site("embed", where=at.image())], ids=str)
def test_a_site_ahead_of_the_blocks(model, site):
    base, source = (model.prepare(TEXT, picture(n), prefill=STEM) for n in (0, 1))
    found = vl.learn_subspace(model, site, base, source, metric=lambda logits: logits[:, 0, 9], steps=8)
    random = torch.randn(found.basis.shape, generator=torch.Generator().manual_seed(0))
    edits = {"learned": found.swap(site, source), "random": vl.swap_subspace(site, source, random)}
    learned, at_random = vl.edit_grid(model, base, edits, metric=lambda logits: logits[:, 0, 9]).scores[0]
    assert learned > 3 * at_random.abs() and "no score" in repr(found)


def test_a_step_runs_neither_the_tower_nor_the_layers_below(model, monkeypatch):
    base, source = (model.prepare([TEXT] * 2, [picture(n), picture(n + 1)], prefill=STEM) for n in (0, 2))
    calls = []
    for part in (model.blocks[1], model.adapter.hf.model.visual):
        monkeypatch.setattr(part, "forward", lambda *x, run=part.forward, **y: calls.append(1) or run(*x, **y))
    counts = []
    for steps in (1, 5):
        calls.clear()
        vl.learn_subspace(model, SITE, base, source, metric=METRIC, steps=steps)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


def test_long_rows_keep_within_memory(model):
    texts = [TEXT + " one two" * 130] * 6
    base, source = (model.encode(model.prepare(texts, [picture(first + n) for n in range(6)])) for first in (0, 6))
    peaks = []
    for memory in (10**10, 10_000_000):
        with Meter() as meter:
            vl.learn_subspace(
                model,
                Site("resid_pre", layers=1, where=at.image()),
                base,
                source,
                metric=METRIC,
                steps=1,
                held_out=0,
                memory=memory,
            )
        peaks.append(meter.peak)
    assert peaks[1] < 10_000_000 < peaks[0]


def test_a_saved_subspace_keeps_its_scores_and_its_model(model, checkpoint, tmp_path):
    base, source = pairs(model, 8)
    found = vl.learn_subspace(model, SITE, base, source, metric=METRIC, steps=2)
    found.save(tmp_path / "subspace.safetensors")
    loaded = vl.Subspace.load(tmp_path / "subspace.safetensors")
    assert loaded.basis.equal(found.basis) and repr(loaded) == repr(found) and "shuffled" not in repr(found)
    again = loaded.score(model, SITE, base[found.held_out], source[found.held_out], metric=METRIC)
    close(again.gain["learned subspace"].mean, found.gain["learned subspace"].mean, 1e-5)
    other = HookedVLM.from_pretrained(checkpoint("qwen2_vl", seed=1))
    with pytest.raises(ValueError, match="This subspace came from"), other.edited(loaded.swap(SITE, source)):
        pass


def test_rows_of_one_picture_are_held_out_together(model):
    inputs = model.prepare([TEXT, "red"] * 4, [picture(n // 2) for n in range(8)])
    for seed in range(5):
        first, second = split_rows(inputs.groups, 0.25, seed).held_out
        assert first // 2 == second // 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 65}, "has 64 features"),
        ({"held_out": [0, 1]}, "no row to learn"),
        ({"held_out": 2}, "a share from 0"),
        ({"metric": vl.kl_divergence()}, "no answer to raise"),
        ({"learning_rate": 0}, "above 0"),
    ],
)
def test_a_wrong_option_is_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        vl.learn_subspace(model, SITE, *pairs(model, 2), **{"metric": METRIC} | options)


@pytest.mark.parametrize(
    "metric",
    [vl.recovery(vl.logit_diff(["red", "blue"] * 4, ["blue", "red"] * 4)), lambda logits: logits[:, -1, 7]],
    ids=["recovery", "one function for all rows"],
)
def test_there_are_no_shuffled_targets_where_a_shuffle_changes_nothing(model, metric):
    base, source = (model.prepare([TEXT] * 8, [picture(n + side) for n in range(8)], prefill=STEM) for side in (0, 8))
    found = vl.learn_subspace(model, Site("resid_pre", layers=2, where=at.last), base, source, metric=metric, steps=1)
    assert "learned subspace" in found.accuracy and "shuffled targets" not in found.accuracy


def test_many_rows_on_a_cpu_still_run_their_earlier_tokens_once(model, monkeypatch):
    columns = []
    resumed = Prefix.resumed
    monkeypatch.setattr("vlmlens._activations.budget._CPU_BYTES", 1000)
    monkeypatch.setattr(
        Prefix, "resumed", lambda prefix, *given: columns.append(prefix.column) or resumed(prefix, *given)
    )
    base, source = (model.prepare(TEXT, picture(n), prefill=STEM) for n in (0, 1))
    site = Site("resid_pre", layers=2, where=at.last)
    vl.learn_subspace(model, site, base, source, metric=vl.logit_diff("red", "blue"), steps=1)
    assert columns == [base.shape[1] - 1]
