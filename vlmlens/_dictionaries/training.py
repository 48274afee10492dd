"""Training a Matryoshka BatchTopK autoencoder (Bussmann et al., 2025) with sae-lens's trainer."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from vlmlens._activations.dictionary import Dictionary
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside, integer
from vlmlens._dictionaries.checkpoints import resume_trainer, save_trainer
from vlmlens._dictionaries.quality import feature_tallies, quality
from vlmlens._dictionaries.shards import Shards, Tokens, write_shards
from vlmlens._dictionaries.trained import TrainedSae
from vlmlens._engine.plan import check_sweepable
from vlmlens._engine.training import Schedule
from vlmlens._extras import require
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.splits import HeldOut, sketches_of, split_rows, unseen_rows
from vlmlens._metrics.metrics import MetricLike, as_metric
from vlmlens._model.checksums import digest
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity, digests
from vlmlens._storage.old_formats.studies import trainer_file
from vlmlens._work.processes import is_main, rank_and_count

_STEPS_A_BUFFER = 100  # then the trainer is saved, and other shards are drawn
_EXPANSION = 4
_NESTED_SHARES = (1 / 16, 1 / 4, 1)  # each of these first parts must rebuild a token alone, which keeps broad features
_THRESHOLD_TOKENS = 4096


@default_device_set_aside
def train_sae(
    model: HookedVLM,
    site: Site,
    data: Inputs | Iterable[Inputs],
    *,
    held_out: HeldOut | Inputs = 0.2,
    n_features: int | None = None,
    k: int = 16,
    steps: int = 1500,
    learning_rate: float = 1e-3,
    batch_size: int = 256,
    metric: MetricLike | None = None,
    folder: str | os.PathLike[str] | None = None,
    seed: int = 0,
    memory: int | None = None,
) -> TrainedSae:
    """Train a sparse autoencoder on one layer of a site, and score it on held-out rows. It needs the "sae" extra.

    A model may give a few tokens, such as the first or a tower's registers, a length far beyond the others'. These
    would decide both the fit and the score, so they are left out of both, and the autoencoder's edits leave them alone.

    Args:
        model: The model, with no edits open and no raw hooks.
        site: One layer of any activation but a pattern, at any tokens. All heads are taken together.
        data: One batch, or an iterable of batches, which is read once.
        held_out: Rows to score on. For one batch, it may be a share of its pictures or a list of its rows.
        n_features: The size of the dictionary; by default 4 times the site's width.
        k: How many features are active on a token, on average.
        steps: The number of updates.
        learning_rate: Adam's, for activations that are scaled to entries of about 1.
        batch_size: The tokens in one update.
        metric: What "loss recovered" is measured on. By default, the log-probability of the model's own answer.
        folder: Where the activations and the trainer's state are kept. After a kill, the same call resumes from it.
            A call with other settings reuses the activations.
        seed: Fixes the split, the starting point and the batches.
        memory: Bytes to spend on a run of the model. Training also holds up to 1 GiB of activations.
    """
    require("sae_lens", "sae")
    schedule = Schedule.of(steps, learning_rate, batch_size, seed)
    layer = _one_layer(model, site)
    width = math.prod(site.kind.shape(model.cfg, layer=layer))
    size = integer(_EXPANSION * width if n_features is None else n_features, "`n_features`", minimum=1)
    if (k := integer(k, "k", minimum=1)) > size:
        raise ValueError(f"k is at most the number of features, {size}; not {k}.")
    bound = None if metric is None else as_metric(metric)
    with ExitStack() as stack:
        stack.enter_context(model.vision.assumed_unchanged())
        batches, unseen = _parts(model, site, data, held_out, schedule.seed)
        place = Path(stack.enter_context(tempfile.TemporaryDirectory()) if folder is None else folder).expanduser()
        if not is_main():  # the processes share the model's runs, and each then trains the same autoencoder
            place /= f"process-{rank_and_count()[0]}"
        stack.enter_context(_locked(place))
        shards = write_shards(model, batches, site, place, digest(digests(model), model.dtype), memory)
        untrained = _for_inference(_new_sae(width, size, k, schedule.seed), shards)
        sae = _for_inference(
            _fitted(_new_sae(width, size, k, schedule.seed), shards, schedule, place, model.device), shards
        )
        frequency, largest, _ = feature_tallies(Dictionary(sae, site), shards)
        scores = quality(model, site, sae, untrained, k, shards, unseen, bound, memory)
    sae.cfg.metadata.hook_name = site.hook_name(layer)
    identity = ModelIdentity.of(model, with_layers=True)
    return TrainedSae(
        sae, replace(site, layers=layer), scores, frequency, largest, shards.n_tokens, shards.longest, identity=identity
    )


def _one_layer(model: HookedVLM, site: Site) -> int:
    check_sweepable(model)
    if model.edits:
        raise ValueError("An autoencoder is trained on the plain model, so not inside `model.edited`.")
    layers = list(site.heads_by_layer(model))
    if len(layers) > 1 or site.heads or site.neurons or site.kind.is_map:
        raise ValueError(
            f"An autoencoder reads one whole layer of anything but a pattern; give `layers=` one. Got {site}."
        )
    return layers[0]


def _parts(
    model: HookedVLM, site: Site, data: Inputs | Iterable[Inputs], held_out: HeldOut | Inputs, seed: int
) -> tuple[Iterable[Inputs], Inputs]:
    """The batches to train on, and the rows to score on."""
    if isinstance(held_out, Inputs):
        check_sweepable(model, held_out)
        return _without(held_out, [data] if isinstance(data, Inputs) else data), held_out
    if not isinstance(data, Inputs):
        raise ValueError("With an iterable of batches, give the rows to score on as `held_out=model.prepare(...)`.")
    split = split_rows(data.groups, held_out, seed)
    if not split.held_out:
        raise ValueError(
            "An autoencoder is scored on held-out rows, and this `held_out` gives none. Raise it, or give more "
            "pictures."
        )
    return [data._chunk(split.fitted)], data._chunk(split.held_out)


def _without(held_out: Inputs, batches: Iterable[Inputs]) -> Iterator[Inputs]:
    unseen = sketches_of(held_out._shown)
    for batch in batches:
        if len(unseen_rows(batch._shown, unseen)) < len(batch):
            raise ValueError(
                "A picture or a text of `held_out` is also in the training data, which would flatter the scores."
            )
        yield batch


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"Another process is training in {folder}.") from None
    with lock:
        yield


def _new_sae(width: int, n_features: int, k: int, seed: int) -> Any:
    from sae_lens import MatryoshkaBatchTopKTrainingSAE, MatryoshkaBatchTopKTrainingSAEConfig

    widths = sorted({int(share * n_features) for share in _NESTED_SHARES if share == 1 or share * n_features >= 4 * k})
    config = MatryoshkaBatchTopKTrainingSAEConfig(
        d_in=width, d_sae=n_features, k=k, decoder_init_norm=1.0, matryoshka_widths=widths
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        sae = MatryoshkaBatchTopKTrainingSAE(config).float()
    sae.update_topk_threshold = lambda codes: None  # a slow average, which a short run leaves far too low
    return sae


def _fitted(sae: Any, shards: Shards, schedule: Schedule, folder: Path, device: torch.device) -> Any:
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    left_out = [shards.longest] if shards.longest < math.inf else []
    label = digest([shard.label for shard in shards.files], astuple(schedule), sae.cfg.d_sae, sae.cfg.k, *left_out)
    path = folder / f"trainer-{label}.safetensors"

    def batches() -> Iterator[Tokens]:
        """Each depends on its step's number alone. The trainer asks for one between steps, when it can be saved."""
        held: list[int] = []
        for step in count(trainer.n_training_steps):
            if step % _STEPS_A_BUFFER == 0 and held:
                save_trainer(trainer, path)
            drawn = shards.drawn(np.random.default_rng([schedule.seed, 0, step // _STEPS_A_BUFFER]))
            if drawn != held:
                held = drawn
                buffer = shards.standardised(drawn)
            rng = np.random.default_rng([schedule.seed, 1, step])
            yield buffer[torch.from_numpy(rng.integers(len(buffer), size=schedule.batch_size))]

    settings = SAETrainerConfig(
        total_training_samples=schedule.steps * schedule.batch_size,
        train_batch_size_samples=schedule.batch_size,
        lr=schedule.learning_rate,
        lr_end=schedule.learning_rate,
        lr_decay_steps=schedule.steps // 5,
        dead_feature_window=_STEPS_A_BUFFER,
        device=str(device),
    )
    trainer = SAETrainer(settings, sae.to(device), batches())
    resume_trainer(trainer, trainer_file(path, label))
    with torch.enable_grad():
        trainer.fit()
    save_trainer(trainer, path)
    return sae.to("cpu")


@torch.no_grad()
def _for_inference(training: Any, shards: Shards) -> Any:
    """The same autoencoder for activations as the model has them, and not standardised."""
    from sae_lens import SAE

    weights = {name: values.clone() for name, values in training.state_dict().items()}
    training.process_state_dict_for_saving_inference(weights)
    sae = SAE.from_dict(
        training.cfg.get_inference_sae_cfg_dict() | {"device": "cpu", "rescale_acts_by_decoder_norm": False}
    )
    sae.load_state_dict(weights)
    sae.b_enc *= shards.scale
    sae.b_dec.mul_(shards.scale).add_(shards.mean)
    sample = torch.cat([tokens[:: math.ceil(shards.n_tokens / _THRESHOLD_TOKENS)].clone() for tokens in shards])
    sae.threshold.zero_()
    values = sae.encode(sample)
    sae.threshold += values.flatten().topk(min(values.numel(), training.cfg.k * len(sample) + 1)).values[-1]
    return sae.requires_grad_(False).eval()
