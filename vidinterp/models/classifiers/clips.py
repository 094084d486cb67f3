"""Decoding frames and assembling them into a classifier's input clips, on a CPU or a GPU."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np
import torch

from vidinterp.models.classifiers.base import Classifier
from vidinterp.models.classifiers.callables import Transform
from vidinterp.models.torch_utils import use_device
from vidinterp.video.reader import Video

# Decoded frames are copied to a GPU in chunks of at most this size. Most videos need one chunk.
_MAX_CHUNK_BYTES = 1 << 28
_CPU = torch.device("cpu")


def read_clips(video: Video, indices: np.ndarray, model: Classifier) -> list[torch.Tensor]:
    """Return an input of `model` on the CPU for each row of frame `indices` [clips, T]."""
    return list(assemble_clips(decode_chunks(video, indices, model, _CPU), indices, model, _CPU))


def decode_chunks(
    video: Video, indices: np.ndarray, model: Classifier, device: torch.device
) -> Iterator[torch.Tensor]:
    """Yield the frames at the distinct `indices` in order, for `assemble_clips`. Thread-safe.

    For a GPU they are uint8, in pinned memory. For a CPU they are already preprocessed. With a
    transform, the one chunk holds the finished clips.
    """
    if model.transform:
        yield torch.stack([*transform_clips(video, indices, model.transform)])
    elif device.type == "cuda":
        yield from _read_raw_chunks(video, np.unique(indices), partial(_allocate_pinned, device))
    else:
        yield torch.stack([model.preprocess(frame) for _, frame in video.stream(indices.ravel())])


def transform_clips(
    video: Video, indices: np.ndarray, transform: Transform
) -> Iterator[torch.Tensor]:
    """Yield the input for each row of `indices`, and decode at once as many as a chunk holds."""
    clip_count = max(1, _MAX_CHUNK_BYTES // (indices.shape[1] * video.height * video.width * 3))
    for group in np.split(indices, range(clip_count, len(indices), clip_count)):
        for frames in np.split(video.frames(group.ravel()), len(group)):
            yield transform(frames, video.path)


def _read_raw_chunks(
    video: Video, indices: np.ndarray, allocate: Callable[[tuple[int, ...]], torch.Tensor]
) -> Iterator[torch.Tensor]:
    """Yield uint8 chunks [n, H, W, 3]. The last is yielded after the decoder has been released."""
    chunk_size = max(1, _MAX_CHUNK_BYTES // (video.height * video.width * 3))
    for position, (_, frame) in enumerate(video.stream(indices)):
        if position % chunk_size == 0:
            chunk = allocate((min(chunk_size, len(indices) - position), *frame.shape))
        chunk.numpy()[position % chunk_size] = frame
        if (position + 1) % chunk_size == 0 and position + 1 < len(indices):
            yield chunk
    yield chunk


def _allocate_pinned(device: torch.device, shape: tuple[int, ...]) -> torch.Tensor:
    with use_device(device):
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True)


def assemble_clips(
    chunks: Iterable[torch.Tensor], indices: np.ndarray, model: Classifier, device: torch.device
) -> torch.Tensor:
    """Return the clips [clips, *model.clip_shape] on `device`, without synchronizing."""
    if model.transform:
        return torch.cat(list(chunks)).to(device, non_blocking=True)
    positions = torch.from_numpy(np.unique(indices, return_inverse=True)[1])
    if device.type == "cuda":
        chunks = (model.preprocess.resize_frames(_upload(chunk, device)) for chunk in chunks)
        positions = _upload(positions.pin_memory(), device)
    images = torch.cat(list(chunks))
    clips = images.new_empty(len(indices), 3, indices.shape[1], *images.shape[2:])
    for clip, clip_positions in zip(clips, positions, strict=True):
        torch.index_select(images.transpose(0, 1), 1, clip_positions, out=clip)
    return clips


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a pinned `tensor` to `device` concurrently with the current stream's kernels."""
    compute_stream, copy_stream = torch.cuda.current_stream(device), _get_copy_stream(device)
    with torch.cuda.stream(copy_stream):
        result = tensor.to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    result.record_stream(compute_stream)
    return result


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
