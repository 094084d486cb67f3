"""Directories of images."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.helpers.numbered_videos import create_numbered_frame, read_frame_number
from vidinterp.errors import InputError
from vidinterp.video import container, image_sequence, reader
from vidinterp.video.reader import Video


def save_frames(directory, names):
    for number, name in enumerate(names):
        Image.fromarray(create_numbered_frame(number)).save(directory / name)


def read_frame_numbers(directory):
    return [read_frame_number(frame) for _, frame in Video(directory).stream()]


@pytest.mark.parametrize(
    "names",
    [
        ["8.jpg", "9.jpg", "10.JPG", "11.png"],
        ["cam2_frame (9).jpeg", "cam2_frame (10).jpeg", "cam2_frame (100).jpeg"],
        ["f_9_jpg.rf.a3f.jpg", "f_10_jpg.rf.77c0.jpg", "f_11_jpg.rf.b2b2.jpg"],
        ["a.bmp", "B.tiff", "c.webp"],
    ],
)
def test_frames_are_in_numerical_order(tmp_path, names):
    save_frames(tmp_path, names)
    assert read_frame_numbers(tmp_path) == list(range(len(names)))


def test_extra_files_are_ignored(tmp_path):
    save_frames(tmp_path, ["1.jpg", "2.jpg", "3.jpg", "cover.jpg", "2 copy.jpg", "preview_640.png"])
    for name in ("._1.jpg", "._2.jpg", "._3.jpg", ".DS_Store", "Thumbs.db", "4.txt"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    assert read_frame_numbers(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize(
    "names",
    [
        [f"{prefix}_{i}.jpg" for prefix in ("img", "flow_x") for i in range(3)],
        [f"{i}.{suffix}" for suffix in ("jpg", "png") for i in range(3)],
    ],
)
def test_two_sequences_in_one_directory_are_rejected(tmp_path, names):
    save_frames(tmp_path, names)
    with pytest.raises(InputError, match="more than one sequence"):
        Video(tmp_path)


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate 90 degrees clockwise for display
    Image.fromarray(np.rot90(create_numbered_frame(7))).save(tmp_path / "1.jpg", exif=exif)
    assert (Video(tmp_path).width, read_frame_numbers(tmp_path)) == (160, [7])


def test_every_depth_and_mode_gives_the_same_8_bit_rgb(tmp_path):
    gray = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (8, 1))
    images = [Image.fromarray(gray).convert(mode) for mode in ("RGB", "L", "LA", "RGBA", "P")]
    images += [Image.fromarray(gray.astype(np.uint16) * 257)]
    for i, image in enumerate(images):
        image.save(tmp_path / f"{i}.png")
    assert (Video(tmp_path).frames(range(6)) == gray[..., None]).all()


def test_frames_are_resized_to_first_frame(tmp_path):
    save_frames(tmp_path, ["0.png"])
    Image.fromarray(create_numbered_frame(1, (320, 192))).save(tmp_path / "1.png")
    assert Video(tmp_path).frames([1]).shape == (1, 96, 160, 3)
    assert read_frame_numbers(tmp_path) == [0, 1]


def test_unreadable_image_is_reported(tmp_path):
    save_frames(tmp_path, ["0.jpg", "1.jpg"])
    (tmp_path / "1.jpg").write_bytes((tmp_path / "1.jpg").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"1\.jpg: cannot be read"):
        read_frame_numbers(tmp_path)


def test_video_rejects_unsupported_directory(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="holds no frames"):
        Video(tmp_path)
    Image.new("F", (8, 8)).save(tmp_path / "0.tif")
    with pytest.raises(InputError, match="32-bit"):
        Video(tmp_path)
    with pytest.raises(InputError, match="no frame rate"):
        Video(tmp_path, 1, 2)
    monkeypatch.setattr(reader, "decode_in_subprocess", lambda path, read, files: read(files))
    monkeypatch.setattr(container, "MAX_PIXELS", 63)
    with pytest.raises(InputError, match="8×8 are over the limit"):
        Video(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "file_numbers", "gap"),
    [
        ("{:05}.png", [0, 1, 2, 4], (2, 4)),
        ("cam2_{}_640x480.png", [8, 9, 10, 11, 14, 15], (11, 14)),
        ("{}.png", [0, 5, 10, 20, 25], (10, 20)),
        ("{}.png", [0, 33, 67, 100, 167, 200], (100, 167)),
        ("{}.png", [1, 2, 3, 5, 6, 7, 9, 10, 11, 13, 14], (3, 5)),
        ("{}.png", [120057, 120058, 120059, 120100, 120102], (120100, 120102)),
    ],
)
def test_missing_frames_are_rejected(tmp_path, pattern, file_numbers, gap):
    save_frames(tmp_path, map(pattern.format, file_numbers))
    with pytest.raises(InputError, match=" and ".join(map(pattern.format, gap))):
        Video(tmp_path)


@pytest.mark.parametrize(
    "file_numbers",
    [
        [100, 105, 110, 115],
        [0, 33, 67, 100, 133],
        [3, 40, 52, 130, 131],
        [index * 30 // 25 for index in range(63)],
        [125957, 125958, 125959, 130000, 130001],
    ],
    ids=["stride", "milliseconds", "irregular", "resampled", "time of day"],
)
def test_numbering_without_missing_frames_is_accepted(tmp_path, file_numbers):
    save_frames(tmp_path, map("{}.png".format, file_numbers))
    assert len(Video(tmp_path)) == len(file_numbers)


@given(st.lists(st.text("0019aBz_-+. ()e", min_size=1, max_size=6), max_size=30))
def test_frame_order_matches_the_order_of_stored_digests(stems):
    def get_reference_key(file):
        parts = re.split("([0-9]+)", file.stem.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    files = [Path(f"{stem}.jpg") for stem in stems]
    actual = sorted(files, key=image_sequence._get_frame_sort_key)
    assert actual == sorted(files, key=get_reference_key)
