"""The frames that were labeled before a round's picks were selected, as a parameter of a URL.

Edits append to the labels file, so these frames are its first ones and a count identifies them.
The parameter is that count, or a JSON list of it and each [video, frame] that has since been
deleted or moved.
"""

import json
from contextlib import suppress
from itertools import takewhile

import pandas as pd

from vidinterp.utils.validation import create_value_error

type FrameKey = tuple[str, int]  # video id, frame index

EARLIER_PARAMETER = "earlier"
_MAX_LISTED_FRAMES = 30  # Servers limit the length of a URL.


def format_earlier_frames(earlier_keys: set[FrameKey], file_keys: list[FrameKey]) -> str | None:
    """Encode `earlier_keys` given the file's labeled frames, or return None if that is too long."""
    prefix = list(takewhile(earlier_keys.__contains__, file_keys))
    listed_keys = sorted(earlier_keys.difference(prefix))
    if len(listed_keys) > _MAX_LISTED_FRAMES:
        return None
    value = [len(prefix), *listed_keys] if listed_keys else len(prefix)
    return json.dumps(value, separators=(",", ":"))


def parse_earlier_frames(
    text: str, file_keys: list[FrameKey], frame_counts: pd.Series
) -> set[FrameKey]:
    """Decode the result of `format_earlier_frames`. `frame_counts` is indexed by video id."""
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(text)
        count, *pairs = value if isinstance(value, list) else [value]
        keys = {(video_id, frame) for video_id, frame in pairs}
        if (
            type(count) is int
            and count >= 0
            and all(isinstance(video_id, str) and type(frame) is int for video_id, frame in keys)
        ):
            keys = {(v, frame) for v, frame in keys if 0 <= frame < frame_counts.get(v, 0)}
            return keys.union(file_keys[:count])
    raise create_value_error(text, EARLIER_PARAMETER, "a number of labeled frames")
