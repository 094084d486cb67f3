"""Class scores from X-CLIP's video embedding."""

import shutil

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from torch import nn

import vidinterp as vi
from tests.helpers.detectors import CPU, write_squares
from tests.helpers.huggingface_models import save_xclip
from vidinterp.labeling import training
from vidinterp.models.detectors import class_encoder
from vidinterp.models.detectors.class_encoder import ClassEncoder, fit_class_head
from vidinterp.models.detectors.detections import detect_video

pytestmark = pytest.mark.slow


def create_zero_head(width, class_count):
    head = nn.Linear(width, class_count).requires_grad_(False)
    nn.utils.vector_to_parameters(torch.zeros((width + 1) * class_count), head.parameters())
    return head


def test_fit_class_head_matches_scipy():
    classes = np.array([0] * 9 + [1] * 3 + [2] * 2)
    x = np.random.default_rng(0).normal(size=(14, 4)) + np.eye(4)[classes]
    z = x - x.mean(0)
    z *= 10 / np.linalg.norm(z, axis=1).mean()

    def compute_logits(parameters):
        return z @ parameters[:12].reshape(4, 3) + parameters[12:]

    def compute_loss(parameters):
        log_p = log_softmax(compute_logits(parameters) + np.log([9, 3, 2]), 1)
        return -log_p[range(14), classes].mean() + 1e-3 * (parameters[:12] ** 2).sum()

    expected = softmax(compute_logits(minimize(compute_loss, np.zeros(15), tol=1e-9).x), 1)
    fit_class_head(head := create_zero_head(4, 3), torch.tensor(x), torch.eye(3)[classes])
    np.testing.assert_allclose(head(torch.tensor(x).float()).softmax(1), expected, atol=3e-3)


@pytest.mark.parametrize("example_count", [1, 4])
def test_fit_class_head_keeps_weights_of_class_without_example(example_count):
    head = create_zero_head(4, 3)
    head.weight[2] = 1
    fit_class_head(head, torch.eye(4)[:example_count], torch.eye(3)[[0, 1, 0, 1]][:example_count])
    assert head.weight.isfinite().all()
    assert head.weight[2].tolist() == [1] * 4


def test_embedding_matches_transformers_on_each_window(dino_directory, video_path, tmp_path):
    network, _ = save_xclip(tmp_path / "xclip")
    encoder, video = ClassEncoder(str(tmp_path / "xclip")), vi.Video(video_path)
    preprocess = vi.load_model(str(tmp_path / "xclip"), classes=["a", "b"]).preprocess
    for index, frames in enumerate([[8, 24, 40, 56], [14, 30, 46, 62]]):
        pixels = torch.stack([preprocess(frame) for _, frame in video.stream(frames)])[None]
        output = network(input_ids=torch.tensor([[1, 2]]), pixel_values=pixels)
        expected = nn.functional.normalize(output.mit_output.pooler_output)[0]
        torch.testing.assert_close(encoder.load_embedding(video, index, CPU), expected)


def test_detector_scores_classes_by_xclip_after_saving(dino_directory, tmp_path, monkeypatch):
    save_xclip(tmp_path / "xclip")
    monkeypatch.setattr(class_encoder, "XCLIP_MODEL", str(tmp_path / "xclip"))
    monkeypatch.setattr(training, "is_hub_id", lambda name: True)
    videos, truth = write_squares(tmp_path / "squares")
    options = {"encoder": dino_directory, "size": 56, "steps": 2, "batch": 2, "device": "cpu"}
    trained = vi.train_detector(videos, truth, tmp_path / "model", **options)
    loaded = vi.load_detector(tmp_path / "model", device="cpu")
    assert loaded.settings == trained.settings
    for path, label in zip(videos["path"], videos["label"], strict=True):
        _, probabilities = next(loaded.predict(vi.Video(path)))
        assert probabilities[0, loaded.classes.index(label)] > 0.9
    assert detect_video(loaded, vi.Video(path)).scores.shape[1] == 2
    assert len(vi.uncertainty(loaded, videos[:1], tmp_path / "run").frames) == 13

    with (tmp_path / "xclip" / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(vi.InputError, match=r"other weights than the encoder .*xclip"):
        vi.load_detector(tmp_path / "model")
    shutil.rmtree(tmp_path / "xclip")
    with pytest.raises(vi.InputError, match="hf download"):
        vi.load_detector(tmp_path / "model")
