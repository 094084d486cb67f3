import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.annotations.boxes import TRACK_COLUMNS

HEADER = ",".join(TRACK_COLUMNS) + "\n"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return str(write_numbered_video(tmp_path_factory.mktemp("clips") / "a.mp4", 30, 10))


@pytest.fixture
def read_csv(tmp_path):
    def read_text(text, videos=None):
        (tmp_path / "tracks.csv").write_text(text, "utf-8")
        return vi.read_tracks(tmp_path / "tracks.csv", videos)

    return read_text


def test_read_tracks_returns_typed_sorted_table(read_csv):
    tracks = read_csv(
        HEADER + "007,5,,,,,,\n007,2,left,NA,1,2,3.5,4\n007,3,left,,,,,\n-x,0,1,=A1,0,0,9,9\n"
    )
    assert tracks.astype(object).where(tracks.notna(), None).to_numpy().tolist() == [
        ["007", 2, "left", "NA", 1, 2, 3.5, 4],
        ["007", 3, "left", "NA", None, None, None, None],
        ["007", 5, None, None, None, None, None, None],
        ["-x", 0, "1", "=A1", 0, 0, 9, 9],
    ]
    pd.testing.assert_frame_equal(vi.read_tracks(tracks), tracks)


def test_read_tracks_reads_spreadsheet_csv(read_csv):
    header = "Video;Frame;Track ID;Class;X min;Y min;X max;Y max"
    spreadsheet = f"\ufeffRound 1\r\n\r\n{header}\r\nv;2;0;é;1,5;2;3;4\r\n"
    pd.testing.assert_frame_equal(
        read_csv(spreadsheet), read_csv(HEADER + "v,2,0,é,1.5,2,3,4\n" * 2)
    )


def test_read_tracks_reads_concatenated_files(read_csv):
    text = "\ufeffpath,frame,x1,y1,x2,y2\nv,{},0,0,9,9\n"
    assert read_csv(text.format(1) + text.format(2))["frame"].tolist() == [1, 2]


def test_read_tracks_unifies_spellings(read_csv):
    tracks = read_csv(HEADER + "v,0,1,Brush hair,0,0,9,9\nv,5,1.0,brush_hair,0,0,9,9\n")
    assert tracks[["track", "label"]].to_numpy().tolist() == [["1", "Brush hair"]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b.mp4,0,0,cat,0,0,5,5", "no video 'b.mp4'"),
        ("same.mp4,0,0,cat,0,0,5,5", "could be 'x' or 'y'"),
        ("a,30,0,cat,0,0,5,5", "frame 30 is past the end of 'a', whose frames are 0 to 29"),
        ("a,-1,0,cat,0,0,5,5", "count from 0"),
        ("a,1.5,0,cat,0,0,5,5", "an integer"),
        ("a,1,0,cat,9,0,5,5", "inverted"),
        ("a,1,0,cat,0,0,0,0", "empty"),
        ("a,1,0,cat,0,0,inf,5", "infinite"),
        ("a,1,0,cat,0,0,,5", "lacks a corner"),
        ("a,0,0,cat,1,1,5,5", "twice"),
    ],
)
def test_read_tracks_error_names_row(read_csv, clip, row, message):
    videos = pd.DataFrame({"video": [*"axy"], "path": [clip, "x/same.mp4", "y/same.mp4"]})
    with pytest.raises(vi.InputError, match=rf"tracks\.csv, row 3: .*{message}"):
        read_csv(f"{HEADER}a,0,0,cat,0,0,5,5\n{row}\n", videos)


def test_read_tracks_raises_on_other_box_conventions(read_csv):
    with pytest.raises(vi.InputError, match="corners x1"):
        read_csv("video,frame,x,y,w,h\nv,0,1,1,5,5\n")
    with pytest.raises(vi.InputError, match="fractions"):
        read_csv(HEADER + "v,0,0,cat,0.1,0.1,0.5,1\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "video"),
    [
        ("day 1 (é).avi", "one"),
        ("/data/upload/3/0a1b2c3d-day_1_e\u0301.mp4", "one"),
        ("C:\\clips\\y\\same.mp4", "y"),
        ("x/same", "x"),
        ("deadbeef-1.mp4", "hex"),
        ("1.mp4", "plain"),
        ("0a1b2c3d-Recording_at_10.00AM.mov", "mac"),
    ],
)
def test_read_tracks_matches_id_then_file_name(read_csv, name, video):
    paths = ["day 1 (é).avi", "x/same.mp4", "y/same.mp4", "deadbeef-1.mp4", "1.mp4"]
    paths.append("Recording at 10.00\u202fAM.mov")
    videos = pd.DataFrame({"video": ["one", "x", "y", "hex", "plain", "mac"], "path": paths})
    assert read_csv(f"{HEADER}{name},99,0,cat,0,0,5,5\n", videos)["video"].tolist() == [video]


@pytest.mark.slow
def test_read_tracks_reads_float_flag_and_ignores_other_columns(read_csv):
    rows = "a,0,0,cat,0,0,5,5,high,1.0\na,1,0,cat,0,0,5,5,low,0.0\na,2,0,cat,0,0,5,5,,\n"
    assert read_csv(f"{HEADER.strip()},uncertainty,drawn\n{rows}")["frame"].tolist() == [0, 2]


@pytest.mark.slow
def test_read_tracks_converts_file_frames_to_segment_frames(read_csv, clip, capsys):
    videos = vi.read_manifest(pd.DataFrame({"path": clip, "start": [0.5, 1], "end": [1.5, 2]}))
    first_id, second_id = videos["video"]
    by_id = read_csv(f"{HEADER}{second_id},3,0,cat,0,0,5,5\n", videos)
    assert by_id[["video", "frame"]].to_numpy().tolist() == [[second_id, 3]]
    rows = (
        "a.mp4,7,0,cat,0,0,5,5\na.mp4,13,1,cat,0,0,5,5\na.mp4,16,0,,,,,\na.mp4,25,2,cat,0,0,5,5\n"
    )
    by_file = read_csv(HEADER + rows, videos)
    assert by_file[["video", "frame"]].to_numpy().tolist() == [
        [first_id, 2],
        [first_id, 8],
        [second_id, 3],
    ]
    assert "ignored 1 label outside" in capsys.readouterr().err
    with pytest.raises(vi.InputError, match="past the end"):
        read_csv(f"{HEADER}{second_id},10,0,cat,0,0,5,5\n", videos)


def test_read_tracks_links_untracked_boxes_by_overlap(read_csv):
    rows = [
        (0, "cat", 0),
        (0, "cat", 50),
        (9, "cat", 52),
        (9, "dog", 1),
        (9, "cat", 4),
        (20, "cat", 90),
    ]
    text = "".join(f"v,{frame},{label},{x},0,{x + 10},10\n" for frame, label, x in rows)
    tracks = read_csv("video,frame,label,x1,y1,x2,y2\n" + text)
    assert tracks["track"].tolist() == [*"011203"]


def test_read_tracks_adds_untracked_box_to_overlapping_track(read_csv):
    rows = "v,0,0,cat,0,0,9,9\nv,10,0,cat,40,0,49,9\nv,5,,cat,70,0,79,9\nv,5,-1,cat,21,0,30,9\n"
    assert read_csv(HEADER + rows)["track"].tolist() == [*"0100"]


@pytest.mark.slow
def test_write_tracks_escapes_text_and_requires_overwrite(tmp_path):
    tracks = vi.read_tracks(
        pd.DataFrame(
            [("-id", 1, 0, "=1+1", 0.1, 0, 1 / 3, 9), ("-id", 2, *[np.nan] * 6)],
            columns=TRACK_COLUMNS,
        )
    )
    path = vi.write_tracks(tracks, tmp_path / "t.csv")
    assert ",=" not in path.read_text()
    pd.testing.assert_frame_equal(vi.read_tracks(path), tracks, check_exact=True)
    with pytest.raises(vi.InputError, match="exists"):
        vi.write_tracks(tracks.iloc[:1], path)
    assert len(vi.read_tracks(vi.write_tracks(tracks.iloc[:1], path, overwrite=True))) == 1
