"""The output directory of a job: its ownership, locks, versioned header and settings."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vidinterp.errors import InputError
from vidinterp.utils.concurrency import log_while_waiting
from vidinterp.utils.files import PARTIAL_PREFIX, atomic_write, get_version

LOCK_DIRECTORY = ".locks"
IGNORED_PREFIXES = (LOCK_DIRECTORY, PARTIAL_PREFIX, ".DS_Store", "Thumbs.db", ".ipynb_checkpoints")

_FORMAT_KEY = "vidinterp_format"
_MAX_DIFFERENCE_LENGTH = 80


@dataclass(frozen=True)
class JobDirectory:
    """A directory in which a job may replace only files that vidinterp wrote.

    `kind`, such as "run" or "detector", names the header file and the default lock, and appears in
    messages. `format_version` is the format that this release writes, and the latest that it reads.
    """

    path: Path
    kind: str
    format_version: int = 1

    @property
    def header_path(self) -> Path:
        return self.path / f"{self.kind}.json"

    def check_ownership(
        self, *, is_owned: bool | None = None, file_names: Collection[str] | None = None
    ) -> None:
        """Raise InputError if the job could replace a user's file.

        `is_owned` says whether an earlier job wrote the existing files: by default, whether the
        header has a format version. It must follow from content, as a user's file can have any
        name. `file_names` limits the check to the names that the job writes.
        """
        if self.path.exists() and not self.path.is_dir():
            raise InputError(
                f"{self.path} is a file, and is not a {self.kind}. out must be a directory."
            )
        if self.try_read_header(_FORMAT_KEY) if is_owned is None else is_owned:
            return
        for name in sorted(path.name for path in self.path.glob("*")):
            if not name.startswith(IGNORED_PREFIXES) and (file_names is None or name in file_names):
                raise InputError(
                    f"{self.path} holds other files: {name} is not a {self.kind}'s file as "
                    "vidinterp wrote it. Use a new or empty directory, or move the file away."
                )

    @contextmanager
    def lock(
        self, name: str | None = None, *, wait: bool = False, holder: str = "another job"
    ) -> Iterator[None]:
        """Hold the lock `name`, which the operating system releases if the process dies.

        If another process holds it, raise InputError, or with `wait`, block and log `holder`.
        """
        path = self.path / LOCK_DIRECTORY / (name or self.kind)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with log_while_waiting(lambda: f"Waiting for {holder}, which holds the lock {path}."):
                acquired_lock = FileLock(path).acquire(blocking=wait)
        except Timeout:
            raise InputError(
                f"Another job is writing to {self.path}. Wait for it, or use another directory."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write in {self.path}: {error.strerror}. Use another directory."
            ) from None
        with acquired_lock:
            yield

    def try_read_header(self, *keys: str) -> dict[str, Any] | None:
        """Return the header if it is a JSON object with all `keys`, and None otherwise."""
        header = None
        if self.header_path.is_file():
            with suppress(ValueError, RecursionError):
                header = json.loads(self.header_path.read_bytes())
        return header if isinstance(header, dict) and header.keys() >= set(keys) else None

    def read_header(self) -> dict[str, Any]:
        """Read the header. Raise InputError if it is missing, damaged or of a later format."""
        header = self.try_read_header() or {}
        if isinstance(version := header.get(_FORMAT_KEY), int):
            self.check_format(version)
        if version != self.format_version or not header.keys() >= {"settings", "info"}:
            raise self.create_header_error(self.header_path)
        return header

    def write_header(
        self, settings: Mapping[str, Any], info: Mapping[str, Any], **fields: Any
    ) -> None:
        """Write the `settings` that all results share, descriptive `info`, and other `fields`."""
        info = {**info, "vidinterp": get_version()}
        header = {_FORMAT_KEY: self.format_version, "settings": settings, "info": info, **fields}
        with atomic_write(self.header_path) as partial_path:
            partial_path.write_text(json.dumps(header, indent=1))

    def check_format(self, version: int) -> None:
        """Raise InputError if the stored format `version` is later than `format_version`."""
        if version > self.format_version:
            raise InputError(
                f"{self.path} has {self.kind} format {version}. Upgrade vidinterp to open it."
            )

    def create_header_error(self, path: Path) -> InputError:
        """Create the error for `path`, a file that identifies the directory and is unusable."""
        if path.is_file():
            return InputError(f"{path} is damaged, or was not written by vidinterp.")
        cause = f"it has no {path.name}" if self.path.is_dir() else "there is no such directory"
        return InputError(
            f"{self.path} is not a {self.kind}: {cause}. Pass the --out directory of its job."
        )

    def check_settings(
        self, stored: Mapping[str, Any], requested: Mapping[str, Any], hint: str = ""
    ) -> None:
        """Raise InputError that lists the differences, unless the settings are equal as JSON."""
        requested = json.loads(json.dumps(requested))
        differences = [
            name + _format_difference(stored.get(name), requested.get(name))
            for name in {**stored, **requested}
            if stored.get(name) != requested.get(name)
        ]
        if differences:
            raise InputError(
                f"{self.path} was made with other settings: {', '.join(differences)}. "
                f"Use a new directory, or the stored settings. {hint}".rstrip()
            )


def _format_difference(stored: object, requested: object) -> str:
    """Format two values, or the first difference of two lists. Long values are omitted."""
    if isinstance(stored, list) and isinstance(requested, list):
        if len(stored) != len(requested):
            return f" (stored {len(stored)} values, requested {len(requested)})"
        stored, requested = next((a, b) for a, b in zip(stored, requested, strict=True) if a != b)
    text = f" (stored {stored!r}, requested {requested!r})"
    return text if len(text) <= _MAX_DIFFERENCE_LENGTH else ""
