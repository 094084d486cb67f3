"""The jobs that wrote tests/fixtures/format_1, and readers of their results.

The generator runs this module against commit 4a04f7e and the tests run it against the current
code, so it uses public names only. `root` is the directory that holds the fixtures.
"""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import vidinterp as vi

FRAME_COUNT, WIDTH, HEIGHT = 8, 48, 32
TRAIN_VIDEOS = ["train-0", "train-1"]
TEST_VIDEOS = [f"test-{index}" for index in range(5)]
VIDEOS = [*TRAIN_VIDEOS, *TEST_VIDEOS]
MASKED_VIDEOS = VIDEOS[:3]
LABELED_FRAMES = [2, 6]
BOX_COLUMNS = ["x1", "y1", "x2", "y2"]
TINY_NETWORK = {"encoder": "tiny", "size": 32, "batch": 2, "device": "cpu"}
# Updates round to zero in float32, so the weights stay periodic and compress well.
NEGLIGIBLE_TRAINING = {"steps": 1, "lr": 1e-12}


@contextmanager
def use_portable_initialization():
    """Initialize weights from seeded integers, which are equal on every CPU.

    A training job's hash covers its initial weights, and torch's random floats differ with and
    without AVX2. The weights still depend on the seed, the order of the layers and the
    distribution's parameters.
    """

    def fill_uniform(tensor, low=0.0, high=1.0, *, generator=None):
        period = torch.randint(256, (251,), generator=generator, device="cpu").numpy() / 256
        values = np.resize(low + (high - low) * period, tensor.shape)
        return tensor.copy_(torch.from_numpy(values))

    def fill_normal(tensor, mean=0.0, std=1.0, *, generator=None):
        return fill_uniform(tensor, mean - 1.75 * std, mean + 1.75 * std, generator=generator)

    def create_normal(*shape, **options):
        generator = options.pop("generator", None)
        return fill_normal(torch.empty(*shape, **options), generator=generator)

    with (
        patch.object(torch, "randn", create_normal),
        patch.object(torch.Tensor, "uniform_", fill_uniform),
        patch.object(torch.Tensor, "normal_", fill_normal),
    ):
        yield


def get_label(video):
    return ["left", "right"][VIDEOS.index(video) % 2]


def get_box(video, frame):
    """The corners of a square that moves two pixels per frame in its label's direction."""
    x = 18 + frame * (2 if get_label(video) == "right" else -2)
    y = 4 + 2 * VIDEOS.index(video)
    return x, y, x + 12, y + 12


def create_manifest(root, videos=VIDEOS):
    rows = [(v, f"{root}/videos/{v}.mp4", get_label(v), v.partition("-")[0]) for v in videos]
    return pd.DataFrame(rows, columns=["video", "path", "label", "split"])


def create_tracks(videos=TRAIN_VIDEOS, frames=LABELED_FRAMES):
    rows = [(v, f, "0", get_label(v), *get_box(v, f)) for v in videos for f in frames]
    return pd.DataFrame(rows, columns=["video", "frame", "track", "label", *BOX_COLUMNS])


def create_masks(root, videos=TRAIN_VIDEOS, frames=LABELED_FRAMES):
    rows = [(v, f, f"{root}/masks/{v}/{f:05d}.png") for v in videos for f in frames]
    return pd.DataFrame(rows, columns=["video", "frame", "mask"])


def run_finetuning(root):
    model = vi.load_model("vidinterp.models.tiny:synthetic", weights=root / "tiny.safetensors")
    options = {"head_only": True, "epochs": 4, "batch": 2, "seed": 1, "device": "cpu"}
    vi.finetune(model, create_manifest(root), root / "classifier", **options)


def run_scan(root):
    model = vi.load_model(root / "classifier")
    vi.scan(model, create_manifest(root), root / "scan", 4, probes=True, device="cpu")


def run_attribution(root):
    model, videos = vi.load_model(root / "classifier"), create_manifest(root)
    return vi.attribute(model, root / "scan", "test-0", 0.5, videos=videos, device="cpu")


def run_stopping(root):
    vi.calibrate_stopping(root / "scan", risk=0.5).save(root / "stopping.json")


def run_light_training(root):
    options = TINY_NETWORK | {"steps": 40, "seed": 1}
    vi.train_detector(create_manifest(root), create_tracks(), root / "light", **options)


def run_capsule_training(root):
    options = TINY_NETWORK | NEGLIGIBLE_TRAINING | {"network": "capsule", "carry": True, "seed": 2}
    vi.train_detector(create_manifest(root), create_tracks(), root / "capsule", **options)


def run_convlstm_training(root):
    options = TINY_NETWORK | NEGLIGIBLE_TRAINING | {"network": "convlstm", "seed": 3}
    vi.train_detector(create_manifest(root), create_masks(root), root / "convlstm", **options)


def run_box_uncertainty(root):
    detector, videos = vi.load_detector(root / "light"), create_manifest(root)
    vi.uncertainty(detector, videos, root / "box_uncertainty", device="cpu")


def run_mask_uncertainty(root):
    segmenter, videos = vi.load_detector(root / "convlstm"), create_manifest(root)
    options = {"labels": create_masks(root), "tau": 0.01, "device": "cpu"}
    vi.uncertainty(segmenter, videos, root / "mask_uncertainty", **options)


def run_box_study(root):
    videos, truth = create_manifest(root), create_tracks(VIDEOS, range(FRAME_COUNT))
    # 30 steps give nonzero metrics, at 300 kB for each model.
    grid = {"budgets": ["25%", "50%"], "carry": True}
    vi.study(videos, truth, root / "box_study", grid, [1], **TINY_NETWORK, steps=30)


def run_mask_study(root):
    videos = create_manifest(root, MASKED_VIDEOS)
    truth = create_masks(root, MASKED_VIDEOS, range(FRAME_COUNT))
    grid = {"budgets": ["25%", "50%"], "tau": 0.01}
    options = TINY_NETWORK | NEGLIGIBLE_TRAINING | {"network": "convlstm"}
    vi.study(videos, truth, root / "mask_study", grid, [1], **options)


# In dependency order, by the path that each job writes.
JOBS = {
    "classifier": run_finetuning,
    "scan": run_scan,
    "scan/extras": run_attribution,
    "stopping.json": run_stopping,
    "light": run_light_training,
    "capsule": run_capsule_training,
    "convlstm": run_convlstm_training,
    "box_uncertainty": run_box_uncertainty,
    "mask_uncertainty": run_mask_uncertainty,
    "box_study": run_box_study,
    "mask_study": run_mask_study,
}


def convert_table(table):
    return table.astype(object).where(table.notna(), None).to_dict("list")


def sample_array(array):
    """The shape and about 60 evenly spaced values."""
    return {"shape": list(array.shape), "values": array.ravel()[:: array.size // 60 | 1].tolist()}


def create_clip(frame_count):
    return torch.arange(3 * frame_count * 32 * 32).view(1, 3, frame_count, 32, 32) % 37 / 16 - 1


@torch.no_grad()
def read_classifier(root, name):
    model = vi.load_model(root / name)
    logits = model.module(create_clip(model.frames))[0].tolist()
    return {"classes": model.classes, "frames": model.frames, "computed": logits}


@torch.no_grad()
def read_detector(root, name):
    detector = vi.load_detector(root / name, device="cpu")
    clip = create_clip(detector.frames)
    if name == "convlstm":
        outputs = [detector.module(clip, (clip[:, :1, 0] > 0).float())]
    else:
        outputs = detector.module(clip)
    return {
        "classes": detector.classes,
        "labels": convert_table(detector.labels),
        "computed": [sample_array(output.numpy()) for output in outputs],
    }


def read_scan(root, name):
    run = vi.open_run(root / name)
    return {
        "classes": run.classes,
        "prefixes": convert_table(run.prefixes),
        "probes": convert_table(run.probes),
        "logits": {video: run.logits(video).tolist() for video in VIDEOS},
    }


def read_attribution(root, _):
    attribution = run_attribution(root)
    return {
        "target": attribution.target,
        "method": attribution.method,
        "region": list(attribution.region),
        "frames": convert_table(attribution.frames),
        "maps": sample_array(attribution.maps),
    }


def read_stopping(root, name):
    rule = vi.load_stopping(root / name)
    stops = convert_table(rule.apply(root / "scan"))
    return {"threshold": rule.threshold, "patience": rule.patience, "stops": stops}


def read_uncertainty(root, name):
    run = vi.open_run(root / name)
    return {
        "frames": convert_table(run.frames),
        "maps": {video: sample_array(run.maps(video)) for video in TRAIN_VIDEOS},
        # Without `labels`, the selection uses those stored in the run.
        "picks": convert_table(vi.select(run, None, 3)[["video", "frame"]]),
    }


def read_study(root, name):
    study = vi.open_study(root / name)
    tables = ["results", "picks", "by_class", "by_area"]
    return {table: convert_table(getattr(study, table)) for table in tables}


READERS = {
    "classifier": read_classifier,
    "scan": read_scan,
    "scan/extras": read_attribution,
    "stopping.json": read_stopping,
    "light": read_detector,
    "capsule": read_detector,
    "convlstm": read_detector,
    "box_uncertainty": read_uncertainty,
    "mask_uncertainty": read_uncertainty,
    "box_study": read_study,
    "mask_study": read_study,
}
