"""The batched engine's float16 error on X-CLIP's published weights, on any device.

    python benchmarks/half_accuracy.py KINETICS [--videos 100]

KINETICS holds manifest.csv and reference_prefixes.csv, a plain float32 scan. One prefix of each
video is measured, the steps in turn. A CPU has no fast float16 products, so there they are computed
as a GPU's are: from float16 operands, summed in float32, and rounded to float16.
"""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import vidinterp as vi
from vidinterp.finterp.gradients.batched import BatchedExecutor
from vidinterp.finterp.prefixes import compute_prefix_indices
from vidinterp.models.classifiers.clips import read_clips
from vidinterp.models.torch_utils import copy_for_inference, resolve_device

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.convolution_backward}


class EmulateHalfProducts(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.overloadpacket not in PRODUCTS or args[0].dtype != torch.float16:
            return func(*args, **kwargs or {})
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {})
        return tree_map_only(torch.Tensor, torch.Tensor.half, result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinetics", type=Path)
    parser.add_argument("--videos", type=int, default=100)
    options = parser.parse_args()
    videos = vi.read_manifest(options.kinetics / "manifest.csv").sample(
        options.videos, random_state=0
    )
    reference = pd.read_csv(options.kinetics / "reference_prefixes.csv").groupby("video")
    model, device = vi.load_model("xclip"), resolve_device()
    executor, errors, is_same_class = None, [], []
    for index, row in enumerate(videos.itertuples()):
        video, expected = vi.Video(row.path), reference.get_group(row.video).iloc[index % 10]
        frames = compute_prefix_indices(len(video), 10, model.frames)[[index % 10]]
        clip = read_clips(video, frames, model)[0].to(device)
        label = model.classes.index(expected["label"])
        if is_first := executor is None:
            module = copy_for_inference(model.module, device).requires_grad_()
            executor = BatchedExecutor(module, clip, torch.float16, use_compiler=False)
        with nullcontext() if clip.is_cuda else EmulateHalfProducts():
            if is_first:
                executor.resize(1)
            (result,) = executor.launch_batch([clip], [label])()
        errors.append(abs(result.norms[label] / expected["grad_norm"] - 1))
        is_same_class.append(model.classes[result.predicted] == expected["predicted"])
    median, tail, largest = np.quantile(errors, [0.5, 0.95, 1])
    print(f"Error of G: median {median:.2%}, 95th percentile {tail:.2%}, largest {largest:.2%}")
    print(f"The same class on {sum(is_same_class)} of {len(errors)} prefixes")


if __name__ == "__main__":
    main()
