"""The paper's own settings, and answers of several tokens."""

import pytest
import torch

from tests.plain import STEM, TEXT, close, picture
from vlmlens import binding, evaluate, logit_margin
from vlmlens._stimuli.asking import room_for_a_name, trial_inputs
from vlmlens._stimuli.description import Trial, grid_trial
from vlmlens._stimuli.layouts import distinct
from vlmlens.analysis import rsa
from vlmlens.binding._representations import Code, Tokens, hypothesis, rsa_over_layers
from vlmlens.binding._studies.steer import Role
from vlmlens.tasks import Item, Lab, Scene


@pytest.mark.slow
def test_k_and_the_shapes_size_are_taken_as_given(vlmlens, checkpoint, tmp_path):
    model = f"--model {checkpoint('qwen2_vl')} --trials 2"
    assert vlmlens(f"run circuit {model} --k 5 7 --shape-size 56")[0] == 0
    circuit = binding.Circuit.load(tmp_path / "results" / "circuit")
    assert (circuit.settings["ks"], circuit.settings["shape_size"]) == ([5, 7], 56)
    assert "ID selection, K = 7: intervention" in circuit.records["sufficiency"]
    assert "shapes of 28 pixels" in vlmlens(f"run keys {model} --shape-size 28")[2]
    with pytest.warns(UserWarning, match="seed 0, and not 1"):
        assert vlmlens(f"run keys {model} --shape-size 56 --seed 1")[0] == 0
    assert "(9 heads)" in vlmlens(f"run transfer {model} --k 9")[1]
    assert "16 heads" in vlmlens(f"run transfer {model} --k 100")[2]
    assert "binding takes no --k" in vlmlens(f"run binding {model} --k 3")[2]
    assert "shape_size 56, not None" in vlmlens(f"run circuit {model} --k 5 7")[2]


def test_figure_7_is_the_mean_over_layers():
    trials = [grid_trial(distinct(4), 2, 0, index) for index in range(24)]
    values = torch.randn(24, 4, 1, 8, generator=torch.Generator().manual_seed(0))
    predicted = hypothesis(Code.POSITION, [trial.answer for trial in trials])
    by_layer = rsa(values[:, 1:, 0], predicted, groups=[index // 4 for index in range(24)])
    close(rsa_over_layers(values, trials, Tokens.LAST, Code.POSITION).mean, by_layer.mean())


@pytest.mark.parametrize("family", ["llava"])
def test_a_whole_margin_is_the_smallest_over_an_answers_tokens(model, plain):
    prompt = plain.encode([picture(0)])["input_ids"].shape[1]
    expected = []
    for word in ("purple", "pink", "red"):
        encoding = plain.encode([picture(0)], prefill=f"{STEM} {word}")
        logits = plain.logits(encoding)[0, prompt - 1 : -1]
        ids = encoding["input_ids"][0, prompt:, None]
        assert (len(ids) > 1) == (word != "red")
        expected.append((logits.gather(1, ids)[:, 0] - logits.scatter(1, ids, -torch.inf).amax(1)).min())
    inputs = model.prepare([TEXT] * 3, picture(0), prefill=STEM)
    close(evaluate(model, inputs, logit_margin(["purple", "pink", "red"], whole=True)), torch.stack(expected))


@pytest.mark.parametrize("family", ["llava"])
def test_a_colour_of_several_tokens_is_edited_and_written_whole(model):
    scene = Scene(64, (Item("purple", "star", (0, 0, 30, 30)), Item("pink", "arrow", (32, 32, 62, 62))))
    trials = [Trial(scene, (0,), 1)]
    inputs = trial_inputs(Lab(model), trials)
    spelt = [model.tokenizer.decode(inputs.tokens[inputs.select(role.selector(trials))]) for role in Role]
    assert [text.strip() for text in spelt] == ["purple", "star", "and", "a"]
    assert room_for_a_name(model, scene.items) > len(model.tokenizer.tokenize("pink arrow")) > 5
