from itertools import product

import pandas as pd
import pytest

from vidinterp.data.manifest import read_manifest
from vidinterp.data.splits import select_split_videos
from vidinterp.errors import InputError


def read_tree(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return read_manifest(root)


def read_columns(**columns):
    return read_manifest(pd.DataFrame(columns))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "held_out", "expected"),
    [
        ("videos_train", "videos_val", "val"),
        ("train_256", "val_256", "val"),
        ("train", "eval", "eval"),
        ("tr", "te", "te"),
        ("Training Set", "hold-out", "holdout"),
        ("trainset", "TestSet", "test"),
        ("sports-train", "sports-test", "test"),
        ("train_augmented", "test", "test"),
        ("train_aug", "val_clean", "val"),
        ("train", "tests", "tests"),
        ("train_val", "test_unseen", "test"),
    ],
)
def test_split_directories_are_not_labels(tmp_path, training, held_out, expected):
    paths = [f"{a}/{b}/1.mp4" for a, b in product([training, held_out], ["bus", "train"])]
    listed = read_columns(path=[f"/data/test/{path}" for path in paths])
    walked = read_tree(tmp_path, paths).set_index("video").loc[paths].reset_index()
    assert walked["label"].tolist() == ["bus", "train"] * 2
    for videos in (listed, walked):
        assert videos["split"].tolist()[2:] == [expected] * 2
        assert (
            select_split_videos(videos, None, "train")["path"].tolist()
            == videos["path"].tolist()[:2]
        )


@pytest.mark.parametrize(
    "names",
    [
        ["bus", "train"],
        ["blood_test", "driving_test"],
        ["driving_test", "train"],
        ["dog_training", "driving_test"],
        ["contest", "trainer"],
        ["en", "te", "tr"],
        ["baking", "diving", "rowing", "testing", "training"],
    ],
)
def test_class_directories_are_not_splits(tmp_path, names):
    videos = read_tree(tmp_path, [f"{name}/1.mp4" for name in names])
    assert videos["label"].tolist() == names
    assert "split" not in videos


def test_other_directory_beside_splits_is_a_split(tmp_path):
    videos = read_tree(tmp_path, ["extra/a/1.mp4", "test/a/1.mp4", "train/b/1.mp4"])
    assert videos["split"].tolist() == ["extra", "test", "train"]
    assert videos["label"].tolist() == ["a", "a", "b"]


@pytest.mark.parametrize(
    "paths",
    [
        ["/a/train/polo/1.mp4", "/mnt/b/c/test/polo/1.mp4"],
        ["polo/train/1.mp4", "golf/test/1.mp4"],
        ["video_train_001.mp4", "video_test_001.mp4"],
    ],
)
def test_splits_come_from_listed_paths(paths):
    assert read_columns(path=paths)["split"].tolist() == ["train", "test"]


def test_directories_that_repeat_the_labels_are_not_splits():
    labels = ["dog_training", "dog_test"]
    assert "split" not in read_columns(path=[f"{label}/1.mp4" for label in labels], label=labels)


def test_one_shared_directory_is_not_a_split():
    assert "split" not in read_columns(path=["/test/polo/1.mp4", "/test/golf/1.mp4"])


@pytest.mark.parametrize("header", ["subset", "Set", "partition", "phase", "usage"])
def test_splits_come_from_columns(header):
    videos = read_columns(path=["a.mp4", "b.mp4"], **{header: ["Training", "testing"]})
    assert select_split_videos(videos, None, "train")["video"].tolist() == ["a.mp4"]
    assert select_split_videos(videos, None, "test")["video"].tolist() == ["b.mp4"]
    assert videos[header].tolist() == ["Training", "testing"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"is_train": [0, 1]}, ["test", "train"]),
        ({"Train": ["no", "yes"]}, ["test", "train"]),
        ({"is_valid": [False, True]}, ["train", "val"]),
        ({"holdout": [1, 0]}, ["test", "train"]),
        ({"subset": ["Train", "unseen"]}, ["train", "unseen"]),
    ],
)
def test_splits_come_from_flags_and_custom_names(columns, expected):
    assert read_columns(path=["a", "b"], **columns)["split"].tolist() == expected


@pytest.mark.parametrize(
    "columns",
    [
        {"set": [1, 2]},
        {"language": ["tr", "en"]},
        {"phase": ["warm-up", "training"]},
        {"vehicle": ["train", "train"]},
        {"is_valid": [True, True]},
        {"test": ["gait", "balance"]},
        {"label": ["train", "bus"], "train": [1, 0]},
    ],
)
def test_columns_of_other_values_are_not_splits(columns):
    assert "split" not in read_columns(path=["a.mp4", "b.mp4"], **columns)


def test_split_directories_override_an_ambiguous_flag():
    videos = read_columns(path=["train/a.mp4", "test/b.mp4"], is_valid=[True, False])
    assert videos["split"].tolist() == ["train", "test"]


@pytest.mark.parametrize("header", ["split", "subset", "fold"])
def test_abbreviations_name_splits(header):
    videos = read_columns(path=["a", "b", "c"], **{header: ["TR", "va", "te"]})
    for role, expected in {"train": "a", "val": "b", "test": "c"}.items():
        assert select_split_videos(videos, None, role)["video"].tolist() == [expected]


def test_split_column_overrides_paths():
    videos = read_columns(path=["train/a.mp4", "test/b.mp4"], split=["val", "train"])
    assert videos["split"].tolist() == ["val", "train"]


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "/former/location/"], ids=["relative", "moved"])
def test_directory_is_read_through_its_manifest(tmp_path, prefix):
    for name in ("a.mp4", "b.mp4", "unlisted.mp4"):
        (tmp_path / name).touch()
    (tmp_path / "manifest.csv").write_text(
        f"path,label,split,start,end\n{prefix}a.mp4,run,train,1,2\n{prefix}b.mp4,sit,test,0,3\n"
    )
    videos = read_manifest(tmp_path)
    assert videos[["path", "label", "split", "end"]].to_numpy().tolist() == [
        [str(tmp_path / "a.mp4"), "run", "train", 2],
        [str(tmp_path / "b.mp4"), "sit", "test", 3],
    ]
    assert videos["video"].equals(read_manifest(tmp_path / "manifest.csv")["video"])


def test_directory_is_listed_if_its_manifest_has_only_checksums(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/a.mp4").touch()
    (tmp_path / "manifest.csv").write_text("file,md5\nrun/a.mp4,9f\n")
    assert read_manifest(tmp_path)["label"].tolist() == ["run"]
    (tmp_path / "manifest.csv").write_text("path,start,end\nrun/a.mp4,2,1\n")
    with pytest.raises(InputError, match=r"end is 1.*rename .*manifest.csv"):
        read_manifest(tmp_path)


def test_numbered_partitions_are_not_classes(tmp_path):
    videos = read_tree(tmp_path / "a", ["fold1/train/run/1.mp4", "fold2/test/sit/2.mp4"])
    assert videos[["label", "split"]].to_numpy().tolist() == [["run", "train"], ["sit", "test"]]
    videos = read_tree(tmp_path / "b", ["train/part_0/1.mp4", "train/part_1/2.mp4"])
    assert videos["label"].isna().all()


def test_train_beside_an_unknown_split_is_rejected(tmp_path):
    paths = [f"{top}/{label}/1.mp4" for top in ("train", "unseen") for label in ("run", "sit")]
    with pytest.raises(InputError, match="train and unseen"):
        read_tree(tmp_path / "a", paths)
    vehicles = read_tree(tmp_path / "b", ["bus/red/1.mp4", "train/fast/2.mp4"])
    assert vehicles["label"].tolist() == ["bus", "train"]
