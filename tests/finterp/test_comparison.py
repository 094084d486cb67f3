import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import vidinterp as vi
from tests.helpers.prefix_tables import CLASSES, create_random_prefixes, write_scan
from vidinterp.apps.cli.main import app

BASELINE = create_random_prefixes(200)
CANDIDATE = create_random_prefixes(200, seed=1).assign(label=BASELINE["label"])
CANDIDATE["predicted"] = CANDIDATE["predicted"].where(CANDIDATE.index % 3 == 0, CANDIDATE["label"])
DIFFERENCE_COLUMNS = ["difference", "difference_low", "difference_high"]


def create_prefixes_with_instant(instant, is_correct=True, videos=60):
    """Give each video its lowest price at step `instant`, and make it always or never correct."""
    table = create_random_prefixes(videos).assign(entropy=0.5, p_label=0.9)
    is_instant = np.tile(np.arange(5), videos) == np.broadcast_to(instant, videos).repeat(5)
    predicted = table["label"].where(np.broadcast_to(is_correct, videos).repeat(5), "other")
    return table.assign(grad_norm=np.where(is_instant, 1e-3, 1), predicted=predicted)


def test_compare_pairs_videos_despite_row_order_or_spelling():
    respelled = {c: CANDIDATE[c].str.title().str.replace(" ", "_") for c in ("label", "predicted")}
    result = vi.compare(
        {
            "a": BASELINE[:950],
            "b": CANDIDATE.assign(**respelled)[25:].sample(frac=1, random_state=0),
        }
    )
    assert result.notes == (
        "Left out 5 videos of a that b lacks.",
        "Left out 10 videos of b that a lacks.",
    )
    a, b = (vi.analyze(table[25:950]) for table in (BASELINE, CANDIDATE))
    summary = result.summary.set_index("metric")
    both = a.videos["correct_at_end"] & b.videos["correct_at_end"]
    for metric, column, videos in [
        ("accuracy", "correct_at_end", both | True),
        ("mean_optimal_x", "optimal_x", both),
        ("mean_first_correct_x", "first_correct_x", both),
    ]:
        old, new = (analysis.videos[column][videos].astype(float) for analysis in (a, b))
        test = stats.ttest_rel(new, old).confidence_interval()
        expected = [videos.sum(), old.mean(), new.mean(), new.mean() - old.mean(), *test]
        n = (
            4 if column == "first_correct_x" else 6
        )  # Its spread is below the interval's minimum width.
        assert summary.loc[metric, "videos":].tolist()[:n] == pytest.approx(expected[:n])
    curves = result.curves.pivot(index="x", columns="metric", values="difference")
    for metric in ("x_accuracy", "bs_score", "bs_accuracy", "confidence_bs"):
        assert [*curves[metric]] == pytest.approx([*b.curves[metric] - a.curves[metric]])
    old, new = (
        analysis.videos["optimal_x"][both].value_counts(normalize=True) for analysis in (a, b)
    )
    assert [*curves["bs_optimal_frames"]] == pytest.approx([*(new - old).sort_index()])
    by_class = (b.videos["correct_at_end"] * 1 - a.videos["correct_at_end"]).groupby(
        a.videos["label"]
    )
    actual = result.classes.query("metric == 'accuracy'").set_index("label")["difference"]
    assert actual.to_dict() == pytest.approx(by_class.mean().to_dict())


def test_compare_does_not_call_worse_model_earlier():
    is_incorrect = np.arange(60) % 2 == 1
    runs = {
        "base": create_prefixes_with_instant(3),
        "early": create_prefixes_with_instant(0),
        "worse": create_prefixes_with_instant(np.where(is_incorrect, 0, 3), ~is_incorrect),
    }
    result = vi.compare(runs)
    claims = [verdict.split(":")[0] for verdict in result.verdicts]
    assert claims[0] == "early is earlier than base"
    assert claims[3::2] == [
        "worse is not clearly earlier or later than base",
        "worse is less accurate than base",
    ]
    rows = result.summary.query("metric == 'mean_optimal_x'")
    assert rows[["videos", "difference"]].to_numpy().ravel() == pytest.approx([60, -0.6, 30, 0])
    assert "is unknown: there are 0 videos" in str(
        vi.compare(
            create_prefixes_with_instant(3), create_prefixes_with_instant(0, is_correct=False)
        )
    )


def test_compare_detects_one_step_shift_on_thirty_videos():
    table = create_random_prefixes(30, steps=10).assign(label="a", predicted="a", entropy=0.5)
    runs = [table.assign(grad_norm=np.where(table["x"] == x, 1e-3, 1)) for x in (0.5, 0.4)]
    assert vi.compare(runs).verdicts[0].startswith("table #2 is earlier")


@pytest.mark.slow
def test_compare_ranks_largest_differences_first():
    table = create_prefixes_with_instant(3)
    yoga = table["label"][::5].to_numpy() == "yoga"
    instants = np.where(yoga, 1, 3)
    instants[farthest := np.flatnonzero(~yoga)[-1]] = 0
    misclassified = np.flatnonzero(~yoga)[0]
    result = vi.compare(
        table, create_prefixes_with_instant(instants, np.arange(60) != misclassified)
    )
    assert result.classes.query("metric == 'mean_optimal_x'")["label"].iloc[0] == "yoga"
    assert result.videos["video"][:2].tolist() == [f"v{misclassified}.mp4", f"v{farthest}.mp4"]
    assert result.videos["optimal_x_difference"][:2].tolist() == pytest.approx(
        [np.nan, -0.6], nan_ok=True
    )


@pytest.mark.slow
def test_compare_separates_splits_and_excludes_conflicting_videos():
    split = np.where(BASELINE.index < 400, "train", "test")
    result = vi.compare(
        BASELINE.assign(split=split),
        CANDIDATE.assign(split=np.where(BASELINE.index < 450, "Train", None)),
    )
    assert result.notes == ("Left out 10 videos whose split differs.",)
    assert "test videos" in result.verdicts[0]
    actual = result.summary.query("split == 'test'")[DIFFERENCE_COLUMNS]
    np.testing.assert_allclose(
        actual, vi.compare(BASELINE[450:], CANDIDATE[450:]).summary[DIFFERENCE_COLUMNS]
    )
    train_only = vi.compare(BASELINE, CANDIDATE.assign(split=split), split="train")
    np.testing.assert_allclose(
        train_only.summary[DIFFERENCE_COLUMNS],
        result.summary.query("split == 'train'")[DIFFERENCE_COLUMNS],
    )
    lines = result.plot("x_accuracy").data
    assert [line.name.split(" (")[0] for line in lines[2:4]] == [
        "table #2, test",
        "table #2, train",
    ]
    assert [*lines[2].y] == [*result.curves.query("split == 'test'")["difference"][:5]]


def test_compare_notes_count_only_requested_split():
    split = np.where(BASELINE.index < 400, "train", "test")
    a, b = (
        BASELINE.assign(split=split),
        CANDIDATE.assign(split=split, labelled=CANDIDATE.index >= 100)[50:985],
    )
    notes = vi.compare({"a": a, "b": b}, split="test").notes
    assert notes == ("Left out 3 videos of a that b lacks.",)


def test_compare_applies_hierarchy_and_cost_to_each_run():
    options = {"hierarchy": {"dance": CLASSES[1:3]}, "cost": "spot"}
    a, b = (vi.analyze(table, **options).summary for table in (BASELINE, CANDIDATE))
    actual = vi.compare([BASELINE, CANDIDATE], **options).summary.set_index("metric")["difference"]
    assert [*actual[:3]] == pytest.approx([*(b - a)[1:4]])


def test_compare_prices_on_common_steps():
    fine = create_random_prefixes(30, steps=10)
    result = vi.compare(fine, fine[1::2])
    assert (result.curves["difference"].dropna() == 0).all()
    assert "among the 5 that all have" in result.notes[0]


def test_compare_excludes_unlabeled_videos_or_reports_agreement():
    partly_labeled = vi.compare(
        BASELINE.assign(
            labelled=BASELINE.index >= 10, label=BASELINE["label"].mask(BASELINE.index < 10, "x")
        ),
        CANDIDATE,
    )
    assert partly_labeled.notes == ("Left out 2 videos with no label in some run.",)
    last = [t["predicted"][4::5].to_numpy() for t in (BASELINE, CANDIDATE)]
    unlabeled = vi.compare(
        [
            t.assign(labelled=False, label=p.repeat(5))
            for t, p in zip((BASELINE, CANDIDATE), last, strict=True)
        ]
    )
    assert f"{(last[0] == last[1]).sum()} videos on which both end alike" in unlabeled.verdicts[0]
    assert "accurate" not in str(unlabeled)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([BASELINE], "two runs or more"),
        (
            [BASELINE, BASELINE.assign(video="clips/" + BASELINE["video"])],
            "no video in common.*'clips/v0.mp4'",
        ),
        (
            [
                BASELINE,
                BASELINE.assign(
                    label=BASELINE["label"].mask(BASELINE["video"] == "v3.mp4", "golf")
                ),
            ],
            "'v3.mp4' is .* 'golf'",
        ),
        ([BASELINE, BASELINE.assign(labelled=False)], "200 videos with no label"),
        (
            [BASELINE.assign(split="train"), BASELINE.assign(split="test")],
            "200 videos whose split differs",
        ),
        ([BASELINE, create_random_prefixes(steps=3)], "only x = 1"),
        ([vi.analyze(BASELINE[:5]), BASELINE], "got Analysis"),
        ([[BASELINE, BASELINE], BASELINE], "got list"),
    ],
)
def test_compare_raises_when_runs_cannot_be_paired(runs, message):
    with pytest.raises(vi.InputError, match=message):
        vi.compare(*runs)


@pytest.mark.slow
def test_compare_excludes_videos_with_different_frame_counts():
    last_frames = np.tile([1, 3, 5, 7, 9], 200)
    first = BASELINE.assign(last_frame=last_frames)
    second = CANDIDATE.assign(last_frame=last_frames * np.where(CANDIDATE.index < 150, 2, 1))
    result = vi.compare(first, second)
    assert result.notes == ("Left out 30 videos whose frame count differs.",)
    pd.testing.assert_frame_equal(result.summary, vi.compare(first[150:], second[150:]).summary)
    with pytest.raises(vi.InputError, match="30 videos whose frame count differs"):
        vi.compare(first[:150], second[:150])


def test_comparison_html_escapes_names():
    other = CANDIDATE.assign(predicted=CANDIDATE["predicted"].replace("yoga", "<img src=y>"))
    markup = vi.compare({"<img src=x>": BASELINE, "label": other})._repr_html_()
    assert "&lt;img src=x&gt;" in markup
    assert "<img" not in markup


@pytest.mark.slow
def test_compare_command_disambiguates_names_without_torch(tmp_path):
    for directory in "ab":
        (tmp_path / directory).mkdir()
    old = write_scan(tmp_path / "a/run", BASELINE[:50]).path
    new = write_scan(tmp_path / "b/run", CANDIDATE[:50], [*CLASSES, "golf"]).path
    code = "import sys, vidinterp; print(vidinterp.compare(sys.argv[1:]), *sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, old, new], text=True)
    assert not {"torch", "plotly", "matplotlib"} & set(printed.split())
    for text in ("b/run against a/run", "different classes"):
        assert text in printed
    invocation = CliRunner().invoke(
        app, ["compare", str(old), str(new), "--table", "curves", "--csv"]
    )
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(invocation.stdout))[DIFFERENCE_COLUMNS],
        vi.compare(old, new).curves[DIFFERENCE_COLUMNS],
    )
