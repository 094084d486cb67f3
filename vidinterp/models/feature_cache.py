"""Arrays on disk with checksums, and least-recently-used eviction that workers can share.

Any file can be evicted by another process at any time, so every reader must be able to recompute.
"""

import io
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from vidinterp.errors import ModelError
from vidinterp.utils import files

DEFAULT_LIMIT_GB = 20
# Eviction lists the whole cache, so it frees space for many more files than one.
RETAINED_FRACTION = 0.9
_HASH_PATTERN = "[0-9a-f]" * 16


def get_feature_directory() -> Path:
    return files.get_cache_directory() / "features"


def get_limit_bytes() -> float:
    """Return the size limit of the feature cache, from VIDINTERP_CACHE_GB."""
    text = os.environ.get("VIDINTERP_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise ModelError(f"VIDINTERP_CACHE_GB must be a positive number such as 50, got {text!r}.")


def load_or_compute(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the array in `path` (ROOT/HASH/HASH/NAME.npy). If it is invalid, store `compute()`."""
    if is_cached(path):
        with suppress(FileNotFoundError):
            array = np.load(path, mmap_mode="r")
            with suppress(OSError):  # Only its owner can set a file's access time.
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            return array
    array = compute()
    _store_array(array, path)
    return array


def is_cached(path: Path) -> bool:
    """Return whether `path` exists and its checksum is correct."""
    try:
        status = path.stat()
        return _has_valid_checksum(path, (status.st_ino, status.st_size, status.st_mtime_ns))
    except OSError:
        return False


@lru_cache(maxsize=100_000)  # Training reads a file at many steps.
def _has_valid_checksum(path: Path, version: tuple[int, ...]) -> bool:
    return bool(files.verify_checksum(path))


def _store_array(array: np.ndarray, path: Path) -> None:
    np.save(buffer := io.BytesIO(), array)  # On a file, NumPy would hide why a write failed.
    content, root = buffer.getvalue() + files.CHECKSUM_PLACEHOLDER.encode(), path.parents[2]
    is_shared = root == get_feature_directory()
    try:
        # Another worker's eviction can remove the directory or the temporary file.
        ignore_eviction = suppress(FileNotFoundError, FileExistsError)
        with ignore_eviction, files.atomic_write(path, with_checksum=True) as temporary_path:
            temporary_path.write_bytes(content)
        if is_shared:
            _enforce_limit(root, len(content))
    except OSError as error:
        hint = "lower VIDINTERP_CACHE_GB, or set VIDINTERP_CACHE" if is_shared else "or set TMPDIR"
        raise ModelError(
            f"Cannot store encoded frames in {root}: {error.strerror}. Free disk space, {hint} to "
            "another directory."
        ) from error


def _enforce_limit(root: Path, added_bytes: int) -> None:
    """Add to the byte count that all workers share, and evict files if it exceeds the limit."""
    limit_bytes, usage_path = get_limit_bytes(), root / "usage"
    with FileLock(root / "usage.lock"):
        try:
            used_bytes = int(usage_path.read_bytes()) + added_bytes
        except (FileNotFoundError, ValueError):
            used_bytes = _evict_files(root, limit_bytes)
        if used_bytes > limit_bytes:
            used_bytes = _evict_files(root, RETAINED_FRACTION * limit_bytes)
        usage_path.write_text(str(used_bytes))


def _evict_files(root: Path, target_bytes: float) -> int:
    """Delete the least recently used files down to `target_bytes`. Return the bytes that remain."""
    entries = []
    for path in root.glob(f"{_HASH_PATTERN}/{_HASH_PATTERN}/*.npy"):
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_atime_ns, status.st_size, path))
    used_bytes = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if used_bytes <= target_bytes:
            break
        with suppress(OSError):  # rmdir fails until a directory is empty.
            path.unlink()
            used_bytes -= size
            path.parent.rmdir()
            path.parents[1].rmdir()
    return used_bytes
