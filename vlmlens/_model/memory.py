"""How much memory a device has free, and refusing what cannot fit before it runs."""

import psutil
import torch

_SURELY_FITS = 2**28  # not worth asking the system about


def free_bytes(device: torch.device) -> int:
    """What new tensors could use, including what torch has reserved and does not use."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    host = psutil.virtual_memory().available
    if device.type == "mps":  # it shares the host's memory, up to a limit of its own
        return min(host, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return host


def check_fits(size: int, device: torch.device, what: str, advice: str) -> None:
    if size > _SURELY_FITS and size > (free := free_bytes(device)):
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, and {device} has {free / 1e9:,.1f} GB free. {advice}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an error class for this; MPS and the CPU say it in words."""
    text = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in text or "can't allocate memory" in text
