"""`evaluate` on detections tables, against plain loops, pycocotools and a published example."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.annotations.boxes import BOX_COLUMNS, compute_box_iou
from vidinterp.annotations.labels import BoxLabels
from vidinterp.labeling.evaluation import box_scoring, matching, measures, pixel_counts
from vidinterp.labeling.evaluation.evaluator import compute_evaluation

COLUMNS = ["video", "frame", "track", "label", *BOX_COLUMNS]
seeds = st.integers(0, 2**32 - 1)
few_examples = settings(max_examples=15, deadline=None, derandomize=True)


def list_videos(truth):
    """A manifest whose files do not exist."""
    ids = truth["video"].unique()
    return pd.DataFrame({"video": ids, "path": [f"/missing/{i}.mp4" for i in ids], "label": None})


def evaluate_parsed(detections, truth):
    return compute_evaluation(detections, None, list_videos(truth), BoxLabels(truth), None)


def create_actors(rng, actor_count, class_count, spread):
    """Actors in three videos, at most `spread` pixels apart. With a spread of 0, boxes coincide."""
    rows = []
    for video, track in product("abc", range(actor_count)):
        label, start = f"class {rng.integers(class_count)}", rng.integers(3)
        box = np.array([10, 10, 50, 60]) + rng.uniform(0, spread, 4)
        frames = range(start, start + rng.integers(2, 6))
        rows += [(video, frame, str(track), label, *box) for frame in frames]
    return pd.DataFrame(rows, columns=COLUMNS)


def add_noise(truth, rng, deviation=0.08):
    """Two shifted copies of most boxes, each scored under its own class and two random ones."""
    boxes = pd.concat([truth, truth.assign(track=truth["track"] + "b")], ignore_index=True)
    sizes = np.tile(boxes[["x2", "y2"]].to_numpy() - boxes[["x1", "y1"]].to_numpy(), 2)
    boxes[BOX_COLUMNS] += sizes * rng.normal(0, deviation, sizes.shape)
    boxes = boxes.sample(frac=0.8, random_state=rng)
    others = [boxes.assign(label=rng.choice(truth["label"].unique(), len(boxes))) for _ in "12"]
    rows = pd.concat([boxes, *others]).drop_duplicates(COLUMNS[:4], ignore_index=True)
    return rows.assign(score=rng.random(len(rows)))


def list_instances(rows, keys):
    """Each box or tube, as (video, label, {frame: corners}, mean score)."""
    instances = {}
    for row in rows.to_dict("records"):
        instances.setdefault(tuple(row[key] for key in keys), []).append(row)
    return [
        (
            group[0]["video"],
            group[0]["label"],
            {row["frame"]: [row[name] for name in BOX_COLUMNS] for row in group},
            np.mean([row.get("score", 1) for row in group]),
        )
        for group in instances.values()
    ]


def compute_plain_iou(a, b):
    return sum(compute_box_iou(a[f], b[f]) for f in a.keys() & b.keys()) / len(a.keys() | b.keys())


def compute_plain_map(detected, truth, threshold):
    values = []
    for label in {instance[1] for instance in truth}:
        unmatched, hits = [instance for instance in truth if instance[1] == label], []
        true_count = len(unmatched)
        for video, _, boxes, _ in sorted(
            (d for d in detected if d[1] == label), key=lambda d: -d[3]
        ):
            iou = [t[0] == video and compute_plain_iou(boxes, t[2]) for t in unmatched]
            hits.append(max(iou, default=0) >= threshold)
            if hits[-1]:
                unmatched.pop(np.argmax(iou))
        precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
        values.append(sum(precision[k:].max() for k in np.flatnonzero(hits)) / true_count)
    return np.mean(values)


def link_plainly(detections):
    tracks = {index: index for index in detections.index}
    for _, rows in detections.groupby(["video", "label"]):
        boxes, frames = rows[BOX_COLUMNS].to_numpy(), rows["frame"].to_numpy()
        iou = compute_box_iou(boxes[:, None], boxes)
        for frame in np.unique(frames):
            links = iou * np.outer(frames == frame - 1, frames == frame)
            while links.any():
                i, j = np.unravel_index(links.argmax(), links.shape)
                tracks[rows.index[j]], links[i], links[:, j] = tracks[rows.index[i]], 0, 0
    return detections.assign(track=pd.Series(tracks))


@pytest.mark.slow
@few_examples
@given(seeds, st.integers(1, 12), st.integers(1, 5), st.sampled_from([0, 2, 30]), st.booleans())
def test_perfect_boxes_score_one(seed, actor_count, class_count, spread, has_all_classes):
    rng = np.random.default_rng(seed)
    truth = create_actors(rng, actor_count, class_count, spread)
    detections = truth.assign(score=rng.uniform(0.6, 1, len(truth)))
    if has_all_classes:
        others = [
            truth[truth["label"] != k].assign(label=k, score=0.01) for k in set(truth["label"])
        ]
        detections = pd.concat([detections, *others]).sort_values("label")
    result = evaluate_parsed(detections.sample(frac=1, random_state=rng), truth)
    for table in (result.summary.to_frame().T, result.by_class, result.by_area):
        assert np.allclose(table.loc[:, "mask_iou":], 1)
    assert result.summary["frames"] == len(truth.drop_duplicates(["video", "frame"]))


@pytest.mark.slow
@settings(few_examples, max_examples=25)
@given(seeds, st.integers(1, 12), st.integers(1, 5), st.sampled_from([1, 3, 12]), st.booleans())
def test_perfect_boxes_score_one_without_tracks(seed, actor_count, class_count, side, is_dense):
    """Actors jump on a grid of `side` × `side` positions, so they cross, coincide and tie."""
    rng = np.random.default_rng(seed)
    rows = []
    for video, track in product("ab", range(actor_count)):
        label = f"class {rng.integers(class_count)}"
        for frame in np.unique(rng.integers(8, size=8)):  # The actor leaves and returns.
            x, y = 10 * rng.integers(side, size=2)
            rows.append((video, frame, str(track), label, x, y, x + 40, y + 40))
    truth = pd.DataFrame(rows, columns=COLUMNS)
    detections = truth.assign(score=1.0)
    if is_dense:  # Every box is scored under every class.
        labels = sorted(set(truth["label"]))
        detections = pd.concat(truth.assign(label=k, score=truth["label"] == k) for k in labels)
    detections = detections.drop(columns="track").astype({"score": float})
    result = evaluate_parsed(detections.sample(frac=1, random_state=rng), truth)
    for table in (result.summary.to_frame().T, result.by_class, result.by_area):
        assert np.allclose(table.loc[:, "mask_iou":], 1)


def test_returning_actor_is_one_true_tube_only_for_tracked_detections(capsys):
    truth = pd.DataFrame([("a", f, "0", "run", 0, 0, 9, 9) for f in (0, 1, 5, 6)], columns=COLUMNS)
    first_visit = truth[:2].assign(score=0.9)
    keys = ["video_map@0.5", "video_map@0.75"]
    assert evaluate_parsed(first_visit, truth).summary[keys].tolist() == [1, 0]
    assert "splits or joins" not in capsys.readouterr().err
    untracked = evaluate_parsed(first_visit.drop(columns="track"), truth)
    assert untracked.summary[keys].tolist() == [0.5, 0.5]
    assert "splits or joins 1 of 1 true track" in capsys.readouterr().err


@settings(few_examples, max_examples=50)
@given(seeds)
def test_match_detections_equals_plain_loop(seed):
    rng = np.random.default_rng(seed)
    iou, scores = rng.integers(-8, 11, (9, 5)).clip(0) / 10, rng.integers(4, size=9) / 4
    pairs, thresholds = matching.Pairs(*iou.nonzero(), iou[iou > 0]), np.arange(1, 11) / 10
    expected = np.zeros((9, 10), bool)
    for column, threshold in enumerate(thresholds):
        remaining = iou.copy()
        for row in np.argsort(-scores, kind="stable"):
            if remaining[row].max() >= threshold:
                expected[row, column], remaining[:, remaining[row].argmax()] = True, 0
    np.testing.assert_array_equal(matching.match_detections(scores, pairs, thresholds), expected)


@pytest.mark.slow
@few_examples
@given(seeds, st.booleans())
def test_map_equals_plain_loops(seed, has_tracks):
    rng = np.random.default_rng(seed)
    truth = create_actors(rng, 3, 2, 15)
    detections = add_noise(truth, rng)
    summary = evaluate_parsed(detections.drop(columns=[] if has_tracks else "track"), truth).summary
    is_top = detections["score"] == detections.groupby(COLUMNS[:3])["score"].transform("max")
    tracked = detections if has_tracks else link_plainly(detections)
    truth = truth if has_tracks else link_plainly(truth)
    for name, rows, keys in [
        ("frame_map", detections, COLUMNS[:4]),
        ("frame_map_top_class", detections[is_top], COLUMNS[:4]),
        ("video_map", tracked, ["video", "track", "label"]),
    ]:
        instances = list_instances(rows, keys), list_instances(truth, keys)
        for threshold in (0.2, 0.5, 0.75):
            expected = compute_plain_map(*instances, threshold)
            assert summary[f"{name}@{threshold}"] == pytest.approx(expected)


@pytest.mark.slow
def test_map_equals_pycocotools_on_ucf101_24_multi_actor_videos(data):
    truth = vi.read_tracks(data / "ucf101_24/pyannot.pkl").dropna(subset="x1")
    ids = truth.loc[truth.duplicated(["video", "frame"]), "video"].unique()[::25]
    truth = truth[truth["video"].isin(ids) & (truth["frame"] < 60)][COLUMNS]
    assert truth.duplicated(["video", "frame"]).mean() > 0.3
    assert truth["label"].nunique() > 3
    detections = add_noise(truth, np.random.default_rng(0))
    summary = evaluate_parsed(detections, truth).summary

    image_ids, category_ids = {}, {label: i for i, label in enumerate(truth["label"].unique())}
    datasets = COCO(), COCO()
    for dataset, rows in zip(datasets, (truth.assign(score=1), detections), strict=True):
        dataset.dataset["annotations"] = [
            {"id": i, "image_id": image_ids.setdefault((r.video, r.frame), len(image_ids))}
            | {"category_id": category_ids[r.label], "bbox": [r.x1, r.y1, r.x2 - r.x1, r.y2 - r.y1]}
            | {"score": r.score, "area": 1, "iscrowd": 0}
            for i, r in enumerate(rows.itertuples(), 1)
        ]
        dataset.dataset["images"] = [{"id": i} for i in image_ids.values()]
        dataset.dataset["categories"] = [{"id": i} for i in category_ids.values()]
        dataset.createIndex()
    coco = COCOeval(*datasets, "bbox")
    # With a fine grid of recalls, COCO's AP is within 1 / 4,000 of the all-point AP.
    coco.params.recThrs = (np.arange(2000) + 0.5) / 2000
    coco.params.areaRng, coco.params.maxDets = [[0, 2]], [1000]
    coco.evaluate()
    coco.accumulate()
    by_threshold = coco.eval["precision"].mean(axis=(1, 2, 3, 4))
    actual = summary[["frame_map@0.5", "frame_map@0.75", "frame_map@0.5:0.95"]].tolist()
    assert actual == pytest.approx([*by_threshold[[0, 5]], by_threshold.mean()], abs=2.5e-4)
    assert 0.1 < actual[2] < actual[0] < 0.9

    tubes = [list_instances(rows, ["video", "track", "label"]) for rows in (detections, truth)]
    assert summary["video_map@0.5"] == pytest.approx(compute_plain_map(*tubes, 0.5))


def test_map_reproduces_published_example(data):
    def read_boxes(name, columns):
        rows = [
            [file.stem, *map(float, line.split()[1:])]
            for file in sorted((data / "ap_example" / name).glob("*.txt"))
            for line in filter(None, file.read_text().splitlines())
        ]
        table = pd.DataFrame(rows, columns=["video", *columns]).assign(frame=0, label="person")
        table[["x2", "y2"]] += table[["x1", "y1"]].to_numpy() + 1
        return table.assign(track=table.index)

    truth = read_boxes("groundtruths", BOX_COLUMNS)
    summary = evaluate_parsed(read_boxes("detections", ["score", *BOX_COLUMNS]), truth).summary
    assert summary[["frame_map@0.3", "video_map@0.3"]].tolist() == pytest.approx([0.2457] * 2, 2e-4)


@few_examples
@given(seeds)
def test_count_box_pixels_equals_rasterization(seed):
    rng = np.random.default_rng(seed)
    corners = np.sort(rng.uniform(-5, 45, (30, 2, 2)), axis=1).reshape(-1, 4)
    rows = pd.DataFrame(corners, columns=BOX_COLUMNS).assign(video=0, step=rng.integers(8, size=30))
    counts = pixel_counts.count_box_pixels(rows[:20], rows[20:], np.array([[40, 30]]))
    assert set(counts.index) == set(rows["step"][20:])
    y, x = np.indices((30, 40))[..., None] + 0.5
    is_inside = (
        (corners[:, 0] <= x) & (x < corners[:, 2]) & (corners[:, 1] <= y) & (y < corners[:, 3])
    )
    for step, actual in counts.iterrows():
        masks = is_inside & (rows["step"] == step).to_numpy()
        mask, true_mask = masks[..., :20].any(axis=2), masks[..., 20:].any(axis=2)
        assert actual.tolist() == [(mask & true_mask).sum(), (mask | true_mask).sum()]


@pytest.mark.slow
def test_video_weights_equal_repeated_videos():
    rng = np.random.default_rng(0)
    truth = create_actors(rng, 3, 2, 15)
    detections = add_noise(truth, rng)
    scores = box_scoring.score_boxes(detections, list_videos(truth), truth)
    actual = measures.compute_box_measures(scores, np.array([[2.0], [1], [0]])).iloc[0]
    repeated = [
        pd.concat([rows.query("video != 'c'"), rows.query("video == 'a'").assign(video="d")])
        for rows in (detections, truth)
    ]
    assert np.allclose(actual, evaluate_parsed(*repeated).summary[actual.index])


@pytest.mark.slow
def test_interval_of_class_accuracy_matches_binomial_deviation():
    rows = [(f"v{i}", 0, "0", "ab"[i % 2], 0, 0, 9, 9) for i in range(200)]
    truth = pd.DataFrame(rows, columns=COLUMNS)
    detections = truth.assign(label=truth["label"].mask(truth.index < 100, "a"), score=1.0)
    intervals = evaluate_parsed(detections, truth).intervals
    margin = 1.96 * np.sqrt(0.75 * 0.25 / 200)
    expected = [0.75, 0.75 - margin, 0.75 + margin]
    assert intervals.loc["class_accuracy"].tolist() == pytest.approx(expected, abs=0.008)
    assert intervals.loc["mask_iou"].tolist() == pytest.approx([1, 200 / 203.84, 1], abs=1e-4)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    path = write_numbered_video(tmp_path_factory.mktemp("videos") / "clip.mp4", 4)
    return pd.DataFrame({"video": ["clip"], "path": [str(path)]})


@pytest.fixture
def truth():
    actors = [("0", "run", 10, 10, 50, 50), ("1", "sit", 20, 10, 60, 50)]
    return pd.DataFrame([("clip", f, *a) for f in range(4) for a in actors], columns=COLUMNS)


def test_evaluate_reads_csv_and_coco_results(videos, truth, tmp_path):
    truth.drop(columns="track").assign(score=0.9).to_csv(tmp_path / "boxes.csv", index=False)
    summary = vi.evaluate(tmp_path / "boxes.csv", videos, truth).summary
    assert summary.tolist() == [1, 4] + [1] * 38

    images = [{"id": f + 7, "file_name": f"clip/{f:06}.jpg"} for f in range(4)]
    categories = [{"id": 3, "name": "run"}, {"id": 5, "name": "sit"}]
    results = [
        {"image_id": f + 7, "category_id": category, "bbox": [x, 10, 40, 40], "score": 0.9}
        for f, (category, x) in product(range(4), [(3, 10), (5, 20)])
    ]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "categories": categories}))
    (tmp_path / "results.json").write_text(json.dumps(results))
    result = vi.evaluate(tmp_path / "results.json", videos, truth, coco=tmp_path / "coco.json")
    assert result.summary.equals(summary)


def test_evaluate_and_uncertainty_open_each_video_once(videos, truth, tmp_path, monkeypatch):
    paths, open_file = [], vi.Video._open_file
    monkeypatch.setattr(vi.Video, "_open_file", lambda v: paths.append(v.path) or open_file(v))
    vi.evaluate(truth.assign(score=0.9), videos, truth)
    assert len(paths) == 1
    assert len(vi.uncertainty(truth.assign(score=0.9), videos, tmp_path).frames) == 4
    assert len(paths) == 2


def test_track_column_links_tubes_across_missed_frames(videos, truth, capsys):
    detections = truth[truth["frame"] != 1].assign(score=0.9)
    linked = vi.evaluate(detections.drop(columns="track"), videos, truth).summary
    assert "no row for 1 of 4 annotated frames, such as frame 1" in capsys.readouterr().err
    assert linked[["video_map@0.75", "frame_map@0.75"]].tolist() == [0, 0.75]
    assert vi.evaluate(detections, videos, truth).summary["video_map@0.75"] == 1


def test_equal_class_scores_share_class_accuracy(videos, truth):
    detections = pd.concat(truth.assign(label=label, score=0.3) for label in ("run", "sit"))
    summary = vi.evaluate(detections, videos, truth).summary
    assert summary[["class_accuracy", "mask_iou"]].tolist() == [0.5, 1]


def test_evaluate_accepts_detections_without_labels_or_boxes(videos, truth):
    result = vi.evaluate(truth.drop(columns="label").assign(score=0.9), videos, truth)
    assert not result.checks_class
    assert np.isnan(result.summary["class_accuracy"])
    assert result.summary["frame_map@0.5:0.95"] == 1
    empty = truth[["video", "frame"]].reindex(columns=[*COLUMNS, "score"])
    assert vi.evaluate(empty, videos, truth).summary["mask_iou":].dropna().tolist() == [0] * 37


def test_evaluate_ignores_class_of_person_detector_only_against_several(videos, truth, capsys):
    people = truth.assign(label="person", score=0.9)
    result = vi.evaluate(people, videos, truth)
    assert (result.checks_class, result.summary["frame_map@0.5"]) == (False, 1)
    assert "only the class 'person', which is none of the truth's 2" in capsys.readouterr().err
    result = vi.evaluate(people.assign(label="Run"), videos, truth)
    assert result.checks_class
    assert result.by_class.set_index("label")["class_accuracy"].to_dict() == {"Run": 1, "sit": 0}
    with pytest.raises(vi.InputError, match="such as 'person'"):
        vi.evaluate(people, videos, truth.assign(label="dog"))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": ["run", None] * 4}, "frame 0 of 'clip' has no label"),
        ({"label": "run", "track": "7"}, "repeats the track '7'"),
        ({"label": ["person", "dog"] * 4}, "none of the detector's, such as 'person'"),
    ],
)
def test_evaluate_raises_on_invalid_detections(videos, truth, columns, message):
    with pytest.raises(vi.InputError, match=message):
        vi.evaluate(truth.assign(score=0.9, **columns), videos, truth)


def test_hit_rates_on_true_masks_count_pixels_of_every_frame(videos, truth, tmp_path):
    (tmp_path / "clip").mkdir()
    for frame, height in enumerate([40, 32, 24, 8]):  # IoU 1, 0.8, 0.6 and 0.2
        mask = np.zeros((96, 160), np.uint8)
        mask[10 : 10 + height, 10:60] = 255
        Image.fromarray(mask).save(tmp_path / f"clip/{frame:05}.png")
    result = vi.evaluate(truth.assign(score=0.9), videos, tmp_path)
    expected = {"j": 0.7, "frame_hit_rate@0.2": 1, "frame_hit_rate@0.5": 0.75}
    expected |= {"frame_hit_rate@0.75": 0.5, "video_hit_rate@0.5": 1, "video_hit_rate@0.75": 0}
    assert result.summary[list(expected)].to_dict() == pytest.approx(expected)
    assert "frame_hit_rate" in repr(result)
