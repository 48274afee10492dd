"""The state of sae-lens's trainer in a safetensors file. Its own checkpoints are pickles, so they are not used."""

import warnings
from pathlib import Path
from typing import Any

from vlmlens._storage.files import DamagedFileError, read_tensors, write_tensors

_TALLIES = ("act_freq_scores", "n_forward_passes_since_fired")
_COUNTS = ("n_training_steps", "n_training_samples", "n_frac_active_samples")
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def save_trainer(trainer: Any, path: Path) -> None:
    tensors = {name: getattr(trainer, name) for name in _TALLIES}
    for name, weights in trainer.sae.named_parameters():
        tensors[name] = weights
        tensors |= {f"{name} {moment}": trainer.optimizer.state[weights][moment] for moment in _MOMENTS}
    write_tensors(path, tensors, {name: str(getattr(trainer, name)) for name in _COUNTS})


def resume_trainer(trainer: Any, path: Path) -> None:
    """Put a new trainer where the saved one was, if there is one."""
    try:
        tensors, notes = read_tensors(path)
    except FileNotFoundError:
        return
    except DamagedFileError as error:
        warnings.warn(f"{error} Training starts again.", stacklevel=4)
        return
    for name in _TALLIES:
        getattr(trainer, name).copy_(tensors[name])
    for name in _COUNTS:
        setattr(trainer, name, int(notes[name]))
    names = [name for name, _ in trainer.sae.named_parameters()]
    trainer.sae.load_state_dict(trainer.sae.state_dict() | {name: tensors[name] for name in names})
    moments = {place: {moment: tensors[f"{name} {moment}"] for moment in _MOMENTS} for place, name in enumerate(names)}
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": moments})
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch expects an update before each step
        for _ in range(trainer.n_training_steps):
            trainer.lr_scheduler.step()
