"""Class scores from a linear classifier on X-CLIP's embedding of each window of a video."""

__lazy_modules__ = ["vidinterp.models.classifiers.huggingface"]

import threading
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vidinterp.data.class_lists import ClassList
from vidinterp.data.text_files import parse_json, read_text
from vidinterp.errors import InputError, ModelError
from vidinterp.models.classifiers.base import Classifier, LoadOptions
from vidinterp.models.classifiers.clips import read_clips
from vidinterp.models.classifiers.huggingface import load_huggingface_classifier
from vidinterp.models.detectors.encoders import MODEL_FILE_NAMES, find_model_file
from vidinterp.models.feature_cache import get_feature_directory, load_or_compute
from vidinterp.utils.files import compute_short_hash
from vidinterp.video.fingerprint import compute_content_digest, compute_video_fingerprint
from vidinterp.video.reader import Video

XCLIP_MODEL = "microsoft/xclip-base-patch32"
FRAMES_PER_WINDOW = 64
_FEATURE_NORM, _PENALTY = 10.0, 1e-3


class ClassEncoder:
    """A frozen X-CLIP, which is loaded only if an embedding is not cached."""

    def __init__(self, name: str) -> None:
        try:
            config_path, weights_path = (find_model_file(name, n) for n in MODEL_FILE_NAMES)
        except InputError as error:
            raise ModelError(
                f"The light detector's class scores need {name}, which cannot be downloaded. Run "
                f"`hf download {name}` on another machine, and copy its ~/.cache/huggingface. To "
                "train without it, pass a DINOv2 directory as encoder."
            ) from error
        self.width = int(parse_json(read_text(config_path), config_path)["projection_dim"])
        self.settings = {"name": name, "weights": compute_content_digest(weights_path)[:32]}
        self._network_lock = threading.Lock()

    def load_embedding(self, video: Video, window_index: int, device: torch.device) -> Tensor:
        """Return the unit embedding [width] of a window, on the CPU."""
        encoder_hash = compute_short_hash(FRAMES_PER_WINDOW, self.settings["weights"])
        directory = get_feature_directory() / encoder_hash / compute_video_fingerprint(video)
        # The last window overlaps the previous one, so that it is as long.
        frames = np.arange(len(video))[: (window_index + 1) * FRAMES_PER_WINDOW]
        compute = partial(self._compute_embedding, video, frames[-FRAMES_PER_WINDOW:], device)
        return torch.tensor(load_or_compute(directory / f"{window_index}.npy", compute))

    @torch.no_grad()
    def _compute_embedding(
        self, video: Video, frames: np.ndarray, device: torch.device
    ) -> np.ndarray:
        with self._network_lock:
            model = self._model
        positions = (np.arange(model.frames) + 0.5) * len(frames) // model.frames
        (clip,) = read_clips(video, frames[None, positions.astype(int)], model)
        with self._network_lock:
            network: Any = model.module.to(device)
            pooled = network.vision_model(clip.transpose(0, 1).to(device)).pooler_output
            embedding = network.mit(network.visual_projection(pooled)[None]).pooler_output
        return F.normalize(embedding)[0].cpu().numpy()

    @cached_property
    def _model(self) -> Classifier:
        options = LoadOptions(ClassList(["a", "b"]), None, None, None)  # The names are not used.
        try:
            return load_huggingface_classifier(self.settings["name"], options)
        except InputError as error:  # Callers would attribute that type to the video, and skip it.
            raise ModelError(str(error)) from error


@torch.enable_grad()
def fit_class_head(head: nn.Linear, embeddings: Tensor, targets: Tensor) -> None:
    """Add to `head` a class-balanced logistic regression from `embeddings` [n, D] to `targets`.

    `targets` [n, K] are class fractions. The log class counts are added to the logits in training
    only, so rare classes are not suppressed. A class without an example keeps its weights.
    """
    embeddings, targets = embeddings.double(), targets.double()
    mean, counts = embeddings.mean(0), targets.sum(0)
    scale = _FEATURE_NORM / (embeddings - mean).norm(dim=1).mean().clamp(min=1e-3)
    head_weight, head_bias = head.weight.cpu().double(), head.bias.cpu().double()
    offsets = F.linear(embeddings, head_weight, head_bias) + counts.clamp(min=1e-300).log()
    weight, bias = (torch.zeros_like(p, requires_grad=True) for p in (head_weight, head_bias))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=500, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = offsets + F.linear((embeddings - mean) * scale, weight, bias)
        loss = F.cross_entropy(logits, targets) + _PENALTY * weight.square().sum()
        loss.backward()  # type: ignore[no-untyped-call]
        return loss

    optimizer.step(compute_loss)  # type: ignore[no-untyped-call]
    bias_change = bias - scale * weight @ mean
    head.load_state_dict({"weight": head_weight + scale * weight, "bias": head_bias + bias_change})
