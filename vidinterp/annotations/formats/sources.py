"""Reading annotation batches from a file, a zip or a directory, in the order of file names."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from vidinterp.annotations.formats import coco, images, mot, table, yolo
from vidinterp.annotations.formats.cvat_reader import read_cvat
from vidinterp.annotations.formats.label_studio_reader import read_label_studio
from vidinterp.annotations.formats.table import AnnotationBatch
from vidinterp.annotations.formats.ucf101_24 import read_ucf
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.tables import TableSource
from vidinterp.data.text_files import MAX_FILE_BYTES, parse_json, read_text
from vidinterp.errors import InputError
from vidinterp.utils.files import resolve_path
from vidinterp.utils.log import logger

type Batches = list[AnnotationBatch]
type TracksSource = TableSource | Sequence[TableSource]

MAX_ZIP_MEMBERS, MAX_ZIP_DEPTH = 100_000, 2
_SUFFIXES = (".csv", ".tsv", ".xml", ".json", ".pkl", ".zip")
_DATASET_SUFFIXES = (".txt", ".ini", images.INDEX_NAME)  # of the other files of YOLO and MOT
_FORMATS_HINT = (
    f"Expected tracks in {', '.join(_SUFFIXES)} files, a YOLO or MOT dataset, or masks in a "
    "directory of PNGs."
)
_SYSTEM_FILE = re.compile(r"(^|/)(\.(?!\.?/)|~\$|__MACOSX/)")  # hidden, or from Office or macOS


@dataclass(frozen=True)
class _NamedFile:
    """A path that messages show as `origin`, since a member of a zip has a temporary path."""

    path: Path
    origin: str
    is_only_sequence: bool = True  # No other MOT file is in its directory tree or zip.

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return self.origin


def list_sources(source: TracksSource) -> Sequence[TableSource]:
    return [source] if isinstance(source, str | os.PathLike | pd.DataFrame) else source


def read_batches(source: TableSource, resolver: VideoResolver, attribute: str | None) -> Batches:
    """Return the batches in `source`. Unrelated files in a directory or zip are skipped."""
    if isinstance(source, pd.DataFrame):
        return [table.read_box_table(source, attribute)]
    root = _NamedFile(resolve_path(source), str(source))
    batches, read_count = [], 0
    try:
        if not root.path.is_dir() and root.path.suffix.lower() != ".zip":
            return _read_file(root, resolver, attribute, allow_predictions=True)
        for file in _walk_files(root.path, root.origin, []):
            try:
                batches += _read_file(file, resolver, attribute, allow_predictions=False)
                read_count += 1
            except table.NotTracksError as error:
                logger.info(f"Skipped: {error}")
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or source}: {error.strerror}.") from None
    if not read_count:
        raise InputError(f"{source} holds no tracks. {_FORMATS_HINT}")
    return batches


def _read_file(
    file: _NamedFile, resolver: VideoResolver, attribute: str | None, allow_predictions: bool
) -> Batches:
    suffix, origin = file.path.suffix.lower(), file.origin
    if table.is_table(file):
        return [table.read_box_table(file, attribute)]
    if suffix == ".txt":
        return mot.read_mot(file.path, origin, resolver, file.is_only_sequence)
    if suffix in yolo.SUFFIXES:
        return [yolo.read_yolo(file.path, origin, resolver)]
    if suffix == ".xml":
        return list(read_cvat(read_text(file), origin, resolver, attribute))
    if suffix == ".json":
        if coco.is_coco(content := parse_json(read_text(file), origin)):
            return [coco.read_coco(content, origin, resolver, attribute)]
        return list(read_label_studio(content, origin, resolver, attribute, allow_predictions))
    if suffix == ".pkl":
        return [read_ucf(file.path, origin, resolver)]
    raise InputError(f"{origin} has the unsupported suffix {suffix!r}. {_FORMATS_HINT}")


def _walk_files(path: Path, origin: str, sizes: list[int], depth: int = 0) -> Iterator[_NamedFile]:
    """Yield the files under `path`. `sizes` accumulates the member sizes of nested zips."""
    if path.is_dir():
        found = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
        names = _select_names(found)
        is_only_sequence = sum(name.endswith(mot.FILE_NAME) for name in names) == 1
        for name in names:
            if name.lower().endswith(".zip"):
                yield from _walk_files(
                    path / name, f"{origin}/{name}", sizes if depth else [], depth
                )
            else:
                yield _NamedFile(path / name, str(Path(origin, name)), is_only_sequence)
    elif depth == MAX_ZIP_DEPTH:
        raise InputError(f"{origin}: zips are read {MAX_ZIP_DEPTH} deep. Unpack the outer one.")
    else:
        try:
            with zipfile.ZipFile(path) as archive, TemporaryDirectory() as directory:
                names = _select_names(archive.namelist())
                if any(name.endswith((mot.FILE_NAME, *yolo.SUFFIXES)) for name in names):
                    names += [n for n in archive.namelist() if n.endswith(_DATASET_SUFFIXES)]
                members = list(map(archive.getinfo, dict.fromkeys(names)))
                sizes += [member.file_size for member in members]
                if sum(sizes) > MAX_FILE_BYTES or len(sizes) > MAX_ZIP_MEMBERS:
                    limits = f"{MAX_FILE_BYTES >> 30} GiB or {MAX_ZIP_MEMBERS:,} files"
                    raise InputError(f"{origin} unpacks to over {limits}. Split it.")
                for member in members:
                    # zipfile cannot bound the output size of other compression methods.
                    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                        raise zipfile.BadZipFile("it is not compressed with deflate")
                    archive.extract(member, directory)  # It sanitizes the member name.
                yield from _walk_files(Path(directory), origin, sizes, depth + 1)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(f"{origin} cannot be unpacked: {error}. Create it again.") from None


def _select_names(names: Iterable[str]) -> list[str]:
    """Return the names of annotation files in natural order: round2 before round10."""
    suffixes = (*_SUFFIXES, *yolo.SUFFIXES, f"/{mot.FILE_NAME}")
    names = (n for n in names if f"/{n.lower()}".endswith(suffixes) and not _SYSTEM_FILE.search(n))
    names = (name for name in names if not name.endswith(images.INDEX_NAME))
    # natsort would put labels2.csv before labels.csv, and so reverse their precedence.
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name.casefold()))
