"""Following an object from one label, with each frame's features and each step cached on disk.

A step depends only on the label and the steps before it. So a sweep is shared by all jobs that
have its label, and resumes where it stopped. Reading cached steps does not import torch.
"""

__lazy_modules__ = ["vidinterp.models.sam2.inference", "vidinterp.models.torch_utils"]

import hashlib
import threading
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vidinterp.models.feature_cache import get_feature_directory, load_or_compute
from vidinterp.models.sam2 import search
from vidinterp.models.sam2.checkpoint import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    Checkpoint,
    resolve_checkpoint,
)
from vidinterp.models.sam2.inference import Inference
from vidinterp.models.sam2.memory import FRAME_COUNT, WHOLE_FRAME, Memory, Window
from vidinterp.models.torch_utils import resolve_device
from vidinterp.utils.files import PathLike, compute_short_hash
from vidinterp.video.fingerprint import compute_content_digest, compute_video_fingerprint
from vidinterp.video.reader import Video

# Increase the first when the features change, and the second when the steps do.
_FEATURE_VERSION, _STEP_VERSION = 1, 2
_DEFAULT_LARGE_SIZE = 768
_FRAMES_PER_BLOCK = 32  # decoded at once, because a backward sweep cannot stream


class Step(NamedTuple):
    """SAM 2's result for one object on one frame."""

    logits: np.ndarray  # float32 [size / 4, size / 4], of the mask
    iou: float  # the model's estimate of the mask's IoU
    object_logit: float  # positive where the object is visible


class Tracker:
    """A thread-safe checkpoint on a device, which loads its weights on the first cache miss."""

    def __init__(
        self, checkpoint: Checkpoint, weights: str, config: str, device: Any, large_size: int
    ) -> None:
        """`weights` and `config` are the digests of the checkpoint's files.

        `large_size` replaces `checkpoint.size` for a video with more pixels than that square.
        """
        self.checkpoint, self._device = checkpoint, device
        self.encoder_settings = {"weights": weights, "config": config, "size": checkpoint.size}
        self.step_settings = self.encoder_settings | {
            "memory": FRAME_COUNT,
            "version": _STEP_VERSION,
        }
        self.settings = self.step_settings | {"large_size": large_size}
        self.lock = threading.Lock()  # One forward pass occupies the whole device.
        self._large_tracker = self
        if large_size != checkpoint.size:
            large = checkpoint._replace(size=large_size)
            self._large_tracker = Tracker(large, weights, config, device, large_size)

    def select_size(self, video: Video) -> "Tracker":
        """Return the tracker whose `checkpoint.size` applies to `video`."""
        return self._large_tracker if video.width * video.height > self.checkpoint.size**2 else self

    @cached_property
    def inference(self) -> "Inference":
        """The network. Hold `lock` while accessing it."""
        return Inference(self.checkpoint, resolve_device(self._device))


class VideoTracker:
    """The sweeps of `tracker` over one video, which is identified by its content."""

    def __init__(self, tracker: Tracker, video: Video) -> None:
        tracker = tracker.select_size(video)
        self.tracker, self.video = tracker, video
        root, fingerprint = get_feature_directory(), compute_video_fingerprint(video)
        encoder_hash = compute_short_hash("sam2", _FEATURE_VERSION, tracker.encoder_settings)
        self._feature_directory = root / encoder_hash / fingerprint
        self._step_directory = (
            root / compute_short_hash("sam2", tracker.step_settings) / fingerprint
        )
        self._images: dict[int, np.ndarray] = {}  # one block of scaled frames

    def load_features(self, frame: int) -> np.ndarray:
        """Return the encoder's output for `frame`, which all objects and labels share."""

        def encode_frame() -> np.ndarray:
            image = self._read_image(frame)
            with self.tracker.lock:
                return self.tracker.inference.encode_image(image)

        return load_or_compute(self._feature_directory / f"{frame}.npy", encode_frame)

    def follow_object(self, prompt: np.ndarray, frames: range) -> Iterator[Step]:
        """Yield a step for each of `frames`, which run forward or backward from a label.

        `prompt` is the label: a box [4] in the video's pixels, or a boolean mask [height, width].
        """
        if prompt.ndim == 1:
            prompt = prompt.astype(float) / np.tile([self.video.width, self.video.height], 2)
        digest = hashlib.sha256(prompt.tobytes()).hexdigest()
        label_hash, memory = compute_short_hash(digest, int(frames[0])), Memory[np.ndarray]()
        window = WHOLE_FRAME
        for frame in frames:
            path = self._step_directory / f"{label_hash}-{frame}.npy"
            compute_step = partial(self._compute_step, frame, prompt, memory, window)
            (step,) = np.array(load_or_compute(path, compute_step))
            window = Window(*map(int, step["window"]))
            memory = memory.add_frame(step["memory"], step["pointer"], window)
            logits = step["logits"].astype(np.float32)
            window = search.select_window(logits, memory.label_age)
            yield Step(logits, float(step["iou"]), float(step["object_logit"]))

    def _compute_step(
        self, frame: int, prompt: np.ndarray, memory: Memory[np.ndarray], window: Window
    ) -> np.ndarray:
        """Search in `window`, and then in the whole frame unless the object is inside it."""
        features = self.load_features(frame)
        with self.tracker.lock:
            step = self.tracker.inference.run_step(features, prompt, memory, window)
            if window == WHOLE_FRAME or search.is_inside_window(step["logits"][0], window):
                return step
            return self.tracker.inference.run_step(features, prompt, memory, WHOLE_FRAME)

    def _read_image(self, frame: int) -> np.ndarray:
        if frame not in self._images:
            start, size = frame - frame % _FRAMES_PER_BLOCK, (self.tracker.checkpoint.size,) * 2
            block = self.video.stream(range(len(self.video))[start : start + _FRAMES_PER_BLOCK])
            self._images = {
                index: np.array(Image.fromarray(rgb).resize(size, Image.Resampling.BILINEAR))
                for index, rgb in block
            }
        return self._images[frame]


def load_tracker(
    checkpoint: PathLike | None = None, size: int | None = None, device: Any = None
) -> Tracker:
    """Return the tracker for these parameters of `fill_tracks`. The latest one stays loaded."""
    resolved = resolve_checkpoint(checkpoint, size)
    paths = (resolved.directory / name for name in (WEIGHTS_FILE, CONFIG_FILE))
    digests = (compute_content_digest(path)[:32] for path in paths)
    device = None if device is None else resolve_device(device)
    large_size = resolve_checkpoint(checkpoint, size, _DEFAULT_LARGE_SIZE).size
    return _create_tracker(resolved, *digests, device, large_size)


_create_tracker = lru_cache(maxsize=1)(Tracker)
