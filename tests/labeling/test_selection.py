import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.annotations.mask_png import save_mask
from vidinterp.labeling import apu, strategies
from vidinterp.labeling.strategies import STRATEGIES
from vidinterp.runs.job import execute_job
from vidinterp.runs.records import Record

LENGTHS = {"a.mp4": 30, "b.mp4": 10, "c.mp4": 20, "held_out.mp4": 25}
NO_LABELS = pd.DataFrame({"video": [], "frame": []})


def create_frames(**values_by_video):
    rows = [(v, i, u) for v, values in values_by_video.items() for i, u in enumerate(values)]
    return pd.DataFrame(rows, columns=["video", "frame", "uncertainty"])


def create_labels(**frames):
    return pd.DataFrame([(v, f) for v in frames for f in frames[v]], columns=["video", "frame"])


def list_frames(picks):
    return list(zip(picks["video"], picks["frame"], strict=True))


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    for name, length in LENGTHS.items():
        write_numbered_video(directory / name, length, size=(32, 32))
    videos = pd.DataFrame({"path": list(LENGTHS), "split": ["train"] * 3 + ["test"]})
    videos.to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


@pytest.fixture(scope="module")
def run(manifest):
    def compute_record(row, _):
        frame_count = LENGTHS[row["video"]]
        rng = np.random.default_rng(frame_count)
        # Only the maps of c.mp4 have contrast, which increases with the frame index.
        contrast = np.arange(1, frame_count + 1)[:, None, None] * 12 * (row["video"] == "c.mp4")
        maps = (np.indices((frame_count, 16, 16))[2] % 2 * contrast).astype(np.uint8)
        values = rng.random(frame_count) + 9 * (row["split"] == "test")
        return Record({"frame": np.arange(frame_count), "uncertainty": values}, {"maps": maps})

    run_directory = manifest.parent / "run"
    execute_job(
        run_directory,
        "uncertainty",
        {},
        vi.read_manifest(manifest),
        lambda row: iter([]),
        compute_record,
    )
    return vi.open_run(run_directory)


def run_algorithm_1(rows, labels, budget, lam):
    """Rescore every frame after each pick. `labels` maps (video, frame) to has_actor."""
    finite = [u for *_, u in rows if not math.isnan(u)]

    def scale_uncertainty(video, frame, u):
        if not math.isnan(u):
            return (
                (u - min(finite)) / (max(finite) - min(finite)) if max(finite) > min(finite) else 0
            )
        video_labels = sorted(f for v, f in labels if v == video)
        sides = [f for f in video_labels if f < frame][-1:] + [
            f for f in video_labels if f > frame
        ][:1]
        return float(bool(sides) and all(labels[video, f] for f in sides))

    order = list(dict.fromkeys(video for video, *_ in rows))
    candidates = {(v, f): scale_uncertainty(v, f, u) for v, f, u in rows if (v, f) not in labels}
    labeled, picks = list(labels), []
    while candidates and len(picks) < budget:
        sort_keys = []
        for (video, frame), u in candidates.items():
            d = min((abs(frame - f) for v, f in labeled if v == video), default=math.inf)
            score = lam * u + (1 - lam) * (1 - math.exp(-(d**2) / (2 * (8 / 3) ** 2)))
            sort_keys.append((score, d, -order.index(video), -frame))
        score, d, video, frame = max(sort_keys)
        picks.append((order[-video], -frame, score, d))
        labeled.append(picks[-1][:2])
        del candidates[picks[-1][:2]]
    return picks


@pytest.mark.slow
@settings(max_examples=120)
@given(
    seed=st.integers(0, 10**6),
    lam=st.sampled_from([0.5, 0.5, 0, 0.3, 1]),
    levels=st.sampled_from([1, 2, 5, 10**6]),
    nan_fraction=st.sampled_from([0, 0.3, 1]),
    block=st.sampled_from([1, 3, 16, 256]),
    max_vectorized_gap=st.sampled_from([0, 20, 2048]),
)
def test_apu_matches_literal_algorithm_1(
    seed, lam, levels, nan_fraction, block, max_vectorized_gap
):
    rng = np.random.default_rng(seed)
    rows, labels = [], {}
    for video in "bac"[: rng.integers(1, 4)]:
        step = rng.choice([1, 1, 7])
        for frame in range(0, rng.integers(1, 70) * step, step):
            rows.append(
                (video, frame, math.nan if rng.random() < nan_fraction else rng.integers(levels))
            )
        labels |= {(video, f): rng.random() < 0.7 for f in rng.integers(0, 80, rng.integers(4))}
    rows = [rows[i] for i in rng.permutation(len(rows))]
    boxes = [(*key, *([0, 0, 5, 5] if actor else [None] * 4)) for key, actor in labels.items()]
    budget = int(rng.integers(1, 45))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(apu, "_BLOCK_SIZE", block)
        patch.setattr(strategies, "_MAX_VECTORIZED_GAP", max_vectorized_gap)
        picks = vi.select(
            pd.DataFrame(rows, columns=["video", "frame", "uncertainty"]),
            pd.DataFrame(boxes, columns=["video", "frame", "x1", "y1", "x2", "y2"]),
            budget,
            lam=lam,
        )
    expected = run_algorithm_1(rows, labels, budget, lam)
    assert list_frames(picks) == [pick[:2] for pick in expected]
    assert picks["score"].tolist() == pytest.approx([pick[2] for pick in expected])
    assert picks["distance"].tolist() == [pick[3] for pick in expected]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("budget", "pick_count"), [(0, 0), (1, 1), (17, 17), ("10%", 6), ("100%", 48)]
)
def test_select_returns_valid_picks_for_every_strategy(run, strategy, budget, pick_count):
    labels = create_labels(**{"a.mp4": [0, 7], "b.mp4": range(10), "held_out.mp4": [1]})
    picks = vi.select(run, labels, budget, strategy)
    assert list(picks) == ["rank", "video", "frame", "score", "uncertainty", "distance"]
    assert picks["rank"].tolist() == list(range(1, pick_count + 1))
    assert picks["frame"].dtype == np.int64
    assert len(set(list_frames(picks)) - set(list_frames(labels))) == pick_count
    assert "held_out.mp4" not in set(picks["video"])
    uncertainties = run.frames.set_index(["video", "frame"])["uncertainty"]
    labeled = list_frames(labels)
    for _, video, frame, _, uncertainty, distance in picks.itertuples(index=False):
        assert uncertainty == uncertainties[video, frame]
        assert distance == min((abs(frame - f) for v, f in labeled if v == video), default=math.inf)
        labeled.append((video, frame))
    pd.testing.assert_frame_equal(vi.select(run.path, labels, budget, strategy), picks)


def test_select_ignores_other_splits_unless_requested(run):
    train = run.frames[run.frames["split"] == "train"].drop(columns="split")
    pd.testing.assert_frame_equal(vi.select(run, NO_LABELS, 9), vi.select(train, NO_LABELS, 9))
    assert set(vi.select(run, NO_LABELS, 9, split="test")["video"]) == {"held_out.mp4"}
    assert len(vi.select(run, NO_LABELS, "100%", split="all")) == 85


def test_select_defaults_to_stored_labels(run, monkeypatch):
    labels = vi.select(run, NO_LABELS, 5)[["video", "frame"]]
    monkeypatch.setattr(run, "load_table", {"labels": labels}.get)
    assert not set(list_frames(vi.select(run, None, 5))) & set(list_frames(labels))


@pytest.mark.parametrize("strategy", ["random", "equidistant"])
def test_model_free_strategy_picks_one_frame_per_unlabeled_video(manifest, strategy):
    assert vi.select(manifest, None, 3, strategy)["video"].tolist() == ["a.mp4", "b.mp4", "c.mp4"]
    uneven = create_frames(long=[0] * 500, short=[0] * 2, shorter=[0])
    assert vi.select(uneven, None, 3, strategy)["video"].nunique() == 3


def test_equidistant_breaks_ties_at_random():
    picks = vi.select(
        create_frames(**{f"v{i:02}": [0] * 5 for i in range(40)}), None, 10, "equidistant"
    )
    assert picks["video"].max() > "v20"


def test_random_depends_only_on_seed(manifest):
    first, repeated, other = (
        list_frames(vi.select(manifest, None, 9, "random", seed=s)) for s in (1, 1, 2)
    )
    assert first == repeated != other


@pytest.mark.parametrize(
    ("labeled_frames", "budget", "expected"),
    [([], 1, [15]), ([], 3, [5, 15, 25]), ([0, 29], 2, [10, 19]), ([15], 2, [5, 25])],
)
def test_equidistant_spaces_picks_between_labels(labeled_frames, budget, expected):
    picks = vi.select(
        create_frames(v=[0] * 30), create_labels(v=labeled_frames), budget, "equidistant"
    )
    assert picks["frame"].tolist() == expected


@pytest.mark.slow
@given(st.sets(st.integers(0, 14), max_size=14), st.integers(1, 15))
def test_equidistant_never_picks_frame_twice(labeled_frames, budget):
    picks = vi.select(
        create_frames(v=[0] * 15), create_labels(v=labeled_frames), budget, "equidistant"
    )
    assert len(set(picks["frame"]) - labeled_frames) == min(budget, 15 - len(labeled_frames))


def test_local_strategies_allocate_budget_by_video_length():
    frames = create_frames(certain=np.linspace(0, 0.1, 60), uncertain=np.linspace(0.9, 1, 30))
    assert set(vi.select(frames, None, 3)["video"]) == {"uncertain"}
    local = vi.select(frames, None, 3, "apu_local")
    assert local["video"].tolist() == ["uncertain", "certain", "certain"]
    assert local["distance"].min() > 4
    assert list_frames(vi.select(frames, None, 3, "uncertainty")) == [
        ("uncertain", 29),
        ("certain", 59),
        ("certain", 58),
    ]


def test_videos_strategy_ranks_by_mean_uncertainty():
    frames = create_frames(spike=[0, 0, 1], high=[0.6, 0.6], low=[0.1])
    assert list_frames(vi.select(frames, None, 3, "videos")) == [
        ("high", 0),
        ("high", 1),
        ("spike", 0),
    ]


def test_entropy_defers_frames_near_labels(run):
    picks = vi.select(run, create_labels(**{"c.mp4": [19]}), 3, "entropy")
    assert list_frames(picks) == [("c.mp4", 14), ("c.mp4", 9), ("c.mp4", 4)]
    is_near_label = (vi.select(run, NO_LABELS, "100%", "entropy")["distance"] <= 4).tolist()
    assert is_near_label == sorted(is_near_label)


def test_select_reads_csv_files_of_another_model(tmp_path, capsys):
    (tmp_path / "scores.csv").write_text(
        "Video;Frame;Uncertainty\nx/007.mp4;0;0,9\nx/007.mp4;9;0,5\nx/007.mp4;30;\n"
    )
    (tmp_path / "labels.csv").write_text("video,frame\n007.mp4,0\nother.mp4,9\n")
    picks = vi.select(tmp_path / "scores.csv", [tmp_path / "labels.csv"], "5")
    assert list_frames(picks) == [("x/007.mp4", 30), ("x/007.mp4", 9)]
    assert "1 other video, such as 'other.mp4'" in capsys.readouterr().err


def test_select_ignores_labels_of_same_name_in_other_directory():
    labels = create_labels(**{"train/1.mp4": [0], "test/1.mp4": [1]})
    assert list_frames(vi.select(create_frames(**{"train/1.mp4": [0, 0]}), labels, 1)) == [
        ("train/1.mp4", 1)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.05,), "budget .*'5%'.* got 0.05"),
        ((-1,), "budget .* got -1"),
        ((10**30,), f"budget .* got {10**30}"),
        (("120%",), "budget .* got '120%'"),
        ((1, "best"), "strategy .*'apu_local'.* got 'best'"),
        ((1, "entropy"), "maps"),
    ],
)
def test_select_raises_when_argument_is_invalid(arguments, message):
    with pytest.raises(vi.InputError, match=message):
        vi.select(create_frames(v=[0, 1]), None, *arguments)


def test_select_raises_when_source_is_invalid(manifest):
    with pytest.raises(vi.InputError, match="random or equidistant"):
        vi.select(manifest, None, 1)
    with pytest.raises(vi.InputError, match=r"row 2.*Total"):
        vi.select(create_frames(v=[1, 2], Total=[3]), None, 1)
    with pytest.raises(vi.InputError, match=r"row 1.*listed above"):
        vi.select(create_frames(v=[0, 1]).assign(frame=0), None, 1)


def test_select_lists_all_unreadable_videos(manifest):
    videos = pd.concat(
        [vi.read_manifest(manifest)[["path"]], pd.DataFrame({"path": ["x.mp4", "y.mp4"]})]
    )
    with pytest.raises(vi.InputError, match=r"2 of the 6 videos.*\n.*x\.mp4.*\n.*y\.mp4"):
        vi.select(videos, None, 1, "random")


def test_apu_ignores_missing_detection_beside_empty_mask(tmp_path):
    frames = pd.DataFrame({"video": np.repeat(list("abc"), 9), "frame": [*range(9)] * 3})
    frames.loc[frames["video"] == "c", "uncertainty"] = 0.1
    for video, number in [("a", 0), ("b", 1)]:
        save_mask(np.full((2, 2), number), tmp_path / video / "0.png")
    picks = vi.select(frames, tmp_path, 8, lam=1)
    assert set(picks["video"]) == {"b"}
