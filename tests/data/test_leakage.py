import shutil
from itertools import product

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from vidinterp.data import leakage
from vidinterp.data.manifest import read_manifest
from vidinterp.data.splits import select_split_rows, select_split_videos
from vidinterp.errors import InputError


def read_columns(**columns):
    return read_manifest(pd.DataFrame(columns))


def write_gif(path, level):
    """Write 10 frames at 5 fps."""
    first, *rest = (Image.new("L", (16, 16), level + 10 * index) for index in range(10))
    first.save(path, save_all=True, append_images=rest, duration=200)
    return path


def test_leakage_check_recognizes_abbreviated_training_split(tmp_path):
    path = write_gif(tmp_path / "a.gif", 0)
    videos = read_columns(video=["a", "b"], path=path, split=["tr", "te"])
    with pytest.raises(InputError, match=r"'b' of split 'te'.*'a' of split 'tr'"):
        select_split_videos(videos, None, "test")
    assert select_split_rows(videos, None, "test")["video"].tolist() == ["b"]


@pytest.mark.slow
@pytest.mark.parametrize("split", ["train", "holdout", "all"])
def test_leakage_check_rejects_copy_of_training_video(tmp_path, split):
    paths = [write_gif(tmp_path / f"{level}.gif", level) for level in (0, 1)]
    paths.append(shutil.copy(paths[1], tmp_path / "copy.gif"))
    videos = read_columns(video=[*"abc"], path=paths, split=["train", "train", "holdout"])
    with pytest.raises(InputError, match=r"'c' of split 'holdout'.*'b' of split 'train'"):
        select_split_videos(videos, split, "all")
    select_split_videos(videos.assign(split=["holdout", "train", "train"]), split, "all")


def test_leakage_check_compares_every_frame_of_directories(tmp_path):
    for name, index in product("ab", range(3)):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("L", (8, 8), index).save(tmp_path / name / f"{name}_{index}.bmp")
    videos = read_columns(path=[tmp_path / "a", tmp_path / "b"], split=["train", "test"])
    with pytest.raises(InputError, match="training video"):
        leakage.check_leakage(videos)
    Image.new("L", (8, 8), 99).save(tmp_path / "b/b_0.bmp")
    leakage.check_leakage(videos)


def test_leakage_check_skips_missing_and_unreadable_files(tmp_path):
    for name in ("a.mp4", "b.mp4"):
        (tmp_path / name).write_text("404 Not Found")
    paths = [tmp_path / f"{name}.mp4" for name in "abcd"]
    leakage.check_leakage(read_columns(path=paths, split=["train", "test"] * 2))


def test_leakage_check_reads_no_file_of_unique_size(tmp_path, monkeypatch):
    for size in (1, 2):
        (tmp_path / f"{size}.mp4").write_bytes(b"x" * size)
    monkeypatch.setattr(leakage, "_hash_sample", pytest.fail)
    leakage.check_leakage(read_columns(path=sorted(tmp_path.iterdir()), split=["train", "test"]))


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(1, 3), st.booleans()), min_size=2))
@settings(max_examples=25, derandomize=True, deadline=None)
def test_leakage_check_rejects_exactly_overlapping_segments(tmp_path_factory, segments):
    path = write_gif(tmp_path_factory.getbasetemp() / "segments.gif", 0)
    frames = {True: set(), False: set()}
    rows = []
    for index, (first, length, is_training) in enumerate(segments):
        frames[is_training] |= set(range(first, first + length))
        rows.append((index, path, first / 5, (first + length) / 5, ["test", "train"][is_training]))
    videos = read_manifest(pd.DataFrame(rows, columns=["video", "path", "start", "end", "split"]))
    if frames[True] & frames[False]:
        with pytest.raises(InputError, match="overlaps"):
            leakage.check_leakage(videos)
    else:
        leakage.check_leakage(videos)
