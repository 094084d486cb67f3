import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binom, binomtest

import vidinterp as vi
from tests.helpers.prefix_tables import CLASSES, create_random_prefixes, write_scan
from vidinterp.finterp.stopping import THRESHOLDS, learn_then_test, sum_at_stop


def create_prediction_table(predicted, p):
    """Create a prefixes table without labels or gradient norms."""
    n, steps = np.shape(p)
    columns = {"predicted": np.array(CLASSES)[predicted].ravel(), "p_predicted": np.ravel(p)}
    x = np.tile(np.arange(1, steps + 1) / steps, n)
    return pd.DataFrame({"video": np.repeat([f"v{i}" for i in range(n)], steps), "x": x, **columns})


def create_logits(n, steps=5, seed=0, scale=1):
    """Create cumulative logits, so that later and more confident predictions change less often."""
    return scale * np.random.default_rng(seed).normal([1, 0, 0, 0], 1, (n, steps, 4)).cumsum(axis=1)


def compute_predictions(logits):
    return logits.argmax(axis=2), softmax(logits, axis=2).max(axis=2)


def find_reference_stop(predicted, p, threshold, patience):
    for k in range(patience - 1, len(p)):
        window = slice(k + 1 - patience, k + 1)
        if min(p[window]) >= threshold and len(set(predicted[window])) == 1:
            return k
    return len(p) - 1


@pytest.fixture(scope="module")
def rule():
    return vi.calibrate_stopping(
        create_prediction_table(*compute_predictions(create_logits(300))), 0.1
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("stopping") / "run", create_random_prefixes(16))


@pytest.mark.slow
@pytest.mark.parametrize("n", [59, 200])
@pytest.mark.parametrize("bump", [False, True], ids=["monotone", "not monotone"])
def test_learn_then_test_exceeds_risk_in_at_most_five_percent_of_calibrations(n, bump):
    """The first prediction is incorrect on 30% of videos, with p uniform on 0..1 in all of them.

    With the bump, the second is incorrect on 8% of the others, whose first p is 0.7 and second 0.9.
    """
    rng = np.random.default_rng(n)

    def compute_true_risk(threshold):
        return 0.3 * (1 - threshold) + bump * 0.7 * 0.08 * (0.7 < threshold <= 0.9)

    risks = []
    for _ in range(1000):
        early, late = rng.random(n) < 0.3, rng.random(n) < 0.08 * bump
        predicted = np.c_[early, ~early & late, np.zeros(n)]
        p = np.c_[np.where(early, rng.random(n), 0.7), np.where(early, 0, 0.9), np.ones(n)]
        threshold, patience = learn_then_test(predicted, p, 0.05)
        risks.append(compute_true_risk(threshold) if patience == 1 else 0)
    assert binomtest(sum(r > 0.05 for r in risks), 1000, 0.05, "greater").pvalue > 0.01
    assert np.mean(risks) > 0.01, "a rule that never stops would pass too"


@pytest.mark.parametrize("scale", [1, 40])
def test_learn_then_test_matches_sequential_binomial_tests(scale, monkeypatch):
    monkeypatch.setattr("vidinterp.finterp.stopping.THRESHOLDS", coarse := THRESHOLDS[::50])
    predicted, p = compute_predictions(create_logits(80, scale=scale))
    for candidate in [(coarse[-1], m) for m in range(6, 1, -1)] + [(t, 1) for t in coarse[::-1]]:
        pairs = zip(predicted, p, strict=True)
        loss_count = sum(a[find_reference_stop(a, b, *candidate)] != a[-1] for a, b in pairs)
        if binom.cdf(loss_count, 80, 0.15) > 0.05:
            break
        expected = candidate
    assert learn_then_test(predicted, p, 0.15) == expected
    assert (expected[1] > 1) == (scale > 1)


@given(st.integers(0, 999), st.integers(1, 5))
def test_sum_at_stop_matches_loop(seed, steps):
    values, score = np.random.default_rng(seed).integers(5, size=(2, 7, steps))
    expected = [
        sum(v[find_reference_stop(s * 0, s, level, 1)] for v, s in zip(values, score, strict=True))
        for level in range(6)
    ]
    assert sum_at_stop(values, score, np.arange(6)).tolist() == expected


def test_calibrate_stopping_handles_saturated_probabilities():
    converging = vi.calibrate_stopping(
        table := create_prediction_table([[1, 2, 0, 0, 0]] * 59, np.ones((59, 5)))
    )
    assert set(map(tuple, converging.apply(table)[["x", "predicted"]].to_numpy())) == {
        (0.8, "archery")
    }
    never = vi.calibrate_stopping(
        table := create_prediction_table([[1, 1, 1, 1, 0]] * 59, np.ones((59, 5)))
    )
    assert (never.apply(table)["x"] == 1).all()
    assert "Wait for the whole video" in str(never)


@pytest.mark.parametrize(("risk", "required_count"), [(0.05, 59), (0.1, 29), (0.01, 299)])
def test_calibrate_stopping_reports_required_video_count(risk, required_count):
    table = create_prediction_table(
        np.zeros((required_count, 2), int), np.full((required_count, 2), 0.6)
    )
    assert (vi.calibrate_stopping(table, risk).apply(table)["x"] == 0.5).all()
    with pytest.raises(
        vi.InputError, match=f"needs {required_count} videos .* has {required_count - 1}"
    ):
        vi.calibrate_stopping(table[2:], risk)


@pytest.mark.parametrize("risk", [0, 1, 5, float("nan"), "5%"])
def test_calibrate_stopping_raises_on_invalid_risk(risk):
    with pytest.raises(vi.InputError, match=f"risk .* got {risk!r}"):
        vi.calibrate_stopping(create_random_prefixes(), risk)


def test_calibrate_stopping_uses_training_videos_only_on_request():
    table = create_random_prefixes(100, 2).assign(
        split=np.repeat(["Train", "val", "test"], [100, 60, 40])
    )
    sizes = [vi.calibrate_stopping(table, 0.2, s).videos for s in (None, "val", "train", "all")]
    assert sizes == [20, 30, 50, 100]
    assert vi.calibrate_stopping(table[:160], 0.2).videos == 30
    with pytest.raises(vi.InputError, match="all training videos"):
        vi.calibrate_stopping(table[:100], 0.2)


def test_calibrate_stopping_raises_when_video_is_in_two_splits():
    with pytest.raises(vi.InputError, match="split differs from other rows"):
        vi.calibrate_stopping(create_random_prefixes(60, 2).assign(split=["train", "test"] * 60))


def test_apply_accepts_rounded_x():
    rule = vi.calibrate_stopping(table := create_random_prefixes(60, 3))
    assert rule.apply(table.round({"x": 3})).equals(rule.apply(table))


def test_apply_is_causal_for_tables_and_logits(rule):
    logits = create_logits(40, seed=1)
    predicted, p = compute_predictions(logits)
    table = create_prediction_table(predicted, p)
    steps = [
        find_reference_stop(*v, rule.threshold, rule.patience)
        for v in zip(predicted, p, strict=True)
    ]
    stops = rule.apply(table)
    assert list(stops) == ["video", "x", "predicted"]
    assert stops["x"].tolist() == [(k + 1) / 5 for k in steps]
    assert stops["predicted"].tolist() == [CLASSES[c] for c in predicted[range(40), steps]]
    assert len(set(steps)) == 5
    assert rule.apply(table[::-1])[::-1].reset_index(drop=True).equals(stops)

    named = rule.model_copy(update={"classes": list(CLASSES)})
    for k in range(6):
        expected = stops[["x", "predicted"]].where(stops["x"] <= k / 5)
        live = torch.tensor(logits[:, :k], requires_grad=True)
        for observed in (live, table[table["x"] <= k / 5])[: 1 + bool(k)]:
            assert named.apply(observed)[["x", "predicted"]].equals(expected)
        other = named.apply(np.concatenate([logits[:, :k], -logits[:, k:]], axis=1))
        assert other[["x", "predicted"]].where(other["x"] <= k / 5).equals(expected)
    assert rule.apply(logits[3]).iloc[0].tolist() == [0, stops["x"][3], predicted[3, steps[3]]]


def test_apply_raises_on_other_steps_classes_or_weights(run):
    rule = vi.calibrate_stopping(run, 0.2)
    assert rule.apply(run.path).equals(rule.apply(run.prefixes))
    retrained = vi.open_run(run.path)
    retrained.settings["weights"] = "other"
    for message, source in {
        "other classes, weights": retrained,
        "x is 0.1, which is none": create_random_prefixes(steps=10),
        "no row for x = 0.2": run.prefixes[1:],
        "has this x already": run.prefixes.iloc[[0, 0]],
        "none of this rule's classes": create_random_prefixes(classes=["a", "b"]),
        r"got \[1, 6, 4\]": np.zeros((6, 4)),
        r"got \[1, 5, 3\]": np.zeros((5, 3)),
        "Pass a scan": np.zeros(4),
        "NaN": np.full((5, 4), np.nan),
        "probabilities": np.full((5, 4), 0.25),
    }.items():
        with pytest.raises(vi.InputError, match=message):
            rule.apply(source)
    with pytest.raises(vi.InputError, match="no row for x = 1"):
        vi.calibrate_stopping(run.prefixes[:-1], 0.2)


def test_saved_rule_is_validated_and_overwrites_no_other_file(rule, tmp_path):
    path = tmp_path / "rule.json"
    rule.save(path)
    rule.save(path)
    assert vi.load_stopping(path) == rule
    saved = json.loads(path.read_text())
    changes = [{"threshold": 2}, {"threshold": float("nan")}, {"patience": "1"}, {"videos": 5}]
    changes += [{"x": [1, 0.5]}, {"x": []}, {"vidinterp_stopping": 2}, {"treshold": 0.5}]
    for text in ["[1]", "{", "[" * 10**5, *(json.dumps(saved | change) for change in changes)]:
        path.write_text(text)
        with pytest.raises(vi.InputError, match=r"rule\.json is not a stopping rule"):
            vi.load_stopping(path)
    with pytest.raises(vi.InputError, match=r"rule\.json exists"):
        rule.save(path)
    assert path.read_text() == text


def test_compare_stopping_evaluates_on_held_out_videos():
    predicted, p = compute_predictions(create_logits(200))
    table = create_random_prefixes(200).assign(
        **create_prediction_table(predicted, p), label="archery"
    )
    actual = vi.compare_stopping(table, 0.2, seed=3).set_index("method")
    tune, test = np.split(np.random.default_rng(3).permutation(200), 2)
    tuning, held_out = (table[table["video"].isin(f"v{i}" for i in part)] for part in (tune, test))

    final = held_out.query("x == 1").set_index("video")["predicted"]
    fraction = next(k for k in range(5) if np.mean(predicted[tune, k] != predicted[tune, 4]) <= 0.2)
    for method, stops in {
        "Calibrated rule": vi.calibrate_stopping(tuning, 0.2).apply(held_out),
        "Fixed fraction": held_out[held_out["x"] == (fraction + 1) / 5],
        "Finterp": vi.analyze(held_out).prefixes.query("optimal"),
    }.items():
        stops = stops.set_index("video")
        accuracy = (stops["predicted"] == "archery").mean()
        earliness = 1 - stops["x"][final == "archery"].mean()
        expected = [accuracy, earliness, 2 / (1 / accuracy + 1 / earliness)]
        measures = ["accuracy", "earliness", "harmonic_mean", "disagreement"]
        expected.append((stops["predicted"] != final).mean())
        assert actual.loc[method, measures].tolist() == pytest.approx(expected)

    # With constant held-out predictions, a baseline that was tuned on them would stop at once.
    table.loc[held_out.index, "predicted"] = "archery"
    modified = vi.compare_stopping(table, 0.2, seed=3).set_index("method")
    assert modified["earliness"]["Fixed fraction"] == actual["earliness"]["Fixed fraction"] < 0.8
    assert modified["earliness"]["Threshold with patience"] < 0.8
    with pytest.raises(vi.InputError, match="needs 59 videos to calibrate on and 10 more"):
        vi.compare_stopping(table[: 68 * 5])


def test_apply_compares_only_classes_when_weights_are_unknown(run):
    imported = vi.open_run(run.path)
    imported.settings["weights"] = None
    rule = vi.calibrate_stopping(imported, 0.2)
    assert rule.model is None
    assert vi.calibrate_stopping(run, 0.2).apply(imported).equals(rule.apply(run))
    imported.settings["classes"] = run.classes[::-1]
    with pytest.raises(vi.InputError, match="other classes"):
        rule.apply(imported)
