"""What works on a torch module works here, and nothing stale is used afterwards."""

import copy
import io
import json
import pickle
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

import vlmlens as vl
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import HookedVLM, Inputs, Site, at


def ask(model, seed=0):
    return model.prepare(TEXT, picture(seed), prefill=STEM)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def with_lora(folder, *modules):
    plain = Plain.load(folder)
    torch.manual_seed(0)
    config = LoraConfig(target_modules=list(modules), init_lora_weights=False)
    return get_peft_model(plain.hf, config).requires_grad_(False), plain


class Prompts(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return ask(self.model, index)


def test_inputs_from_a_dataloaders_worker(model):
    loader = DataLoader(Prompts(model), batch_size=2, num_workers=1, collate_fn=Inputs.of)
    site = Site("z", where=at.last)
    close(vl.collect(model, loader, site).values, vl.collect(model, sum(ask(model, n) for n in range(3)), site).values)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_copies_of_inputs_caches_edits_and_models_work(model, duplicate):
    inputs = model.encode(ask(model))
    logits, cache = model.run_with_cache(inputs)
    assert torch.equal(model(duplicate(inputs)), logits)
    assert torch.equal(duplicate(model)(inputs), logits)
    edit = vl.patch(Site("resid_post", layers=-1, where=at.text("red") | at.last), duplicate(cache))
    with model.edited(duplicate(edit)):
        close(model(ask(model, 1))[:, -1], logits[:, -1])


def test_inputs_hold_no_model(model):
    stored = pickle.dumps(model.encode(ask(model)))
    assert b"torch.nn" not in stored and b"transformers" not in stored


def test_a_deep_copy_is_independent(model):
    before = model(ask(model))
    other = copy.deepcopy(model).to(torch.bfloat16)
    with other.edited(vl.ablate(Site("mlp_out"))):
        assert torch.equal(model(ask(model)), before) and (other(ask(other)) - before).abs().max() > 0.5
    assert other(ask(other)).dtype == torch.bfloat16 and model.dtype == torch.float32


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "llava"])
@pytest.mark.parametrize(
    "cast", [lambda model: model.to(torch.bfloat16), lambda model: model.original_model.bfloat16()]
)
def test_a_cast_gives_the_model_as_loaded_in_that_dtype(checkpoint, family, cast):
    model = HookedVLM.from_pretrained(checkpoint(family))
    stale = model.encode(model.prepare(TEXT + " red" * 1000, picture(0)))
    cast(model)
    loaded = HookedVLM.from_pretrained(checkpoint(family), torch_dtype=torch.bfloat16)
    assert loaded.dtype == torch.bfloat16
    assert torch.equal(model(stale), loaded(loaded.prepare(TEXT + " red" * 1000, picture(0))))


@pytest.mark.parametrize("change", ["disable_adapter", "weights", "a few weights", "optimiser", "config"])
def test_features_follow_the_tower(checkpoint, change):
    tuned, plain = with_lora(checkpoint("llava"), "fc1")
    model = HookedVLM.from_hf(tuned, plain.processor)
    encoded = model.encode(ask(model))
    before = model(encoded)
    weight = plain.hf.model.multi_modal_projector.linear_1.weight
    if change == "disable_adapter":
        tuned.base_model.disable_adapter_layers()
    elif change == "weights":
        weight.data *= 2
    elif change == "a few weights":
        weight.data[30:40, 5:9] = 3
    elif change == "optimiser":
        weight.grad = torch.ones_like(weight).tril()
        torch.optim.SGD([weight], lr=0.1).step()
    else:
        plain.hf.config.vision_feature_layer = -3
    expected = plain.logits(plain.encode([picture(0)]))
    assert (expected - before).abs().max() > 0.05
    try:
        close(model(encoded), expected)
    except ValueError as error:
        assert change == "config" and "prepare" in str(error)


def test_features_follow_a_torch_hook_on_the_tower(model, plain, tmp_path):
    store = vl.FeatureStore(tmp_path)
    inputs = ask(model)
    for factor in (0.0, 5.0, -3.0):

        def scaled(module, args, output, factor=factor):
            return factor * output

        with plain.hf.model.visual.merger.register_forward_hook(scaled):
            expected = plain.logits(plain.encode([picture(0)]))
        with model.original_model.model.visual.merger.register_forward_hook(scaled):
            inputs = model.encode(inputs, store=store)
            close(model(inputs), expected)
    assert not list(tmp_path.glob("*.safetensors"))


def test_the_embedding_matrix_is_the_map_applied(checkpoint):
    tuned, plain = with_lora(checkpoint("llava"), "embed_tokens")
    model = HookedVLM.from_hf(tuned, plain.processor)
    inputs = model.prepare(TEXT)
    close(model.W_E[inputs.tokens], plain.record(plain.encode(prefill=None), "resid_pre")[0])


def test_an_adapter_folder_loads(checkpoint, tmp_path):
    tuned, plain = with_lora(checkpoint("qwen2_vl"), "q_proj", "down_proj", "fc1")
    tuned.save_pretrained(tmp_path)
    model = HookedVLM.from_pretrained(tmp_path)
    close(model(ask(model)), plain.logits(plain.encode([picture(0)])))

    weights = tmp_path / "adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): x for name, x in load_file(weights).items()}, weights)
    with pytest.raises(ValueError, match="missing"):
        HookedVLM.from_pretrained(tmp_path)


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llava"), tmp_path / "model")


@pytest.mark.parametrize("renamed", ["", "layers.3.mlp.up_proj", "multi_modal_projector"])
def test_missing_weights_are_refused(vlmlens, folder, renamed):
    path = folder / "model.safetensors"
    weights = {f"_orig_mod.{name}" if renamed in name else name: x for name, x in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})
    status, _, errors = vlmlens(f"check {folder}")
    assert status and "would be random" in errors and "_orig_mod" in errors


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no tokenizer files"),
        (lambda folder: edit_json(folder / "processor_config.json", lambda c: c.pop("patch_size")), "patch_size"),
    ],
)
def test_an_unusable_folder_names_the_real_cause(folder, damage, named):
    damage(folder)
    with pytest.raises((ValueError, OSError), match=named):
        HookedVLM.from_pretrained(folder)
