"""Scans without gradients, of functions, and through a transform."""

import threading

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy.special import softmax
from torch import nn

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from tests.helpers.scanning import CLASSES, create_classifier, create_network, write_dataset
from vidinterp.models.classifiers import clips as clips_module

pytestmark = pytest.mark.slow
WEIGHTS = np.random.default_rng(0).normal(size=(12, 3))


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return vi.read_manifest(write_dataset(tmp_path_factory.mktemp("videos"), 2))


@pytest.fixture(scope="module")
def reference_run(videos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return vi.scan(create_classifier(), videos, directory, precision="float32", probes=True)


class Session:
    """Like an inference session, it holds a lock, which cannot be copied."""

    def __init__(self, weights=WEIGHTS):
        self.weights, self.batch_sizes, self.lock = weights, [], threading.Lock()

    def __call__(self, clips):
        self.batch_sizes.append(len(clips))
        return clips.numpy().mean(axis=(3, 4)).reshape(len(clips), -1) @ self.weights


def preprocess_frames(frames):
    """Do what `create_classifier` does to frames of 80×48."""
    images = torch.from_numpy(frames).permute(0, 3, 1, 2) / 255
    images = F.interpolate(images, (24, 40), mode="bilinear", antialias=True)[..., 8:32]
    return ((images - 0.4) / 0.2).transpose(0, 1)


def wrap_transform(transform=preprocess_frames, module=None):
    module = create_network() if module is None else module
    return vi.wrap(module, classes=CLASSES, frames=4, transform=transform)


def test_scan_without_gradients_gives_same_predictions(videos, reference_run, tmp_path):
    run = vi.scan(create_classifier(), videos, tmp_path, gradients=False)
    expected = reference_run.prefixes.assign(grad_norm=np.nan, grad_norm_predicted=np.nan)
    pd.testing.assert_frame_equal(run.prefixes, expected, rtol=1e-5)
    assert (run.has_gradients, reference_run.has_gradients) == (False, True)
    with pytest.raises(vi.InputError, match="other settings: gradients"):
        vi.scan(create_classifier(), videos, tmp_path, precision="float32")


def test_scan_runs_function_in_batches(videos, tmp_path):
    session = Session()
    run = vi.scan(create_classifier(session), videos, tmp_path, gradients=False, probes=True)
    assert session.batch_sizes.count(10) == 2
    video = vi.Video(videos["path"][1])
    clips = [preprocess_frames(video.frames(i)) for i in vi.compute_prefix_indices(13, 10, 4)]
    np.testing.assert_allclose(run.logits("1.mp4"), session(torch.stack(clips)), atol=1e-5)
    assert len(run.probes) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda clips: Session()(clips).reshape(1, 3),
        lambda clips: Session()(clips[:1]),
        lambda clips: Session()(clips) * len(clips),
    ],
    ids=["raises", "first clip only", "depends on batch"],
)
def test_scan_uses_single_clips_when_batches_differ(videos, tmp_path, function):
    runs = [
        vi.scan(create_classifier(each), videos[:1], tmp_path / name, gradients=False)
        for name, each in {"actual": function, "expected": Session()}.items()
    ]
    np.testing.assert_allclose(*(run.logits("0.mp4") for run in runs), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "gradients", "message"),
    [
        (Session(), True, "gradients=False"),
        (lambda clips: softmax(Session()(clips), axis=1), False, "probabilities"),
        (lambda clips: [Session()(clips)], False, "returns a list"),
        (lambda clips: Session()(clips)[:, :2], False, r"shape \[1, 2\]"),
        (lambda clips: torch.randn(len(clips), 3), False, "differ by"),
    ],
)
def test_scan_raises_on_invalid_function(videos, tmp_path, function, gradients, message):
    with pytest.raises(vi.InputError, match=message):
        vi.scan(create_classifier(function), videos, tmp_path, gradients=gradients)


def test_resuming_detects_changed_function(videos, tmp_path):
    vi.scan(create_classifier(Session()), videos, tmp_path, gradients=False, limit=1)
    with pytest.raises(vi.InputError, match="computes other outputs"):
        vi.scan(create_classifier(Session(WEIGHTS * 1.01)), videos, tmp_path, gradients=False)
    session = Session()
    assert len(vi.scan(create_classifier(session), videos, tmp_path, gradients=False).finished) == 2
    assert session.batch_sizes.count(10) == 1


def test_transform_reproduces_builtin_preprocessing(videos, reference_run, tmp_path, monkeypatch):
    monkeypatch.setattr(clips_module, "_MAX_CHUNK_BYTES", 3 * 4 * 80 * 48 * 3)  # 3 clips a chunk
    run = vi.scan(wrap_transform(), videos, tmp_path, precision="float32", probes=True)
    pd.testing.assert_frame_equal(run.prefixes, reference_run.prefixes, rtol=1e-4)
    pd.testing.assert_frame_equal(run.probes, reference_run.probes)


def test_resuming_detects_changed_transform(videos, tmp_path):
    vi.scan(wrap_transform(), videos, tmp_path, gradients=False, limit=1)
    changes = {
        "transform gives other values": lambda frames: preprocess_frames(frames) * 1.005,
        "other settings: preprocess": lambda frames: preprocess_frames(frames)[..., :20],
    }
    for message, transform in changes.items():
        with pytest.raises(vi.InputError, match=message):
            vi.scan(wrap_transform(transform), videos, tmp_path, gradients=False)
    assert len(vi.scan(wrap_transform(), videos, tmp_path, gradients=False).finished) == 2


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frames: frames.permute(3, 0, 1, 2), r"0\.mp4: transform fails.*AttributeError"),
        (lambda frames: None, "transform must return one array.*None"),
        (lambda frames: preprocess_frames(frames) + torch.rand(1), "second call"),
        (lambda frames: frames, r"fails on input of shape \[1, 4, 48, 80, 3\]"),
    ],
)
def test_scan_raises_on_invalid_transform(videos, tmp_path, transform, message):
    with pytest.raises(vi.InputError, match=message):
        vi.scan(wrap_transform(transform), videos, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_scan_skips_video_whose_input_has_other_shape(videos, tmp_path):
    write_numbered_video(tmp_path / "large.mp4", 5, size=(96, 64))
    paths = [tmp_path / "missing.mp4", videos["path"][0], tmp_path / "large.mp4"]
    model = wrap_transform(lambda frames: frames[..., 0], lambda clips: clips[:, 0, 0, :3] / 9 - 1)
    run = vi.scan(model, pd.DataFrame({"path": paths}), tmp_path / "run", gradients=False)
    assert len(run.finished) == 1
    assert "got torch.uint8 of shape [4, 64, 96]" in run.failures["cause"][1]


@pytest.mark.parametrize(
    ("model", "message"),
    [(wrap_transform(), "has a transform"), (create_classifier(Session()), "is a function")],
)
def test_attribute_and_finetune_reject_callables(videos, reference_run, tmp_path, model, message):
    with pytest.raises(vi.InputError, match=f"attribute needs.*{message}"):
        vi.attribute(model, reference_run, "0.mp4")
    with pytest.raises(vi.InputError, match=f"finetune needs.*{message}"):
        vi.finetune(model, videos, tmp_path)


@pytest.mark.parametrize("options", [{}, {"size": 8}, {"size": 8, "transform": np.float32}])
def test_wrap_requires_one_kind_of_preprocessing(options):
    with pytest.raises(vi.InputError, match="either size, mean and std, or a transform"):
        vi.wrap(nn.Linear(1, 3), classes=CLASSES, frames=4, **options)
