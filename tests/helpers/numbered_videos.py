"""Videos whose pixels encode the frame number, so that a test can identify a decoded frame.

A frame is a grid of 10 columns and 6 rows. Row 2 holds the number in binary and row 3 its inverse.
The top left corner is white and the other three are black. The grid survives resizing and lossy
compression, but not cropping. Numbers wrap at 1,024.
"""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

RED = (200, 40, 40)


def create_numbered_frame(number, size=(160, 96)):
    """Return uint8 [height, width, 3], for size = (width, height)."""
    grid = np.full((6, 10, 3), 128, np.uint8)
    grid[:2, :2] = 255
    grid[:2, 8:] = grid[4:, :2] = grid[4:, 8:] = 0
    grid[:2, 4:6] = RED
    grid[2] = 255 * ((number >> np.arange(9, -1, -1)) & 1)[:, None]
    grid[3] = 255 - grid[2]
    width, height = size
    return grid[np.arange(height) * 6 // height].take(np.arange(width) * 10 // width, axis=1)


def read_cell_color(frame, column, row):
    """Return the mean color at the center of one cell of the grid."""
    height, width = frame.shape[0] / 6, frame.shape[1] / 10
    rows = slice(int((row + 0.3) * height), int((row + 0.7) * height) + 1)
    columns = slice(int((column + 0.3) * width), int((column + 0.7) * width) + 1)
    return frame[rows, columns].mean(axis=(0, 1))


def read_frame_number(frame):
    """Read a 0..255 [height, width, 3] frame. Fails if it is rotated, mirrored or blurred."""
    frame = np.asarray(frame)
    corners = [
        read_cell_color(frame, c, r).mean() > 128 for c, r in [(0, 0), (9, 0), (0, 5), (9, 5)]
    ]
    assert corners == [True, False, False, False], "the frame is not upright"
    contrast = np.array(
        [(read_cell_color(frame, c, 2) - read_cell_color(frame, c, 3)).mean() for c in range(10)]
    )
    assert np.abs(contrast).min() >= 100, "the frame is unreadable"
    return int((contrast > 0) @ 2 ** np.arange(9, -1, -1))


def write_numbered_video(
    path,
    frame_count,
    rate=24,
    size=(160, 96),
    *,
    first=0,
    codec="libx264",
    options=None,
    **encoding,
):
    """Write frames `first`, `first + 1`, ... and return the path. See `write_frames`."""
    frames = (create_numbered_frame(first + i, size) for i in range(frame_count))
    return write_frames(path, frames, rate, codec=codec, options=options, **encoding)


def write_frames(
    path, frames, rate=24, *, codec="libx264", options=None, muxer=None, ticks=None, prepare=None
):
    """Encode RGB arrays or av frames, in the container that the suffix names.

    `options` go to the encoder and `muxer` to the container. `ticks` are the frames' times in
    units of 1 / rate. `prepare(stream)` may change the stream before the first frame.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rate = Fraction(rate).limit_denominator(1001)
    with av.open(str(path.absolute()), "w", container_options=muxer or {}) as container:
        stream = container.add_stream(codec, rate, options=options or {})
        stream.codec_context.thread_count = 1
        for i, frame in enumerate(frames):
            if isinstance(frame, np.ndarray):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame))
            if i == 0:
                stream.codec_context.width, stream.codec_context.height = frame.width, frame.height
                if prepare:
                    prepare(stream)
            frame = frame.reformat(format=stream.codec_context.pix_fmt, threads=1)
            frame.pts, frame.time_base = i if ticks is None else ticks[i], 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
