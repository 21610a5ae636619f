"""How much memory a device has to spare. The trainer's needs always come before ours."""

import math
import re
from pathlib import Path
from types import ModuleType

import torch

# A first step of Adam makes two buffers of the weights' size, and up to three temporary ones.
_COPIES_OF_A_STEP = 6
_MEMINFO = Path("/proc/meminfo")


def spare_bytes(device: torch.device) -> float:
    """What could be allocated now. It is infinite if the device cannot tell."""
    if device.type == "cpu":
        return _spare_on_host()
    if device.type == "mps" and hasattr(torch.mps, "recommended_max_memory"):
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    backend = _backend(device)
    if backend is None:
        return math.inf
    free, total = backend.mem_get_info(device)
    usable = free + backend.memory_reserved(device)
    if hasattr(backend, "get_per_process_memory_fraction"):
        usable = min(usable, total * backend.get_per_process_memory_fraction(device))
    return usable - backend.memory_allocated(device)


def can_keep_during_step(size: int, device: torch.device) -> bool:
    """Whether a copy of this many bytes leaves the trainer more room than it has ever used."""
    backend = _backend(device)
    needed_again = 0
    if backend is not None:
        needed_again = backend.max_memory_allocated(device) - backend.memory_allocated(device)
    return spare_bytes(device) - needed_again > _COPIES_OF_A_STEP * size


def is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return any(words in str(error) for words in ("out of memory", "allocate memory", "bad_alloc"))


def _backend(device: torch.device) -> ModuleType | None:
    """Such as `torch.cuda`, if it can count this device's memory."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "mem_get_info") else None


def _spare_on_host() -> float:
    if not _MEMINFO.exists():
        return math.inf
    available = re.search(r"MemAvailable:\s+(\d+) kB", _MEMINFO.read_text())
    return 1024 * int(available[1]) if available else math.inf
