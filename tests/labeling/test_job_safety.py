"""Training and studies: the user's files, copied detectors, limits and a small cache."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import vidinterp as vi
from tests.helpers.detectors import Net, create_wrapped_detector, write_squares
from tests.helpers.dino import save_dino
from vidinterp.models.detectors.encoders import DinoEncoder
from vidinterp.models.detectors.loading import DETECTOR_FORMAT
from vidinterp.models.feature_cache import get_feature_directory

OPTIONS = {"encoder": "tiny", "size": 16, "steps": 1, "batch": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp("squares"), ("train", "train", "test"))


@pytest.fixture(scope="module")
def trained_directory(dataset, tmp_path_factory):
    run_training(dataset, directory := tmp_path_factory.mktemp("detector"))
    return directory


@pytest.fixture
def copied_directory(trained_directory, tmp_path):
    return shutil.copytree(trained_directory, tmp_path / "copy")


def run_training(dataset, output_directory, frames=(1, 6, 11), **options):
    videos, truth = dataset
    return vi.train_detector(
        videos, truth[truth["frame"].isin(frames)], output_directory, **OPTIONS | options
    )


def run_study(dataset, output_directory, **options):
    return vi.study(*dataset, output_directory, {"budgets": ["10%"]}, **OPTIONS | options)


@pytest.mark.slow
@pytest.mark.parametrize("text", ['{"author": "me"}', "video,frame\nv0,1\n"])
@pytest.mark.parametrize(
    ("job", "name"),
    [(run_study, name) for name in ("study.json", "videos.parquet", "rounds.parquet")]
    + [(run_training, name) for name in ("trained-on.csv", "detector.safetensors")],
)
def test_job_keeps_user_file_that_has_an_output_name(dataset, tmp_path, job, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(vi.InputError, match=name):
        job(dataset, tmp_path, **{"overwrite": True} if job is run_training else {})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


@pytest.mark.slow
def test_training_accepts_unrelated_files_and_leftover_labels(dataset, copied_directory):
    DETECTOR_FORMAT.get_weights_path(copied_directory).unlink()
    (copied_directory / "train.log").write_text("mine")
    run_training(dataset, copied_directory)
    assert (copied_directory / "train.log").read_text() == "mine"


@pytest.mark.slow
def test_overwrite_replaces_labels_file_only_when_unedited(dataset, copied_directory):
    run_training(dataset, copied_directory, frames=[2], overwrite=True)
    assert set(vi.load_detector(copied_directory).labels["frame"]) == {2}
    path = copied_directory / "trained-on.csv"
    path.write_text(edited_text := path.read_text().replace("red", "crimson"))
    with pytest.raises(vi.InputError, match=r"trained-on\.csv"):
        run_training(dataset, copied_directory, overwrite=True)
    assert path.read_text() == edited_text


@pytest.mark.slow
def test_select_skips_labeled_frames_when_only_weights_were_copied(dataset, copied_directory):
    (copied_directory / "trained-on.csv").unlink()
    detector = vi.load_detector(copied_directory, device="cpu")
    run = vi.uncertainty(detector, dataset[0], copied_directory.with_name("run"))
    picks = vi.select(run, None, 20)
    assert sorted(picks["frame"]) == sorted(2 * [0, 2, 3, 4, 5, 7, 8, 9, 10, 12])


def test_load_detector_raises_when_weights_and_directory_lack_labels(dataset, copied_directory):
    path, metadata = (
        DETECTOR_FORMAT.get_weights_path(copied_directory),
        DETECTOR_FORMAT.read_metadata(copied_directory),
    )
    del metadata["labeled_frames"], metadata["labels_sha256"]
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"vidinterp": json.dumps(metadata)})
    (copied_directory / "trained-on.csv").unlink()
    with pytest.raises(vi.InputError, match=r"lacks trained-on\.csv"):
        vi.load_detector(copied_directory)
    weights = path.read_bytes()
    assert set(run_training(dataset, copied_directory).labels["frame"]) == {1, 6, 11}
    assert path.read_bytes() == weights


@pytest.mark.slow
@pytest.mark.parametrize("value", [2 * 10**19, 10**5000], ids=["20 digits", "5001 digits"])
@pytest.mark.parametrize(
    ("job", "name"),
    [(run_training, name) for name in ("size", "steps", "batch", "lr", "seed")]
    + [(run_study, name) for name in ("size", "steps", "batch", "lr", "seeds")],
)
def test_job_raises_when_parameter_exceeds_limit(dataset, tmp_path, job, name, value):
    with pytest.raises(vi.InputError, match=f"{name}=.* over the limit"):
        job(dataset, tmp_path, **{name: value})
    assert not any(tmp_path.iterdir())


def test_training_raises_when_batch_exceeds_memory(dataset, tmp_path):
    with pytest.raises(vi.InputError, match=r"batch=60000.*size=4000"):
        run_training(dataset, tmp_path, batch=60_000, size=4000)


@pytest.mark.slow
@pytest.mark.parametrize("job", [run_training, pytest.param(run_study, marks=pytest.mark.slow)])
def test_rerun_raises_when_network_code_changed(dataset, tmp_path, job):
    options = {"encoder": None, "size": None} | ({"seeds": 1} if job is run_study else {})
    for _ in range(2):
        job(dataset, tmp_path, detector=create_wrapped_detector(Net()), **options)
    changed = Net(tail=lambda net, features: -net.last(net.dropout(features)))
    with pytest.raises(vi.InputError, match="code"):
        job(dataset, tmp_path, detector=create_wrapped_detector(changed), **options)


@pytest.mark.slow
def test_study_raises_when_detector_saw_a_renamed_video(dataset, trained_directory, tmp_path):
    renamed = [table.assign(video="new-" + table["video"]) for table in dataset]
    detector = vi.load_detector(trained_directory)
    with pytest.raises(vi.InputError, match=r"copy of 'new-v[01]'"):
        run_study(renamed, tmp_path, detector=detector, encoder=None, size=None)


@pytest.mark.slow
def test_training_encodes_once_when_features_exceed_cache_limit(dataset, tmp_path, monkeypatch):
    save_dino(tmp_path / "dino")
    options = {"encoder": tmp_path / "dino", "size": 28, "steps": 6, "batch": 2}
    monkeypatch.setenv("VIDINTERP_CACHE", str(tmp_path / "large"))
    expected = run_training(dataset, tmp_path / "a", **options)

    calls, encode = [], DinoEncoder.encode_frames
    monkeypatch.setattr(
        DinoEncoder, "encode_frames", lambda *args: calls.append(1) or encode(*args)
    )
    monkeypatch.setenv("VIDINTERP_CACHE", str(tmp_path / "small"))
    monkeypatch.setenv("VIDINTERP_CACHE_GB", "1.2e-6")  # One video's features take 984 bytes.
    detector = run_training(dataset, tmp_path / "b", **options)
    torch.testing.assert_close(detector.module.state_dict(), expected.module.state_dict())
    assert len(calls) == 2

    for path in dataset[0]["path"]:
        maps = [next(model.predict(vi.Video(path)))[0] for model in (detector, expected)]
        np.testing.assert_array_equal(*maps)
    assert len(list(get_feature_directory().rglob("*.npy"))) == 1
