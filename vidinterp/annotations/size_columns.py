"""The columns in which an edited tracks file states its videos' frame size."""

from contextlib import suppress

import numpy as np
import pandas as pd

from vidinterp.annotations.box_validation import OPTIONAL_SIZE_COLUMNS, SIZE_COLUMNS
from vidinterp.annotations.downscale_detection import MAX_COPY_SCALE
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.tables import normalize_header
from vidinterp.errors import InputError

_MIN_SIZED_VIDEOS = 10


def read_frame_size(resolver: VideoResolver, video_id: str) -> tuple[int, int] | None:
    """Return a video's (width, height), or None if its file is missing or unreadable."""
    with suppress(InputError):
        if metadata := resolver.get_metadata(video_id):
            return metadata.width, metadata.height
    return None


def add_frame_sizes(tracks: pd.DataFrame, resolver: VideoResolver) -> pd.DataFrame:
    """Return `tracks` with `image_width` and `image_height`, which may be empty in a large table.

    Opening thousands of videos is slow, and needless once a box rules out a downscaled copy.
    """
    sizes = np.full((len(tracks), 2), np.nan)
    ends, is_full_size = tracks[["x2", "y2"]].to_numpy(float), False
    for index, (video_id, rows) in enumerate(tracks.groupby("video").indices.items()):
        if is_full_size and index >= _MIN_SIZED_VIDEOS:
            break
        sizes[rows] = read_frame_size(resolver, str(video_id)) or np.nan
        is_full_size |= bool((ends[rows] > MAX_COPY_SCALE * sizes[rows]).any())
    columns = pd.DataFrame(sizes, tracks.index, OPTIONAL_SIZE_COLUMNS).astype("Int64")
    return tracks.assign(**{name: columns[name].array for name in OPTIONAL_SIZE_COLUMNS})


def find_size_columns(cells: pd.DataFrame, rows: pd.DataFrame) -> list[str]:
    """Return the headers under which to write the frame size. `cells` may lack them so far."""
    sizes = rows.filter([*SIZE_COLUMNS, *OPTIONAL_SIZE_COLUMNS])
    if sizes.columns.empty:  # The reader ignores optional columns that most boxes leave empty.
        headers = {normalize_header(name): str(name) for name in cells}
        names = [headers.get(normalize_header(name), name) for name in OPTIONAL_SIZE_COLUMNS]
        return names if set(names) <= set(cells) or not rows["x1"].count() else []
    return [
        max(
            (name for name in cells if normalize_header(name).endswith(side)),
            key=lambda name: (pd.to_numeric(cells[name], errors="coerce") == sizes[column]).sum(),
        )
        for column, side in zip(sizes, ("width", "height"), strict=False)
    ]
