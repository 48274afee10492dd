"""Small random dictionaries in the layouts of Gemma Scope 2 and sparsify, opened by sae-lens's own loaders."""

import json
from unittest import mock

import torch
from sae_lens import SAE
from sae_lens.loading import pretrained_sae_loaders as loaders
from safetensors.torch import load_file, save_file

WIDTH, SIZE = 64, 40


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) * len(shape) + shape[0])) / 8


def gemma_scope(root, folder):
    """Such as "resid_post/layer_1", "attn_out/layer_1" or "transcoder/layer_1_affine"."""
    (root / folder).mkdir(parents=True, exist_ok=True)
    width = 96 if "attn_out" in folder else WIDTH  # of the tiny Gemma 3's heads together
    weights = {"w_enc": _random(width, SIZE), "w_dec": _random(SIZE, width), "b_enc": _random(SIZE)}
    weights |= {"b_dec": _random(width), "threshold": _random(SIZE).abs()}
    weights |= {"affine_skip_connection": _random(WIDTH, WIDTH)} if "affine" in folder else {}
    save_file(weights, root / folder / "params.safetensors")
    config = {"architecture": "jump_relu", "model_name": "gemma-3-4b-it", "affine_connection": "affine" in folder}
    (root / folder / "config.json").write_text(json.dumps(config))
    with mock.patch.multiple(
        loaders,
        hf_hub_download=lambda repo_id, filename, subfolder="", **_: str(root / subfolder / filename),
        get_safetensors_tensor_shapes=lambda _, name: {key: list(x.shape) for key, x in load_file(root / name).items()},
    ):
        return SAE.load_from_disk(
            folder, converter=lambda path, device, **_: loaders.gemma_3_sae_huggingface_loader("any", path)[:2]
        )


def sparsify(root, folder):
    """Such as "layers.1" or "layers.1.mlp". sae-lens opens these in bfloat16."""
    (root / folder).mkdir(parents=True, exist_ok=True)
    weights = {"encoder.weight": _random(SIZE, WIDTH), "encoder.bias": _random(SIZE), "b_dec": _random(WIDTH)}
    save_file(weights | {"W_dec": _random(WIDTH, SIZE).T.contiguous()}, root / folder / "sae.safetensors")
    (root / folder / "cfg.json").write_text(json.dumps({"d_in": WIDTH, "num_latents": SIZE, "k": 4}))
    return SAE.load_from_disk(root / folder, converter=loaders.sparsify_disk_loader)
