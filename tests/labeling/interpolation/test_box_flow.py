from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

import vidinterp as vi
from tests.helpers.detectors import Net, create_wrapped_detector
from vidinterp.annotations.boxes import BOX_COLUMNS, compute_box_iou
from vidinterp.annotations.labels import read_labels
from vidinterp.labeling.interpolation import box_flow, optical_flow
from vidinterp.labeling.interpolation.box_flow import propagate_boxes, propagate_label_sets
from vidinterp.labeling.interpolation.filling import fill_tracks
from vidinterp.labeling.interpolation.linear import interpolate_boxes

WIDTH, HEIGHT, SIDE, FRAME_COUNT = 160, 120, 36, 13
# Out and back, so that a linear line between the ends stands still.
LEFTS = 30 + 4 * np.minimum(np.arange(FRAME_COUNT), np.arange(FRAME_COUNT)[::-1])
TRUE_BOXES = np.array([[left, 40, left + SIDE, 40 + SIDE] for left in LEFTS], float)


def create_tracks(*rows, video="moving"):
    table = [
        (video, f, track, "actor", *(box if box is not None else [np.nan] * 4))
        for f, track, box in rows
    ]
    return pd.DataFrame(table, columns=["video", "frame", "track", "label", *BOX_COLUMNS])


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("videos"), np.random.default_rng(0)
    background, texture = (
        (mean + 300 * gaussian_filter(rng.normal(size=shape), 2)).clip(0, 255).astype(np.uint8)
        for mean, shape in ((90, (HEIGHT, WIDTH)), (170, (SIDE, SIDE)))
    )
    for name, lefts in {"still": [30] * FRAME_COUNT, "moving": LEFTS}.items():
        (root / name).mkdir()
        for frame, left in enumerate(lefts):
            image = background.copy()
            image[40 : 40 + SIDE, left : left + SIDE] = texture
            Image.fromarray(image).save(root / name / f"{frame}.png")
    names = ["still", "moving"]
    return vi.read_manifest(pd.DataFrame({"video": names, "path": [str(root / n) for n in names]}))


@pytest.fixture(scope="module")
def moving_video(videos):
    return vi.Video(videos["path"][1])


def test_propagate_label_sets_keeps_sets_apart_and_computes_each_flow_once(
    moving_video, monkeypatch
):
    label_sets = [
        create_tracks(*((frame, "a", TRUE_BOXES[frame]) for frame in drawn))
        for drawn in ([0], [], [6], [2, 11], [12])
    ]
    expected = [propagate_boxes(labels, moving_video) for labels in label_sets]
    compute_flow = Mock(wraps=optical_flow.compute_optical_flow)
    monkeypatch.setattr(optical_flow, "compute_optical_flow", compute_flow)
    actual = propagate_label_sets(label_sets, moving_video)
    for table, expected_table in zip(actual, expected, strict=True):
        pd.testing.assert_frame_equal(table, expected_table)
    assert compute_flow.call_count == 2 * (FRAME_COUNT - 1)


@pytest.mark.slow
@pytest.mark.parametrize("drawn", [[0], [6], [12], [0, 12], [2, 3, 11]])
def test_propagate_boxes_follows_actor_and_keeps_drawn_boxes(moving_video, drawn):
    labels = create_tracks(*((frame, "a", TRUE_BOXES[frame]) for frame in drawn))
    propagated, linear = (
        propagate_boxes(labels, moving_video),
        interpolate_boxes(labels, FRAME_COUNT),
    )
    assert compute_box_iou(linear[BOX_COLUMNS], TRUE_BOXES).min() < 0.5
    assert compute_box_iou(propagated[BOX_COLUMNS], TRUE_BOXES).min() > 0.75
    np.testing.assert_array_equal(propagated.loc[drawn, BOX_COLUMNS], TRUE_BOXES[drawn])


def test_propagate_boxes_keeps_track_spans(moving_video):
    static_box = [110, 10, 150, 50]
    labels = create_tracks(
        *[(0, "a", TRUE_BOXES[0]), (0, "b", static_box), (5, "a", None), (7, "b", static_box)],
        *[(8, "a", TRUE_BOXES[8]), (11, None, None)],
    )
    propagated = propagate_boxes(labels, moving_video)
    pd.testing.assert_frame_equal(
        propagated.drop(columns=BOX_COLUMNS),
        interpolate_boxes(labels, FRAME_COUNT).drop(columns=BOX_COLUMNS),
    )
    actor = propagated[propagated["track"] == "a"]
    assert compute_box_iou(actor[BOX_COLUMNS], TRUE_BOXES[actor["frame"]]).min() > 0.8
    assert (
        compute_box_iou(propagated.loc[propagated["track"] == "b", BOX_COLUMNS], static_box).min()
        > 0.95
    )
    assert propagate_boxes(create_tracks((4, None, None)), moving_video).empty


@pytest.mark.slow
def test_fill_tracks_is_dense_as_truth_and_sparse_as_labels(videos, tmp_path):
    labels = vi.read_tracks(create_tracks((6, "a", TRUE_BOXES[6]), (FRAME_COUNT - 1, None, None)))
    filled = fill_tracks(labels, videos)
    saved = vi.write_tracks(filled, tmp_path / "written.csv")
    assert (
        compute_box_iou(
            read_labels(saved, videos, dense=True).table[BOX_COLUMNS][:-1], TRUE_BOXES[:-1]
        ).min()
        > 0.75
    )
    filled.to_csv(tmp_path / "pandas.csv")
    for source in (
        filled,
        saved,
        tmp_path / "pandas.csv",
        vi.write_tracks(filled, tmp_path / "t.xml"),
    ):
        pd.testing.assert_frame_equal(
            vi.read_tracks(source, videos).drop(columns="track"), labels.drop(columns="track")
        )
    for source in (saved, filled[["video", "frame", "drawn"]]):
        assert len(vi.select(videos, source, "100%", "random")) == 2 * FRAME_COUNT - 2


def test_propagate_boxes_holds_box_beyond_limit_and_side_on_edge(moving_video, monkeypatch):
    monkeypatch.setattr(box_flow, "MAX_PROPAGATION_FRAMES", 3)
    boxes = propagate_boxes(create_tracks((0, "a", [30, 40, 66, HEIGHT])), moving_video)[
        BOX_COLUMNS
    ].to_numpy()
    assert boxes[3, 2] > 70
    assert (boxes[3:] == boxes[3]).all()
    assert (boxes[:, 3] == HEIGHT).all()


def test_mgw_view_propagates_boxes_when_carry_is_set(videos):
    labels, truth = (
        create_tracks(*((f, "a", TRUE_BOXES[f]) for f in frames))
        for frames in ([0, 12], range(FRAME_COUNT))
    )
    view = vi.explore(videos, labels=labels, truth=truth)

    def get_error():
        return view._get_targets(view.frame_source, wait=True).error

    assert get_error().max() == pytest.approx(1 - 12 / 60)  # offset by 24 of 36 pixels
    before = view._build_summary()["stats"][-1]
    view.carry = True
    assert get_error().max() < 0.25
    assert view._build_summary()["stats"][-1] != before


@pytest.mark.slow
def test_study_trains_on_propagated_boxes_when_carry_is_set(videos, tmp_path):
    truth = pd.concat(
        [
            create_tracks(*((f, "a", TRUE_BOXES[f]) for f in range(FRAME_COUNT)), video=v)
            for v in videos["video"]
        ]
    )
    grid = {"carry": [False, True], "budgets": "10%"}
    videos, options = videos.assign(split=["test", "train"]), {"steps": 2, "batch": 2}
    study = vi.study(
        videos, truth, tmp_path, grid, 1, detector=create_wrapped_detector(Net()), **options
    )
    assert study.rounds["picks"].nunique() == 1
    trained = [vi.load_detector(tmp_path / "models" / key, Net()) for key in study.rounds["model"]]
    assert trained[0].settings["weights"] != trained[1].settings["weights"]
    assert study.differences(carry=False)["carry"].tolist() == [True]
    with pytest.raises(vi.InputError, match="without quotes"):
        vi.study(videos, truth, tmp_path, {"carry": "false"})
