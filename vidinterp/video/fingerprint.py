"""Detecting a changed video, by file metadata or by content."""

import hashlib
import os
import stat
from functools import lru_cache
from pathlib import Path

from vidinterp.utils.files import PathLike, compute_short_hash
from vidinterp.video.image_sequence import list_frame_files
from vidinterp.video.reader import Video


def compute_stat_hash(path: PathLike) -> str:
    """Hash the metadata of a file or frame directory. Any write, replacement or copy changes it."""
    # ctime is included because tools that edit in place can restore mtime.
    # A rerun hashes every video, so a regular file costs one system call and no Path.
    try:
        stats = [os.stat(path)]  # noqa: PTH116
    except (OSError, ValueError):
        stats = []
    if not stats or not stat.S_ISREG(stats[0].st_mode):
        stats = [file.stat() for file in _list_content_files(Path(path))]
    return compute_short_hash([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats])


def compute_content_digest(path: PathLike) -> str:
    """Hash all bytes of a file or frame directory."""
    return _compute_cached_digest(Path(path), compute_stat_hash(path))


def compute_video_fingerprint(video: Video) -> str:
    """Hash a video's content and frame range."""
    return compute_short_hash(compute_content_digest(video.path), video.offset, len(video))


@lru_cache(maxsize=4096)  # The segments of one long file share its digest.
def _compute_cached_digest(path: Path, stat_hash: str) -> str:
    digest = hashlib.sha256()
    for file in _list_content_files(path):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _list_content_files(path: Path) -> list[Path]:
    if not (path.is_file() or path.is_dir()):
        raise FileNotFoundError(f"{path}: no such file")
    return [path] if path.is_file() else list_frame_files(path)
