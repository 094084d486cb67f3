"""Matching the names that files and tools give to videos with the ids of a manifest."""

import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from vidinterp.data.split_names import get_split_role, map_split_names
from vidinterp.errors import InputError
from vidinterp.video.reader import VIDEO_SUFFIXES

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_ABSOLUTE_PREFIX = re.compile(r"[/\\~]|[a-z]:[/\\]|[a-z][a-z0-9+]+://", re.I)
# A URL's host, and the directory in which Label Studio stores a project's uploads.
_STORAGE_PREFIX = re.compile(r"^(?:[a-z][a-z0-9+]+://[^/]*)?(?:.*/upload/\d+(?=/[^/]*$))?", re.I)
# These directories name a type of content, so they do not distinguish one video from another.
_CONTENT_DIRECTORY = re.compile(
    r"\.{0,2}|(?:annotation|clip|frame|image|jpegimage|label|mask|rawframe|video)s?"
    r"|\d+p|full-resolution"
)


class VideoMatcher:
    """Looks up the ids of the manifest `videos` by name. Without a manifest, a name is its id.

    An unknown name raises `InputError` if `strict`, and is otherwise recorded as unmatched.
    """

    def __init__(self, videos: pd.DataFrame | None, *, strict: bool = True) -> None:
        self.has_manifest, self.strict = videos is not None, strict
        columns = ["video", "path", "start", "end", "width", "height", "fps"]
        rows = [] if videos is None else videos.filter(columns).to_dict("records")
        self._rows: dict[str, dict[Any, Any]] = {row["video"]: row for row in rows}
        self._unmatched_names: list[str] = []
        self._conflicts: list[str] = []

    def get_row(self, video: str) -> dict[str, Any]:
        return self._rows[video] if self.has_manifest else {"video": video, "path": video}

    def has_id(self, name: str) -> bool:
        return name in self._rows

    def get_path(self, video: str) -> str:
        return self.get_row(video)["path"]

    def get_only_video(self) -> str | None:
        return next(iter(self._rows)) if len(self._rows) == 1 else None

    def is_segment(self, video: str) -> bool:
        return any(self.get_row(video).get(column, 0) > 0 for column in ("start", "end"))

    def find_ids(self, name: str) -> list[str]:
        """Return the ids that `name` refers to: one id, the segments of one file, or none."""
        if not self.has_manifest or name in self._rows:
            return [name]
        ids: list[str] = []
        # The directory prefix keeps the lookup fast when all files have the same name.
        innermost = list_directories(name)[:1]
        prefixes = [f"{innermost[0]}/", "*/"] if innermost else [""]
        for key in list_lookup_keys(name):
            candidates = dict.fromkeys(v for p in prefixes for v in self._index.get(p + key, []))
            ids = ids or [video for video in candidates if self._can_refer_to(name, video)]
        for identifying in (True, False) if len(ids) > 1 else ():
            directories = list_directories(name, identifying=identifying)
            paths = (list_directories(self.get_path(v), identifying=identifying) for v in ids)
            depths = [count_common_prefix(directories, path) for path in paths]
            max_depth = max(depths)
            ids = [video for video, depth in zip(ids, depths, strict=True) if depth == max_depth]
        files = list({self.get_path(video): video for video in ids}.values())
        if len(files) > 1:
            raise InputError(f"{name!r} could be {files[0]!r} or {files[1]!r}. Name it by its id.")
        return ids

    def select_name(
        self, names: Iterable[str], origin: str, *, video_id: str = "", annotation_path: str = ""
    ) -> str | None:
        """Return the first of the alternative `names` of one video that matches, ids first.

        `video_id` is the name under which the video was exported. No name matches a video if the
        directories of another name conflict with it, or `annotation_path` is in another split.
        """
        if video_id in self._rows:
            return video_id
        names = sorted(filter(None, [video_id, *names]), key=lambda name: name not in self._rows)
        ambiguity = conflict = None
        for name in names:
            try:
                ids = self.find_ids(name)
            except InputError as error:
                ambiguity = ambiguity or error
                continue
            same_file_name = filter(None, map(self._index.get, list_lookup_keys(name)))
            for video in (ids or next(same_file_name, []))[:1]:
                path = self.get_path(video)
                if not ids and is_sibling_name(name, path):
                    continue
                key = normalize_file_name(split_path(path)[-1])
                same_file = (other for other in names if key in list_lookup_keys(other))
                conflicting = [other for other in same_file if self._is_conflicting(other, video)]
                if self._rows and is_in_other_split(annotation_path, path):
                    conflicting.append(annotation_path)
                if not conflicting:
                    return name
                conflict = conflict or self._describe_conflict(conflicting[0], video)
        if ambiguity:
            raise InputError(f"{origin}: {ambiguity}")
        self._reject_name(names[0], origin, conflict)
        return None

    def match_rows(self, rows: pd.DataFrame, origin: str) -> dict[str, list[str]]:
        """Return the ids for each name in the column `video` that matches."""
        first_rows = rows["video"].drop_duplicates()
        origins = {name: f"{origin}, row {index}" for index, name in first_rows.items()}
        ids_by_name, names_by_path = {}, defaultdict(list)
        for name, row_origin in origins.items():
            if name in self._rows or self.select_name([name], row_origin):
                ids_by_name[name] = self.find_ids(name)
                names_by_path[self.get_path(ids_by_name[name][0])].append(name)
        # /old/a/001.mp4 and /old/b/001.mp4 are two videos, although either alone could have moved.
        for path, names in names_by_path.items():
            directories = list_directories(path)
            depths = {n: count_common_prefix(list_directories(n), directories) for n in names}
            for name in [name for name in names if name not in self._rows]:
                if any(find_first_difference(name, n) for n in names if depths[n] >= depths[name]):
                    conflict = self._describe_conflict(name, ids_by_name.pop(name)[0])
                    self._reject_name(name, origins[name], conflict)
        return ids_by_name

    def get_portable_name(self, video: str) -> str:
        """Return a name that matches `video` and contains no absolute path, for exports."""
        if not is_absolute(video):
            return video
        if video == self.get_path(video) and self._root.name and not self.is_segment(video):
            name = Path(video).relative_to(self._root).as_posix()
            with suppress(InputError):
                if self.find_ids(name) == [video]:
                    return name
        return create_video_slug(video)

    def _reject_name(self, name: str, origin: str, conflict: str | None) -> None:
        if self.strict:
            hint = f"Its ids look like {next(iter(self._rows))!r}. Correct the name or add it."
            unknown = f"the manifest has no video {name!r}. {hint}"
            raise InputError(f"{origin}: {conflict or unknown}")
        self._unmatched_names.append(name)
        if conflict:
            self._conflicts.append(f"{origin}: {conflict}")

    def _can_refer_to(self, name: str, video: str) -> bool:
        return not (
            self._is_conflicting(name, video) or is_sibling_name(name, self.get_path(video))
        )

    def _is_conflicting(self, name: str, video: str) -> bool:
        """Return whether `name` has directories that rule out `video`."""
        if not self.has_manifest or name == video or not (directories := list_directories(name)):
            return False
        is_slug = split_path(name)[-1] == create_video_slug(video)
        if is_slug or directories == list_directories(video):
            return False
        return has_conflicting_directories(name, self.get_path(video), self._get_depth(video))

    def _get_depth(self, video: str) -> int:
        """Return how many directories of the video's path are inside the dataset."""
        path = self.get_path(video)
        depth = len(list_directories(path)) - len(list_directories(f"{self._root}/file"))
        if is_absolute(video) or find_first_difference(video, path):
            return depth
        return max(depth, len(list_directories(video)))

    def _describe_conflict(self, name: str, video: str) -> str:
        problem = f"its {video!r} is in other directories, at {self.get_path(video)}"
        return f"the manifest has no video {name!r}: {problem}. Add the video, or use that id."

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        """The ids by file name or slug, with and without the innermost directory as a prefix."""
        index = defaultdict(list)
        for video, row in self._rows.items():
            file_name, slug = split_path(row["path"])[-1], create_video_slug(video)
            directories = [*list_directories(row["path"])[:1], *list_directories(video)[:1]]
            # "*/" lists the videos that a name can match whatever its innermost directory is.
            prefixes = {"", *(f"{d}/" for d in directories), *["*/"] * (not self._get_depth(video))}
            keys = {p + k for p in prefixes for k in (file_name, normalize_file_name(file_name))}
            for key in {*keys, slug, f"*/{slug}"}:
                index[key].append(video)
        return dict(index)

    @cached_property
    def _root(self) -> Path:
        """The deepest directory that contains all the manifest's videos."""
        parents = [split_path(row["path"])[:-1] for row in self._rows.values()]
        first, last = min(parents), max(parents)
        return Path("/".join(first[: count_common_prefix(first, last)]) or "/")


def create_video_slug(video: str) -> str:
    """Return a file name for a video id: readable, safe on any system, and unique to the id."""
    words = re.findall(r"[^\W_]+", _remove_video_suffix(split_path(video)[-1]))
    stem = "_".join(words).encode()[:100].decode(errors="ignore") or "video"
    return f"{stem}-{hashlib.sha256(video.encode()).hexdigest()[:10]}"


def split_path(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).replace("\\", "/").rstrip("/").split("/")


def is_absolute(name: str) -> bool:
    """Return whether `name` is a URL or an absolute path of any operating system."""
    return bool(_ABSOLUTE_PREFIX.match(name))


def normalize_file_name(file_name: str) -> str:
    """Return a key that is unchanged by transcoding and uploading, and is no real name."""
    stem = _remove_video_suffix(file_name).strip().replace(" ", "_")
    return "\0" + re.sub(r"[^-\w.]", "", stem).casefold()


def list_lookup_keys(name: str) -> list[str]:
    """Return the forms of the file name in `name` to look up, the most exact first."""
    file_name = split_path(name)[-1]
    bare_name = _UPLOAD_PREFIX.sub("", file_name)
    return [file_name, bare_name, normalize_file_name(file_name), normalize_file_name(bare_name)]


@lru_cache(maxsize=2**16)
def list_directories(path: str, *, identifying: bool = True) -> list[str]:
    """Return the normalized directories of `path`, innermost first.

    With `identifying`, directories such as `videos` or `JPEGImages` are omitted.
    """
    names = [name.casefold() for name in split_path(_STORAGE_PREFIX.sub("", path))[-2::-1]]
    names = [name for name in names if not (identifying and _CONTENT_DIRECTORY.fullmatch(name))]
    return [re.sub(r"[\s_-]+", "_", name) for name in names]


def count_common_prefix(first: list[str], second: list[str]) -> int:
    """Return the length of the common prefix of two lists of directories."""
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))


def find_first_difference(name: str, path: str) -> tuple[str, ...]:
    """Return the innermost pair of directories that differ, or () if there is none."""
    pairs = zip(list_directories(name), list_directories(path), strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1]), ())


def is_in_other_split(name: str, path: str) -> bool:
    """Return whether `name` and `path` diverge at directories of different splits.

    The split's directory may be above a class's: test/001.mp4 is not train/archery/001.mp4.
    """
    first, second = list_directories(name), list_directories(path)
    common_count = count_common_prefix(first, second)
    if common_count == min(len(first), len(second)):
        return False
    first, second = ([*names[common_count:], ""] for names in (first, second))
    for pair in (first[0], second[0]), (first[0], second[1]), (first[1], second[1]):
        if splits := map_split_names(pair, strict=True):
            # A directory named dev usually holds a user's projects.
            return len({get_split_role(split) for split in splits.values() if split != "dev"}) == 2
    return False


def has_conflicting_directories(name: str, path: str, dataset_depth: int) -> bool:
    """Return whether the directories of `name` show that it is not the video at `path`.

    The innermost `dataset_depth` directories of `path` are inside the dataset, and must agree.
    Those above may differ, because a dataset can be moved, unless they name different splits or
    resolve to a different local file.
    """
    if not find_first_difference(name, path):
        return False
    common_count = count_common_prefix(list_directories(name), list_directories(path))
    required_count = dataset_depth if is_absolute(name) else max(dataset_depth, 1)
    if common_count < required_count or is_in_other_split(name, path):
        with suppress(OSError, ValueError):
            return not Path(name).samefile(path)  # as through a symbolic link
        return True
    name_parts, path_parts = split_path(name), split_path(path)
    depth = 2 + count_common_prefix(name_parts[-2::-1], path_parts[-2::-1])
    sibling = "/".join([*path_parts[:-depth], *name_parts[-depth:-1], path_parts[-1]])
    return any(_is_other_file(other, path) for other in (name, sibling) if is_absolute(other))


def is_sibling_name(name: str, path: str) -> bool:
    """Return whether `name` is that of another file in the directory of the video at `path`.

    Normalization would merge clip_1.mp4 and "clip (1).mp4". A name that differs only in its
    suffix is not another video's, since the video may have been transcoded.
    """
    file_name, own_name = split_path(name)[-1], split_path(path)[-1]
    stem, own_stem = _remove_video_suffix(file_name), _remove_video_suffix(own_name)
    if stem == own_stem:
        return False
    for sibling_name in {file_name, stem + own_name.removeprefix(own_stem)}:
        with suppress(OSError, ValueError):
            sibling = Path(path).with_name(sibling_name)
            # A directory beside a video file may hold that video's masks.
            if not sibling.samefile(path) and sibling.is_dir() == Path(path).is_dir():
                return True
    return False


def _is_other_file(other: str, path: str) -> bool:
    """Return whether both exist and `other` is not a copy of `path`, judged by its size."""
    try:
        first, second = Path(other).stat(), Path(path).stat()
    except (OSError, ValueError):
        return False
    may_be_copy = first.st_size == second.st_size and not Path(path).is_dir()
    return not (may_be_copy or os.path.samestat(first, second))


def _remove_video_suffix(file_name: str) -> str:
    stem, dot, suffix = file_name.rpartition(".")
    return stem if dot and f".{suffix.lower()}" in VIDEO_SUFFIXES else file_name
