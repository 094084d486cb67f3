import json
import zipfile
from xml.etree import ElementTree

import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.annotation_tools import CvatSimulator, LabelStudioSimulator
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.annotations.boxes import BOX_COLUMNS, TRACK_COLUMNS
from vidinterp.annotations.detections import DETECTION_COLUMNS

LABELS = [("a", 2, "0", "cat", 10, 10, 40, 50), ("a", 12, "0", "cat", 30, 10, 60, 50)]
DETECTIONS = [
    ("a", 4, "person", 0.9, 20, 12, 52, 54),  # continues the track
    ("a", 4, "person", 0.8, 21, 12, 52, 54),  # a duplicate
    ("a", 4, "dog", 0.4, 100, 20, 150, 80),  # one box under two classes
    ("a", 4, "cat", 0.3, 100, 20, 150, 80),
    ("a", 8, "dog", 0.2, 100, 20, 150, 80),
    ("a", 9, "dog", 0.9, 100, 20, 150, 80),  # not on a pick
]
DRAWN = [(2, "cat", 10, 10, 40, 50), (12, "cat", 30, 10, 60, 50)]
ACCEPTED = [(4, "cat", 20, 12, 52, 54), (4, "dog", 100, 20, 150, 80), (8, "cat", 25, 11, 56, 52)]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    paths = [str(write_numbered_video(directory / f"{name}.mp4", 20)) for name in "ab"]
    return vi.read_manifest(pd.DataFrame({"video": ["a", "b"], "path": paths}))


def write_export(videos, directory, format, picks=(("a", 4), ("a", 8)), labels=None):
    labels = pd.DataFrame(LABELS, columns=TRACK_COLUMNS) if labels is None else labels
    picks = pd.DataFrame(picks, columns=["video", "frame"])
    suggestions = pd.DataFrame(DETECTIONS, columns=DETECTION_COLUMNS)
    return vi.export_picks(picks, videos, directory, format, labels, suggestions=suggestions)


def annotate(videos, directory, tool_name, *, is_checked=False, move_dog=False, **options):
    """Return the tracks that are read after an export, a session in the tool, and its export."""
    directory = write_export(videos, directory, tool_name.removesuffix("-min"), **options)
    if tool_name == "cvat":
        (xml,) = directory.glob("*.xml")
        tool = CvatSimulator(xml.read_bytes(), (directory / "labels.json").read_bytes(), 20)
        if move_dog:
            tool.move(0, 4, 8)
        assert tool.attributes["checked"] == "false"
        tool.attributes["checked"] = str(is_checked).lower()
        (path := directory / "annotations.xml").write_bytes(tool.export("a.mp4"))
        return vi.read_tracks(path, videos)
    (task,) = json.loads((directory / "tasks.json").read_text())
    tool = LabelStudioSimulator(task, (directory / "config.xml").read_bytes())
    if move_dog:
        tool.move(0, 5, 5)
    task = tool.export(minimal=tool_name.endswith("min"))
    choices = ElementTree.parse(directory / "config.xml").find("Choices")
    name, value = choices.get("name"), choices[0].get("value")
    if is_checked and "annotations" in task:
        result = {"id": "x", "type": "choices", "from_name": name, "value": {"choices": [value]}}
        task["annotations"][0]["result"].append(result)
    elif is_checked:
        task[name] = value
    (path := directory / "export.json").write_text(json.dumps([task]))
    return vi.read_tracks(path, videos)


def list_rows(tracks):
    return sorted(map(tuple, tracks[["frame", "label", *BOX_COLUMNS]].round(2).to_numpy()))


parametrize_tools = pytest.mark.parametrize("tool", ["cvat", "label-studio", "label-studio-min"])


@parametrize_tools
def test_untouched_suggestions_are_not_labels(videos, tmp_path, tool):
    assert list_rows(annotate(videos, tmp_path, tool)) == DRAWN


@parametrize_tools
def test_checked_video_accepts_displayed_boxes(videos, tmp_path, tool):
    tracks = annotate(videos, tmp_path / "first", tool, is_checked=True)
    assert list_rows(tracks) == sorted(DRAWN + ACCEPTED)
    assert tracks.groupby("label")["track"].nunique().tolist() == [1, 1]
    # They remain labels in the next round.
    tracks = annotate(videos, tmp_path / "second", tool, picks=[("a", 16)], labels=tracks)
    assert list_rows(tracks.dropna(subset="x1")) == sorted(DRAWN + ACCEPTED)


@parametrize_tools
def test_moved_suggestion_labels_only_its_frame(videos, tmp_path, tool):
    tracks = annotate(videos, tmp_path, tool, move_dog=True)
    assert tracks["frame"].tolist() == [2, 4, 12]
    assert tracks.loc[1, BOX_COLUMNS].tolist() == pytest.approx([108, 20, 158, 80], abs=1)


@parametrize_tools
def test_checked_pick_without_a_box_is_empty(videos, tmp_path, tool):
    labels = pd.DataFrame([("b", *LABELS[0][1:])], columns=TRACK_COLUMNS)
    tracks = annotate(videos, tmp_path, tool, is_checked=True, labels=labels)
    assert tracks.groupby("frame")["x1"].count().to_dict() == {4: 2, 8: 0}


def test_image_suggestions_are_labels_once_drawn(videos, tmp_path):
    table = pd.read_csv(write_export(videos, tmp_path, "images") / "suggestions.csv")
    assert all((tmp_path / name).is_file() for name in table["image"])
    assert not table["drawn"].any()
    assert list_rows(vi.read_tracks(table.assign(drawn=[False, True]), videos)) == ACCEPTED[1:2]


@pytest.mark.parametrize(("drawn_class", "expected"), [(None, "sit"), ("person", "person")])
def test_person_suggestions_take_class_of_video(videos, tmp_path, drawn_class, expected):
    labels = pd.DataFrame(LABELS, columns=TRACK_COLUMNS).assign(label=drawn_class)
    people = pd.DataFrame(DETECTIONS[:1], columns=DETECTION_COLUMNS).assign(video="b")
    manifest = videos.assign(label=["run", "sit"])
    vi.export_picks(people, manifest, tmp_path, "images", labels, suggestions=people)
    assert pd.read_csv(tmp_path / "suggestions.csv")["label"].tolist() == [expected]


def test_cvat_backup_has_what_the_project_importer_reads(videos, tmp_path):
    """The lookups follow `ProjectImporter` and `TaskImporter` in CVAT's engine/backup.py."""
    write_export(videos, tmp_path, "cvat", [("a", 4), ("b", 19)])
    with zipfile.ZipFile(tmp_path / "project.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    project = json.loads(files["project.json"])
    assert b'tick "checked"' in files["annotation_guide.md"]
    specs = {label["name"]: {a["name"] for a in label["attributes"]} for label in project["labels"]}
    keyframes = []
    for index, path in enumerate(videos["path"]):
        task = json.loads(files[f"task_{index}/task.json"])
        assert (project["version"], task["version"], task["labels"]) == ("1.0", "1.0", [])
        assert {"image_quality", "chunk_type"} <= task["data"].keys()
        assert task["data"]["storage"] == "local"
        assert [(j["start_frame"], j["stop_frame"], j["status"]) for j in task["jobs"]] == [
            (0, 19, "annotation")
        ]
        (video,) = (data for name, data in files.items() if name.startswith(f"task_{index}/data/"))
        assert video == (tmp_path / path).read_bytes()
        (job,) = json.loads(files[f"task_{index}/annotations.json"])
        for track in job["tracks"]:
            assert {attribute["name"] for attribute in track["attributes"]} == specs[track["label"]]
            assert track["frame"] == track["shapes"][0]["frame"]
            assert all(len(s["points"]) == 4 and s["attributes"] == [] for s in track["shapes"])
            frames = [shape["frame"] for shape in track["shapes"] if not shape["outside"]]
            keyframes.append((task["name"], track["label"], frames))
    assert keyframes == [
        ("a", "dog", [4]),
        ("a", "cat", [2, 4, 12]),
        ("a", "picked frame", [0, 4]),
        ("b", "picked frame", [0, 19]),
    ]
    assert list_rows(vi.read_tracks(tmp_path, videos)) == DRAWN
