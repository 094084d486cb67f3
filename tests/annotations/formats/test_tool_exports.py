"""Exports of CVAT and Label Studio, and of the programs that write their formats."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vidinterp as vi
from tests.helpers.annotation_tools import LabelStudioSimulator, create_cvat_xml, get_browser_frame
from tests.helpers.numbered_videos import read_frame_number, write_frames, write_numbered_video
from vidinterp.annotations.boxes import BOX_COLUMNS, TRACK_COLUMNS
from vidinterp.annotations.formats.label_studio_coordinates import infer_rate
from vidinterp.annotations.labels import read_labels

CORNERS = (8, 4, 24, 28)
STORED_SIZE = "<original_size><width>64</width><height>32</height></original_size>"


@pytest.fixture
def read_export(tmp_path):
    def read_content(content, videos=None, **options):
        path = tmp_path / ("export.xml" if isinstance(content, str) else "export.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return vi.read_tracks(path, videos, **options)

    return read_content


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_numbered_video(tmp_path_factory.mktemp("clips") / "a.mp4", 30, 25)


@pytest.fixture(scope="module")
def late_clip(tmp_path_factory):
    """Its first frame is at 0.2 s."""
    path = tmp_path_factory.mktemp("clips") / "a.mp4"
    return write_numbered_video(path, 30, 25, ticks=range(5, 35))


def create_key(frame, **fields):
    box = {"x": 10, "y": 10, "width": 20, "height": 50}
    return {"frame": frame, "time": frame / 25, "enabled": True, **box, **fields}


def create_task(keys, *results, name="a.mp4"):
    region = {"id": "r", "type": "videorectangle", "value": {"labels": ["cat"], "sequence": keys}}
    return [{"data": {"video": name}, "annotations": [{"result": [region, *results]}]}]


@pytest.mark.slow
@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (270, False), (90, True)])
def test_cvat_boxes_at_the_stored_size_are_rotated(read_export, tmp_path, degrees, mirrored):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[2:12, 8:24] = 255
    path = write_frames(
        tmp_path / "a.mp4",
        [stored] * 2,
        prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored),
    )
    rows, columns = np.nonzero(vi.Video(path).frames([0])[0, ..., 0] > 128)
    meta = f"<task><source>a.mp4</source>{STORED_SIZE}</task>"
    tracks = read_export(create_cvat_xml([("cat", [(0, (8, 2, 24, 12), 1, 0)])], meta), path)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert tracks[BOX_COLUMNS].iloc[0].tolist() == expected


def test_cvat_transposed_size_is_refused_without_a_rotation_tag(read_export, tmp_path):
    path = write_numbered_video(tmp_path / "a.mp4", 2, size=(32, 64))
    meta = f"<task><source>a.mp4</source>{STORED_SIZE}</task>"
    with pytest.raises(vi.InputError, match=r"64×32.*32×64"):
        read_export(create_cvat_xml([("cat", [(0, CORNERS, 1, 0)])], meta), path)


@pytest.mark.parametrize("flag", ['keyframe="0"', 'keyframe="False"', ""])
def test_cvat_track_without_keyframes_has_every_box(read_export, flag):
    unmarked = [(3, CORNERS, 0, 0), (4, CORNERS, 0, 0), (5, CORNERS, 0, 1)]
    marked = [(3, CORNERS, 1, 0), (4, CORNERS, 0, 0), (5, CORNERS, 1, 1)]
    xml = create_cvat_xml([("cat", unmarked), ("dog", marked)], dumped=True)
    boxes = read_export(xml.replace('keyframe="0"', flag)).dropna()
    assert boxes.groupby("label")["frame"].agg(list).to_dict() == {"cat": [3, 4], "dog": [3]}


@pytest.mark.parametrize("is_cvat_export", [False, True])
def test_cvat_box_without_outside_attribute_is_visible(read_export, is_cvat_export):
    tracks = [("cat", [(3, CORNERS, 1, 0), (4, CORNERS, 0, 0), (7, CORNERS, 1, 1)])]
    xml = create_cvat_xml([*tracks, ("dog", [(7, CORNERS, 1, 0)])], dumped=is_cvat_export)
    result = read_export(xml.replace(' outside="0"', ""))
    assert result[["frame", "label", "x1"]].fillna(-1).to_numpy().tolist() == [
        [3, "cat", 8],
        [7, "cat", -1],
        [7, "dog", 8],
    ]


def test_cvat_boxes_are_rescaled_when_one_is_outside_the_frame(read_export, clip):
    size = "<original_size><width>80</width><height>48</height></original_size>"
    boxes = [(0, CORNERS, 1, 0), (5, (95, 4, 111, 28), 1, 0)]
    xml = create_cvat_xml([("cat", boxes)], f"<task><source>a.mp4</source>{size}</task>")
    np.testing.assert_array_equal(read_export(xml, clip)["x2"], [48, np.nan])


def test_cvat_image_boxes_are_rescaled_from_the_image_size(read_export, clip):
    box = '<box label="cat" xtl="8" ytl="4" xbr="24" ybr="28"/>'
    xml = f'<annotations><image name="a_frame000003.jpg" width="80" height="48">{box}</image>'
    tracks = read_export(f"{xml}</annotations>", clip)
    assert tracks[["frame", *BOX_COLUMNS]].to_numpy().tolist() == [[3, 16, 8, 48, 56]]


@pytest.mark.parametrize(("box_label", "is_refused"), [(None, True), ("cat", True), ("dog", False)])
def test_cvat_polygons_of_actors_are_refused(read_export, box_label, is_refused):
    polygon = '<track label="cat"><polygon frame="1" keyframe="1" outside="0"/></track>'
    xml = create_cvat_xml([(box_label, [(1, CORNERS, 1, 0)])] * bool(box_label))
    xml = xml.replace("</annotations>", f"{polygon}</annotations>")
    if is_refused:
        with pytest.raises(vi.InputError, match=r"'cat'.*polygon"):
            read_export(xml)
    else:
        assert read_export(xml)["label"].tolist() == ["dog"]


@pytest.mark.parametrize("encoding", ["utf-16", "iso-8859-1"])
def test_cvat_file_saved_as_utf8_may_declare_another_encoding(read_export, encoding):
    xml = f'<?xml version="1.0" encoding="{encoding}"?>' + create_cvat_xml(
        [("été", [(1, CORNERS, 1, 0)])]
    )
    assert read_export(xml)["label"].tolist() == ["été"]


def test_cvat_attribute_can_be_the_label(read_export, capsys):
    xml = create_cvat_xml([("person", [(f, CORNERS, 1, 0) for f in (1, 5, 9)])])
    values = iter(["swing", "run", "__undefined__"])
    xml = re.sub("/>", lambda _: f'><attribute name="Action">{next(values)}</attribute></box>', xml)
    assert read_export(xml, label_attribute="action")["label"].tolist() == [
        "swing",
        "run",
        "person",
    ]
    assert set(read_export(xml)["label"]) == {"person"}
    assert "'Action'" in capsys.readouterr().err
    with pytest.raises(vi.InputError, match=r"label_attribute='pose'.*'Action'"):
        read_export(xml, label_attribute="pose")


def test_label_studio_choice_can_be_the_label(read_export, clip):
    choice = {"id": "r", "type": "choices", "from_name": "action", "value": {"choices": ["sit"]}}
    tracks = read_export(create_task([create_key(1)], choice), clip, label_attribute="action")
    assert tracks["label"].tolist() == ["sit"]


def test_label_studio_interpolated_boxes_are_truth_but_not_labels(read_export, clip, tmp_path):
    keys = [create_key(1), create_key(2, auto=True), create_key(3), create_key(4, auto=True)]
    assert read_export(create_task(keys), clip)["frame"].tolist() == [0, 2]
    truth = read_labels(tmp_path / "export.json", vi.read_manifest(clip), dense=True).table
    assert truth["frame"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("field", ["predictions", "drafts", "annotations"])
def test_label_studio_task_without_submitted_boxes_is_refused(read_export, clip, field):
    (task,) = create_task([create_key(1)])
    entries = task.pop("annotations")
    if field == "annotations":
        entries[0]["result"][0]["type"] = "timelinelabels"
    with pytest.raises(vi.InputError, match="VideoRectangle"):
        read_export([task | {field: entries}], clip)


def test_label_studio_box_dragged_out_of_the_frame_is_clipped_then_absent(read_export, clip):
    tracks = read_export(create_task([create_key(1, x=95), create_key(5, x=101)]), clip)
    np.testing.assert_array_equal(tracks[["x1", "x2"]], [[152, 160], [np.nan, np.nan]])


@pytest.mark.slow
@given(
    rates=st.sampled_from([(25, 25), (24, 30), (30, 25), (30000 / 1001,) * 2, (30, 30000 / 1001)]),
    frames=st.sets(st.integers(1, 900), min_size=1, max_size=4).filter(lambda f: f != {1}),
    first_frame_index=st.sampled_from([0, 1]),
)
def test_infer_rate_accepts_times_from_zero(rates, frames, first_frame_index):
    rate, file_fps = rates
    keys = [{"frame": f, "time": (f - 1 + first_frame_index) / rate} for f in frames]
    region = {"framesCount": 900, "duration": 900 / rate}
    assert infer_rate(keys, region, file_fps) == pytest.approx(rate, rel=1e-9)


@pytest.mark.parametrize("shift", [0, 1])
def test_label_studio_rounded_times_give_exact_frames(read_export, shift):
    videos = pd.DataFrame({"path": ["a.mp4"], "width": 64, "height": 48, "fps": 30000 / 1001})
    keys = [create_key(f, time=round((f - shift) * 1.001 / 30, 2)) for f in (1, 12, 47, 101)]
    assert read_export(create_task(keys), videos)["frame"].tolist() == [0, 11, 46, 100]


def test_label_studio_numbers_can_be_strings(read_export, clip):
    keys = [create_key(f) | {"frame": str(f), "time": str(f / 25), "x": "10"} for f in (9, 10)]
    assert read_export(create_task(keys), clip)[["frame", "x1"]].to_numpy().tolist() == [
        [8, 16],
        [9, 16],
    ]


def test_label_studio_counts_the_time_before_the_first_frame(read_export, late_clip):
    keys = [create_key(frame) for frame in (2, 11, 35)]
    assert read_export(create_task(keys), late_clip)["frame"].tolist() == [0, 5, 29]
    converted_copy = create_task(keys[:2], name="a.webm")
    assert read_export(converted_copy, late_clip)["frame"].tolist() == [1, 10]


@pytest.mark.slow
@pytest.mark.parametrize("states_start", [True, False])
def test_label_studio_round_trip_with_a_late_first_frame(
    read_export, clip, late_clip, tmp_path, states_start
):
    labels = pd.DataFrame(
        [("a.mp4", f, 0, "cat", *CORNERS) for f in (8, 12)], columns=TRACK_COLUMNS
    )
    picks = labels[:1].assign(frame=20)
    # An export without the field numbered the frames as if the first were at 0.
    out = vi.export_picks(
        picks, late_clip if states_start else clip, tmp_path / "out", "label-studio", labels
    )
    (task,) = json.loads((out / "tasks.json").read_text())
    if not states_start:
        del task["data"]["vidinterp_start_seconds"]
    tool = LabelStudioSimulator(task, (out / "config.xml").read_text())
    ((number,),) = tool.get_keyframes("picked frame")
    displayed_frame = read_frame_number(
        get_browser_frame(vi.Video(late_clip), number, tool.rate, 0.2)
    )
    assert displayed_frame == (20 if states_start else 15)
    tool.move(0, number, 5)
    assert read_export([tool.export()], late_clip)["frame"].tolist() == [8, 12, displayed_frame]
