import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vidinterp as vi
from tests.helpers.annotation_tools import create_cvat_xml
from vidinterp.annotations.boxes import TRACK_COLUMNS
from vidinterp.annotations.labels import read_labels
from vidinterp.annotations.video_resolver import VideoResolver

BOX = (1, 2, 30, 40)


def create_manifest(root, *ids):
    table = pd.DataFrame({"video": ids, "path": [f"{root}/{video}" for video in ids]})
    return vi.read_manifest(table.assign(width=64, height=48, fps=25))


def create_tracks(*names):
    return pd.DataFrame(
        [(n, i, 0, "cat", *BOX) for i, n in enumerate(names)], columns=TRACK_COLUMNS
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("root", "video", "name", "is_match"),
    [
        ("/d", "train/run/7.mp4", "test/sit/7.mp4", False),
        ("/d", "train/run/7.mp4", "test/run/7.mp4", False),
        ("/d", "train/run/7.mp4", "sit/7.avi", False),
        ("/d", "train/run/7.mp4", "C:\\data\\test\\run\\7.mp4", False),
        ("/d", "train/run/7.mp4", "s3://bucket/train/sit/7.mp4", False),
        ("/d/train", "run/7.mp4", "test/run/7.mp4", False),
        ("/d/videos_train", "7.mp4", "/old/videos_test/7.mp4", False),
        ("/d/train/run", "7.mp4", "/old/holdout/sit/7.mp4", False),
        ("/d/run", "7.mp4", "sit/7.mp4", False),
        ("/d", "train/run/7.mp4", "7.avi", True),
        ("/d", "train/run/7.mp4", "Run/7", True),
        ("/d", "train/run/7.mp4", "./kinetics/train/run/7.mp4", True),
        ("/d", "train/run/7.mp4", "/home/other/copy/train/run/7.mp4", True),
        ("/d", "train/run/7.mp4", "/data/upload/12/0123abcd-7.mp4", True),
        ("/d", "train/run/7.mp4", "s3://bucket/7.mp4", True),
        ("/d/set", "videos/7.mp4", "clips/7.mp4", True),
        ("/d/new", "7.mp4", "/home/other/old/7.mp4", True),
        ("/d/train/JPEGImages", "ant", "train/Annotations/ant", True),
    ],
)
def test_find_ids_matches_unless_directories_conflict(root, video, name, is_match):
    assert VideoResolver(create_manifest(root, video)).find_ids(name) == [video] * is_match


@pytest.mark.slow
@given(
    st.sets(st.tuples(*[st.sampled_from("pqr")] * 2), min_size=2), st.sampled_from(["", "/old/"])
)
def test_find_ids_matches_full_name_to_one_video(directories, prefix):
    other, *ids = (f"{outer}/{inner}/clip.mp4" for outer, inner in sorted(directories))
    resolver = VideoResolver(create_manifest("/new", *ids))
    assert [resolver.find_ids(prefix + video) for video in ids] == [[video] for video in ids]
    assert resolver.find_ids(prefix + other) == []


def test_find_ids_rejects_different_file_on_disk(tmp_path):
    for camera, content in (("left", "1"), ("right", "22"), ("backup", "1")):
        (tmp_path / camera).mkdir()
        (tmp_path / camera / "7.mp4").write_text(content)
    resolver = VideoResolver(create_manifest(tmp_path / "left", "7.mp4"))
    assert resolver.find_ids(f"{tmp_path}/right/7.mp4") == []
    assert resolver.find_ids(f"{tmp_path}/backup/7.mp4") == ["7.mp4"]


@pytest.mark.parametrize("name", ["clip (1).mp4", "clip (1)", "/old/clip (1).mp4"])
def test_similar_name_matches_unless_sibling_file_has_it(tmp_path, name):
    (tmp_path / "clip_1.mp4").write_text("1")
    videos, tracks = create_manifest(tmp_path, "clip_1.mp4"), create_tracks("clip_1.mp4", name)
    assert read_labels(tracks, videos).table["frame"].tolist() == [0, 1]
    (tmp_path / "clip (1).mp4").write_text("2")
    assert read_labels(tracks, videos).table["frame"].tolist() == [0]
    with pytest.raises(vi.InputError, match=r"row \d: the manifest has no video '.*clip \(1\)"):
        vi.read_tracks(tracks, videos)


def test_name_of_directory_beside_video_file_matches(tmp_path):
    (tmp_path / "clip_1.mp4").touch()
    (tmp_path / "clip 1").mkdir()
    resolver = VideoResolver(create_manifest(tmp_path, "clip_1.mp4"))
    assert resolver.find_ids("clip 1") == ["clip_1.mp4"]


def test_name_of_transcoded_original_matches(tmp_path):
    for name in ("clip.avi", "clip.mp4"):
        (tmp_path / name).write_text(name)
    assert VideoResolver(create_manifest(tmp_path, "clip.mp4")).find_ids("clip.avi") == ["clip.mp4"]


def test_read_labels_treats_two_directories_as_two_videos():
    videos = create_manifest("/new/left", "7.mp4")
    tracks = create_tracks("/old/left/7.mp4", "/old/right/7.mp4")
    assert read_labels(tracks, videos).table["frame"].tolist() == [0]
    with pytest.raises(vi.InputError, match=r"row 1.*/old/right/7\.mp4"):
        vi.read_tracks(tracks, videos)


def test_read_labels_raises_when_every_name_conflicts():
    with pytest.raises(vi.InputError, match=r"sit/7\.mp4.*run/7\.mp4"):
        read_labels(create_tracks("sit/7.mp4"), create_manifest("/d", "run/7.mp4"))


@pytest.mark.parametrize(
    ("file_name", "task_name", "is_match"),
    [
        ("a.xml", "test/run/7.mp4", False),
        ("test/7.xml", "first", False),
        ("train/7.xml", "2024/05 batch", True),
    ],
)
def test_cvat_source_does_not_match_when_directories_conflict(
    tmp_path, file_name, task_name, is_match
):
    path = tmp_path / file_name
    path.parent.mkdir(exist_ok=True)
    meta = f"<task><name>{task_name}</name><source>7.mp4</source></task>"
    path.write_text(create_cvat_xml([("cat", [(0, BOX, 1, 0)])], meta))
    videos = create_manifest("/d", "train/run/7.mp4")
    if is_match:
        assert vi.read_tracks(path, videos)["video"].tolist() == ["train/run/7.mp4"]
    else:
        with pytest.raises(vi.InputError, match="other directories"):
            vi.read_tracks(path, videos)


@pytest.mark.parametrize("suffix", [".xml", ".json"])
def test_export_of_other_split_does_not_match(tmp_path, suffix):
    test_videos = create_manifest("/d", "test/7.mp4")
    path = vi.write_tracks(create_tracks("test/7.mp4"), tmp_path / f"a{suffix}", test_videos)
    if suffix == ".json":  # as after an upload
        (task,) = json.loads(path.read_text())
        task["data"]["video"] = "/data/upload/1/0123abcd-7.mp4"
        path.write_text(json.dumps([task]))
    with pytest.raises(vi.InputError, match=r"test/7\.mp4"):
        vi.read_tracks(path, create_manifest("/d", "train/7.mp4"))


@pytest.mark.parametrize("directory", ["", "test", "test/run/7"])
def test_masks_of_other_split_do_not_match(tmp_path, directory):
    (tmp_path / "test/run/7").mkdir(parents=True)
    (tmp_path / "test/run/7/00000.png").touch()
    with pytest.raises(vi.InputError, match="same directories"):
        vi.read_masks(tmp_path / directory, create_manifest("/d", "train/run/7.mp4", "train/8.mp4"))


def test_ucf_names_match_without_class_directories(tmp_path):
    tube = {"sf": 0, "ef": 1, "label": 0, "boxes": np.array([BOX])}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"Run/v_Run_g01_c02": {"annotations": [tube]}}))
    tracks = vi.read_tracks(tmp_path / "a.pkl", create_manifest("/d/ucf", "v_Run_g01_c02.avi"))
    assert tracks[["video", "label"]].to_numpy().tolist() == [["v_Run_g01_c02.avi", "Run"]]
