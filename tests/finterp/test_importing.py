import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vidinterp as vi
from tests.helpers.commands import run_command
from tests.helpers.scanning import CLASSES, create_classifier, write_dataset
from vidinterp.finterp.prefix_columns import compute_prefix_columns
from vidinterp.finterp.prefixes import add_last_frames

LOGITS = np.random.default_rng(0).normal(0, 2, (4, 5, 3)).astype(np.float32)
NORMS = np.random.default_rng(1).lognormal(size=(4, 5))
VIDEOS = pd.DataFrame({"video": [*"dbca"], "label": ["wave", "run", "Sit_Down", "run"]})


def import_example(directory, logits=LOGITS, videos=VIDEOS, classes=CLASSES, **options):
    return vi.import_logits(logits, videos, classes, directory / "run", **options)


@pytest.mark.slow
def test_import_of_scan_gives_exactly_its_results(tmp_path):
    videos = vi.read_manifest(write_dataset(tmp_path / "videos"))
    videos.loc[3, "label"] = np.nan
    scan = vi.scan(create_classifier(), videos, tmp_path / "scan", precision="float32")
    logits = np.stack([scan.logits(video) for video in videos["video"]])
    norms = {name: scan.prefixes[name].to_numpy().reshape(4, 10) for name in scan.norm_columns}
    run = import_example(tmp_path, logits, videos, **norms)
    expected = scan.prefixes.drop(columns="precision")
    pd.testing.assert_frame_equal(run.prefixes, expected, check_exact=True)
    for hierarchy in (None, {"run": "fast", "wave": "fast"}):
        actual, expected = vi.analyze(run, hierarchy), vi.analyze(scan, hierarchy)
        assert actual.summary.equals(expected.summary)
        assert actual.curves.equals(expected.curves)
        assert actual.videos.equals(expected.videos)
    with pytest.raises(vi.InputError, match="is imported"):
        vi.attribute(create_classifier(), run, "0.mp4")
    with pytest.raises(vi.InputError, match="other settings"):
        vi.import_logits(logits, videos, CLASSES, scan.path)


def test_import_logits_computes_rows_in_manifest_order(tmp_path):
    run = import_example(tmp_path)
    p = torch.tensor(LOGITS).double().softmax(2).numpy()
    assert run.prefixes["video"].tolist() == np.repeat([*"dbca"], 5).tolist()
    assert run.prefixes["label"][10] == "sit down"
    np.testing.assert_allclose(run.prefixes["p_label"], p[range(4), :, [2, 0, 1, 0]].ravel())
    np.testing.assert_allclose(run.prefixes["entropy"], -(p * np.log(p)).sum(2).ravel())
    np.testing.assert_array_equal(run.logits("c"), LOGITS[2])
    assert not run.has_gradients
    assert run.prefixes["grad_norm"].isna().all()
    assert "last_frame" not in run.prefixes
    with np.load(run.records.get_path(run.finished["b"])) as archive:  # A standard .npz file.
        np.testing.assert_array_equal(archive["logits"], LOGITS[1])
    (run.path / "table.parquet").unlink()  # The records hold the same rows as their cache.
    pd.testing.assert_frame_equal(vi.open_run(run.path).prefixes, run.prefixes)


@pytest.mark.parametrize(
    "convert",
    [
        lambda logits: torch.tensor(logits, requires_grad=True),
        lambda logits: torch.tensor(logits).bfloat16(),
        lambda logits: logits.astype(">f8"),
        np.asfortranarray,
        np.ndarray.tolist,
    ],
)
def test_import_logits_accepts_array_forms(tmp_path, convert):
    run = import_example(tmp_path, convert(LOGITS.round()))
    np.testing.assert_array_equal(run.logits("b"), LOGITS[1].round())


def replace_value(array, value):
    array = array.astype(float)
    array[2, 1] = value
    return array


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logits": LOGITS[:, 0]}, r"\[4, 1 to 200, 3\], got \[4, 3\]"),
        ({"logits": LOGITS[:3]}, r"got \[3, 5, 3\]"),
        ({"logits": LOGITS[:, :0]}, r"got \[4, 0, 3\]"),
        ({"logits": LOGITS.transpose(0, 2, 1)}, r"got \[4, 3, 5\]"),
        ({"logits": [LOGITS[0], LOGITS[1, :2]]}, "logits must be one rectangular array"),
        ({"logits": replace_value(LOGITS, np.nan)}, r"logits\[2, 1, 0\].*nan"),
        ({"logits": replace_value(LOGITS, 1e300)}, r"float32, got 1e\+300"),
        ({"logits": torch.tensor(LOGITS).softmax(2).half()}, "probabilities"),
        ({"logits": torch.tensor(LOGITS).softmax(2) * 100}, "probabilities"),
        ({"logits": torch.tensor(LOGITS).sigmoid()}, "probabilities"),
        ({"logits": "missing.npy"}, "cannot read missing.npy"),
        ({"grad_norm": NORMS.T}, r"grad_norm must have.*\[4, 5\], got \[5, 4\]"),
        ({"grad_norm": replace_value(NORMS, np.inf)}, r"grad_norm\[2, 1\].*inf"),
        ({"grad_norm": replace_value(NORMS, -1)}, "grad_norm must be non-negative, got -1"),
        ({"grad_norm_predicted": NORMS}, "needs grad_norm"),
        ({"videos": VIDEOS.assign(label="swim")}, "no class 'swim'"),
        ({"videos": VIDEOS.assign(frame_count=0)}, "frame_count is 0"),
        ({"videos": VIDEOS.assign(frame_count="1.000")}, "thousands separator"),
        ({"videos": "."}, "got the directory"),
        ({"classes": set(CLASSES)}, "classes must be.*set"),
    ],
)
def test_import_logits_raises_before_writing(tmp_path, options, message):
    with pytest.raises(vi.InputError, match=message):
        import_example(tmp_path, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", ["pickle", "archive", "truncated", "empty"])
def test_import_logits_raises_on_file_that_is_no_plain_array(tmp_path, kind):
    save = np.savez if kind == "archive" else np.save
    save(buffer := io.BytesIO(), LOGITS.astype(object) if kind == "pickle" else LOGITS)
    length = {"truncated": -1, "empty": 0}.get(kind)
    (tmp_path / "logits.npy").write_bytes(buffer.getvalue()[:length])
    with pytest.raises(vi.InputError, match=r"logits\.npy is not a whole \.npy file"):
        import_example(tmp_path, tmp_path / "logits.npy")


def test_second_import_updates_manifest_and_repairs_records(tmp_path):
    first = import_example(tmp_path)
    first.records.get_path(first.finished["a"]).write_bytes(b"damaged")
    run = import_example(tmp_path, videos=VIDEOS.assign(label="run", frame_count=[10, 7, 3, 1]))
    assert set(run.prefixes["label"]) == {"run"}
    assert run.prefixes["last_frame"][5:15].tolist() == [1, 2, 4, 5, 6, 0, 1, 1, 2, 2]
    assert len(run.record_files) == 4
    np.testing.assert_array_equal(run.logits("a"), LOGITS[3])


@pytest.mark.parametrize(
    "options", [{"logits": LOGITS + 1}, {"grad_norm": NORMS}, {"videos": VIDEOS[::-1]}]
)
def test_import_logits_keeps_run_of_other_values(tmp_path, options):
    expected = import_example(tmp_path).prefixes
    with pytest.raises(vi.InputError, match=r"other settings.*imported values"):
        import_example(tmp_path, **options)
    pd.testing.assert_frame_equal(vi.open_run(tmp_path / "run").prefixes, expected)


def test_import_logits_command_reads_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("logits.npy", LOGITS)
    np.save("norms.npy", NORMS)
    (tmp_path / "videos.txt").write_text("d.mp4 3\nb.mp4 1\nc.mp4 2\na.mp4 1\n")
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    options = "--classes classes.txt --out run --grad-norm norms.npy --label-base 1"
    run_command("import-logits", "logits.npy", "videos.txt", *options.split())
    prefixes = vi.open_run("run").prefixes
    assert prefixes["label"][::5].tolist() == ["wave", "run", "sit down", "run"]
    assert prefixes["grad_norm"].tolist() == NORMS.ravel().tolist()


@given(st.lists(st.integers(-2, 2), min_size=7, max_size=7), st.integers(0, 6))
def test_label_rank_is_position_in_stable_sort(values, label):
    logits, classes = np.array([[values]], np.float32), np.array([*"abcdefg"])
    rank = compute_prefix_columns(logits, np.array([label]), classes)["label_rank"].item()
    assert rank == 1 + sorted(range(7), key=lambda index: -values[index]).index(label)


@given(st.integers(1, 100_000), st.integers(1, 200))
def test_add_last_frames_equals_integer_formula(frame_count, step_count):
    steps = range(1, step_count + 1)
    rows = add_last_frames(pd.DataFrame({"x": [k / step_count for k in steps]}), frame_count)
    expected = [math.ceil(k * frame_count / step_count) - 1 for k in steps]
    assert rows["last_frame"].tolist() == expected


@pytest.mark.parametrize("arguments", [(0, 10, 8), (30.0, 10, 8), (30, 10, -1)])
def test_compute_prefix_indices_raises_on_invalid_count(arguments):
    with pytest.raises(vi.InputError, match="must be a positive integer"):
        vi.compute_prefix_indices(*arguments)
