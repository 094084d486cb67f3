"""Color range, matrix and HDR tags, against the values that a player shows."""

import av
import numpy as np
import pytest

from tests.helpers.numbered_videos import RED, create_numbered_frame, read_cell_color, write_frames
from vidinterp.video.reader import Video


def write_tagged_video(path, rgb, pix_fmt, matrix, **tags):
    """Write one frame of float R'G'B' values, in a file that has these color tags."""
    frame = av.VideoFrame.from_ndarray((rgb * 65535).astype(np.uint16), format="rgb48le")
    frame = frame.reformat(
        format=pix_fmt, dst_colorspace=matrix, dst_color_range=tags["color_range"], threads=1
    )

    def prepare(stream):
        stream.codec_context.pix_fmt = pix_fmt
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)

    return write_frames(path, [frame], options={"qp": "0"}, prepare=prepare)


@pytest.mark.parametrize(
    ("pix_fmt", "matrix", "colorspace", "color_range"),
    [
        ("yuv420p", "itu709", 1, 2),
        ("yuv420p10le", "itu709", 1, 2),
        ("yuv420p", "itu601", 6, 2),
        ("yuv420p", "itu601", 3, 1),  # a reserved value, which old encoders wrote
    ],
)
def test_frames_apply_color_range_and_matrix(tmp_path, pix_fmt, matrix, colorspace, color_range):
    rgb, tags = (
        create_numbered_frame(0) / 255,
        {"colorspace": colorspace, "color_range": color_range},
    )
    [frame] = Video(write_tagged_video(tmp_path / "a.mp4", rgb, pix_fmt, matrix, **tags)).frames(
        [0]
    )
    assert read_cell_color(frame, 4, 0) == pytest.approx(RED, abs=3)


@pytest.mark.parametrize(
    ("transfer", "gray", "white", "red"),
    # Gray (26 nits) and white (203 nits) are the signal levels of ITU-R BT.2408. Red is SDR
    # (200, 40, 40) with white at 203 nits, by the inverse formulas of BT.2100.
    [(18, 0.38, 0.75, [0.607, 0.235, 0.152]), (16, 0.38, 0.58, [0.475, 0.300, 0.236])],
    ids=["HLG", "PQ"],
)
def test_frames_tone_map_hdr_to_sdr(tmp_path, transfer, gray, white, red):
    patches = np.array([[0] * 3, [gray] * 3, [white] * 3, [0.9] * 3, red])
    rgb = np.tile(patches.repeat(32, axis=0), (32, 1, 1))
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "color_range": 1}
    path = write_tagged_video(tmp_path / "hdr.mov", rgb, "yuv420p10le", "bt2020", **tags)
    black, gray, white, highlight, red = Video(path).frames([0])[0, 16, 16::32]
    assert black.max() <= 2
    assert gray == pytest.approx([255 * (26 / 203) ** (1 / 2.4)] * 3, abs=4)
    assert 220 < white.min() <= white.max() < highlight.min() - 10
    assert red == pytest.approx(RED, abs=8)
