"""The scan beside the plain loop, vmap(grad) and Opacus's ghost clipping, on a GPU if there is one.

    python benchmarks/scan.py [--models i3d_r50 x3d_m xclip] [--videos 400]

"Per prefix" is on clips that are already on the device. All of them are misclassified, so each
takes both backward passes. Each alternative runs at its fastest precision and batch size. The
engine runs as in a scan of 1,000 videos and, on a GPU, of 240,000. The error is that of G against
plain float32 autograd. With --videos, `scan` also runs on so many 10-second 720p H.264 files.
"""

import argparse
import resource
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import cycle, product
from pathlib import Path
from typing import Any

import av
import numpy as np
import pandas as pd
import torch
from alternatives import Measure, create_ghost_clipping, create_plain_loop, create_vmap_grad
from random_models import NAMES, create_random_model
from torch import Tensor

import vidinterp as vi
from tests.helpers.networks import create_random_clips
from vidinterp.finterp.gradients.engine import GradientEngine, Request
from vidinterp.finterp.gradients.memory import get_free_host_bytes, release_gpu_memory
from vidinterp.finterp.gradients.selection import format_dtype, summarize_error
from vidinterp.models.classifiers.base import Classifier
from vidinterp.models.precision import disable_tf32, get_half_dtype
from vidinterp.models.torch_utils import copy_for_inference, resolve_device

DEVICE = resolve_device()
IS_CUDA = DEVICE.type == "cuda"
BATCH_SIZES = [10, 64] if IS_CUDA else [2, 4]
DTYPES = [*filter(None, [get_half_dtype(DEVICE)]), torch.float32]
CHECKED_COUNT = 8 if IS_CUDA else 2
Row = dict[str, Any]


def time_measure(measure: Measure, clips: Tensor, labels: Tensor) -> tuple[float, Tensor]:
    """Return the milliseconds for each clip, and G."""
    start = time.perf_counter()
    norms = measure(clips, labels).cpu()
    return 1000 * (time.perf_counter() - start) / len(clips), norms


def time_alternative(
    create: Callable[..., Measure], module: torch.nn.Module, clips: Tensor, labels: Tensor
) -> Row:
    """Return the fastest of the settings. Larger batches are tried in the faster precision."""
    best: Row = {"ms per prefix": np.nan}
    sizes = [1] if create is create_plain_loop else BATCH_SIZES
    for batch_size, dtype in product(sizes, DTYPES):
        if batch_size > sizes[0] and dtype != best.get("dtype", dtype):
            continue
        count = max(batch_size, CHECKED_COUNT)
        try:
            measure = create(module, dtype, batch_size)
            measure(clips[:batch_size], labels[:batch_size])
            milliseconds, norms = time_measure(measure, clips[:count], labels[:count])
        except Exception as error:
            best.setdefault("settings", f"fails: {summarize_error(error)[:60]}")
        else:
            if not milliseconds > best["ms per prefix"]:
                settings = f"{format_dtype(dtype)}, batch {batch_size}"
                best = {
                    "settings": settings,
                    "ms per prefix": milliseconds,
                    "G": norms,
                    "dtype": dtype,
                }
        release_gpu_memory(DEVICE)
    best.pop("dtype", None)
    return best


def time_engine(model: Classifier, clips: Tensor, labels: Tensor, video_count: int) -> Row:
    def measure(clips: Tensor, labels: Tensor) -> Tensor:
        requests = [Request(clips, labels.tolist()) for _ in range(repeat_count)]
        for request in requests:
            engine.submit(request)
        engine.flush()
        return torch.from_numpy(requests[0].get_norms().grad_norm)

    repeat_count, start = 6 if IS_CUDA else 1, time.perf_counter()
    module = copy_for_inference(model.module, DEVICE)
    with closing(
        GradientEngine(module, model.name, cycle(clips), "auto", 10 * video_count)
    ) as engine:
        row = {"start-up, s": time.perf_counter() - start}
        milliseconds, norms = time_measure(measure, clips, labels)
        settings = f"{engine.method} in {engine.precision}"
        settings += f", batch {engine.executor.batch_size}" if engine.executor else ""
    return row | {"settings": settings, "ms per prefix": milliseconds / repeat_count, "G": norms}


def compare_methods(model: Classifier, video_counts: list[int]) -> Iterator[Row]:
    clips = create_random_clips(BATCH_SIZES[-1], model.frames, model.preprocess.crop).to(DEVICE)
    module = copy_for_inference(model.module, DEVICE).requires_grad_()
    with torch.no_grad():
        labels = torch.cat([module(batch).argmin(1) for batch in clips.split(2)])
    with disable_tf32():
        expected = create_plain_loop(module, torch.float32)(
            clips[:CHECKED_COUNT], labels[:CHECKED_COUNT]
        )
    rows = {
        "plain loop": time_alternative(create_plain_loop, module, clips, labels),
        "vmap(grad)": time_alternative(create_vmap_grad, module, clips, labels),
        "Opacus": time_alternative(create_ghost_clipping, module, clips, labels),
    }
    for count in video_counts:
        with disable_tf32():
            rows[f"vidinterp, {count:,} videos"] = time_engine(model, clips, labels, count)
    for method, row in rows.items():
        errors = (row.pop("G", expected * np.nan)[:CHECKED_COUNT].cpu() / expected.cpu() - 1).abs()
        ratio = rows["vmap(grad)"]["ms per prefix"] / row["ms per prefix"]
        yield {
            "method": method,
            **row,
            "× vmap(grad)": ratio,
            "max error, %": 100 * errors.max().item(),
        }


def write_720p_video(path: Path) -> None:
    """Write 300 frames of a textured scene that pans, at about the bit rate of a Kinetics clip."""
    coarse, fine = torch.rand(1, 3, 30, 60), torch.rand(1, 3, 300, 600)
    layers = [
        torch.nn.functional.interpolate(x, (1020, 1880), mode="bilinear") for x in (coarse, fine)
    ]
    scene = (200 * layers[0] + 55 * layers[1])[0].permute(1, 2, 0).byte().numpy()
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.width, stream.height, stream.bit_rate = 1280, 720, 2_000_000
        for index in range(300):
            image = np.ascontiguousarray(scene[index : index + 720, 2 * index : 2 * index + 1280])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


def write_videos(directory: Path, count: int) -> pd.DataFrame:
    write_720p_video(first := directory / "source.mp4")
    paths = [shutil.copy(first, directory / f"{index}.mp4") for index in range(count)]
    for index, path in enumerate(paths):  # A scan would compute equal files only once.
        with Path(path).open("ab") as file:
            file.write(b"\0\0\0\x0cfree" + index.to_bytes(4))
    return pd.DataFrame({"path": paths, "label": "abseiling"})


def time_scan(model: Classifier, videos: pd.DataFrame) -> Row:
    """Return the time to the first result, and the rate over the scan's last three quarters."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.time()
        vi.scan(model, videos, directory)
        times = sorted(path.stat().st_mtime for path in Path(directory, "records").iterdir())
    steady = times[len(times) // 4 :]
    milliseconds = 1000 * (steady[-1] - steady[0]) / (len(steady) - 1) / 10
    return {
        "method": "vidinterp, from 720p files",
        "start-up, s": times[0] - start,
        "ms per prefix": milliseconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=NAMES)
    parser.add_argument("--videos", type=int, default=0)
    parser.add_argument("--scan-sizes", type=int, nargs="+", default=[1000, 240_000][: 1 + IS_CUDA])
    parser.add_argument("--cudnn-benchmark", action="store_true", help="let cuDNN time its kernels")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = options.cudnn_benchmark
    warnings.simplefilter("ignore")
    if not IS_CUDA:  # A batch that is too large then raises, and the process is not killed.
        resource.setrlimit(resource.RLIMIT_DATA, (get_free_host_bytes(),) * 2)
    processor = (
        torch.cuda.get_device_name() if IS_CUDA else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{processor}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        videos = write_videos(Path(directory), options.videos) if options.videos else None
        for name in options.models:
            model = create_random_model(name)
            rows = list(compare_methods(model, options.scan_sizes))
            rows += [] if videos is None else [time_scan(model, videos)]
            table = pd.DataFrame(rows).to_string(
                index=False, float_format="{:.3g}".format, na_rep=""
            )
            print(f"\n{name}, {model.frames}×{model.preprocess.crop}²\n{table}", flush=True)


if __name__ == "__main__":
    main()
