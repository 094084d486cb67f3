"""Paths, atomic writes, embedded checksums and stable hashes."""

__lazy_modules__ = ["importlib.metadata", "platformdirs", "tomllib"]

import errno
import hashlib
import os
import shutil
import tomllib
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

from vidinterp.errors import InputError

type PathLike = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"
CHECKSUM_PLACEHOLDER = "vidinterp-crc32=00000000"

_CHECKSUM_PREFIX = CHECKSUM_PLACEHOLDER.rstrip("0").encode()
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def resolve_path(path: PathLike) -> Path:
    """Convert a user's path argument to a Path with `~` expanded. A relative path stays so."""
    return Path(path).expanduser()


def get_cache_directory() -> Path:
    root = os.environ.get("VIDINTERP_CACHE") or platformdirs.user_cache_dir("vidinterp")
    return resolve_path(root)


def get_resource_directory(name: str) -> Path:
    """Return a resource directory: inside the package in a wheel, next to it in a source tree."""
    path = _PACKAGE_DIRECTORY / name
    return path if path.is_dir() else _PACKAGE_DIRECTORY.parent / name


def get_version() -> str:
    """Return the installed version of vidinterp, or else that of the source tree."""
    with suppress(PackageNotFoundError):
        return version("vidinterp")
    with suppress(OSError, KeyError):
        text = (_PACKAGE_DIRECTORY.parent / "pyproject.toml").read_text("utf-8")
        return tomllib.loads(text)["project"]["version"]
    return "unknown"


def compute_short_hash(*values: object) -> str:
    """Hash the `ascii` representation of plain Python values to 16 hex digits.

    The result is part of stored formats. A change of a value's type or key order changes it.
    """
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


@contextmanager
def atomic_write(path: PathLike, *, with_checksum: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds.

    With `with_checksum`, the block must write `CHECKSUM_PLACEHOLDER` into the file. Its zeros are
    replaced by the CRC-32 of the other bytes, for `verify_checksum`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        yield partial_path
        with partial_path.open("rb+") as file:
            if with_checksum:
                data = file.read()
                offset = file.seek(data.rindex(_CHECKSUM_PREFIX))
                file.write(_compute_checksum_field(data, offset))
                file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except BaseException as error:
        with suppress(OSError):
            partial_path.unlink()
        code = getattr(error, "errno", None)
        if code and (code in _NO_SPACE_ERRNOS or partial_path.name in str(error)):
            raise OSError(code, os.strerror(code), str(path)) from None  # Name the final path.
        raise


def check_empty_directory(path: Path) -> None:
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{path} exists already. Use a new or empty directory.")


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose content moves to `path` if the block succeeds."""
    check_empty_directory(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.resolve().parent) as partial_directory:
        yield Path(partial_directory)
        path.mkdir(exist_ok=True)
        for child in Path(partial_directory).iterdir():
            shutil.move(child, path)


def verify_checksum(path: Path) -> bool | None:
    """Return whether the checksum embedded in `path` matches, or None if the file has none."""
    data = path.read_bytes()
    offset = data.rfind(_CHECKSUM_PREFIX)
    return None if offset < 0 else data.startswith(_compute_checksum_field(data, offset), offset)


def _compute_checksum_field(data: bytes, offset: int) -> bytes:
    """Compute the field at `offset` from all the bytes before and after it."""
    view, end = memoryview(data), offset + len(CHECKSUM_PLACEHOLDER)
    return _CHECKSUM_PREFIX + b"%08x" % zlib.crc32(view[end:], zlib.crc32(view[:offset]))
