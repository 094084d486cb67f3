"""The note on accuracy near chance."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import vidinterp as vi
from tests.helpers.scanning import CLASSES, create_classifier, create_network, write_dataset
from vidinterp.apps.cli.main import app
from vidinterp.widgets.finterp.summary import build_metrics_summary


def create_prefixes(labels, predictions, confidence):
    rows = pd.DataFrame({"label": labels, "predicted": predictions}).map("class {}".format)
    rows = rows.assign(video=rows.index.map("v{}".format), p_predicted=confidence)
    rows = rows.assign(p_label=0.01, entropy=0.5, grad_norm=1.0)
    return pd.concat([rows.assign(x=0.5), rows.assign(x=1.0)], ignore_index=True)


def find_order_notes(result):
    return [note for note in result.notes if "class order" in note]


@pytest.mark.parametrize("class_count", [2, 3, 40])
def test_analyze_notes_rotated_classes(class_count):
    labels = np.arange(80) % class_count
    result = vi.analyze(create_prefixes(labels, (labels + 1) % class_count, 0.8))
    (note,) = find_order_notes(result)
    assert "0%" in note
    assert "80%" in note
    assert note in repr(result)
    assert note in build_metrics_summary(result, None)["verdict"]


def test_analyze_has_no_note_for_uncertain_model():
    labels = np.arange(80) % 10
    assert vi.analyze(create_prefixes(labels, (labels + 1) % 10, 0.15)).notes == ()


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.integers(2, 30), st.integers(1, 60), st.floats(0.5, 1))
def test_analyze_has_no_note_for_calibrated_model(class_count, video_count, confidence):
    labels = np.arange(video_count) % class_count
    is_wrong = np.random.default_rng(0).random(video_count) > confidence
    prefixes = create_prefixes(labels, (labels + is_wrong) % class_count, confidence)
    assert vi.analyze(prefixes).notes == ()


def test_note_names_only_affected_split_and_run():
    labels = np.arange(40) % 4
    good = create_prefixes(labels, labels, 0.9).assign(split=np.tile(["a"] * 20 + ["b"] * 20, 2))
    bad = good.assign(predicted=good["predicted"].mask(good["split"] == "b", "class 9"))
    (note,) = find_order_notes(vi.analyze(bad))
    assert "'b'" in note
    assert find_order_notes(vi.compare({"good": good, "bad": bad})) == [f"bad: {note}"]


def build_constant_classifier():
    module = create_network()
    with torch.no_grad():
        module[-1].bias.copy_(torch.tensor([9.0, 0, 0]))
    return create_classifier(module)


@pytest.mark.slow
def test_scan_command_prints_note(tmp_path):
    manifest = write_dataset(tmp_path / "videos", 5)
    pd.read_csv(manifest).assign(label=CLASSES[1]).to_csv(manifest, index=False)
    options = ["--model", f"{__file__}:build_constant_classifier", "--steps=2", "--device=cpu"]
    options.append("--size=20,16")
    result = CliRunner().invoke(app, ["scan", str(manifest), f"--out={tmp_path}/run", *options])
    assert result.exit_code == 0, result.output
    assert vi.open_run(tmp_path / "run").settings["preprocess"]["crop"] == 16
    assert f"{CLASSES[1]!r} is predicted as {CLASSES[0]!r}" in result.stderr
