"""Opening a video file with FFmpeg: the allowed formats, stream selection and size limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from vidinterp.errors import InputError

MAX_PIXELS = 8192 * 8192
MAX_FRAMES = 5_000_000
MISSING = np.iinfo(np.int64).min  # a packet's unknown position or timestamp
_MIN_PLACEHOLDER_COUNT = 2**30

# FFmpeg detects the format from the content. The allowlist excludes playlists of other files or
# URLs (HLS, DASH, concat).
_ALLOWED_FORMATS = (
    "apng,asf,av1,avi,dhav,dv,flv,gif,h263,h264,hevc,ivf,jpeg_pipe,m4v,matroska,mjpeg,mov,mpeg,"
    "mpegts,mpegvideo,mxf,nut,obu,ogg,rm,vc1,wtv,yuv4mpegpipe"
)
_STILL_IMAGE = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image


@contextmanager
def open_stream(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open the container at the absolute `path`, and yield it with its main video stream."""
    try:
        container = av.open(
            str(path),
            container_options={"format_whitelist": _ALLOWED_FORMATS, "protocol_whitelist": "file"},
            options={"max_pixels": str(MAX_PIXELS)},
        )
    except av.FFmpegError as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise InputError(f"{path}: {error.strerror}.") from error
        hint = "Check that it plays, and that the copy is complete."
        raise InputError(f"{path}: not a video file, or a truncated one. {hint}") from error
    with container:
        streams = [s for s in container.streams.video if not s.disposition & _STILL_IMAGE]
        if not streams:
            raise InputError(f"{path}: holds no video stream, at most audio or cover art.")
        if not (streams := [s for s in streams if s.codec_context is not None]):
            raise InputError(f"{path}: FFmpeg has no decoder for it. Convert it to H.264.")
        stream = max(streams, key=_get_stream_priority)
        check_frame_size(path, stream.codec_context.width, stream.codec_context.height)
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        try:
            yield container, stream
        except av.FFmpegError as error:
            raise InputError(f"{path}: damaged ({error.strerror}). Copy it again.") from error


def get_format_name(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def get_declared_frame_count(stream: av.VideoStream) -> int:
    """Return the header's frame count, or 0 if it has none or the placeholder of a piped file."""
    return stream.frames if 0 < stream.frames < _MIN_PLACEHOLDER_COUNT else 0


def _get_stream_priority(stream: av.VideoStream) -> tuple[bool, int]:
    context = stream.codec_context
    return bool(stream.disposition & Disposition.default), context.width * context.height


def check_frame_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        problem = f"frames of {width}×{height} are over the limit of {MAX_PIXELS:,} pixels"
        raise InputError(f"{path}: {problem}. Scale it down.")


def check_frame_count(path: Path, frame_count: int) -> None:
    if frame_count > MAX_FRAMES:
        raise InputError(f"{path}: over the limit of {MAX_FRAMES:,} frames. Split it into parts.")
