import errno
import os
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.annotations.frame_rows import FrameRow, convert_to_tracks, parse_frame_rows
from vidinterp.annotations.label_store import EditConflictError, FrameEdit, LabelStore
from vidinterp.annotations.video_resolver import VideoResolver

HEADER = "video,frame,track,label,x1,y1,x2,y2\n"
ROW = FrameRow("0", "walk", (10, 20, 130, 90))
EMPTY = FrameRow(None, None, None)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    names = ["a.mp4", "b.mp4", "held.mp4"]
    paths = [write_numbered_video(directory / n, 40, first=50 * i) for i, n in enumerate(names)]
    columns = {"video": names, "path": list(map(str, paths)), "split": ["train", "train", "test"]}
    return vi.read_manifest(pd.DataFrame(columns))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.csv"


def set_frame(store, frame, *rows, video="a.mp4"):
    expected = store.file.get_frames(video).get(frame, [])
    return store.apply_edit(FrameEdit(video, frame, expected, list(rows)))


def check_matches_reader(store, videos):
    def sort_rows(table):
        return table.sort_values(["video", "frame", "track"], ignore_index=True).iloc[:, :8]

    actual, expected = store.file.get_tracks(), vi.read_tracks(store.path, videos)
    pd.testing.assert_frame_equal(sort_rows(actual), sort_rows(expected))


def test_store_creates_file_on_first_edit(path, videos):
    store = LabelStore(path, videos)
    assert list(path.parent.iterdir()) == []
    set_frame(store, 3, ROW, FrameRow("=1+1", "-a, b", (1.125, 2, 30, 40)))
    set_frame(store, 9, ROW._replace(box=None))
    set_frame(store, 0, EMPTY, video="b.mp4")
    assert path.read_text() == HEADER.replace("\n", ",image_width,image_height\n") + (
        "a.mp4,3,0,walk,10,20,130,90,160,96\n"
        "a.mp4,3,'=1+1,\"'-a, b\",1.1250,2,30,40,160,96\n"
        "a.mp4,9,0,walk,,,,,160,96\n"
        "b.mp4,0,,,,,,,160,96\n"
    )
    assert list(path.parent.iterdir()) == [path]
    check_matches_reader(store, videos)


def test_edit_keeps_other_bytes_of_excel_file(path, videos):
    before = "\ufeffRound 1;;;;;;;;;\r\n\r\n"
    before += "Note;File name;Frame;Track ID;Class;X min;Y min;X max;Y max;\r\n"
    edited = '"two\nlines; é";a;5;007;Walk;10,5;20;130;90;\r\n'
    after = ';;;;;;;;;\r\n"=A1";other.mp4;1;1;run;1,50;2;30;40;\r\nlast;b;2;1;run;5;5;150;80;'
    path.write_bytes((before + edited + after).encode())
    path.chmod(0o640)
    store = LabelStore(path, videos)
    set_frame(store, 5, FrameRow("007", "Walk", (11.25, 20, 130, 90)))
    set_frame(store, 6, FrameRow("007", "WALK", (12, 20, 130, 90)))
    expected = before + edited.replace("10,5", "11,25") + after + "\r\n"
    expected += ";a;6;007;Walk;12;20;130;90;\r\n"
    assert (path.read_bytes().decode(), path.stat().st_mode & 0o777) == (expected, 0o640)


def test_undo_and_rename_keep_extra_cells(path, videos):
    path.write_text(HEADER.replace("\n", ",note\n") + "a.mp4,5,0,walk,-3,20,170,90,blurry\n")
    store = LabelStore(path, videos)
    [row] = store.file.get_frames("a.mp4")[5]
    set_frame(store, 5)
    assert "blurry" not in path.read_text()
    set_frame(store, 5, row)  # The box overshoots the frame, as a new one may not.
    set_frame(store, 5, row._replace(track="girl"))
    assert pd.read_csv(path)[["track", "note"]].values.tolist() == [["girl", "blurry"]]
    assert vi.read_tracks(path)["x1"].tolist() == [-3]


def test_edit_stores_inferred_tracks(path, videos):
    header = "video,frame,x1,y1,x2,y2\n"
    rows = "a.mp4,0,0,0,40,40\n" * 2 + "a.mp4,0,100,50,160,96\n" + header + "a.mp4,9,5,0,45,40\n"
    path.write_text(header + rows)
    store = LabelStore(path, videos)
    set_frame(store, 4, FrameRow("1", "sit", (0, 0, 40, 40)))
    tracks = vi.read_tracks(path, videos)
    assert tracks[["frame", "track"]].values.tolist() == [[0, "0"], [0, "1"], [4, "1"], [9, "0"]]
    check_matches_reader(store, videos)


def test_edit_keeps_class_that_other_frames_inherit(path, videos):
    rows = [f"a.mp4,{f},0,{label},10,20,130,90\n" for f, label in enumerate(["walk", "", ""])]
    path.write_text(HEADER + "".join(rows))
    store = LabelStore(path, videos)
    set_frame(store, 0, ROW._replace(label="sit"))
    assert vi.read_tracks(path)["label"].tolist() == ["sit", "walk", "walk"]
    set_frame(store, 0)
    assert vi.read_tracks(path)["label"].tolist() == ["walk", "walk"]
    check_matches_reader(store, videos)


@pytest.mark.parametrize(("content", "initial_count"), [("", 0), (HEADER, 0), ("", 3)])
def test_boxes_in_top_left_quadrant_are_not_read_as_downscaled(path, content, initial_count):
    video_path = write_numbered_video(path.with_name("a.mp4"), 4, size=(640, 360))
    videos = vi.read_manifest(pd.DataFrame({"video": ["a.mp4"], "path": [str(video_path)]}))
    rows = [ROW._replace(box=(200, 30, 260 + 8 * i, 170 + 2 * i)) for i in range(4)]
    initial_tracks = convert_to_tracks({"a.mp4": {i: [rows[i]] for i in range(initial_count)}})
    path.write_text(content)
    store = LabelStore(path, videos, initial_tracks)
    for frame in range(initial_count, 4):
        set_frame(store, frame, rows[frame])
    check_matches_reader(store, videos)


def test_store_opens_only_the_video_that_is_read(path, videos, monkeypatch):
    store, opened_ids = LabelStore(path, videos), []
    for video in ("a.mp4", "b.mp4"):
        set_frame(store, 0, ROW, video=video)
    monkeypatch.setattr(VideoResolver, "get_metadata", lambda _, video: opened_ids.append(video))
    assert LabelStore(path, videos).file.get_frames("b.mp4") == {0: [ROW]}
    assert opened_ids == ["b.mp4"]


@pytest.mark.parametrize("other_directory", [".", "other"])
def test_edit_is_not_saved_under_similar_name(path, other_directory):
    paths = [path.with_name("clip_1.mp4"), path.parent / other_directory / "clip (1).mp4"]
    paths[1].parent.mkdir(exist_ok=True)
    files = [str(write_numbered_video(file, 10)) for file in paths]
    videos = vi.read_manifest(pd.DataFrame({"video": [p.name for p in paths], "path": files}))
    path.write_text(HEADER + "clip (1).mp4,5,0,sit,20,10,150,90\nclip (1).mp4,6,0,sit,2,1,150,90\n")
    store = LabelStore(path, videos[:1])
    for frame in (5, 9):
        set_frame(store, frame, ROW, video="clip_1.mp4")
    frames = vi.read_tracks(path, videos).groupby(["video", "label"])["frame"].agg(list)
    # Only a file beside clip_1.mp4 shows that the rows are of another video.
    other_frames = [5, 6] if other_directory == "." else [6]
    assert dict(frames) == {("clip_1.mp4", "walk"): [5, 9], ("clip (1).mp4", "sit"): other_frames}


def test_filled_rows_stay_filled(path, videos):
    rows = "".join(f"a.mp4,{f},{t},walk,1,2,150,90,False,0.5\n" for f in (1, 2) for t in (0, 1))
    path.write_text(HEADER.replace("\n", ",drawn,weight\n") + rows)
    store = LabelStore(path, videos)
    assert store.file.get_frames("a.mp4") == {}
    set_frame(store, 2, ROW)
    table = pd.read_csv(path)
    assert (table["drawn"].tolist(), table["weight"][2]) == ([False, False, True, False], 1)
    check_matches_reader(store, videos)


@pytest.mark.parametrize("columns", ["frame_width,frame_height", "Image Width,Image Height"])
def test_edit_uses_stated_frame_size(path, videos, columns):
    path.write_text(HEADER.replace("\n", f",{columns}\n") + "a.mp4,0,0,walk,5,10,65,45,80,48\n")
    store = LabelStore(path, videos)
    for frame, video in [(1, "a.mp4"), (2, "a.mp4"), (1, "b.mp4")]:
        set_frame(store, frame, ROW, video=video)
    assert LabelStore(path, videos).file.get_frames("a.mp4") == {f: [ROW] for f in range(3)}
    assert vi.read_tracks(path, videos).iloc[:, 4:].values.tolist() == [list(ROW.box)] * 4


def test_edit_of_segment_keeps_file_relative_rows(path, videos):
    file = videos["path"][0]
    segments = vi.read_manifest(pd.DataFrame({"path": file, "start": [0, 0.5], "end": [1, 1.5]}))
    path.write_text(HEADER + "a.mp4,14,0,walk,10,20,130,90\n")
    store, second = LabelStore(path, segments), segments["video"][1]
    set_frame(store, 2, ROW._replace(label="run"), video=second)
    set_frame(store, 5, ROW, video=second)
    tracks = vi.read_tracks(path, segments)
    assert sorted(tracks[["frame", "label"]].values.tolist()) == [
        [2, "run"],
        [5, "walk"],
        [14, "run"],
    ]
    check_matches_reader(store, segments)


_NAMES = st.sampled_from(["0", "1", "NA", "a;=b", 'q"', "é, x", "@a", "'"])
_BOXES = st.none() | st.tuples(*[st.floats(0, 40)] * 2, *[st.integers(80, 96)] * 2)
_FRAMES = st.just([EMPTY]) | st.lists(
    st.builds(FrameRow, _NAMES, st.none() | st.sampled_from(["sit", "+1", "run"]), _BOXES),
    max_size=3,
    unique_by=lambda row: row.track,
)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.sampled_from(",;\t"), st.lists(st.tuples(st.integers(0, 2), _FRAMES), max_size=6))
def test_store_equals_reader_after_any_edits(tmp_path_factory, videos, delimiter, edits):
    path = tmp_path_factory.mktemp("labels") / "labels.csv"
    text = HEADER + "a.mp4,1,0,walk,10,20,160,96\na.mp4,2,,,10,20,160,96\nb.mp4,1,0,,1,2,160,96\n"
    path.write_text(text.replace(",", delimiter))
    store = LabelStore(path, videos)
    for frame, rows in edits:
        set_frame(store, frame, *rows)
        actual = store.file.get_frames("a.mp4").get(frame, [])
        assert {row.track for row in actual} == {row.track for row in rows}
    check_matches_reader(store, videos)


def test_second_store_merges_or_conflicts(path, videos):
    first, second = LabelStore(path, videos), LabelStore(path, videos)
    set_frame(first, 1, ROW)
    set_frame(second, 2, ROW, video="b.mp4")
    assert second.pop_changed_videos() == {"a.mp4", "b.mp4"}
    with pytest.raises(EditConflictError, match="frame 2 of"):
        set_frame(first, 2, ROW._replace(label="run"), video="b.mp4")
    assert not first.apply_edit(FrameEdit("b.mp4", 2, [], [ROW]))  # A repeated edit is harmless.
    assert vi.read_tracks(path)["label"].tolist() == ["walk", "walk"]


_WRITER = """
import sys, pandas as pd
from vidinterp.annotations.frame_rows import FrameRow
from vidinterp.annotations.label_store import FrameEdit, LabelStore
path, video, file = sys.argv[1:]
store = LabelStore(path, pd.DataFrame({"video": [video], "path": [file]}))
store.apply_edit(FrameEdit(video, 0, [], []))
print(flush=True), input()
for frame in range(40):
    store.apply_edit(FrameEdit(video, frame, [], [FrameRow("0", None, (1, 2, 30, 40))]))
    print(frame, flush=True)
"""


@pytest.mark.slow
def test_concurrent_and_killed_writers_lose_no_saved_edit(path, videos):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    commands = [[sys.executable, "-c", _WRITER, path, n, videos["path"][0]] for n in "xy"]
    with subprocess.Popen(commands[0], **pipes) as x, subprocess.Popen(commands[1], **pipes) as y:
        x.stdout.readline(), y.stdout.readline()
        print(file=x.stdin, flush=True), print(file=y.stdin, flush=True)
        saved = [int(y.stdout.readline()) for _ in range(15)]
        y.kill()
        assert x.wait() == 0
    frames = vi.read_tracks(path).groupby("video")["frame"].agg(list)
    assert (frames["x"], frames["y"][:15]) == (list(range(40)), saved)


@pytest.mark.parametrize(
    ("video", "frame", "rows", "message"),
    [
        ("../x.mp4", 0, [ROW], r"video must be .* '\.\./x.mp4'"),
        ("held.mp4", 0, [ROW], "test split"),
        ("a.mp4", 40, [ROW], "frame must be from 0 to 39 .* 40"),
        ("a.mp4", True, [ROW], "frame must be"),
        ("a.mp4", 0, [ROW, ROW], "track '0' is on this frame twice"),
        ("a.mp4", 0, [ROW, EMPTY], "empty frame"),
        ("a.mp4", 0, [ROW._replace(track=None)], "needs a track"),
        ("a.mp4", 0, [ROW._replace(track="-1")], "track must be .* '-1'"),
        ("a.mp4", 0, [ROW._replace(label="a\nb")], "label must be"),
        ("a.mp4", 0, [ROW._replace(box=(0, 0, 161, 9))], "160×96"),
        ("a.mp4", 0, [ROW._replace(box=(0, 0, float("nan"), 9))], "nan"),
        ("a.mp4", 0, [ROW._replace(box=(0.1, 0.1, 0.9, 0.9))], "at least 3 pixels"),
    ],
)
def test_invalid_edit_writes_nothing(path, videos, video, frame, rows, message):
    with pytest.raises(vi.InputError, match=message):
        LabelStore(path, videos).apply_edit(FrameEdit(video, frame, [], rows))
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize(
    "values",
    [
        None,
        [[]],
        [{"track": "0"}],
        [ROW._asdict() | {"track": 0}],
        [ROW._asdict() | {"box": "1234"}],
    ],
)
def test_parse_frame_rows_rejects_other_shapes(values):
    with pytest.raises(vi.InputError, match="must be"):
        parse_frame_rows(values, "rows")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.csv", (HEADER + "a.mp4,0,0,é,1,2,30,40\n").encode("cp1252"), "not UTF-8"),
        ("labels.csv", HEADER.encode("utf-16"), "not UTF-8"),
        ("labels.xlsx", b"PK", r"\.csv or \.tsv"),
        ("picks.csv", b"rank,video,frame\n1,a.mp4,3\n", "no columns for the corners"),
        ("found.csv", b"video,frame,score,x1,y1,x2,y2\na.mp4,3,1,1,2,30,40\n", "detections"),
    ],
)
def test_store_refuses_other_files(tmp_path, videos, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(vi.InputError, match=message):
        LabelStore(tmp_path / name, videos)
    assert (tmp_path / name).read_bytes() == content


def test_failed_write_is_not_shown(path, videos, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = LabelStore(path, videos)
    set_frame(store, 1, ROW)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(vi.InputError, match=r"No space left.*not saved"):
        set_frame(store, 2, ROW)
    assert list(store.file.get_frames("a.mp4")) == vi.read_tracks(path)["frame"].tolist() == [1]


def test_edit_follows_symbolic_link(path, videos, tmp_path):
    (link := tmp_path / "link.csv").symlink_to(path)
    set_frame(LabelStore(link, videos), 1, ROW)
    assert link.is_symlink()
    assert len(vi.read_tracks(path)) == 1
