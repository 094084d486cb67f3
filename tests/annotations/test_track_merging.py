import zipfile

import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.annotation_tools import create_cvat_xml
from vidinterp.annotations.formats import sources

HEADER = "video,frame,track,label,x1,y1,x2,y2\n"


def create_box(x):
    return (x, 0, x + 20, 20)


def create_export(*tracks):
    """Return CVAT XML for `tracks`, each of which is {frame: x}."""
    return create_cvat_xml(
        [("cat", [(f, create_box(x), 1, 0) for f, x in track.items()]) for track in tracks]
    )


def list_trajectories(tracks):
    """Return each track as {frame: x}."""
    groups = tracks.dropna().groupby("track")
    return sorted((dict(zip(g["frame"], g["x1"], strict=True)) for _, g in groups), key=str)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return root


def test_later_export_extends_and_corrects_earlier_one(tmp_path, capsys):
    files = {
        "round2.xml": create_export({0: 0, 9: 100}, {0: 100, 9: 0}),
        "round10.xml": create_export({0: 100, 5: 60, 9: 0}, {0: 2, 9: 100}),
    }
    tracks = vi.read_tracks(write_files(tmp_path, files))
    assert list_trajectories(tracks) == [{0: 100, 5: 60, 9: 0}, {0: 2, 9: 100}]
    assert "disagree on 1 of the boxes" in capsys.readouterr().err


def test_repeated_export_replaces_only_its_frames(tmp_path, capsys):
    files = {
        "1.xml": create_export({0: 0, 5: 30, 9: 50}, {0: 100, 9: 100}),
        "2.xml": create_export({0: 0, 9: 50}),
    }
    assert list_trajectories(vi.read_tracks(write_files(tmp_path, files))) == [{0: 0, 5: 30, 9: 50}]
    assert "same task lacks 1 of the boxes, as on frame 5" in capsys.readouterr().err


def test_colliding_ids_are_joined_by_overlap(tmp_path):
    files = {
        "1.xml": create_export({0: 0}, {0: 100}),
        "2.xml": create_export({9: 105}, {9: 300}, {9: 5}),
    }
    tracks = vi.read_tracks(write_files(tmp_path, files))
    assert list_trajectories(tracks) == [{0: 0, 9: 5}, {0: 100, 9: 105}, {9: 300}]


def test_table_ids_are_stable_unless_boxes_conflict(tmp_path):
    files = {
        "1.csv": HEADER + "v,0,a,cat,0,0,20,20\nv,0,b,cat,100,0,120,20\nv,0,c,cat,200,0,220,20\n",
        "2.csv": HEADER + "v,9,a,cat,100,0,120,20\nv,9,b,,,,,\nv,0,c,cat,300,0,320,20\n",
    }
    tracks = vi.read_tracks(write_files(tmp_path, files))
    assert list_trajectories(tracks) == [{0: 0, 9: 100}, {0: 100}, {0: 200}, {0: 300}]
    assert tracks["track"][tracks["x1"].isna()].tolist() == ["b"]


def test_box_in_two_files_counts_once(tmp_path):
    untracked = "video,frame,label,x1,y1,x2,y2\na.mp4,0,cat,0.004,0,20,20\n"
    files = {
        "1.csv": untracked,
        "2.csv": untracked,
        "3.xml": create_export({0: 0, 9: 50}),
        "4.csv": untracked,
    }
    assert list_trajectories(vi.read_tracks(write_files(tmp_path, files))) == [{0: 0.004, 9: 50}]


def test_later_file_decides_whether_frame_is_empty(tmp_path):
    files = {
        "1.csv": HEADER + "v,0,0,cat,0,0,9,9\nv,5,,,,,,\n",
        "2.csv": HEADER + "v,0,,,,,,\nv,5,0,cat,0,0,9,9\n",
    }
    assert vi.read_tracks(write_files(tmp_path, files))["x1"].notna().tolist() == [False, True]


def test_read_tracks_skips_unrelated_files_in_directory(tmp_path, capsys):
    others = {
        "picks.csv": "video,frame\na.mp4,3\n",
        "manifest.csv": "path\na.mp4\n",
        "config.xml": "<View/>",
    }
    write_files(tmp_path, others | {"notes.txt": "x", "._1.xml": "junk", "old/labels.json": "[{}]"})
    with zipfile.ZipFile(tmp_path / "task.ZIP", "w") as archive:
        archive.writestr("../annotations.xml", create_export({0: 0}))
        archive.writestr("__MACOSX/annotations.xml", "junk")
        archive.writestr("more.csv", HEADER + "a.mp4,9,0,cat,5,0,25,20\n")
    assert list_trajectories(vi.read_tracks(tmp_path)) == [{0: 0, 9: 5}]
    assert capsys.readouterr().err.count("Skipped") == 4
    assert not (tmp_path.parent / "annotations.xml").exists()


def test_read_tracks_raises_on_invalid_table_in_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("good.xml", create_export({0: 0}))
        archive.writestr("in/bad.csv", "clip,frame,x1,y1,x2,y2\nv,0,0,0,9,9\n")
    with pytest.raises(vi.InputError, match=r"t\.zip/in/bad\.csv has no column 'video'"):
        vi.read_tracks(tmp_path)


def test_read_tracks_limits_zip_depth_and_size(tmp_path, monkeypatch):
    inner = write_files(tmp_path, {"0.xml": create_export({0: 0})}) / "0.xml"
    for depth in (1, 2, 3):
        with zipfile.ZipFile(tmp_path / f"{depth}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(inner, inner.name)
        inner = tmp_path / f"{depth}.zip"
    assert len(vi.read_tracks(tmp_path / "2.zip")) == 1
    with pytest.raises(vi.InputError, match="2 deep"):
        vi.read_tracks(tmp_path / "3.zip")
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 100)
    with pytest.raises(vi.InputError, match="unpacks to over"):
        vi.read_tracks(tmp_path / "1.zip")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "holds no tracks"),
        ("gone.xml", "No such file"),
        ("x.zip", "unpacked"),
        ("x.xlsx", "suffix '.xlsx'"),
    ],
)
def test_read_tracks_raises_on_source_without_tracks(tmp_path, name, message):
    if name.startswith("x"):
        (tmp_path / name).write_text("PK")
    with pytest.raises(vi.InputError, match=message):
        vi.read_tracks(tmp_path / name, pd.DataFrame({"path": ["a.mp4"]}))
