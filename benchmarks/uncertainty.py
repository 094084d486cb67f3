"""Time `uncertainty` against ten plain dropout passes, on synthetic videos with random weights.

"network" times one window that is already on the device. "from files" times the whole job: decoding
or reading cached features and, for `uncertainty` alone, its self-check and storing the run.
"with the encoder" starts with no cached features, and each plain pass runs the whole detector.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn
from video import write_repeated_clip

import vidinterp as vi
from vidinterp.datasets import synthetic
from vidinterp.labeling.apu import DEFAULT_TAU
from vidinterp.labeling.uncertainty import compute_frame_uncertainty
from vidinterp.models.detectors.base import Detector
from vidinterp.models.detectors.capsule import build_capsule_detector
from vidinterp.models.detectors.encoders import DEFAULT_DINO_MODEL
from vidinterp.models.detectors.light import build_light_detector, remove_auxiliary_heads
from vidinterp.models.detectors.mc_dropout import PASS_COUNT, MonteCarloDropout
from vidinterp.models.torch_utils import resolve_device
from vidinterp.video.reader import _load_cached_index


class UNet(nn.Module):
    """A 3D encoder and decoder with a skip connection, such as a user might wrap."""

    def __init__(self) -> None:
        super().__init__()

        def build_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
            convolution = nn.Conv3d(in_channels, out_channels, 3, (1, stride, stride), 1)
            return nn.Sequential(convolution, nn.BatchNorm3d(out_channels), nn.ReLU())

        self.fine = build_block(3, 32, 2)
        self.coarse = nn.Sequential(
            build_block(32, 64, 2), build_block(64, 128, 2), build_block(128, 32, 1)
        )
        self.merge = build_block(64, 32, 1)
        self.dropout, self.last = nn.Dropout3d(0.5), nn.Conv3d(32, 1, 3, padding=1)

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        fine = self.fine(clips)
        coarse = F.interpolate(self.coarse(fine), fine.shape[2:])
        return self.last(self.dropout(self.merge(torch.cat([fine, coarse], 1))))


def run_plain_passes(detector: Detector, clips: torch.Tensor) -> torch.Tensor:
    """Return the mean prediction of full passes, with torch's own dropout enabled."""
    detector.module.dropout.train()
    maps = [detector.parse_outputs(detector.module(clips), clips)[0] for _ in range(PASS_COUNT)]
    detector.module.eval()
    return torch.stack(maps).sigmoid().mean(0)


def run_plain_job(detector: Detector, videos: pd.DataFrame) -> None:
    for path in videos["path"]:
        for features, frame_order in detector.iter_windows(vi.Video(path)):
            mean = run_plain_passes(detector, detector.prepare_inputs(features))
            compute_frame_uncertainty(mean.flatten(0, 1)[frame_order], DEFAULT_TAU)


def run_plain_job_with_encoder(detector: Detector, videos: pd.DataFrame) -> None:
    """Run the encoder in every pass. Each video's length must be a multiple of a clip's span."""
    detector.module.dropout.train()
    for path in videos["path"]:
        frames, maps = [frame for _, frame in vi.Video(path).stream()], []
        for _ in range(PASS_COUNT):
            features = torch.from_numpy(detector.encoder.encode_frames(frames, detector.device))
            clips = features.unflatten(0, (-1, detector.frames, detector.stride)).transpose(1, 2)
            maps.append(detector.module(detector.prepare_inputs(clips.flatten(0, 1))))
        compute_frame_uncertainty(torch.stack(maps).sigmoid().mean(0).flatten(0, 1), DEFAULT_TAU)
    detector.module.eval()


def run_uncached_job(detector: Detector, videos: pd.DataFrame, directory: Path) -> None:
    with patch.dict(os.environ, VIDINTERP_CACHE=str(directory / "cache")):
        vi.uncertainty(detector, videos, directory / "run")


def measure_seconds(job: Callable[[], object], clock: Callable[[], float]) -> float:
    _load_cached_index.cache_clear()  # Each job opens the videos itself.
    start = clock()
    job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return clock() - start


@torch.no_grad()
def measure_detector(
    detector: Detector, videos: pd.DataFrame, directory: Path, clock: Callable
) -> list[dict]:
    detector = remove_auxiliary_heads(detector.copy_to_device(resolve_device()))
    for path in videos["path"]:  # This fills the feature cache for both jobs.
        windows = detector.iter_windows(vi.Video(path))
        features = max((window.features for window in windows), key=len)
    dropout, clips = MonteCarloDropout(detector, features), detector.prepare_inputs(features)
    masks = dropout.draw_masks(1)
    expected = dropout.run_reference(clips, masks).sigmoid()
    error = (dropout.sample_logits(clips, masks).sigmoid() - expected).abs().max().item()
    jobs = {
        "network": (
            partial(run_plain_passes, detector, clips),
            lambda: dropout.sample_logits(clips, masks).sigmoid().mean(0),
            3,
        ),
        "from files": (
            partial(run_plain_job, detector, videos),
            partial(vi.uncertainty, detector, videos, directory),
            1,
        ),
    }
    if directory.name == "light":
        jobs["with the encoder, 4 videos"] = (
            partial(run_plain_job_with_encoder, detector, videos[:4]),
            partial(run_uncached_job, detector, videos[:4], directory.with_name("uncached")),
            1,
        )
    rows, method = [], dropout.sample_logits.__name__.removeprefix("run_")
    for scope, (*job_pair, repeat_count) in jobs.items():
        plain, fast = (
            min(measure_seconds(job, clock) for _ in range(repeat_count)) for job in job_pair
        )
        times = {"plain s": plain, "vidinterp s": fast, "speedup": plain / fast}
        rows.append({"scope": scope, "method": method, **times, "error": error})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--videos", type=int, default=64, help="of 40 frames, for the light detector"
    )
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--capsule-only", action="store_true", help="needs no download")
    parser.add_argument("--capsule-videos", type=int, default=6, help="of 40 frames")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    torch.manual_seed(0)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VIDINTERP_CACHE"] = scratch
        videos_per_class = -(-arguments.videos // len(synthetic.CLASSES))
        videos = synthetic.generate_dataset(Path(scratch, "data"), train=videos_per_class, test=0)[
            : arguments.videos
        ]
        capsule = build_capsule_detector("random", None, synthetic.CLASSES)
        detectors = {"capsule": (capsule, videos[: arguments.capsule_videos])}
        if not arguments.capsule_only:
            paths = map(Path, videos["path"][:videos_per_class])
            longer = [write_repeated_clip(path, Path(scratch, path.name), 8) for path in paths]
            light = build_light_detector(DEFAULT_DINO_MODEL, None, synthetic.CLASSES)
            detectors |= {
                "light": (light, videos),
                "light, 320 frames": (light, pd.DataFrame({"path": longer})),
                "3D U-Net": (vi.wrap_detector(UNet(), frames=8, size=112), videos[:8]),
            }
        for name, (detector, subset) in detectors.items():
            results = measure_detector(detector, subset, Path(scratch, name), clock)
            rows += [{"detector": name, "videos": len(subset), **row} for row in results]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
