"""COCO, YOLO and MOT: exports are loaded by other libraries, and their files by `read_tracks`."""

import configparser
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from motmetrics.io import loadtxt
from PIL import Image
from pycocotools.coco import COCO
from supervision import DetectionDataset
from typer.testing import CliRunner

import vidinterp as vi
from tests.helpers.numbered_videos import read_frame_number, write_numbered_video
from vidinterp.annotations.boxes import BOX_COLUMNS, NO_BOX, TRACK_COLUMNS
from vidinterp.annotations.labels import BoxLabels, detect_label_type
from vidinterp.apps.cli.main import app

ROWS = [
    ("a", 0, "left", "no", 10, 10, 40, 50),
    ("a", 0, "right", "cat: #1", 100.5, 20, 160, 96),
    ("a", 2, "left", "no", 14, 10, 44, 50),
    ("a", 4, None, None, *NO_BOX),
    ("b/c", 1, "0", "no", 0, 0, 30, 20),
]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Segments of two files. The second starts at the frame that shows 106."""
    path = str(write_numbered_video(tmp_path_factory.mktemp("clips") / "clip.mp4", 9, 6))
    other = str(write_numbered_video(tmp_path_factory.mktemp("clips") / "b.mp4", 9, 6, first=100))
    columns = {"video": ["a", "b/c"], "path": [path, other], "split": ["train", "test"]}
    return vi.read_manifest(pd.DataFrame(columns | {"start": [0, 1], "end": [1, None]}))


@pytest.fixture(scope="module")
def filled(videos):
    return vi.fill_tracks(pd.DataFrame(ROWS, columns=TRACK_COLUMNS), videos, "linear", sigma=1)


@pytest.fixture(scope="module")
def exports(videos, filled, tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    return {f: vi.write_tracks(filled, root / f, videos, format=f) for f in ("coco", "yolo", "mot")}


def list_boxes(tracks):
    boxes = tracks.dropna(subset="x1").round(4)
    return sorted(map(tuple, boxes[["video", "frame", "label", *BOX_COLUMNS]].to_numpy()))


def test_fill_tracks_interpolates_linearly_with_mgw_weights(filled):
    left = filled[(filled["track"] == "left")]
    assert left["x1"].tolist() == [10, 12, 14, 14]
    assert left["weight"].tolist() == pytest.approx([1, np.exp(-0.5), 1, np.exp(-0.5)])
    assert filled.loc[filled["x1"].isna(), "weight"].tolist() == [1]


@pytest.mark.parametrize("options", [{"method": "cubic"}, {"sigma": -1}, {"sigma": "wide"}])
def test_fill_tracks_raises_on_invalid_parameter(videos, filled, options):
    with pytest.raises(vi.InputError, match=f"{next(iter(options))} must be"):
        vi.fill_tracks(filled, videos, **options)


@pytest.mark.slow
def test_pycocotools_loads_coco_export(exports):
    train, test = (COCO(exports["coco"] / f"{split}.json") for split in ("train", "test"))
    assert train.cats == test.cats
    images = list(train.imgs.values())
    pixels = [Image.open(exports["coco"] / image["file_name"]) for image in images]
    assert list(map(read_frame_number, pixels)) == [0, 1, 2, 3, 4]
    assert not train.imgToAnns[images[4]["id"]]
    boxes = {train.cats[a["category_id"]]["name"]: a for a in train.imgToAnns[images[1]["id"]]}
    assert boxes["no"]["bbox"] == [12, 10, 30, 40]
    assert boxes["cat: #1"]["area"] == 59.5 * 76
    assert boxes["no"]["weight"] == pytest.approx(np.exp(-0.5))
    assert len(train.loadRes([a | {"score": 1} for a in train.anns.values()]).anns) == 6
    first_test_image = exports["coco"] / next(iter(test.imgs.values()))["file_name"]
    assert read_frame_number(Image.open(first_test_image)) == 106


@pytest.mark.slow
def test_supervision_loads_yolo_export(exports):
    root = exports["yolo"]
    config = yaml.safe_load((root / "data.yaml").read_text())
    assert (config["val"], config["test"]) == ("images/train", "images/test")
    paths = (root / config["train"], root / "labels/train", root / "data.yaml")
    dataset = DetectionDataset.from_yolo(*map(str, paths))
    detections = {read_frame_number(image): boxes for _, image, boxes in dataset}
    assert {frame: len(d) for frame, d in detections.items()} == {0: 2, 1: 2, 2: 1, 3: 1, 4: 0}
    assert [dataset.classes[i] for i in detections[1].class_id] == ["no", "cat: #1"]
    assert np.allclose(detections[1].xyxy, [[12, 10, 42, 50], [100.5, 20, 160, 96]], atol=1e-3)


@pytest.mark.slow
def test_motmetrics_loads_mot_export(exports):
    (sequence,) = (exports["mot"] / "train").iterdir()
    rows = loadtxt(sequence / "gt/gt.txt", "mot16")  # It subtracts the pixel origin.
    assert sorted(rows.index) == [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1), (4, 1)]
    assert rows.loc[2, 1][:5].tolist() == pytest.approx([12, 10, 30, 40, np.exp(-0.5)])
    (parser := configparser.ConfigParser()).read(sequence / "seqinfo.ini")
    assert parser.getint("Sequence", "seqLength") == len(list(sequence.glob("img1/*.jpg"))) == 6
    assert read_frame_number(Image.open(sequence / "img1/000003.jpg")) == 2


@pytest.mark.parametrize("format", ["coco", "yolo", "mot"])
@pytest.mark.parametrize("source", ["directory", "zip", "no manifest"])
def test_export_reads_back_with_drawn_and_weight(exports, videos, filled, tmp_path, format, source):
    path, manifest = exports[format], None if source == "no manifest" else videos
    if source == "zip":
        path = shutil.make_archive(tmp_path / "export", "zip", path)
    assert detect_label_type(path) is BoxLabels
    labels = vi.read_tracks(path, manifest)
    assert list_boxes(labels) == list_boxes(filled[filled["drawn"]])
    assert labels.loc[labels["x1"].isna(), "frame"].tolist() == [4]
    dense = pd.read_csv(vi.write_tracks(path, tmp_path / "dense.csv", manifest))
    assert list_boxes(dense) == list_boxes(filled)
    assert sorted(dense["weight"]) == pytest.approx(sorted(filled["weight"]))


def test_coco_file_has_images_beside_it(videos, filled, tmp_path):
    path = vi.write_tracks(filled, tmp_path / "labels.json", videos, format="coco")
    assert all(
        (tmp_path / i["file_name"]).is_file() for i in json.loads(path.read_text())["images"]
    )
    assert set(vi.read_tracks(path, videos)["track"].dropna()) == {"left", "right", "0"}


def test_export_omits_boxless_frame_that_a_track_spans(videos, tmp_path, capsys):
    rows = [*ROWS[:3], ("a", 1, "right", None, *NO_BOX)]
    path = vi.write_tracks(
        pd.DataFrame(rows, columns=TRACK_COLUMNS), tmp_path, videos, format="coco"
    )
    assert [i["frame"] for i in json.loads((path / "train.json").read_text())["images"]] == [0, 2]
    assert "fill_tracks" in capsys.readouterr().err


def test_write_tracks_keeps_an_existing_dataset(exports, videos, filled, tmp_path):
    with pytest.raises(vi.InputError, match="new or empty directory"):
        vi.write_tracks(filled, exports["yolo"], videos, format="mot", overwrite=True)
    with pytest.raises(vi.InputError, match="Pass videos"):
        vi.write_tracks(filled, tmp_path, format="yolo")
    with pytest.raises(vi.InputError, match="format='mot' writes a directory"):
        vi.write_tracks(filled, tmp_path / "gt.txt", videos, format="mot")


@pytest.mark.parametrize("delimiter", [",", ", ", " ", "\t", ";"])
def test_read_tracks_reads_mot_from_cvat(videos, tmp_path, delimiter):
    text = "1,7,10.5,12,20,30,1,2,1.0\r\n3,7,18,12,20,30,1,2,1.0\r\n3,8,1,1,5,5,0,1,1.0\r\n\r\n"
    (tmp_path / "gt.txt").write_text(text.replace(",", delimiter), "utf-8-sig")
    (tmp_path / "labels.txt").write_text("car\nwalker")
    tracks = vi.read_tracks(tmp_path / "gt.txt", videos[:1])
    assert tracks.to_numpy().tolist() == [
        ["a", 0, "7", "walker", 10.5, 12, 30.5, 42],
        ["a", 2, "7", "walker", 18, 12, 38, 42],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0,1,1,1,5,5,1,1,1", "row 2: frame is 0"),
        ("2,1,1,1,5", "row 2: expected 6 to 10 numbers"),
        ("2,1,,1,5,5,1,1,1", "row 2: expected 6 to 10 numbers"),
        ("2,1,1,1,-5,5,1,1,1", "row 2: the box is inverted"),
        ("7,1,1,1,5,5,1,1,1", "row 2: frame 6 is past the end"),
    ],
)
def test_read_tracks_names_invalid_mot_row(videos, tmp_path, line, message):
    (tmp_path / "a.txt").write_text(f"1,1,1,1,5,5,1,1,1\n{line}")
    with pytest.raises(vi.InputError, match=message):
        vi.read_tracks(tmp_path / "a.txt", videos)


def test_read_tracks_reads_coco_from_cvat(videos, tmp_path):
    """CVAT lists every frame, and marks the boxes that it interpolated."""
    size = {"width": 320, "height": 192}
    images = [{"id": i + 1, "file_name": f"frame_{i:06d}.PNG", **size} for i in range(4)]
    states = [{"track_id": 0, "keyframe": i != 1, "action": "run"} for i in range(3)]
    box = {"category_id": 5, "bbox": [20, 20, 40, 60]}
    annotations = [box | {"image_id": i + 1, "attributes": s} for i, s in enumerate(states)]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 5, "name": "x"}]}
    (path := tmp_path / "instances_default.json").write_text(json.dumps(content))
    tracks = vi.read_tracks(path, videos[:1], label_attribute="action")
    assert list_boxes(tracks) == [("a", frame, "run", 10, 10, 30, 40) for frame in (0, 2)]
    assert len(tracks) == 2
    with pytest.raises(vi.InputError, match=r"frame_000000\.PNG' names no video"):
        vi.read_tracks(path, videos)


@pytest.mark.parametrize(
    ("config", "text", "label_file"),
    [
        ("data.yaml", "names: [car, no]", "train/labels/take_2_00002.txt"),
        ("data.yaml", "names: {0: car, 1: no}", "labels/val/take_2/00002.txt"),
        ("obj.names", "car\nno\n", "obj_train_data/take_2/00002.txt"),
    ],
)
def test_read_tracks_matches_yolo_files_to_image_sequence(tmp_path, config, text, label_file):
    (sequence := tmp_path / "take_2").mkdir()
    for number in 1, 2, 3:
        Image.new("RGB", (100, 50)).save(sequence / f"{number:05d}.jpg")
    (path := tmp_path / "yolo" / label_file).parent.mkdir(parents=True)
    path.write_text("1 0.5 0.5 0.2 0.4\n")
    (tmp_path / "yolo" / config).write_text(text)
    manifest = pd.DataFrame({"video": ["take_2"], "path": [str(sequence)]})
    tracks = vi.read_tracks(tmp_path / "yolo", manifest)
    assert list_boxes(tracks) == [("take_2", 1, "no", 40, 15, 60, 35)]
    path.write_text("2 0.5 0.5 0.2 0.4\n")
    with pytest.raises(vi.InputError, match=r"row 1 of .*00002\.txt: class '2'"):
        vi.read_tracks(tmp_path / "yolo", manifest)


def test_read_tracks_reads_coco_whose_numbers_and_flags_are_text(exports, videos, tmp_path):
    path = exports["coco"] / "train.json"
    content = json.loads(path.read_text(), parse_int=str, parse_float=str)
    text = json.dumps(content).replace("true", '"true"').replace("false", '"False"')
    (tmp_path / "text.json").write_text(text)
    tracks = vi.read_tracks(tmp_path / "text.json", videos)
    assert tracks["x1"].count() == 3
    pd.testing.assert_frame_equal(tracks, vi.read_tracks(path, videos))


@pytest.mark.parametrize(
    ("format", "name", "message"),
    [("mot", "gt.txt", r"gt\.txt, row 1: .* 'My export'"), ("yolo", "data.yaml", "not valid YAML")],
)
def test_read_tracks_raises_on_malformed_dataset_file(
    exports, videos, tmp_path, format, name, message
):
    path = next(shutil.copytree(exports[format], tmp_path / format).rglob(name))
    path.write_text(f"My export\n{path.read_text()}")
    with pytest.raises(vi.InputError, match=message):
        vi.read_tracks(tmp_path, videos)


@pytest.mark.parametrize("format", ["coco", "yolo", "mot"])
def test_filled_box_on_labeled_frame_does_not_read_back_as_drawn(videos, tmp_path, format):
    rows = [
        *[("a", frame, "A", "p", 10, 20, 50, 60) for frame in (0, 4)],
        ("a", 2, "B", "p", 80, 30, 120, 90),
        *[("a", frame, "C", "p", 130, 5, 150, 25) for frame in (0, 4)],
    ]
    labels = pd.DataFrame(rows, columns=TRACK_COLUMNS)
    dense = vi.fill_tracks(labels, videos, "linear")
    path = vi.write_tracks(dense, tmp_path / "out", videos, format=format)
    assert list_boxes(vi.read_tracks(path, videos)) == list_boxes(labels)


@pytest.mark.parametrize(
    ("format", "expected_frames"), [("mot", [0, 0, 1, 3, 3]), ("yolo", [0, 0, 3, 3])]
)
def test_lost_object_removes_its_row_from_mot_and_its_frame_from_yolo(
    videos, tmp_path, capsys, format, expected_frames
):
    left, right = (10, 20, 50, 60), (80, 30, 120, 90)
    rows = [("a", f, "A", "p", *(NO_BOX if f == 2 else left), f == 0) for f in range(4)]
    rows += [("a", f, "B", "p", *(NO_BOX if f in (1, 2) else right), f == 0) for f in range(4)]
    tracks = pd.DataFrame(rows, columns=[*TRACK_COLUMNS, "drawn"])
    path = vi.write_tracks(tracks, tmp_path / "out", videos, format=format)
    log = capsys.readouterr().err
    assert "lost an object on 2 frames" in log
    assert "--fill" not in log
    dense = pd.read_csv(vi.write_tracks(path, tmp_path / "dense.csv", videos))
    assert dense["frame"].tolist() == expected_frames


@pytest.mark.parametrize("format", ["coco", "yolo", "mot"])
def test_export_gives_box_without_label_the_class_of_its_video(videos, tmp_path, format):
    rows = [("a", 0, "0", "Run", 10, 20, 50, 60), ("a", 0, "1", None, 70, 20, 90, 60)]
    tracks = pd.DataFrame([*rows, ("b/c", 0, "0", None, 10, 20, 50, 60)], columns=TRACK_COLUMNS)
    path = vi.write_tracks(tracks, tmp_path, videos.assign(label=["run", "walk"]), format=format)
    assert sorted(vi.read_tracks(path, videos)["label"]) == ["Run", "Run", "walk"]


def test_filled_boxes_do_not_count_as_overshoot(videos, tmp_path):
    rows = [("a", frame, "0", "p", 100, 20, x2, 90) for frame, x2 in enumerate([140, 150, 190])]
    dense = vi.fill_tracks(pd.DataFrame(rows, columns=TRACK_COLUMNS), videos, "linear")
    table = pd.read_csv(vi.write_tracks(dense, tmp_path / "dense.csv", videos))
    assert table["x2"].tolist() == [140, 150, 190, 190, 190, 190]
    with pytest.raises(vi.InputError, match="over 10%"):
        vi.read_tracks(dense.assign(drawn=True), videos)


@pytest.fixture
def run_export(videos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    videos.to_csv("manifest.csv", index=False)
    pd.DataFrame(ROWS, columns=TRACK_COLUMNS).to_csv("labels.csv", index=False)
    return lambda options: CliRunner().invoke(app, f"export manifest.csv {options}".split())


def test_export_command_fills_and_writes(run_export):
    run_export("--labels labels.csv --out out --format yolo --fill linear --sigma 0")
    index = pd.read_csv("out/frame_index.csv")
    assert index.loc[index["video"] == "a", "weight"].tolist() == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[(f"--out a.{s}", "--fill sam2 needs a format") for s in ("pkl", "xml", "zip", "json")],
        ("--out dataset", "Cannot write"),
        ("--out a.csv --format yolo", "format='yolo' writes a directory"),
        ("--out labels.csv", "labels.csv exists"),
        ("--out . --format mot", "new or empty directory"),
        ("--out out --format mot --run out/run", "--run out/run is inside --out out"),
    ],
)
def test_export_command_validates_output_before_filling(run_export, monkeypatch, options, message):
    monkeypatch.setattr(vi, "fill_tracks", lambda *_, **__: pytest.fail("fill_tracks was called"))
    result = run_export(f"--labels labels.csv --fill sam2 {options}")
    assert message in f"{result.output} {result.exception}"


def test_export_command_keeps_filled_columns_with_label_attribute(run_export):
    columns = {"drawn": [True, False], "weight": [1, 0.5], "confidence": [1, 0.75]}
    tracks = pd.DataFrame([ROWS[0], ROWS[2]], columns=TRACK_COLUMNS).assign(**columns, action="run")
    tracks.to_csv("dense.csv", index=False, sep=";", decimal=",")
    run_export("--labels dense.csv --out out.csv --label-attribute action")
    expected = {"label": ["run", "run"], **columns}
    assert pd.read_csv("out.csv")[list(expected)].to_dict("list") == expected
    assert list(vi.read_tracks("out.csv")) == TRACK_COLUMNS
    assert len(vi.read_tracks(tracks.assign(confidence="high"))) == 1
    tracks.assign(video="unknown").to_csv("unknown.csv", index=False)
    result = run_export(
        "--labels dense.csv --labels unknown.csv --out b.csv --label-attribute action"
    )
    assert "'unknown'" in f"{result.output} {result.exception}"
