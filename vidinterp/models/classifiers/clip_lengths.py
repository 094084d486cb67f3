"""The clip lengths, in frames, that a network accepts."""

import sys

from vidinterp.errors import InputError


def allow_exactly(frame_count: int) -> range:
    return range(frame_count, frame_count + 1)


def allow_at_least(frame_count: int) -> range:
    return range(frame_count, sys.maxsize)


def allow_multiples_of(frame_count: int) -> range:
    return range(frame_count, sys.maxsize, frame_count)


def check_clip_length(name: str, frame_count: int, allowed: range) -> None:
    """Raise InputError unless `frame_count` is in `allowed`, the lengths of the network `name`."""
    if frame_count not in allowed:
        rule = "a multiple of" if allowed.step > 1 else "at least"
        raise InputError(
            f"{name} takes {'exactly' if len(allowed) == 1 else rule} {allowed.start} frames, "
            f"got frames={frame_count}. Change frames, or omit it."
        )
