import pickle
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidinterp.data.class_lists import ClassList, read_class_list
from vidinterp.data.class_matching import UnknownClassError, infer_classes, match_labels
from vidinterp.data.manifest import read_manifest
from vidinterp.errors import InputError
from vidinterp.finterp.hierarchy import read_hierarchy

CLASSES = ["yoga", "3 point shot", "crème, brûlée", "NA"]
CLASS_LIST = ClassList(CLASSES)


def create_videos(*labels, directories=None):
    directories = directories or ["clips"] * len(labels)
    paths = [f"{directory}/{i}.mp4" for i, directory in enumerate(directories)]
    return read_manifest(pd.DataFrame({"path": paths, "label": labels}))


def test_match_labels_accepts_any_spelling_and_zero_based_indices():
    videos = create_videos("YOGA.", "3_[Point]-Shot", "Cre\u0300me,Brûlée", None, "3", "0", "1.0")
    assert match_labels(videos, CLASS_LIST).fillna("-").tolist() == [
        *CLASSES[:3],
        *("-", "NA", "yoga", "3 point shot"),
    ]


def test_match_labels_prefers_numeric_class_names_to_indices():
    assert match_labels(create_videos(1, 2), ClassList(["1", "2", "3"])).tolist() == ["1", "2"]
    with pytest.raises(InputError, match="no class '0'"):
        match_labels(create_videos(0, 1), ClassList(["1", "2", "3"]))


def test_match_labels_reports_video_and_nearest_class_of_unknown_label():
    with pytest.raises(UnknownClassError, match=r"clips/1.mp4.*'yogga'.*'yoga'.*Try this") as error:
        match_labels(create_videos("yoga", "yogga"), CLASS_LIST, hint="Try this.")
    assert pickle.loads(pickle.dumps(error.value)).name == "yogga"
    for number in (4, -1):
        with pytest.raises(InputError, match=f"label {number} is out of range for 4 classes"):
            match_labels(create_videos(0, number), CLASS_LIST)


@pytest.mark.slow
def test_match_labels_checks_indices_against_class_directories():
    directories = ["Yoga", "Yoga", "3PointShot", "3PointShot"]
    assert (
        match_labels(create_videos(0, 0, 1, 1, directories=directories), CLASS_LIST)[2]
        == "3 point shot"
    )
    assert (
        match_labels(create_videos(1, 1, 2, 2, directories=directories), CLASS_LIST)[2]
        == "3 point shot"
    )
    with pytest.raises(InputError, match=r"directory 'Yoga'.*label_base=0"):
        match_labels(create_videos(1, 1, 2, 2, directories=directories), CLASS_LIST, label_base=0)
    with pytest.raises(InputError, match=r"directory '3PointShot'.*class 3"):
        match_labels(create_videos(1, 1, 3, 3, directories=directories), CLASS_LIST)
    with pytest.raises(InputError, match=r"directory 'Surfing'.*another class list"):
        match_labels(
            create_videos(0, 0, 1, 1, directories=["Surfing"] * 2 + ["Rowing"] * 2), CLASS_LIST
        )


@pytest.mark.slow
@given(st.lists(st.integers(1, 3), min_size=1, max_size=5))
@settings(max_examples=10, derandomize=True, deadline=None)
def test_match_labels_requires_label_base_without_a_zero(numbers):
    videos = create_videos(*numbers)
    with pytest.raises(InputError, match="label_base"):
        match_labels(videos, CLASS_LIST)
    for base in (0, 1):
        expected = [CLASSES[number - base] for number in numbers]
        assert match_labels(videos, CLASS_LIST, label_base=base).tolist() == expected


@pytest.mark.parametrize(("base", "message"), [(1, "label 0 .*label_base=1"), (2, "label_base.*2")])
def test_match_labels_rejects_invalid_label_base(base, message):
    with pytest.raises(InputError, match=message):
        match_labels(create_videos(0, 1), CLASS_LIST, label_base=base)


def test_match_labels_infers_base_from_file_names():
    table = pd.DataFrame({"path": ["v_Yoga_1.avi", "v_3PointShot_1.avi"], "label": [1, 2]})
    assert match_labels(read_manifest(table), CLASS_LIST).tolist() == ["yoga", "3 point shot"]


def test_match_labels_does_not_take_split_directory_for_class():
    videos = create_videos(0, 1, 1, directories=["train", "train", "test"])
    assert match_labels(videos, ClassList(["bus", "train"])).tolist() == ["bus", "train", "train"]


def test_match_labels_infers_base_from_class_directories():
    videos = create_videos(*range(1, 9), directories=list("stuvwxyz"))
    assert match_labels(videos, ClassList(list("rstuvwxyz"))).tolist() == list("stuvwxyz")


def test_match_labels_names_column_of_class_names_when_no_video_has_label(capsys):
    table = pd.DataFrame({"path": ["a", "b"], "move": ["Yoga", "NA"], "gym": ["yoga", "west"]})
    match_labels(read_manifest(table), CLASS_LIST)
    assert re.findall("If '(.*)' holds", capsys.readouterr().err) == ["move"]


def test_match_labels_infers_base_one_for_ucf101(data):
    videos = read_manifest(data / "index/ucf101/trainlist01.txt")
    labels = match_labels(videos, read_class_list(data / "index/ucf101/classInd.txt"))
    assert labels.tolist() == [video.partition("/")[0] for video in videos["video"]]


def test_infer_classes_returns_sorted_distinct_names():
    videos = create_videos("yoga", "air_drumming", None, "Yoga")
    assert infer_classes(videos) == ["air_drumming", "Yoga"]
    with pytest.raises(InputError, match="numbers"):
        infer_classes(create_videos(0, 1))
    with pytest.raises(InputError, match="No video has a label"):
        infer_classes(create_videos(None))


def test_read_hierarchy_rejects_file_without_groups(tmp_path):
    (tmp_path / "groups.csv").write_text("label,group\nyoga,\n")
    with pytest.raises(InputError, match="puts no class in a group"):
        read_hierarchy(tmp_path / "groups.csv")


def test_read_hierarchy_requires_a_zero_among_indices():
    assert read_hierarchy({"0": "a", "2": "a"}, CLASSES)["label"].tolist() == CLASSES[::2]
    with pytest.raises(InputError, match="no 0"):
        read_hierarchy({"1": "a", "3": "a"}, CLASSES)
