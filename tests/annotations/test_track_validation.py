import zipfile
from contextlib import nullcontext

import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.annotations.boxes import BOX_COLUMNS, TRACK_COLUMNS
from vidinterp.annotations.labels import read_labels

INSIDE = (10, 10, 100, 80)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Five ids for one video of 160×96."""
    path = write_numbered_video(tmp_path_factory.mktemp("videos") / "clip.mp4", 8)
    return vi.read_manifest(pd.DataFrame({"video": [*"abcde"], "path": str(path)}))


def create_tracks(*boxes, video="a"):
    return pd.DataFrame(
        [(video, i, 0, "cat", *b) for i, b in enumerate(boxes)], columns=TRACK_COLUMNS
    )


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([INSIDE] * 3 + [(160, 0, 200, 50)] * 2, r"row 3.*160×96.*outside"),
        ([(-30, 0, -1, 50)], "outside"),
        ([INSIDE, (90, 40, 150, 140)], r"row 1.*over 10%"),
        ([(0.1, 0.2, 0.7, 1.04), (-0.01, 0.2, 1.2, 0.9)], "fractions"),
    ],
)
def test_read_tracks_raises_on_boxes_at_another_scale(videos, boxes, message):
    with pytest.raises(vi.InputError, match=message):
        vi.read_tracks(create_tracks(*boxes), videos)


def test_read_tracks_raises_on_one_normalized_video():
    tracks = pd.concat([create_tracks(INSIDE, INSIDE), create_tracks((0, 0, 0.5, 1), video="b")])
    with pytest.raises(vi.InputError, match="'b' has corners that are fractions"):
        vi.read_tracks(tracks)


@pytest.mark.parametrize(
    "boxes", [[(-40, -3, 166, 101)], [INSIDE, INSIDE, INSIDE, (150, 10, 230, 80)]]
)
def test_read_tracks_keeps_ordinary_overshoot(videos, boxes):
    tracks = vi.read_tracks(create_tracks(*boxes), videos)
    assert list(map(tuple, tracks[BOX_COLUMNS].to_numpy())) == boxes


@pytest.mark.parametrize("outside_box", [(160, 0, 200, 50), (-30, 0, -1, 50), (10, 400, 50, 450)])
@pytest.mark.parametrize("inside_count", [1, 6])
def test_read_tracks_reads_single_outside_box_as_absent(videos, outside_box, inside_count):
    tracks = vi.read_tracks(create_tracks(*[INSIDE] * inside_count, outside_box), videos)
    assert tracks["x1"].isna().tolist() == [False] * inside_count + [True]
    assert set(tracks["track"]) == {"0"}
    pd.testing.assert_frame_equal(vi.read_tracks(tracks, videos), tracks)


def test_read_tracks_raises_when_most_boxes_of_one_video_are_outside(videos):
    inside = [create_tracks(*[INSIDE] * 8, video=video) for video in "abcd"]
    with pytest.raises(vi.InputError, match=r"'e'.*outside the frame"):
        vi.read_tracks(pd.concat([*inside, create_tracks((200, 9, 250, 50), video="e")]), videos)


@pytest.mark.parametrize(
    ("columns", "expected_x2"),
    [
        ({"width": 80, "height": 48}, 100),
        ({"Image Width": "80", "Image Height": "48"}, 100),
        ({"width": 48, "height": 38}, 50),  # the box's size
        ({"width": 160, "height": 96}, 50),
        ({"width": "wide", "height": 1.8}, 50),
    ],
)
def test_read_tracks_rescales_from_other_size_columns(videos, columns, expected_x2):
    tracks = create_tracks((2, 2, 50, 40)).assign(**columns)
    assert vi.read_tracks(tracks, videos)["x2"].tolist() == [expected_x2]
    assert vi.read_tracks(tracks)["x2"].tolist() == [50]


def test_read_tracks_raises_when_stated_size_is_transposed(videos):
    with pytest.raises(vi.InputError, match=r"160×96.*swapped"):
        vi.read_tracks(create_tracks(INSIDE).assign(frame_width=96, frame_height=160), videos)


def test_boxes_of_a_smaller_copy_need_their_frame_size(videos, tmp_path):
    boxes = [[(i, j, 70, 40) for j in range(4)] for i in range(5)]
    tracks = pd.concat(create_tracks(*b, video=v) for v, b in zip("abcde", boxes, strict=True))
    tracks.to_csv(tmp_path / "small.csv", index=False)
    with pytest.raises(vi.InputError, match=r"top left quadrant.*frame_width"):
        vi.read_tracks(tmp_path / "small.csv", videos)
    tracks.assign(frame_width=80, frame_height=48).to_csv(tmp_path / "small.csv", index=False)
    assert vi.read_tracks(tmp_path / "small.csv", videos)[BOX_COLUMNS].iloc[-1].tolist() == [
        8,
        6,
        140,
        80,
    ]
    with pytest.raises(vi.InputError, match="frame_height"):
        vi.read_tracks(tracks.assign(frame_width=80), videos)


@pytest.mark.parametrize(("x_step", "y_step", "is_refused"), [(4, 3, False), (17, 12, True)])
def test_small_actors_are_refused_only_if_they_span_a_smaller_copy(
    videos, tmp_path, x_step, y_step, is_refused
):
    corners = [[(i * x_step, j * y_step) for j in range(4)] for i in range(5)]
    boxes = [[(x, y, x + 8, y + 10) for x, y in each] for each in corners]
    tracks = pd.concat(create_tracks(*b, video=v) for v, b in zip("abcde", boxes, strict=True))
    tracks.to_csv(tmp_path / "small.csv", index=False)
    with pytest.raises(vi.InputError, match="quadrant") if is_refused else nullcontext():
        assert len(vi.read_tracks(tmp_path / "small.csv", videos)) == 20


def test_export_picks_checks_suggested_boxes(videos, tmp_path):
    tracks = create_tracks((300, 200, 400, 300))
    assert len(read_labels(tracks, videos).table) == 1
    with pytest.raises(vi.InputError, match="outside the frame"):
        vi.export_picks(tracks.assign(frame=3), videos, tmp_path / "out", "cvat", tracks)


@pytest.mark.parametrize("name", ["Total", "GRAND TOTAL:", "Average", "Gesamt", "合計"])
def test_read_tracks_raises_on_a_row_of_totals(name):
    tracks = create_tracks((1, 2, 30, 40), (5, 6, 70, 80), (6, 8, 100, 120))
    tracks.loc[2, "video"] = name
    with pytest.raises(vi.InputError, match=f"row 2: '{name}'"):
        vi.read_tracks(tracks)


def test_read_tracks_raises_on_a_table_without_a_drawn_row():
    with pytest.raises(vi.InputError, match="none is a label"):
        vi.read_tracks(create_tracks(INSIDE).assign(drawn=False))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("b.csv", "video,frame,x,y,w,h\na,1,5,5,9,9\n"),
        ("b.json", '{"images": [], "annotations": [{"bbox": [5, 5, 9, 9]}]}'),
    ],
)
def test_read_tracks_raises_on_other_box_format_in_directory(tmp_path, name, text):
    create_tracks(INSIDE).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / name).write_text(text)
    with pytest.raises(vi.InputError, match=name):
        vi.read_tracks(tmp_path)


@pytest.mark.parametrize("content", [b"video,frame,x1,y1,x2,y2\na,x,1,1,5,5\n", b"\xff\xfe"])
def test_read_tracks_error_names_zip_member(tmp_path, content):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("round/a.csv", content)
    with pytest.raises(vi.InputError, match=r"all\.zip/round/a\.csv"):
        vi.read_tracks(tmp_path / "all.zip")


def test_label_attribute_reads_column(capsys):
    tracks = create_tracks(INSIDE, INSIDE).assign(track=[0, 1], Action=["swing", None])
    assert vi.read_tracks(tracks, label_attribute="action")["label"].tolist() == ["swing", "cat"]
    assert not capsys.readouterr().err
    vi.read_tracks(tracks)
    assert "'Action'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        "coco.json",
        "train_COCO2017.json",
        "voc.xml",
        "yolov8.zip",
        "mot.csv",
        "cvat.json",
        "cocoFormat.json",
        "instances_val2017.json",
    ],
)
def test_write_tracks_raises_on_the_name_of_another_format(videos, tmp_path, name):
    with pytest.raises(vi.InputError, match="format="):
        vi.write_tracks(create_tracks(INSIDE), tmp_path / name, videos)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format"),
    [("motion.csv", None), ("from_cvat.csv", None), ("coco-cvat.xml", None), ("mot17.csv", "csv")],
)
def test_write_tracks_accepts_an_unambiguous_name(videos, tmp_path, name, format):
    path = vi.write_tracks(create_tracks(INSIDE), tmp_path / name, videos, format=format)
    assert vi.read_tracks(path, videos)[BOX_COLUMNS].to_numpy().tolist() == [list(INSIDE)]
    with pytest.raises(vi.InputError, match="format='coco'"):
        vi.write_tracks(create_tracks(INSIDE), path, videos, format="coco")
