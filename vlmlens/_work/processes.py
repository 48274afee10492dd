"""The processes that torchrun or `accelerate launch` started. They meet at barriers and share a folder."""

import atexit
import os
from datetime import timedelta

from torch import distributed


def rank_and_count() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def is_main() -> bool:
    return rank_and_count()[0] == 0


def wait_for_all() -> None:
    if rank_and_count()[1] == 1:
        return
    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=timedelta(days=1))  # shards can be hours apart
        atexit.register(distributed.destroy_process_group)
    distributed.barrier()
