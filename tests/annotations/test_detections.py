import json

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import vidinterp as vi
from tests.helpers.detectors import FRAME_COUNT, HEIGHT, WIDTH, write_squares
from vidinterp.annotations import detections
from vidinterp.annotations.detections import DETECTION_COLUMNS

ROWS = [
    ("v0", 0, "red", 0.75, 1.0, 2.0, 11.0, 22.0),
    ("v1", 3, "blue", 0.25, 4.0, 4.0, 20.5, 30.0),
    ("v0", 5, None, *[np.nan] * 5),
]
TABLE = pd.DataFrame(ROWS, columns=DETECTION_COLUMNS)
RESULTS = [
    {"image_id": 7, "category_id": 1, "bbox": [1, 2, 10, 20], "score": 0.75},
    {"image_id": 8, "category_id": 5, "bbox": [8, 8, 33, 52], "score": 0.25},
]
DATASET = {
    "images": [
        {"id": 7, "file_name": "v0/000000.jpg", "width": WIDTH, "height": HEIGHT},
        {"id": 8, "file_name": "v1/000003.jpg", "width": 2 * WIDTH, "height": 2 * HEIGHT},
        {"id": 9, "file_name": "a.jpg", "video": "v0", "frame": 5},
    ],
    "categories": [{"id": 1, "name": "red"}, {"id": 5, "name": "blue"}],
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp("squares"), ["train", "test"])[0]


def read_coco(directory, videos, results=RESULTS, dataset=DATASET):
    (directory / "results.json").write_text(json.dumps(results))
    (directory / "coco.json").write_text(json.dumps(dataset))
    return vi.read_detections(directory / "results.json", videos, coco=directory / "coco.json")


def test_read_detections_keeps_empty_frames_of_spreadsheet_csv(tmp_path, videos):
    TABLE.rename(columns=str.upper).to_csv(tmp_path / "d.csv", sep=";", decimal=",", index=False)
    assert_frame_equal(vi.read_detections(tmp_path / "d.csv", videos), TABLE)


def test_read_detections_converts_coco_results_to_video_pixels(tmp_path, videos):
    assert_frame_equal(read_coco(tmp_path, videos), TABLE)


@pytest.mark.parametrize("indent", [None, 2])
def test_arrow_parser_of_coco_results_equals_json_parser(indent):
    results = [result | {"segmentation": {"counts": "a]\n"}} for result in RESULTS]
    actual = detections._parse_results_with_arrow(json.dumps(results, indent=indent))
    expected = detections._list_result_columns(results)
    assert {key: values.tolist() for key, values in actual.items()} == {
        key: np.ravel(values).tolist() for key, values in expected.items()
    }


@pytest.mark.parametrize("extra", ["},{", [{"a": 1}, {"a": 2}]])
def test_read_detections_reads_coco_results_with_nested_objects(tmp_path, videos, extra):
    results = [result | {"extra": extra} for result in RESULTS]
    assert_frame_equal(read_coco(tmp_path, videos, results), TABLE)


def test_read_detections_matches_coco_ids_that_are_text(tmp_path, videos):
    results = json.loads(json.dumps(RESULTS), parse_int=str, parse_float=str)
    assert_frame_equal(read_coco(tmp_path, videos, results), TABLE)


def test_read_detections_marks_every_image_as_seen_when_coco_results_are_empty(tmp_path, videos):
    table = read_coco(tmp_path, videos, [])
    assert (table["frame"].tolist(), table["score"].count()) == ([0, 3, 5], 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 99}, "row 1: image_id 99"),
        ({"category_id": 0}, "row 1: category_id 0"),
        ({"bbox": [1, 2]}, "not a list of image_id"),
        ({"score": "high"}, "'high'"),
    ],
)
def test_read_detections_rejects_invalid_coco_result(tmp_path, videos, change, message):
    with pytest.raises(vi.InputError, match=message):
        read_coco(tmp_path, videos, [RESULTS[0] | change])


def test_read_detections_needs_coco_file_for_ids(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps(RESULTS))
    with pytest.raises(vi.InputError, match="--coco"):
        vi.read_detections(tmp_path / "results.json")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.assign(score=100 * TABLE["score"]), "score is 75"),
        (TABLE.drop(columns="score"), "no column 'score'"),
        (TABLE.assign(y2=np.nan), "all be finite"),
        (TABLE.assign(x1=TABLE["x1"] + 12), "inverted"),
        (TABLE.assign(frame=FRAME_COUNT), "past the end"),
        (TABLE.assign(video="other"), "no frame of the manifest's videos"),
        (TABLE[:1].assign(x1=0.1, y1=0.1, x2=0.5, y2=0.5), "fractions"),
        (TABLE[:0], "no detections"),
    ],
)
def test_read_detections_rejects_invalid_table(videos, table, message):
    with pytest.raises(vi.InputError, match=message):
        vi.read_detections(table, videos)


def test_read_detections_reads_box_without_area_as_nothing_found(videos):
    table = vi.read_detections(TABLE[:1].assign(x2=1.0), videos)
    assert (table["frame"].tolist(), table["score"].count()) == ([0], 0)


@pytest.mark.parametrize("class_count", [1, 12])
def test_read_detections_ignores_only_box_of_video_outside_frame(videos, class_count):
    box = WIDTH + 5, 2, WIDTH + 20, 22
    rows = [ROWS[0], *[("v1", 3, f"class {i}", 0.05, *box) for i in range(class_count)]]
    table = vi.read_detections(pd.DataFrame(rows, columns=DETECTION_COLUMNS), videos)
    assert table.dropna(subset="score")["video"].tolist() == ["v0"]
    assert set(table["video"]) == {"v0", "v1"}


@pytest.mark.parametrize(("x1", "message"), [(WIDTH + 5, "outside the frame"), (5, "over 10%")])
def test_read_detections_rejects_many_boxes_of_larger_resolution(videos, x1, message):
    rows = [("v0", frame, "red", 0.5, x1, 2, 2 * WIDTH, 22) for frame in range(10)]
    with pytest.raises(vi.InputError, match=message):
        vi.read_detections(pd.DataFrame(rows, columns=DETECTION_COLUMNS), videos)


def test_read_detections_omits_other_videos_and_keeps_tracks(videos):
    table = vi.read_detections(TABLE.assign(track=[1, 2, np.nan]), videos[1:])
    assert table[["video", "track"]].to_numpy().tolist() == [["v1", "2"]]
