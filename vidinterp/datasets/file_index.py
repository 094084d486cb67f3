"""Finding a dataset's index files and videos by name, at any depth."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from vidinterp.data.discovery import find_video_paths
from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.log import logger
from vidinterp.video.reader import VIDEO_SUFFIXES

_INDEX_SUFFIXES = (".csv", ".json", ".mat", ".pkl", ".txt")
_VIDEO_SUFFIX_PATTERN = re.compile(f"(?i)(?:{'|'.join(map(re.escape, VIDEO_SUFFIXES))})+$")
# Downloads store optical flow, masks and other cameras under the same names as the videos.
_NON_RGB_DIRECTORY = re.compile(
    r"(?i)(^|[/_ -])(flow(?!er)|brox|fastof|annotations|fisheye|night.?vision|depth|infrared|ir\b)"
    r"|_all_frames"
)
# Kinetics' repaired clips, and the frames that the other datasets were annotated on.
_PREFERRED = re.compile(r"replacement|rgb-images|JPEGImages|(?<=JPEGImages)/480p")


def strip_video_suffix(name: str) -> str:
    """Remove the video suffix, or several such as .mp4.mkv."""
    return _VIDEO_SUFFIX_PATTERN.sub("", name)


class DatasetFileIndex:
    """The videos and index files under `root`. Those in `index_directory` take precedence."""

    def __init__(self, root: PathLike, index_directory: PathLike | None = None) -> None:
        self.root = resolve_path(root).resolve()
        self.paths_by_stem: dict[str, list[str]] = defaultdict(list)  # relative to `root`
        self._location = f"{root}" if index_directory is None else f"{index_directory} or {root}"
        files, names_by_directory = [], defaultdict(list)
        for parts in filter(None, find_video_paths(self.root, _INDEX_SUFFIXES)):
            if parts[-1].endswith(_INDEX_SUFFIXES):
                files.append(self.root.joinpath(*parts))
            else:
                names_by_directory["/".join((*parts[:-1], ""))].append(parts[-1])
        for directory, names in names_by_directory.items():
            for name in [] if _NON_RGB_DIRECTORY.search(directory) else names:
                self.paths_by_stem[strip_video_suffix(name)].append(directory + name)
        self._file_groups = [files]
        if index_directory is not None:
            base = resolve_path(index_directory).resolve()
            files = [base.joinpath(*parts) for parts in find_video_paths(base, _INDEX_SUFFIXES)]
            self._file_groups.insert(0, files)

    def find_files(self, pattern: str) -> list[Path]:
        """Return the index files whose paths end in the regular expression `pattern`."""
        regex = re.compile(f"(?i)/(?:{pattern})$")
        matches = ([f for f in files if regex.search(f.as_posix())] for files in self._file_groups)
        return next(filter(None, matches), [])

    def find_file(self, pattern: str, accept: Callable[[Path], bool] = Path.is_file) -> Path | None:
        """Return the file that matches `pattern`, and raise if several matches differ."""
        files = list(filter(accept, self.find_files(pattern)))
        for other in files[1:]:
            if not filecmp.cmp(files[0], other, shallow=False):
                raise InputError(f"{files[0]} and {other} differ. Pass one's directory as --index.")
        return files[0] if files else None

    def require_file(self, name: str) -> Path:
        if file := self.find_file(re.escape(name)):
            return file
        raise InputError(self.describe_missing(name))

    def find_split_files(
        self, patterns: Mapping[str, str], template: str, accept: Callable = Path.is_file
    ) -> dict[str, Path]:
        """Return the index file of each split in `patterns` that has one, and raise if none has.

        Messages call a missing file `template.format(split)`.
        """
        files = {split: self.find_file(pattern, accept) for split, pattern in patterns.items()}
        missing = " or ".join(template.format(split) for split in files if not files[split])
        if not any(files.values()):
            raise InputError(self.describe_missing(missing))
        if missing:
            logger.warning(f"Skipped a split: found no {missing} under {self._location}.")
        return {split: file for split, file in files.items() if file}

    def describe_missing(self, name: str) -> str:
        return f"Found no {name} under {self._location}. Unpack it there, or pass --index."

    def find_video(self, stem: str) -> str | None:
        """Return the preferred copy of the video `stem`, relative to `root`."""
        paths = self.paths_by_stem.get(stem, [])
        if len(paths) > 1 and (paths := [path for path in paths if (self.root / path).exists()]):
            ranks = {p: (len(_PREFERRED.findall(p)), strip_video_suffix(p) != p) for p in paths}
            paths = [path for path in paths if ranks[path] == max(ranks.values())]
            first, *others = (self.root / path for path in paths)
            for other in others:
                is_same_size = first.is_file() and first.stat().st_size == other.stat().st_size
                if not (is_same_size or first.samefile(other)):
                    raise InputError(
                        f"{first} and {other} are two versions of one video. Pass the directory of "
                        "one version as ROOT, and that of the index files as --index."
                    )
        return paths[0] if paths else None
