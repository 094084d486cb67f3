"""Measuring, retaining and releasing the memory that batches use."""

import ctypes
import gc
import platform
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from vidinterp.utils.resources import get_worker_info

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = (
    -1,
    -2,
    -3,
    -4,
)  # From glibc's malloc.h.


def get_free_bytes(device: torch.device) -> int:
    if device.type != "cuda":  # Other workers may share this machine.
        return get_free_host_bytes() // get_worker_info().world_size
    release_gpu_memory(device)
    return torch.cuda.mem_get_info(device)[0]


def get_free_host_bytes(root: Path = Path("/")) -> int:
    """Return the machine's free memory, or less under the limit of a container or a Slurm job."""
    free, used = psutil.virtual_memory().available, psutil.Process().memory_info().rss
    with suppress(OSError):  # Only Linux has control groups.
        group = Path((root / "proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # With no limit, the file is absent or says "max".
                limit = int((root / "sys/fs/cgroup" / directory / "memory.max").read_text())
                free = min(free, limit - used)
    return free


def release_gpu_memory(device: torch.device) -> None:
    """Free the memory of closed executors, which the cycles of a traceback may hold."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def set_heap_retention(enabled: bool) -> None:
    """Make glibc keep freed memory for reuse, or return it to the operating system again.

    Without retention, every pass takes a page fault for each 4 kB of its activations. The disabled
    thresholds are those to which glibc adapts by itself once it has freed a large block.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_MMAP_MAX, 0 if enabled else 2**16)  # The threshold cannot exceed 32 MB.
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if enabled else 2**26)
        libc.mallopt(_M_TOP_PAD, 2**26 if enabled else 2**17)
        libc.malloc_trim(0)
