"""Finding the submodules of a network that encode each frame separately, and caching them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

# By submodule, its calls in a forward pass: 1 with frames folded into the batch, T in a loop.
FrameEncoders = dict[nn.Module, int]
FrameCache = dict[tuple[nn.Module, int], Tensor]  # by submodule and frame index

_SAMPLES_PER_ROW = 257


def find_frame_encoders(
    module: nn.Module, run_clip: Callable[[np.ndarray], object], indices: np.ndarray
) -> FrameEncoders:
    """Find the outermost submodules whose output for a frame does not depend on the clip.

    Args:
        module: The network.
        run_clip: Runs `module` on the clip with the given frame indices [T].
        indices: A clip [T] that reorders, repeats and omits frames of the clip 0, 1, ..., T - 1.
    """
    frame_count = len(indices)
    expected = _sample_outputs(module, partial(run_clip, np.arange(frame_count)), frame_count)
    actual = _sample_outputs(module, partial(run_clip, indices), frame_count) if expected else {}

    def is_frame_encoder(layer: nn.Module) -> bool:
        if layer not in expected or layer not in actual:
            return False
        first, second = torch.cat(expected[layer])[indices.tolist()], torch.cat(actual[layer])
        tolerance = 1e-4 * first.abs().max()
        return first.shape == second.shape and bool((first - second).abs().max() <= tolerance)

    def walk_children(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            yield from [child] if is_frame_encoder(child) else walk_children(child)

    return {layer: len(expected[layer]) for layer in walk_children(module)}


@contextmanager
def reuse_frames(encoders: FrameEncoders, cache: FrameCache, indices: np.ndarray) -> Iterator[None]:
    """During one forward pass on the clips `indices` [B, T], encode only frames not in `cache`."""

    def encode_new_frames(
        layer: nn.Module, forward: Callable[..., Tensor], calls: Iterator[list[int]],
        inputs: Tensor, *args: Any, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        keys = [(layer, index) for index in next(calls, [])]
        if len(keys) != len(inputs):
            return forward(inputs, *args, **kwargs)
        if new := {key: row for key, row in zip(keys, inputs, strict=True) if key not in cache}:
            outputs = forward(torch.stack(list(new.values())), *args, **kwargs)
            cache.update(zip(new, outputs, strict=True))
        return torch.stack([cache[key] for key in keys])

    with ExitStack() as stack:
        for layer, call_count in encoders.items():
            calls = iter((indices.reshape(1, -1) if call_count == 1 else indices.T).tolist())
            stack.callback(vars(layer).update, forward=layer.forward)
            vars(layer)["forward"] = partial(encode_new_frames, layer, layer.forward, calls)
        yield


def _sample_outputs(
    module: nn.Module, run: Callable[[], object], frame_count: int
) -> dict[nn.Module, list[Tensor]]:
    """Sample the output of each call, for submodules that map one row a frame to one row."""
    samples: dict[nn.Module, list[Tensor]] = defaultdict(list)
    rejected = set()

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        has_one_input = len(inputs) == 1 and args and args[0] is inputs[0]
        is_float = torch.is_tensor(output) and output.is_floating_point() and output.numel()
        row_counts = ((1,), (frame_count,))
        if has_one_input and is_float and args[0].shape[:1] == output.shape[:1] in row_counts:
            rows = output.reshape(len(output), -1)
            samples[layer].append(rows[:, :: rows.shape[1] // _SAMPLES_PER_ROW + 1].clone())
        else:
            rejected.add(layer)

    with ExitStack() as stack:
        for layer in module.modules():
            stack.enter_context(layer.register_forward_hook(record, with_kwargs=True))
        run()
    return {
        layer: calls
        for layer, calls in samples.items()
        if layer not in rejected
        and sum(map(len, calls)) == frame_count
        and len({call.shape for call in calls}) == 1
    }
