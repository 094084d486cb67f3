"""A tracks file that several processes edit, one frame at a time.

An edit is a compare-and-swap: it names the rows that its author saw, and is refused if the frame
has changed since. Under a lock, the whole file is replaced atomically and flushed to disk.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from vidinterp.annotations.frame_rows import (
    FrameRow,
    convert_to_tracks,
    has_same_rows,
    validate_frame_rows,
)
from vidinterp.annotations.label_file import DeletedRecords, LabelFile
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.class_lists import normalize_class_name
from vidinterp.data.split_names import get_split_role
from vidinterp.data.text_files import MAX_FILE_BYTES
from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike, atomic_write, resolve_path
from vidinterp.utils.validation import create_value_error

LOCK_TIMEOUT_SECONDS = 30


class FrameEdit(NamedTuple):
    """Replaces the rows `expected` of a frame by `rows`. An unlabeled frame has no rows."""

    video_id: str
    frame: int
    expected: list[FrameRow]
    rows: list[FrameRow]


class EditConflictError(InputError):
    """A frame no longer has the rows that an edit expected."""


def check_label_path(path: PathLike) -> Path:
    """Return the real path of a labels file that can be created or replaced. Nothing is written."""
    file = resolve_path(path).resolve()
    if file.suffix.lower() not in (".csv", ".tsv") or (file.exists() and not file.is_file()):
        hint = "To continue from other annotations, pass those as labels= (--labels)."
        raise create_value_error(str(path), "annotate", "a .csv or .tsv file", hint)
    if not file.parent.is_dir():
        raise InputError(f"annotate: there is no directory {file.parent}. Create it first.")
    if file.name == "trained-on.csv" and file.with_name("detector.safetensors").exists():
        raise InputError(f"annotate: {path} records a detector's training. Edit a copy of it.")
    if not all(os.access(part, os.W_OK) for part in (file, file.parent) if part.exists()):
        raise InputError(f"annotate: {path} or its directory is read-only. Use another file.")
    return file


def is_held_out(videos: pd.DataFrame) -> np.ndarray:
    """Return whether each video of a parsed manifest is in a validation or test split."""
    splits = videos.reindex(columns=["split"])["split"]
    names = [name for name in splits.dropna().unique() if get_split_role(name) in ("val", "test")]
    return splits.isin(names).to_numpy()


class LabelStore:
    """The labels of the parsed manifest `videos` in the file at `path`, which need not exist yet.

    `file` holds the content as of the last edit or `reload`. While the file is missing or blank,
    its content is `initial_tracks`, which the first edit writes too.
    """

    def __init__(
        self, path: PathLike, videos: pd.DataFrame, initial_tracks: pd.DataFrame | None = None
    ) -> None:
        self.path = check_label_path(path)
        self._initial_tracks = convert_to_tracks({}) if initial_tracks is None else initial_tracks
        self._resolver = VideoResolver(videos, strict=False)
        self._is_held_out = dict(zip(videos["video"].tolist(), is_held_out(videos), strict=True))
        self._changed_ids: set[str] = set()
        self._deleted_records: DeletedRecords = {}
        self._stored_values: set[object] = set()
        self.signature = self.read_signature()  # of the file when it was last read or written
        self._content, self.file = self._load_file()
        self._is_stale = False  # whether `file` may differ from `_content`

    def read_signature(self) -> tuple[int, ...]:
        """Return a value that changes with the file, without reading its content."""
        with suppress(OSError):
            status = self.path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return ()

    def reload(self) -> None:
        """Read the file again if another process changed it."""
        self.signature = self.read_signature()
        if self._is_stale or self._read_content() != self._content:
            old_tracks = self.file.get_tracks()
            self._content, self.file = self._load_file()
            rows = pd.concat([old_tracks, self.file.get_tracks()]).drop_duplicates(keep=False)
            self._changed_ids.update(rows["video"])
            self._is_stale = False

    def pop_changed_videos(self) -> set[str]:
        """Return the ids of the videos whose labels changed since the previous call."""
        video_ids, self._changed_ids = self._changed_ids, set()
        return video_ids

    def apply_edit(self, edit: FrameEdit) -> bool:
        """Validate `edit` and write it to disk. Return False if the frame already had its rows.

        Raises:
            EditConflictError: If the frame has neither the expected rows nor the new ones.
            InputError: If the edit is invalid or cannot be written. The file is then unchanged.
        """
        frame_size = self._validate_location(edit.video_id, edit.frame)
        with self._edit_file():
            frames = self.file.get_frames(edit.video_id)
            self._stored_values.update(v for rows in frames.values() for row in rows for v in row)
            validate_frame_rows(edit.rows, frame_size, self._stored_values)
            current_rows = frames.get(edit.frame, [])
            if has_same_rows(current_rows, edit.rows):
                return False
            if not has_same_rows(current_rows, edit.expected):
                raise EditConflictError(
                    f"Someone else changed frame {edit.frame:,} of {edit.video_id!r} first, so "
                    "this edit was not saved."
                )
            self._replace_frame(edit, frame_size)
        return True

    def add_frames(self, edits: Sequence[FrameEdit]) -> None:
        """Write the `edits` of the frames that have no rows. They come from validated tracks."""
        with self._edit_file():
            for edit in edits:
                if edit.frame not in self.file.get_frames(edit.video_id):
                    self._replace_frame(edit, None)

    def _replace_frame(self, edit: FrameEdit, frame_size: tuple[int, int] | None) -> None:
        """Change `file`. Without `frame_size`, the video is opened only if the file needs that."""
        if frame_size is None and self.file.has_size_columns:
            frame_size = self._validate_location(edit.video_id, edit.frame)
        rows = [row._replace(label=self._find_spelling(row.label)) for row in edit.rows]
        self._is_stale = True
        self._changed_ids.add(edit.video_id)
        self.file.replace_frame(edit.video_id, edit.frame, rows, frame_size, self._deleted_records)

    def _find_spelling(self, label: str | None) -> str | None:
        """Return the file's spelling of the class `label`."""
        names = self.file.class_names
        if label is None or label in names:
            return label
        key = normalize_class_name(label)
        return next((name for name in names if normalize_class_name(name) == key), label)

    def _validate_location(self, video_id: object, frame: object) -> tuple[int, int]:
        """Return the (width, height) of a frame that may be labeled."""
        if not isinstance(video_id, str) or video_id not in self._is_held_out:
            raise create_value_error(video_id, "video", "the id of one of this view's videos")
        if self._is_held_out[video_id]:
            raise InputError(
                f"{video_id!r} is in a validation or test split, and must stay out of the "
                "training labels. Annotate it in another file, with a manifest without splits."
            )
        if (metadata := self._resolver.get_metadata(video_id)) is None:
            raise InputError(f"The file of {video_id!r} is missing. Pass its location as videos=.")
        if type(frame) is not int or not 0 <= frame < len(metadata.frames):
            expected = f"from 0 to {len(metadata.frames) - 1:,} in {video_id!r}"
            raise create_value_error(frame, "frame", expected)
        return metadata.width, metadata.height

    def _read_content(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, MAX_FILE_BYTES) + 1)
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _load_file(self) -> tuple[bytes, LabelFile]:
        """Parse the file. The reader opens it several times, so repeat that if it was replaced."""
        while True:
            content = self._read_content()
            try:
                file = LabelFile(self.path, content, self._resolver, self._initial_tracks)
            except Exception:
                if self._read_content() == content:
                    raise
            else:
                if self._read_content() == content:
                    return content, file

    @contextmanager
    def _edit_file(self) -> Iterator[None]:
        """Reload under the lock, and save the changes that the block makes to `file`."""
        lock_path = self.path.with_name(f".{self.path.name}.lock")
        try:
            # Annotators with other accounts must be able to open the lock file.
            with FileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS, mode=0o666):
                try:
                    self.reload()
                    yield
                    if self._is_stale:
                        self._write_content(self.file.text.get_text().encode())
                        self._is_stale = self.file.has_shared_records
                finally:
                    # A waiting process detects that the file is unlinked. Windows refuses this.
                    with suppress(OSError):
                        lock_path.unlink()
        except Timeout:
            raise InputError(
                f"Another process holds {lock_path}. The edit was not saved."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path}: {error.strerror}. The edit was not saved."
            ) from None
        finally:
            if self._is_stale:  # Never show rows that are not on disk.
                self.reload()

    def _write_content(self, content: bytes) -> None:
        with atomic_write(check_label_path(self.path)) as partial_path:
            partial_path.write_bytes(content)
            with suppress(OSError, AttributeError):  # The file is new, or has no POSIX group.
                shutil.copymode(self.path, partial_path)
                os.chown(partial_path, -1, self.path.stat().st_gid)
        self._content, self.signature = content, self.read_signature()
        with suppress(OSError):  # Flush the rename too, where a directory can be opened.
            descriptor = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
