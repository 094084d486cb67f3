"""Turning logits that other code computed into a run."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vidinterp.data.class_matching import match_labels
from vidinterp.data.columns import parse_numeric_columns, validate_rows
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.tables import TableSource, get_source_name, read_table
from vidinterp.errors import InputError
from vidinterp.finterp.prefix_columns import compute_prefix_columns
from vidinterp.finterp.prefixes import MAX_STEPS, compute_prefix_indices
from vidinterp.models.classifiers.class_names import parse_classes
from vidinterp.runs.imported import write_imported_run
from vidinterp.runs.run import ScanRun
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.log import logger
from vidinterp.video.reader import count_frames

type ArraySource = ArrayLike | PathLike

_VALUES_PER_BATCH = 2**18  # The float64 temporaries of a batch fit a processor's cache.


def import_logits(
    logits: ArraySource,
    videos: TableSource,
    classes: PathLike | Sequence[str],
    out: PathLike,
    grad_norm: ArraySource | None = None,
    grad_norm_predicted: ArraySource | None = None,
    *,
    label_base: int | None = None,
) -> ScanRun:
    """Store the logits that any model gave for the prefixes of videos, as an ordinary scan.

    Step k of n must have seen the first k/n of its video, as in `compute_prefix_indices`.

    Args:
        logits: An array, a tensor or a .npy file of shape [videos, steps, classes]. The values
            are stored as float32.
        videos: A table or file with one row for each video, in the order of `logits`. It needs
            only `video` and `label`. Frame numbers come from a column `frame_count`, or else from
            the files at `path`, which the player also shows.
        classes: The class names in the order of the logits, or a file that lists them.
        out: The run's directory. It may already hold an import of the same values.
        grad_norm: G for each video's label, [videos, steps], in any form that `logits` takes.
            Without it, the default cost is "time_only".
        grad_norm_predicted: G for each predicted class, [videos, steps]. A hierarchy needs it.
        label_base: The number of the first class, 0 or 1, if the labels are numbers. It is
            required if no label is 0 and the paths do not name the classes.

    Returns:
        The run in `out`.

    Raises:
        InputError: A shape or label is wrong, a value is not finite, `logits` holds probabilities,
            a file holds pickled objects, or `out` holds other results.

    Example:
        >>> run = vi.import_logits("logits.npy", "test.csv", "classes.txt", "runs/onnx")
        >>> vi.analyze(run).summary
    """
    if not isinstance(videos, pd.DataFrame) and resolve_path(videos).is_dir():
        raise InputError(
            f"videos must list the videos in the order of the logits, got the directory {videos}. "
            "Pass a table with the columns video and label."
        )
    manifest, class_list = parse_manifest(videos), parse_classes(classes)
    values = _read_array(logits, "logits", np.float32)
    _check_logits(values, len(manifest), class_list.names)
    if grad_norm is None and grad_norm_predicted is not None:
        raise InputError("grad_norm_predicted needs grad_norm. Pass both, or neither.")
    norms = {"grad_norm": grad_norm, "grad_norm_predicted": grad_norm_predicted}
    columns = {name: _read_norms(source, name, values.shape[:2]) for name, source in norms.items()}
    manifest["label"] = match_labels(manifest, class_list, label_base=label_base)
    labels = pd.Index(class_list.names).get_indexer(manifest["label"])
    names, size = np.array(class_list.names), max(1, _VALUES_PER_BATCH // values[0].size)
    batches = [
        compute_prefix_columns(values[start : start + size], labels[start : start + size], names)
        for start in range(0, len(values), size)
    ]
    columns |= {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    if frame_counts := _find_frame_counts(manifest, get_source_name(videos)):
        last_frames = [compute_prefix_indices(n, values.shape[1], 1)[:, 0] for n in frame_counts]
        columns["last_frame"] = np.stack(last_frames)
    return write_imported_run(resolve_path(out), manifest, class_list.names, columns, values)


def _read_array(source: Any, name: str, dtype: type[np.floating]) -> np.ndarray:
    """Convert an array, a tensor or a .npy file to a finite array of `dtype`."""
    if isinstance(source, str | os.PathLike):
        path = resolve_path(source)
        try:
            source = np.lib.format.open_memmap(path, "r")  # It cannot unpickle.
        except OSError as error:
            raise InputError(f"{name}: cannot read {path}: {error.strerror}.") from None
        except Exception:  # A damaged header raises exceptions of many unrelated types.
            raise InputError(
                f"{name}: {path} is not a whole .npy file of numbers. Pickles, .npz and .pt files "
                "are not read: save one array with numpy.save."
            ) from None
    elif hasattr(source, "detach"):  # A tensor may be on a GPU, in a graph or in bfloat16.
        source = source.detach().cpu()
        source = source.float() if source.element_size() == 2 else source
    array = np.empty(0, object)
    with suppress(ValueError, TypeError, RuntimeError):
        array = np.asarray(source)
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} must be one rectangular array of numbers, got {source!r:.60}.")
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(array, dtype)
    if not (is_finite := np.isfinite(values)).all():
        index = np.unravel_index(is_finite.argmin(), array.shape)
        raise InputError(
            f"{name}{[*map(int, index)]} must be a finite {dtype.__name__}, got {array[index]}. "
            "Recompute that video, or remove it from the arrays and from videos."
        )
    return values


def _check_logits(logits: np.ndarray, video_count: int, classes: list[str]) -> None:
    if len(classes) < 2:
        raise InputError(f"classes must have two names or more, got {classes}.")
    is_valid = logits.ndim == 3 and logits.shape[::2] == (video_count, len(classes))
    if not is_valid or not 1 <= logits.shape[1] <= MAX_STEPS:
        raise InputError(
            f"logits must have the shape [videos, steps, classes] = [{video_count}, 1 to "
            f"{MAX_STEPS}, {len(classes)}], got {list(logits.shape)}. Check the order of the axes, "
            "and that videos and classes list each video and class once."
        )
    # Sigmoid scores, and some of the classes of a softmax, do not sum to 1.
    if logits.min() >= 0 and (0 < logits.max() <= 1 or np.allclose(logits.sum(2), 100, 0.01)):
        raise InputError(
            "logits holds probabilities: its values are all from 0 to 1, or are percentages. Pass "
            "the values before the softmax, or numpy.log of the softmax scores."
        )


def _read_norms(source: ArraySource | None, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if source is None:
        return np.full(shape, np.nan)
    norms = _read_array(source, name, np.float64)
    if norms.shape != shape:
        expected = f"the shape [videos, steps] = {list(shape)}"
        raise InputError(f"{name} must have {expected}, got {list(norms.shape)}.")
    if norms.min() < 0:
        raise InputError(f"{name} must be non-negative, got {norms.min():g}.")
    return norms


def _find_frame_counts(videos: pd.DataFrame, source_name: str) -> list[int]:
    """Return the number of frames of every video, or [] if any is unknown."""
    table = read_table(videos, aliases={"frame_count": []}).set_index("video")
    if "frame_count" in table:  # 1.000 is ambiguous, and is rejected.
        counts = parse_numeric_columns(table, ["frame_count"], source_name, False)["frame_count"]
        is_invalid = ~counts.between(1, 2**31) | (counts != counts.round())
        problem = "frame_count is {}, but must be a positive integer."
        validate_rows(is_invalid, source_name, problem, table["frame_count"])
        return counts.astype(int).tolist()
    if any(map(os.path.exists, videos["path"].tolist())):
        try:
            return count_frames(videos)
        except InputError as error:
            cause = str(error).splitlines()[1].strip()
            logger.warning(f"The run has no frame numbers, because a video is unreadable: {cause}")
    return []
