"""A video's encoded frames on disk, so that the encoder runs once per frame across all rounds."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from vidinterp.models.detectors.encoders import Encoder
from vidinterp.models.feature_cache import is_cached, load_or_compute
from vidinterp.utils.files import compute_short_hash
from vidinterp.video.fingerprint import compute_video_fingerprint
from vidinterp.video.reader import Video

# A block is one file. Training on a long video encodes only the blocks around its labels.
FRAMES_PER_BLOCK = 32
_FORMAT_VERSION = 1


def get_block_frames(video: Video, block_index: int) -> range:
    return range(len(video))[block_index * FRAMES_PER_BLOCK : (block_index + 1) * FRAMES_PER_BLOCK]


def encode_blocks(
    encoder: Encoder, video: Video, block_indices: Iterable[int], device: torch.device
) -> Iterator[np.ndarray]:
    """Yield the features [n, h, w, C] of the ascending `block_indices`, in one decoding pass."""
    blocks = [get_block_frames(video, index) for index in block_indices]
    frames = (frame for _, frame in video.stream([index for block in blocks for index in block]))
    for block in blocks:
        yield encoder.encode_frames(islice(frames, len(block)), device)


class VideoFeatures:
    """One video's cached features under `root`, keyed by its content and not by its name."""

    def __init__(self, encoder: Encoder, video: Video, device: torch.device, root: Path) -> None:
        self.video, self.root, self.fingerprint = video, root, compute_video_fingerprint(video)
        self._encoder_hash = compute_short_hash(_FORMAT_VERSION, encoder.settings)
        self._encode_blocks = partial(encode_blocks, encoder, video, device=device)

    @property
    def directory(self) -> Path:
        return self.root / self._encoder_hash / self.fingerprint

    def load_blocks(self, block_indices: Iterable[int]) -> Iterator[np.ndarray]:
        """Yield the features of the ascending `block_indices`. Encode missing or damaged ones."""
        paths = {index: self.directory / f"{index}.npy" for index in block_indices}
        missing = {index for index, path in paths.items() if not is_cached(path)}
        encoded = self._encode_blocks(sorted(missing))
        for index, path in paths.items():
            # `encoded` always advances, even if another worker has stored the block meanwhile.
            # The lazy alternative runs only if the file has been evicted meanwhile.
            source = iter([next(encoded)]) if index in missing else self._encode_blocks([index])
            yield load_or_compute(path, partial(next, source))

    def load_frames(self, frame_indices: np.ndarray) -> np.ndarray:
        """Return the features [n, h, w, C] of `frame_indices`."""
        block_indices = np.unique(frame_indices // FRAMES_PER_BLOCK).tolist()
        blocks = dict(zip(block_indices, self.load_blocks(block_indices), strict=True))
        locations = (divmod(index, FRAMES_PER_BLOCK) for index in frame_indices.tolist())
        return np.stack([blocks[block_index][offset] for block_index, offset in locations])
