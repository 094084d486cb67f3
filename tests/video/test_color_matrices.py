"""Rare matrix coefficients, against the forward equations of ITU-T H.273 and BT.2020."""

import av
import numpy as np
import pytest

from tests.helpers.numbered_videos import write_frames
from vidinterp.errors import InputError
from vidinterp.video.reader import Video
from vidinterp.video.rgb_conversion import check_color_support

COLORS = np.array([[200, 40, 40], [30, 180, 90], [60, 70, 220], [128, 128, 128], [250, 240, 20]])


def encode_ycgco(red, green, blue):
    return green / 2 + (red + blue) / 4, green / 2 - (red + blue) / 4, (red - blue) / 2


def encode_ydzdx(red, green, blue):
    return green, (0.986566 * blue - green) / 2, (red - 0.991902 * green) / 2


def encode_bt2020(red, green, blue):
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    return luma, (blue - luma) / 1.8814, (red - luma) / 1.4746


def encode_bt2020_constant(red, green, blue):
    signal = np.array([red, green, blue])
    linear = np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))
    luma = 1.099 * ([0.2627, 0.678, 0.0593] @ linear) ** 0.45 - 0.099
    cb = (blue - luma) / np.where(blue <= luma, 1.9404, 1.5816)
    return luma, cb, (red - luma) / np.where(red <= luma, 1.7184, 0.9936)


def encode_ictcp(red, green, blue):
    power = np.array([red, green, blue]) ** (32 / 2523)
    linear = ((power - 107 / 128) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    lms = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) @ linear / 4096
    power = lms ** (1305 / 8192)
    long, medium, short = ((107 + 2413 * power) / (128 + 2392 * power)) ** (2523 / 32)
    ct = (6610 * long - 13613 * medium + 7003 * short) / 4096
    return (long + medium) / 2, ct, (17933 * long - 17390 * medium - 543 * short) / 4096


def read_patches(path, components, matrix, *, is_full_range=False, depth=8, transfer=1):
    """Store one patch per color losslessly, with these tags, and return the decoded colors."""
    scales = np.array([255] * 3 if is_full_range else [219, 224, 224])
    samples = np.transpose(components) * scales + [0 if is_full_range else 16, 128, 128]
    samples = (samples * 2 ** (depth - 8)).round().astype(np.uint8 if depth == 8 else np.uint16)
    pixel_format = "yuv444p" if depth == 8 else "yuv444p10le"
    frame = av.VideoFrame(32 * len(samples), 32, pixel_format)
    for plane, values in zip(frame.planes, samples.T, strict=True):
        rows = np.frombuffer(plane, samples.dtype).reshape(32, -1)
        rows[:, : frame.width] = values.repeat(32)
    tags = {"colorspace": matrix, "color_range": 2 if is_full_range else 1}
    tags |= {"color_primaries": 9, "color_trc": transfer}

    def set_tags(stream):
        stream.codec_context.pix_fmt = pixel_format
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    write_frames(path, [frame], options={"qp": "0"}, prepare=set_tags)
    return Video(path).frames([0])[0, 16, 16::32].astype(int)


@pytest.mark.slow
@pytest.mark.parametrize(("is_full_range", "depth"), [(False, 8), (True, 8), (False, 10)])
@pytest.mark.parametrize(
    ("matrix", "encode"),
    [
        (8, encode_ycgco),
        (10, encode_bt2020_constant),
        (11, encode_ydzdx),
        (12, encode_bt2020),
        (13, encode_bt2020_constant),
    ],
)
def test_rare_matrix_gives_the_original_colors(tmp_path, matrix, encode, is_full_range, depth):
    options = {"is_full_range": is_full_range, "depth": depth}
    colors = read_patches(tmp_path / "a.mp4", encode(*COLORS.T / 255), matrix, **options)
    np.testing.assert_allclose(colors, COLORS, atol=3)


def test_ictcp_gives_the_colors_of_the_same_hdr_frame_in_ycbcr(tmp_path):
    signal, options = 0.3 + 0.2 * COLORS.T / 255, {"depth": 10, "transfer": 16}
    expected = read_patches(tmp_path / "a.mp4", encode_bt2020(*signal), 9, **options)
    colors = read_patches(tmp_path / "b.mp4", encode_ictcp(*signal), 14, **options)
    np.testing.assert_allclose(colors, expected, atol=8)


def test_unsupported_matrix_is_reported(tmp_path):
    frame = av.VideoFrame(16, 16, "yuv420p")
    frame.colorspace = 15
    with pytest.raises(InputError, match="code 15"):
        check_color_support(tmp_path, frame, stream=None)


@pytest.mark.parametrize(("tag", "matrix"), [("dvh1", 2), ("dvh1", 9), ("hvc1", 2)])
def test_dolby_vision_is_rejected_only_without_a_standard_matrix(tmp_path, tag, matrix):
    def set_matrix(stream):
        stream.codec_context.colorspace = matrix

    options = {"x265-params": "pools=none:frame-threads=1:log-level=none"}
    frame = av.VideoFrame.from_ndarray(np.zeros((96, 64), np.uint8), "yuv420p")
    frame.colorspace = matrix
    path = tmp_path / "a.mp4"
    write_frames(path, [frame], codec="libx265", options=options, prepare=set_matrix)
    path.write_bytes(path.read_bytes().replace(b"hev1", tag.encode()))
    if (tag, matrix) == ("dvh1", 2):
        with pytest.raises(InputError, match="Dolby Vision"):
            Video(path)
    else:
        assert len(Video(path)) == 1
