import json
import pickle
import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat
from typer.testing import CliRunner

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.apps.cli.main import app
from vidinterp.data.class_lists import read_class_list
from vidinterp.datasets.build import build_manifest
from vidinterp.finterp.hierarchy import read_hierarchy
from vidinterp.labeling.interpolation.linear import interpolate_boxes
from vidinterp.video.reader import open_video

BOX = ["x1", "y1", "x2", "y2"]
KINETICS = "label,youtube_id,time_start,time_end,split\n"
CLIP = "-aaaaaaaaaa_000007_000017"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "set").mkdir()
    return tmp_path / "set"


@pytest.fixture
def manifest_path(tmp_path):
    return tmp_path / "lists" / "x.csv"


def write_file(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def write_video(file, frame_count, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    write_numbered_video(file, frame_count, size=(32, 32), **options)


def write_frames(directory, numbers):
    directory.mkdir(parents=True)
    for number in numbers:
        Image.new("RGB", (32, 32), (number, 0, 0)).save(directory / f"{number:05d}.jpg")


def write_masks(directory, by_number):
    directory.mkdir(parents=True)
    for number, boxes in by_number.items():
        pixels = np.zeros((32, 32), np.uint8)
        for value, (x1, y1, x2, y2) in boxes.items():
            pixels[y1:y2, x1:x2] = value
        image = Image.fromarray(pixels)
        image.putpalette([level for level in range(256) for _ in range(3)])
        image.save(directory / f"{number:05d}.png")


def build_and_read(dataset, root, manifest_path, **options):
    counts = build_manifest(dataset, root, manifest_path, **options).set_index("split")
    return vi.read_manifest(manifest_path), {split: tuple(row) for split, row in counts.iterrows()}


def get_sidecar_path(manifest_path, name):
    return manifest_path.with_name(f"x-{name}")


@pytest.mark.slow
def test_kinetics_finds_real_clips_in_class_directories(data, manifest_path, capsys):
    videos, counts = build_and_read(
        "kinetics400", data / "kinetics", manifest_path, index=data / "index"
    )
    assert counts == {"val": (19_906, 100, 19_806)}
    assert "19,806 of 19,906" in capsys.readouterr().err
    expected = vi.read_manifest(data / "kinetics/manifest.csv")
    assert dict(videos[["path", "label"]].values) == dict(expected[["path", "label"]].values)
    assert len(vi.read_manifest(get_sidecar_path(manifest_path, "missing.csv"))) == 19_806


@pytest.mark.slow
@pytest.mark.parametrize(("subset", "classes", "groups"), [(1, 23, 8), (2, 25, 9), (3, 14, 0)])
def test_kinetics_subset_writes_classes_and_hierarchy(data, manifest_path, subset, classes, groups):
    directory = data / "index/kinetics400"
    videos, _ = build_and_read("Kinetics-400", directory, manifest_path, subset=subset)
    names = read_class_list(get_sidecar_path(manifest_path, "classes.txt")).names
    assert len(names) == classes
    assert len(videos) == pd.read_csv(directory / "kinetics-400_val.csv")["label"].isin(names).sum()
    assert set(videos["label"]) == set(names)
    hierarchy = get_sidecar_path(manifest_path, "hierarchy.csv")
    assert (read_hierarchy(hierarchy, names)["group"].nunique() if groups else 0) == groups
    assert hierarchy.exists() == bool(groups)


def test_kinetics_reads_download_layout(root, manifest_path):
    write_file(
        root / "annotations/train.csv", f'{KINETICS}"arranging flowers",-aaaaaaaaaa,7,17,train\n'
    )
    write_file(root / "annotations/val.csv", f"{KINETICS}yoga,b,0,10,val\nyoga,c,0,10,val\n")
    write_file(root / "annotations/test.csv", "youtube_id,time_start,time_end,split\nd,1,11,test\n")
    write_file(root / "train.csv", "train/a.mp4 3\n")
    write_file(root / f"train/{CLIP}.mp4", "damaged")
    repaired = write_file(root / f"replacement/replacement_for_corrupted_k400/{CLIP}.mp4", "ok")
    original = write_file(root / "val/arranging_flowers/b_000000_000010.mp4.mkv")
    (root / "val/b_000000_000010.mp4").symlink_to(original)
    (root / "b_000000_000010.mp4").symlink_to("nowhere")
    write_file(root / "test/d_000001_000011.mp4")
    videos, counts = build_and_read("kinetics400", root, manifest_path)
    assert counts == {"train": (1, 1, 0), "val": (2, 1, 1), "test": (1, 1, 0)}
    assert videos.iloc[0].tolist() == [CLIP, str(repaired), "arranging flowers", "train"]
    assert videos["path"][1] == str(original)
    assert videos["label"].isna().tolist() == [False, False, True]


def test_build_manifest_rejects_two_versions_of_video(root, manifest_path):
    write_file(root / "val.csv", f"{KINETICS}yoga,-aaaaaaaaaa,7,17,val\n")
    write_file(root / f"full/{CLIP}.mp4", "large")
    small = write_file(root / f"256/{CLIP}.mp4", "s")
    with pytest.raises(vi.InputError, match="two versions"):
        build_manifest("kinetics400", root, manifest_path)
    assert build_and_read("kinetics400", root / "256", manifest_path, index=root)[0]["path"][
        0
    ] == str(small)


def test_diving48_reads_official_index(data, root, manifest_path, capsys):
    clip = write_file(root / "rgb/8qRmKunCjtY_00016.mp4")
    write_frames(root / "flow/CVAfPfVFulQ_00038", range(2))
    videos, counts = build_and_read("diving48", root, manifest_path, index=data / "index")
    assert counts == {"test": (1970, 1, 1969)}
    assert "Diving48_V2_train.json" in capsys.readouterr().err
    assert videos.iloc[0].tolist()[1:] == [str(clip), "Back 15som 05Twis FREE", "test"]
    classes = read_class_list(get_sidecar_path(manifest_path, "classes.txt")).names
    assert classes == read_class_list(data / "index/diving48/Diving48_vocab.json").names
    for name, n, first in (("takeoff", 4, "Back"), ("somersaults", 8, "15som")):
        groups = read_hierarchy(get_sidecar_path(manifest_path, f"{name}.csv"), classes)["group"]
        assert (len(groups), groups.nunique(), groups[0]) == (48, n, first)


@pytest.mark.parametrize("clips", [[{"vid_name": "a", "label": -1}], [{"label": 0}], {"a": 1}, 3])
def test_diving48_rejects_unofficial_json(root, manifest_path, clips):
    write_file(root / "Diving48_vocab.json", '[["Back", "15som", "05Twis", "FREE"]]')
    write_file(root / "Diving48_V2_test.json", json.dumps(clips))
    with pytest.raises(vi.InputError, match=r"Diving48_V2_test\.json is not the official"):
        build_manifest("diving48", root, manifest_path)


@pytest.mark.slow
@pytest.mark.parametrize("fold", [1, 2])
def test_uav_human_follows_the_published_subjects_and_actions(data, root, manifest_path, fold):
    for subject, directory in product(range(119), ("RGBVideos/all_rgb", "FisheyeVideos")):
        name = f"P{subject:03d}S01G10B00H10UC102000LC092000A{subject + 36:03d}R0_09131758.avi"
        write_file(root / directory / name, directory)
    videos, _ = build_and_read("uav-human", root, manifest_path, fold=fold)
    train = json.loads((data / "index/uav_human/cross_subject_train_ids.json").read_text())
    assert videos.index[videos["split"] == "train"].tolist() == train[f"v{fold}"]
    actions = pd.read_csv(data / "index/uav_human/actions.csv")["name"].tolist()
    assert videos["label"].tolist() == actions[36:]
    assert read_class_list(get_sidecar_path(manifest_path, "classes.txt")).names == actions
    assert videos["path"].str.contains("all_rgb").all()


def test_ucf101_lists_all_videos_when_none_exists(data, manifest_path, capsys):
    videos, counts = build_and_read("ucf101", data / "index/ucf101", manifest_path)
    assert counts == {"train": (9537, 0, 9537), "test": (3783, 0, 3783)}
    assert "13,320 of 13,320" in capsys.readouterr().err
    official = read_class_list(data / "index/ucf101/classInd.txt").names
    assert read_class_list(get_sidecar_path(manifest_path, "classes.txt")).names == official
    numbers = (data / "index/ucf101/trainlist01.txt").read_text().split()[1::2]
    assert videos["label"][:9537].tolist() == [official[int(n) - 1] for n in numbers]
    assert videos["path"][0].endswith("UCF-101/ApplyEyeMakeup/v_ApplyEyeMakeup_g08_c01.avi")


@pytest.mark.slow
def test_ucf101_24_writes_dense_tracks(data, manifest_path):
    videos, counts = build_and_read("ucf101-24", data / "ucf101_24", manifest_path)
    assert counts == {"test": (910, 4, 906), "train": (2284, 0, 2284)}
    assert len(read_class_list(get_sidecar_path(manifest_path, "classes.txt")).names) == 24
    tracks = vi.read_tracks(get_sidecar_path(manifest_path, "tracks.csv"), videos)
    for row in videos.to_dict("records"):
        video_tracks = tracks[tracks["video"] == row["video"]]
        assert video_tracks["frame"].unique().tolist() == list(range(len(open_video(row))))
        assert set(video_tracks["label"].dropna()) == {row["label"]}


def test_ucf101_24_limits_boxes_to_tubes_and_video(root, manifest_path, capsys):
    def create_tube(first, end):
        boxes = np.tile(np.uint8([200, 2, 100, 4]), (end - first, 1))
        return {"sf": first, "ef": end, "boxes": boxes, "label": 0}

    name = "Biking/v_Biking_g01_c01"
    write_file(root / "splitfiles/testlist02.txt", f"{name}\r\n")
    annotations = {name: {"annotations": [create_tube(1, 3), create_tube(5, 7)]}}
    (root / "splitfiles/pyannot.pkl").write_bytes(pickle.dumps(annotations))
    for kind in ("rgb-images", "brox-images"):
        write_frames(root / kind / name, range(1, 7))
    videos, _ = build_and_read("ucf101-24", root, manifest_path, fold=2)
    assert videos["path"][0] == str(root / "rgb-images" / name)
    # Without the manifest: these boxes overflow uint8, so they are outside the tiny frames.
    filled = interpolate_boxes(vi.read_tracks(get_sidecar_path(manifest_path, "tracks.csv")), 6)
    assert sorted(filled["frame"]) == [1, 2, 5]
    assert filled[BOX].iloc[0].tolist() == [200, 2, 300, 6]
    assert "1 row past the end" in capsys.readouterr().err


@pytest.mark.parametrize("fold", [1, 2, 3])
def test_jhmdb_reads_official_splits(data, manifest_path, fold, capsys):
    videos, counts = build_and_read("J-HMDB", data / "index/jhmdb", manifest_path, fold=fold)
    assert counts == {"train": (30, 0, 30), "test": (12, 0, 12)}
    assert videos["video"][0].startswith("golf/Ernie_Els" if fold == 2 else "golf/Golf_Swing_@6")
    assert "puppet_mask.mat" in capsys.readouterr().err


@pytest.fixture
def jhmdb(root):
    """Each clip has 6 frames and 4 masks. The actor moves right by a pixel a frame."""
    for n, (label, fold) in enumerate(product(("golf", "wave"), (1, 2))):
        write_file(
            root / f"splits/{label}_test_split1.txt", f"{label}[1].avi 1\n{label}[2].avi 2\n"
        )
        write_file(root / f"sub_splits/{label}_test_split_1.txt", f"{label}[1].avi 2\n")
        name = f"{label}/{label}[{fold}]"
        write_video(root / f"ReCompress_Videos/{name}.mp4", 6, rate=20 + n)
        write_frames(root / f"Rename_Images/{name}", range(1, 7))
        mask = np.zeros((32, 32, 4), np.uint8)
        for frame in range(4):
            mask[3:20, 5 + frame : 11 + frame, frame] = 1
        savemat(write_file(root / f"puppet_mask/{name}/puppet_mask.mat"), {"part_mask": mask})
    write_file(root / "ReCompress_Videos/golf/.AppleDouble/golf[1].avi", "junk")
    return root


@pytest.mark.slow
def test_jhmdb_files_end_at_last_mask(jhmdb, manifest_path):
    videos, _ = build_and_read("jhmdb", jhmdb, manifest_path)
    assert videos["split"].tolist() == ["train", "test"] * 2
    assert [len(open_video(row)) for row in videos.to_dict("records")] == [4] * 4
    tracks = vi.read_tracks(get_sidecar_path(manifest_path, "tracks.csv"), videos)
    assert tracks[BOX].values.tolist() == [[5 + t, 3, 11 + t, 20] for t in range(4)] * 4
    assert tracks["label"].tolist() == ["golf"] * 8 + ["wave"] * 8


@pytest.mark.slow
def test_jhmdb_frame_directories_end_at_last_mask(jhmdb):
    shutil.rmtree(jhmdb / "ReCompress_Videos")
    for overwrite in (False, True):
        build_manifest("jhmdb", jhmdb, jhmdb / "x.csv", overwrite=overwrite)
    moved = jhmdb.rename(jhmdb.with_name("moved"))
    videos = vi.read_manifest(moved / "x.csv")
    assert [len(open_video(row)) for row in videos.to_dict("records")] == [4] * 4
    expected = vi.Video(moved / "Rename_Images/golf/golf[1]")
    np.testing.assert_array_equal(
        open_video(videos.iloc[0]).frames(range(4)), expected.frames(range(4))
    )
    assert len(expected) == 6
    assert vi.read_tracks(moved / "x-tracks.csv", videos)["x1"].tolist() == [5, 6, 7, 8] * 4


def test_jhmdb_omits_video_without_masks(jhmdb, manifest_path, capsys):
    file = write_file(jhmdb / "puppet_mask/wave/wave[2]/puppet_mask.mat", "truncated")
    with pytest.raises(vi.InputError, match=r"wave\[2\]/puppet_mask.mat"):
        build_manifest("jhmdb", jhmdb, manifest_path)
    file.unlink()
    assert "wave/wave[2]" not in set(build_and_read("jhmdb", jhmdb, manifest_path)[0]["video"])
    assert "1 video omitted" in capsys.readouterr().err


@pytest.mark.slow
def test_davis_2016_boxes_enclose_masks(data, root, manifest_path):
    for split, names in {"train": ["bear"], "val": ["car-shadow", "kite-surf"]}.items():
        line = "/JPEGImages/480p/{0}/0000{1}.jpg /Annotations/480p/{0}/0000{1}.png \n"
        text = "".join(line.format(name, n) for name in names for n in (0, 1))
        write_file(root / f"ImageSets/480p/{split}.txt", text)
    videos, counts = build_and_read("davis", data / "davis", manifest_path, index=root)
    assert counts == {"train": (1, 0, 1), "val": (2, 2, 0)}
    tracks = vi.read_tracks(get_sidecar_path(manifest_path, "tracks.csv"), videos)
    assert tracks.groupby("video").size().to_dict() == {"car-shadow": 40, "kite-surf": 50}
    y, x = np.nonzero(Image.open(data / "davis/Annotations/480p/kite-surf/00049.png"))
    assert tracks[BOX].iloc[-1].tolist() == [x.min(), y.min(), x.max() + 1, y.max() + 1]


@pytest.mark.slow
def test_davis_2017_skips_void_pixels_and_test_masks(root, manifest_path):
    for name, split in (("cows", "2017/train"), ("girl", "2017/test-dev"), ("bear", "2016/train")):
        write_file(root / f"DAVIS/ImageSets/{split}.txt", f"{name}\n")
        for size in ("480p", "Full-Resolution"):
            write_frames(root / f"DAVIS/JPEGImages/{size}/{name}", range(2))
    objects = {1: (1, 2, 5, 9), 2: (10, 10, 32, 20), 255: (0, 30, 32, 32)}
    write_masks(root / "DAVIS/Annotations/480p/cows", {0: objects, 1: {}})
    write_masks(root / "DAVIS/Annotations/480p/girl", {0: objects})
    videos, _ = build_and_read("davis", root, manifest_path)
    assert dict(videos[["video", "split"]].values) == {"cows": "train", "girl": "test"}
    tracks = vi.read_tracks(get_sidecar_path(manifest_path, "tracks.csv"), videos).fillna(
        {"x1": -1}
    )
    assert tracks[["frame", "x1"]].values.tolist() == [[0, 1], [0, 10], [1, -1]]
    assert set(tracks["video"]) == {"cows"}


def test_davis_has_no_splits_without_lists(root, manifest_path, capsys):
    for name in ("bear", "cows"):
        write_frames(root / f"JPEGImages/480p/{name}", range(2))
    write_masks(root / "Annotations/480p/cows", {0: {1: (1, 2, 5, 9)}, 1: {}})
    videos, counts = build_and_read("davis", root, manifest_path)
    assert (list(videos["video"]), "split" in videos, list(counts)) == (["cows"], False, ["all"])
    assert "ImageSets/2017/train.txt" in capsys.readouterr().err


def test_youtube_vos_reads_official_meta(data, manifest_path):
    assert build_and_read("youtube-vos", data / "index/youtube_vos", manifest_path)[1] == {
        "val": (200, 0, 200)
    }


def test_youtube_vos_indexes_frames_by_position(root, manifest_path):
    meta = {"videos": {"0012e45678": {"objects": {"1": {"category": "owl"}}}}}
    write_file(root / "train/meta.json", json.dumps(meta))
    write_frames(root / "train/JPEGImages/0012e45678", [10, 15, 20])
    write_frames(root / "train_all_frames/JPEGImages/0012e45678", range(21))
    write_masks(root / "train/Annotations/0012e45678", {10: {}, 15: {}, 20: {1: (1, 2, 5, 9)}})
    videos, _ = build_and_read("youtube-vos", root, manifest_path)
    boxes = vi.read_tracks(get_sidecar_path(manifest_path, "tracks.csv"), videos).dropna(
        subset="x1"
    )
    assert boxes.values.tolist() == [["0012e45678", 2, "1", "owl", 1, 2, 5, 9]]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("kinetics400", "annotations/val.csv"),
        ("diving48", "Diving48_V2_test.json"),
        ("uav-human", "P070S01"),
        ("ucf101", "ucfTrainTestlist/trainlist01.txt"),
        ("ucf101-24", "testlist01.txt"),
        ("jhmdb", "_test_split1.txt"),
        ("davis", "ImageSets/2017/train.txt"),
        ("youtube-vos", "train/meta.json"),
    ],
)
def test_build_manifest_reports_missing_index(root, manifest_path, dataset, expected):
    with pytest.raises(vi.InputError, match=expected) as error:
        build_manifest(dataset, root, manifest_path)
    assert str(root) in str(error.value)
    assert not manifest_path.parent.exists()


@pytest.fixture
def ucf(root):
    write_file(root / "lists/trainlist01.txt", "Biking/v_Biking_g08_c01.avi 11\r\n")
    write_file(root / "lists/testlist01.txt", "Biking/v_Biking_g01_c01.avi\r\n")
    write_file(root / "UCF-101/Biking/v_Biking_g08_c01.avi")
    return root


@pytest.mark.parametrize(
    ("options", "file", "text", "message"),
    [
        ({"fold": 4}, "a", "", "--fold.*1, 2, 3, got 4"),
        ({"subset": 1}, "a", "", "is for kinetics400"),
        ({"index": "no such directory"}, "a", "", "Cannot list"),
        ({}, "lists/testlist01.txt", "\n<html>", r"testlist01.txt, row 2"),
        ({}, "detection/testlist01.txt", "Biking/v_Biking_g02_c01.avi", "differ.*--index"),
    ],
)
def test_build_manifest_rejects_invalid_input(ucf, manifest_path, options, file, text, message):
    write_file(ucf / file, text)
    with pytest.raises(vi.InputError, match=message):
        build_manifest("ucf101", ucf, manifest_path, **options)


def test_build_manifest_omits_video_in_two_splits(ucf, manifest_path, capsys):
    write_file(
        ucf / "lists/testlist01.txt", "Biking/v_Biking_g08_c01.avi\nBiking/v_Biking_g01_c01.avi"
    )
    assert list(build_and_read("ucf101", ucf, manifest_path)[0]["video"]) == [
        "Biking/v_Biking_g01_c01"
    ]
    assert "two splits" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["x.csv", "x-classes.txt", "x-missing.csv"])
def test_build_manifest_requires_overwrite_to_replace_file(ucf, manifest_path, name):
    user_file = write_file(manifest_path.with_name(name), "user content")
    with pytest.raises(vi.InputError, match=f"{name} exists"):
        build_manifest("ucf101", ucf, manifest_path)
    assert [file.read_text() for file in manifest_path.parent.iterdir()] == ["user content"]
    build_manifest("ucf101", ucf, manifest_path, overwrite=True)
    assert user_file.read_text() != "user content"


def test_overwrite_removes_missing_list_when_download_is_complete(ucf, manifest_path):
    build_manifest("ucf101", ucf, manifest_path)
    write_file(ucf / "UCF-101/Biking/v_Biking_g01_c01.avi")
    assert len(build_and_read("ucf101", ucf, manifest_path, overwrite=True)[0]) == 2
    assert not get_sidecar_path(manifest_path, "missing.csv").exists()


def test_overwrite_keeps_sidecars_edited_by_user(root, manifest_path, capsys):
    write_file(root / "val.csv", f"{KINETICS}catching fish,a,0,10,val\n")
    build_manifest("kinetics400", root, manifest_path, subset=1)
    write_file(get_sidecar_path(manifest_path, "hierarchy.csv"), "label,group\nyoga,custom\n")
    write_file(get_sidecar_path(manifest_path, "tracks.csv"), "user content")
    build_manifest("kinetics400", root, manifest_path, overwrite=True)
    assert {file.name for file in manifest_path.parent.iterdir()} == {
        "x.csv",
        "x-hierarchy.csv",
        "x-tracks.csv",
    }
    assert capsys.readouterr().err.count("Kept") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("directory", "start"), [("set", "UCF-101/"), (".", "set/"), ("a", "../set/"), ("a/b/c", "/")]
)
def test_paths_are_relative_when_manifest_is_near_root(ucf, directory, start):
    manifest_path = ucf.parent / directory / "x.csv"
    videos, _ = build_and_read("ucf101", ucf, manifest_path)
    assert pd.read_csv(manifest_path)["path"][0].startswith(start)
    assert videos["path"][0] == str(ucf / "UCF-101/Biking/v_Biking_g08_c01.avi")


def test_manifest_command_prints_split_counts(jhmdb, manifest_path):
    result = CliRunner().invoke(app, ["manifest", "jhmdb", str(jhmdb), "--out", str(manifest_path)])
    assert result.stdout.split()[4:] == ["train", "2", "2", "0", "test", "2", "2", "0"]
