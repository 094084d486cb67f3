import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import vidinterp as vi
from tests.helpers.annotation_tools import CvatSimulator, LabelStudioSimulator, get_browser_frame
from tests.helpers.numbered_videos import read_frame_number, write_numbered_video
from vidinterp.annotations.boxes import BOX_COLUMNS, TRACK_COLUMNS
from vidinterp.video.reader import open_video

PICKS = [2, 5, 14, 33]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_numbered_video(tmp_path_factory.mktemp("clips") / "my clip.mp4", 70, 30000 / 1001)


@pytest.fixture(params=[0, 1], ids=["whole", "segment"])
def videos(clip, request):
    """One video, or the second segment of a file, which starts at its frame 30."""
    times = {"start": [1, 0], "end": [None, 1.2]} if request.param else {}
    return vi.read_manifest(pd.DataFrame({"path": [str(clip)] * (1 + request.param), **times}))


@pytest.fixture
def labels(videos):
    rows = [
        (10, "0", "cat", 10, 10, 40, 50),
        (10, "1", "dog", 100, 20, 160, 96),
        (20, "0", "cat", 30, 10, 60, 50),
    ]
    return vi.read_tracks(
        pd.DataFrame([(videos["video"][0], *row) for row in rows], columns=TRACK_COLUMNS)
    )


@pytest.fixture
def offset(videos):
    return open_video(videos.iloc[0]).offset


def write_export(videos, labels, directory, format):
    picks = pd.DataFrame({"video": videos["video"][0], "frame": PICKS})
    return vi.export_picks(picks, videos, directory, format, labels)


def list_boxes(tracks):
    drawn = tracks.dropna(subset=BOX_COLUMNS).round(2)
    return sorted(map(tuple, drawn[["video", "frame", "label", *BOX_COLUMNS]].to_numpy()))


def open_in_cvat(directory, **options):
    (xml,) = directory.glob("*.xml")
    return CvatSimulator(xml.read_bytes(), (directory / "labels.json").read_bytes(), 70, **options)


def open_in_label_studio(directory):
    (task,) = json.loads((directory / "tasks.json").read_text())
    return LabelStudioSimulator(task, (directory / "config.xml").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("job_size", [None, 16])
def test_cvat_round_trip_returns_only_drawn_boxes(videos, labels, tmp_path, job_size):
    tool = open_in_cvat(write_export(videos, labels, tmp_path / "out", "cvat"), job_size=job_size)
    (tmp_path / "exported.xml").write_bytes(tool.export("my clip.mp4"))
    restored = vi.read_tracks(tmp_path / "exported.xml", videos)
    assert list_boxes(restored) == list_boxes(labels)
    assert set(restored["frame"]) == {10, 20}


@pytest.mark.slow
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("job_size", [5, 7, 10, 11, 14])
def test_cvat_keeps_boxes_drawn_on_job_boundaries(
    videos, labels, offset, tmp_path, capsys, job_size, split
):
    directory = write_export(videos, labels, tmp_path / "out", "cvat")
    results = []
    for tool in (open_in_cvat(directory), open_in_cvat(directory, job_size=job_size)):
        for frame in (2, 14, 33):
            tool.move(0, frame + offset, 3)
        if split:
            tool.split()
        (tmp_path / "exported.xml").write_bytes(tool.export("my clip.mp4"))
        results.append(vi.read_tracks(tmp_path / "exported.xml", videos))
    assert list_boxes(results[1]) == list_boxes(results[0])
    assert results[1]["frame"].tolist() == [2, 10, 10, 14, 20, 20, 33]
    assert results[1]["track"].nunique() == 2
    assert "ignored" not in capsys.readouterr().err


@pytest.mark.slow
def test_cvat_drops_boundary_keyframe_when_its_source_was_corrected(
    videos, labels, offset, tmp_path
):
    tool = open_in_cvat(write_export(videos, labels, tmp_path / "out", "cvat"), job_size=16)
    tool.move(0, 20 + offset, 9)
    (tmp_path / "exported.xml").write_bytes(tool.export("my clip.mp4"))
    assert set(vi.read_tracks(tmp_path / "exported.xml", videos)["frame"]) == {10, 20}


@pytest.mark.slow
def test_cvat_logs_ambiguous_boundary_keyframe(videos, labels, offset, tmp_path, capsys):
    tool = open_in_cvat(
        write_export(videos, labels, tmp_path / "out", "cvat"), job_size=offset + 17
    )
    tool.move(0, offset + 16, 9)
    (tmp_path / "exported.xml").write_bytes(tool.export("my clip.mp4"))
    assert set(vi.read_tracks(tmp_path / "exported.xml", videos)["frame"]) == {10, 20}
    assert f"such as {offset + 16}. CVAT may" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("format", ["cvat", "label-studio"])
def test_later_round_keeps_deletions_and_moves(videos, labels, offset, tmp_path, format):
    directory = write_export(videos, labels, tmp_path / "out", format)
    vi.write_tracks(labels, tmp_path / "labels" / "round9.csv")
    if format == "cvat":
        tool = open_in_cvat(directory)
        del tool.tracks[1], tool.tracks[0][1][20 + offset]
        tool.move(0, 10 + offset, 80)
        (tmp_path / "labels" / "round10.xml").write_bytes(tool.export("my clip.mp4"))
    else:
        tool = open_in_label_studio(directory)
        del tool.results[1], tool.results[0]["value"]["sequence"][-1]
        tool.move(0, 11 + offset, 50)
        (tmp_path / "labels" / "round10.json").write_text(json.dumps([tool.export(minimal=True)]))
    restored = vi.read_tracks(tmp_path / "labels", videos)
    assert list_boxes(restored) == [(videos["video"][0], 10, "cat", 90, 10, 120, 50)]


@pytest.mark.slow
def test_label_studio_annotation_without_prediction_deletes_nothing(videos, labels, tmp_path):
    tool = open_in_label_studio(write_export(videos, labels, tmp_path / "out", "label-studio"))
    del tool.results[1:], tool.results[0]["value"]["sequence"][1:]
    tool.move(0, tool.get_keyframes("cat")[0][0], 5)
    (tmp_path / "exported.json").write_text(json.dumps([tool.export()]))
    assert set(list_boxes(labels)) < set(
        list_boxes(vi.read_tracks([labels, tmp_path / "exported.json"], videos))
    )


@pytest.mark.slow
@pytest.mark.parametrize(("annotated_frames", "dog"), [([], [10]), ([14], [10]), ([33], [10, 33])])
def test_held_box_gets_row_only_on_annotated_frame(
    videos, labels, offset, tmp_path, annotated_frames, dog
):
    tool = open_in_cvat(write_export(videos, labels[:2], tmp_path / "out", "cvat"))
    for frame in annotated_frames:
        tool.move(0, frame + offset, 3)
    if annotated_frames == [14]:
        tool.tracks[1][1][14 + offset] = (tool.get_box(1, 14 + offset), True)
    (tmp_path / "exported.xml").write_bytes(tool.export("my clip.mp4"))
    restored = vi.read_tracks(tmp_path / "exported.xml", videos)
    assert set(restored["frame"]) == {10, *annotated_frames}
    assert restored.dropna(subset=BOX_COLUMNS).query("label == 'dog'")["frame"].tolist() == dog


def test_cvat_returns_only_moved_suggestions(videos, labels, offset, tmp_path):
    directory = write_export(videos, labels, tmp_path / "out", "cvat")
    tool = open_in_cvat(directory)
    tool_frames = pd.read_csv(directory / "index.csv")["frame_in_tool"].tolist()
    assert (
        tool_frames
        == [pick + offset for pick in PICKS]
        == tool.get_keyframes("picked frame")[0][1:]
    )
    suggested = [tool.get_box(0, frame)[0] for frame in tool_frames]
    assert suggested == pytest.approx([10, 10, 18, 30], abs=1)
    assert tool.get_box(1, tool_frames[-1]) is None

    tool.move(0, tool_frames[0], 3)
    tool.move(0, tool_frames[2], 3)
    tool.draw("nothing here", tool_frames[3], [0, 0, 9, 9])
    (tmp_path / "job_7.xml").write_bytes(tool.export())
    restored = vi.read_tracks(tmp_path / "job_7.xml", videos)
    assert set(restored["video"]) == {videos["video"][0]}
    cat = restored[restored["label"] == "cat"]
    assert cat["frame"].tolist() == [2, 10, 14, 20]
    assert cat["x1"].tolist() == pytest.approx([13, 10, 21, 30], abs=1)
    assert restored.dropna(subset=BOX_COLUMNS).query("label == 'dog'")["frame"].tolist() == [10]
    assert restored.iloc[-1].isna().tolist() == [False, False] + [True] * 6


@pytest.mark.slow
@pytest.mark.parametrize("minimal", [False, True])
def test_label_studio_round_trip_returns_only_drawn_boxes(videos, labels, tmp_path, minimal):
    directory = write_export(videos, labels, tmp_path / "out", "label-studio")
    assert vi.read_tracks(directory / "tasks.json", videos).empty
    tool = open_in_label_studio(directory)
    (tmp_path / "exported.json").write_text(json.dumps([tool.export(minimal)]))
    restored = vi.read_tracks(tmp_path / "exported.json", videos)
    assert list_boxes(restored) == list_boxes(labels)
    assert set(restored["frame"]) == {10, 20}


def test_label_studio_displays_picks_and_returns_moved_boxes(videos, labels, offset, tmp_path):
    directory = write_export(videos, labels, tmp_path / "out", "label-studio")
    tool, file = open_in_label_studio(directory), vi.Video(videos["path"][0])
    assert tool.rate == pytest.approx(29.97, abs=1e-3)
    (tool_frames,) = tool.get_keyframes("picked frame")
    assert [
        read_frame_number(get_browser_frame(file, f, tool.rate)) - offset for f in tool_frames
    ] == PICKS
    assert tool.task["data"]["frames"] == ", ".join(map(str, tool_frames))

    tool.move(0, tool_frames[1], 5)
    tool.move(1, tool_frames[0], -5)
    (tmp_path / "exported.json").write_text(json.dumps([tool.export()]))
    drawn = vi.read_tracks(tmp_path / "exported.json", videos).dropna(subset=BOX_COLUMNS)
    assert drawn.groupby("label")["frame"].agg(list).to_dict() == {
        "cat": [5, 10, 20],
        "dog": [2, 10],
    }


@pytest.mark.slow
def test_label_studio_reaches_every_frame_at_variable_rate(tmp_path):
    ticks = np.cumsum([0, *[1, 1, 5, 2] * 3])
    paths = [
        write_numbered_video(tmp_path / "uneven.mp4", 13, 60, ticks=ticks.tolist()),
        write_numbered_video(tmp_path / "even.webm", 13, 30000 / 1001, codec="libvpx"),
    ]
    videos = pd.DataFrame({"path": map(str, paths)})
    picks = pd.DataFrame(
        [(str(p), f) for p in paths for f in range(13)], columns=["video", "frame"]
    )
    directory = vi.export_picks(picks, videos, tmp_path / "out", "label-studio")
    for path, task in zip(paths, json.loads((directory / "tasks.json").read_text()), strict=True):
        tool = LabelStudioSimulator(task, (directory / "config.xml").read_text())
        displayed = [
            get_browser_frame(vi.Video(path), f, tool.rate)
            for f in tool.get_keyframes("picked frame")[0]
        ]
        assert list(map(read_frame_number, displayed)) == list(range(13))


@pytest.mark.slow
def test_image_export_round_trip(videos, labels, offset, tmp_path):
    directory = write_export(videos, labels, tmp_path / "out", "images")
    index = pd.read_csv(directory / "index.csv")
    assert [
        read_frame_number(Image.open(directory / name)) - offset for name in index["image"]
    ] == PICKS
    assert index["frame"].tolist() == PICKS

    first, _, third, last = index["image"]
    (tmp_path / "exported.xml").write_text(
        f'<annotations><image name="{first}"/>'
        f'<image name="{last}"><tag label="nothing here"/></image>'
        f'<image name="x/{third}"><box label="cat" xtl="20" ytl="9" xbr="50" ybr="49"/></image>'
        "</annotations>"
    )
    vi.write_tracks(labels, tmp_path / "earlier.csv")
    both = vi.read_tracks([tmp_path / "earlier.csv", tmp_path / "exported.xml"], videos)
    assert both["frame"].tolist() == [10, 10, 14, 20, 33]
    assert both["track"].tolist()[:4] == ["0", "1", "0", "0"]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["images", "cvat", "label-studio"])
def test_export_picks_escapes_names_and_stays_in_output_directory(clip, tmp_path, format):
    ids = ["../../up", "/abs/up", "a/up", "A/UP", "..", "CON", '<b>&"=1', "é" * 300]
    videos = pd.DataFrame({"video": ids, "path": str(clip)})
    name = '</label><x a="1">&amp;'
    labels = pd.DataFrame([(video, 0, 0, name, 1, 1, 9, 9) for video in ids], columns=TRACK_COLUMNS)
    directory = vi.export_picks(
        labels.assign(frame=3), videos, tmp_path / "a" / "out", format, labels
    )
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {file.parent for file in files} == {directory}
    if format == "label-studio":
        assert ElementTree.parse(directory / "config.xml").find("Labels/Label").get("value") == name
    else:
        named = {f.name.lower() for f in files if f.suffix in (".jpg", ".xml")}
        assert len(named) == len(ids)
    if format == "cvat":
        restored = vi.read_tracks(directory, videos)
        assert sorted(zip(restored["video"], restored["label"], strict=True)) == [
            (v, name) for v in sorted(ids)
        ]


def test_label_studio_config_escapes_dollar_in_class(videos, labels, tmp_path):
    directory = write_export(
        videos, labels.assign(label="$video"), tmp_path / "out", "label-studio"
    )
    label = ElementTree.parse(directory / "config.xml").find("Labels/Label")
    assert label.attrib == {"value": "\uff04video", "alias": "$video"}


def test_export_picks_writes_atomically(clip, tmp_path):
    videos = pd.DataFrame({"video": ["a", "gone"], "path": [str(clip), "gone.mp4"]})
    picks = pd.DataFrame({"video": ["a", "gone"], "frame": 1})
    with pytest.raises(vi.InputError, match=r"gone\.mp4"):
        vi.export_picks(picks, videos, tmp_path / "out", "images")
    with pytest.raises(vi.InputError, match=r"row 0.*past the end"):
        vi.export_picks(picks.assign(frame=70), videos, tmp_path / "out", "cvat")
    assert not list(tmp_path.iterdir())
    vi.export_picks(picks, videos, tmp_path, "cvat")
    with pytest.raises(vi.InputError, match="new or empty directory"):
        vi.export_picks(picks, videos, tmp_path, "cvat")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["images", "cvat", "label-studio"])
def test_export_picks_writes_no_absolute_path(clip, videos, labels, tmp_path, format):
    directory = write_export(videos, labels, tmp_path / "out", format)
    for file in directory.iterdir():
        assert str(clip.parent.parent).encode() not in file.read_bytes(), file.name
    index = pd.read_csv(directory / "index.csv")
    if format != "images":
        assert set(index["path"]) == {f"{clip.parent.name}/my clip.mp4"}
    restored = vi.read_tracks(index.assign(x1=1, y1=1, x2=9, y2=9), videos)
    assert restored[["video", "frame"]].to_numpy().tolist() == [
        [videos["video"][0], f] for f in PICKS
    ]
