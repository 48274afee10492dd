"""The processes that torchrun or `accelerate launch` started: meeting, and exchanging values.

They use a group of their own, so a user's own `torch.distributed` is left alone.
"""

import os
import time
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import distributed

from vlmlens._storage.files import tensors_in
from vlmlens._storage.values import value_bytes, value_of

PATIENCE = 60  # seconds for the others to reach the same call
_TIMEOUT = timedelta(days=1)  # shares can be hours apart
_PARTED = "parted"

_meetings = count()


def rank_and_count() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def is_main() -> bool:
    return rank_and_count()[0] == 0


def wait_for_all() -> None:
    if rank_and_count()[1] > 1:
        _group().barrier().wait()


def are_in_step() -> bool:
    """Whether there are several processes, and they have so far made the same calls."""
    return rank_and_count()[1] > 1 and "MASTER_ADDR" in os.environ and not _store().check([_PARTED])


def meet(call: str) -> bool:
    """Whether every process makes this same call now. Once one does not, they all go their own ways for good."""
    store = _store()
    rank, processes = rank_and_count()
    meeting = f"meeting {next(_meetings)}"
    everyone = [f"{meeting} {other}" for other in range(processes)]
    store.set(everyone[rank], call)
    deadline = time.monotonic() + PATIENCE
    while not (store.check(everyone) or store.check([_PARTED]) or time.monotonic() > deadline):
        time.sleep(0.002)
    agree = store.check(everyone) and len(set(store.multi_get(everyone))) == 1
    if store.compare_set(meeting, "", str(agree)) == b"True":  # the first verdict binds them all
        return True
    store.set(_PARTED, "")
    return False


def exchanged(value: Any) -> list[Any]:
    """Every process's value, in the order of their ranks. Tensors arrive on the CPU."""
    rank, processes = rank_and_count()
    own = torch.frombuffer(bytearray(value_bytes(value)), dtype=torch.uint8)
    values = []
    for sender in range(processes):
        size = torch.tensor([len(own)])
        _group().broadcast(size, sender).wait()
        content = own if sender == rank else own.new_empty(int(size))
        _group().broadcast(content, sender).wait()
        values.append(value_of(tensors_in(content.numpy().tobytes())))
    return values


@cache
def _store() -> Any:
    store, *_ = next(distributed.rendezvous("env://", timeout=_TIMEOUT))
    return distributed.PrefixStore(f"vlmlens {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@cache
def _group() -> Any:
    return distributed.ProcessGroupGloo(_store(), *rank_and_count(), _TIMEOUT)
