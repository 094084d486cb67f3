"""Rejecting a truncated video file, whose missing end would silently shift every prefix."""

from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from vidinterp.errors import InputError
from vidinterp.video.container import MISSING, get_declared_frame_count, get_format_name
from vidinterp.video.framing import ASF_FILE_PROPERTIES, MATROSKA_SEGMENT, has_truncated_framing

_TOLERANCE_FRAMES = 2
_AUDIO_PADDING_SECONDS = 0.05
# What a muxer leaves in the header when it cannot seek back to complete it.
_UNFINISHED_HEADERS = {
    "flv": b"\0\x08filesize" + bytes(9),
    "matroska": MATROSKA_SEGMENT + bytes.fromhex("01ffffffffffffff"),
}
_TIMED_FORMATS = {"asf", "flv", "matroska", "mov", "mxf"}
_REPAIR_HINT = "Copy it again, or keep the readable part with `ffmpeg -i IN -c copy OUT`."


class _Length(NamedTuple):
    unit: str
    declared: float
    actual: float
    tolerance: float


def check_not_truncated(
    path: Path,
    container: InputContainer,
    stream: av.VideoStream,
    packets: np.ndarray,
    end_seconds: float,
    has_partial_packet: bool,
) -> None:
    """Raise if the file is shorter than it declares or, with no declared length, ends mid-packet.

    `packets` are the complete video packets, `end_seconds` is the latest end time of any stream,
    and `has_partial_packet` says whether the demuxer marked the file's last packet as corrupt.
    """
    format_name = get_format_name(container)
    length = _measure_length(container, stream, packets, end_seconds)
    if length and length.actual < length.declared - length.tolerance:
        raise InputError(
            f"{path}: truncated, with {round(length.actual, 2):,} of the "
            f"{round(length.declared, 2):,} {length.unit} it declares. {_REPAIR_HINT}"
        )
    # A fragmented MP4 declares the length of each fragment, but not always their number.
    if length is None or (format_name == "mov" and not stream.frames):
        # In a transport stream, a corrupt packet can also be a reception error.
        is_truncated = has_partial_packet and format_name != "mpegts"
        last_offset = int(packets["pos"].max(initial=0))
        if is_truncated or has_truncated_framing(path, format_name, last_offset):
            raise InputError(f"{path}: truncated inside a packet or trailer. {_REPAIR_HINT}")


def _measure_length(
    container: InputContainer, stream: av.VideoStream, packets: np.ndarray, end_seconds: float
) -> _Length | None:
    """Return the declared and the actual length, or None if the file declares none."""
    path, format_name = Path(container.name), get_format_name(container)
    if format_name == "mov" and stream.frames:
        return _Length("frames", len(stream.index_entries), len(packets), _TOLERANCE_FRAMES)
    if format_name == "avi" and get_declared_frame_count(stream):
        # The header counts dropped frames too. They have no packet, but leave a gap in the dts.
        ticks = packets["dts"] - (stream.start_time or 0)
        tolerance = (_TOLERANCE_FRAMES + 1) * np.diff(ticks).max(initial=1)
        return _Length("frames", stream.frames, ticks.max(initial=-1) + 1, tolerance)
    if format_name == "asf" and not container.duration and (size := _read_asf_size(path)):
        return _Length("bytes", size, path.stat().st_size, 0.01 * size)
    if format_name in _TIMED_FORMATS and container.duration and not _is_piped(path, format_name):
        if container.duration < (start := container.start_time or 0):
            # Most muxers declare the end time. This one, in a late-starting stream, the length.
            end_seconds -= start / av.time_base
        timestamps: np.ndarray = packets["pts"]
        gaps = np.diff(np.sort(timestamps[timestamps != MISSING]))
        # The last frame may state no duration, and last as long as any other.
        margin = gaps.max() + _TOLERANCE_FRAMES * np.median(gaps) if len(gaps) else 0
        tolerance = margin * float(stream.time_base or 0) + _AUDIO_PADDING_SECONDS
        return _Length("seconds", container.duration / av.time_base, end_seconds, tolerance)
    return None


def _is_piped(path: Path, format_name: str) -> bool:
    """Return whether the file was written to a pipe, so that its duration is unreliable."""
    with path.open("rb") as file:
        header = file.read(4096)
    return format_name in _UNFINISHED_HEADERS and _UNFINISHED_HEADERS[format_name] in header


def _read_asf_size(path: Path) -> int:
    """Return the size in an ASF header. FFmpeg reports no duration if the file's size differs."""
    with path.open("rb") as file:
        properties = file.read(1 << 20).partition(ASF_FILE_PROPERTIES)[2]
    is_live = int.from_bytes(properties[72:73]) & 1
    return 0 if is_live else int.from_bytes(properties[24:32], "little")
