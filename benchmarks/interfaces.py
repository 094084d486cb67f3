"""Wall seconds of every feature through each interface, on a small input and a large one.

python benchmarks/interfaces.py [KEYWORD...]

Keywords select the rows whose title contains one. Each title gives the two sizes. Stored
results are random, at up to the size of Kinetics-400's validation split and UCF101-24's training
split. Whatever runs a network has a tiny one, on the demo's synthetic videos of 40 frames, so those
rows time all that surrounds the network. A command's time includes starting Python, and a
notebook's is that of `report`. A dashboard's is what its kernel takes to build the view; player.py
times the browser.
"""

import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout
from functools import cached_property, partial
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
from runs import write_large_run
from torch import nn

import vidinterp as vi
from vidinterp.data.tables import write_table
from vidinterp.datasets import synthetic
from vidinterp.datasets.build import build_manifest
from vidinterp.labeling.entropy import compute_entropy_scores
from vidinterp.runs.records import Record, RecordStore, load_record_rows, serialize_record

sys.path.append(str(Path(__file__).parents[1]))
from tests.helpers.numbered_videos import write_numbered_video
from tests.helpers.small_runs import create_run

INTERFACES = ("Python", "Command", "Notebook", "Dashboard")
# Scanned videos, videos of FRAME_COUNT frames to select from, and synthetic videos.
SMALL, LARGE = (100, 10, 16), (20_000, 2400, 80)
FRAME_COUNT = 180
CLASSES = [f"class {i}" for i in range(400)]
CLASSIFIER = """
from dataclasses import replace
from vidinterp.models.tiny import synthetic
def untrained():
    return replace(synthetic(), needs_weights=False)
"""
GRID = '[[grid]]\nstrategy = ["random", "apu"]\nbudgets = ["3%", "9%"]'
TRAINING = {"encoder": "tiny", "steps": 20, "batch": 4}


class Inputs:
    """The inputs of one size. Each is created on first use, outside the timed call."""

    def __init__(self, directory, scanned_count, uncertainty_count, synthetic_count):
        self.directory, self.counter, self.rng = directory, count(), np.random.default_rng(0)
        self.scanned_count, self.uncertainty_count, self.synthetic_count = (
            scanned_count,
            uncertainty_count,
            synthetic_count,
        )

    def create_path(self, name="out"):
        path = self.directory / str(next(self.counter))
        path.mkdir(parents=True)
        return path / name

    def write_file(self, name, content):
        path = self.create_path(name)
        path.write_text(content) if isinstance(content, str) else write_table(content, path)
        return path

    @cached_property
    def scan(self):
        """A run with probes and a hierarchy."""
        model = vi.wrap(nn.Linear(1, 400), classes=CLASSES, frames=8, size=224, mean=0, std=1)
        run = vi.open_run(write_large_run(self.create_path().parent, self.scanned_count, model)[1])
        run.save_tables(hierarchy=pd.DataFrame({"label": CLASSES, "group": np.arange(400) // 8}))
        probes, shape = RecordStore(run.path / "probes/records"), (self.scanned_count, 2)
        for name, (a, b) in zip(
            run.finished.values(), self.rng.choice(CLASSES, shape), strict=True
        ):
            probes.write(
                *name[:3], serialize_record(Record({"repeated": [a], "shuffled": [b]}, {}))
            )
        load_record_rows(run.path / "probes/table.parquet", probes, probes.list_names(), save=True)
        return run.path

    @cached_property
    def uncertainty_run(self):
        """An uncertainty run that stores a box on 1% of its frames."""
        clip = write_numbered_video(self.create_path("clip.mp4"), FRAME_COUNT)
        paths = [clip.with_stem(f"clip-{i}") for i in range(self.uncertainty_count)]
        for index, path in enumerate(paths):  # An atom that players skip makes each file distinct.
            path.write_bytes(clip.read_bytes() + b"\0\0\0\x10free%08d" % index)
        videos = vi.read_manifest(pd.DataFrame({"path": paths, "label": "walk"}))

        def create_record(_):
            maps = self.rng.integers(256, size=(1, 32, 53), dtype=np.uint8).repeat(FRAME_COUNT, 0)
            rows = {"frame": np.arange(FRAME_COUNT), "uncertainty": self.rng.random(FRAME_COUNT)}
            rows["entropy"] = compute_entropy_scores(maps[:1]).repeat(FRAME_COUNT)
            return Record(rows, {"maps": maps})

        run = create_run(self.create_path(), "uncertainty", videos, create_record)
        labels = run.frames.sample(frac=0.01, random_state=0)[["video", "frame"]]
        run.save_tables(
            labels=labels.assign(track="actor", label="walk", x1=10, y1=10, x2=60, y2=80)
        )
        return run.path

    @cached_property
    def videos(self):
        """The synthetic set's manifest. Half is for training."""
        videos_per_class = self.synthetic_count // len(synthetic.CLASSES) // 2
        synthetic.generate_dataset(
            directory := self.create_path(), train=videos_per_class, test=videos_per_class
        )
        return directory / "manifest.csv"

    @property
    def truth(self):
        return self.videos.with_name("tracks.csv")

    @property
    def true_masks(self):
        return self.videos.with_name("Annotations")

    @cached_property
    def labels(self):
        boxes = vi.read_tracks(self.truth, self.videos)
        return self.write_file("labels.csv", boxes.query("frame % 13 == 0"))

    @cached_property
    def masks(self):
        masks = vi.read_masks(self.true_masks, self.videos)
        return self.write_file("masks.csv", masks.query("frame % 13 == 0"))

    @cached_property
    def model(self):
        return f"{self.write_file('classifier.py', CLASSIFIER)}:untrained"

    @cached_property
    def detector(self):
        vi.train_detector(self.videos, self.labels, out := self.create_path(), **TRAINING)
        return out

    @cached_property
    def study(self):
        """The options of a study that is finished."""
        options = create_study_options(self)
        vi.study(self.videos, **options)
        return options


def create_command_job(*arguments, **options):
    tokens = [*arguments, *(f"--{name}={value}" for name, value in options.items())]
    program = [sys.executable, "-m", "vidinterp", *map(str, tokens)]
    return partial(subprocess.run, program, stdout=subprocess.DEVNULL, check=True)


def create_notebook_job(inputs, name, *arguments, **options):
    return create_command_job(
        "report", *arguments, notebook=name, out=inputs.create_path(), **options
    )


def create_dashboard_job(source, settings=(), **options):
    def build_dashboard():
        dashboard = vi.explore(source, **options)
        for name, value in dict(settings).items():
            setattr(dashboard, name, value)
        if hasattr(dashboard, "carry"):  # It computes optical flow on another thread.
            dashboard._get_targets(dashboard.frame_source, wait=True)
        dashboard.close()

    return build_dashboard


# Each function yields a row's jobs in the order of INTERFACES, with None for a missing interface.


def generate_manifest_jobs(inputs):
    root, lines = inputs.create_path(), ["label,youtube_id,time_start,time_end,split"]
    (root / "train").mkdir(parents=True)
    for n in range(inputs.scanned_count):
        lines.append(f"{CLASSES[n % 400]},{n:011x},5,15,train")
        (root / f"train/{n:011x}_000005_000015.mp4").touch()
    (root / "train.csv").write_text("\n".join(lines))
    yield partial(build_manifest, "kinetics400", root, inputs.create_path("videos.csv"))
    yield create_command_job("manifest", "kinetics400", root, out=inputs.create_path("videos.csv"))


def generate_finetune_jobs(inputs):
    yield partial(
        vi.finetune, vi.load_model(inputs.model), inputs.videos, inputs.create_path(), epochs=3
    )
    yield create_command_job(
        "finetune", inputs.videos, model=inputs.model, out=inputs.create_path(), epochs=3
    )


def generate_scan_jobs(inputs):
    yield partial(vi.scan, vi.load_model(inputs.model), inputs.videos, inputs.create_path())
    yield create_command_job("scan", inputs.videos, model=inputs.model, out=inputs.create_path())
    single_run = vi.scan(
        vi.load_model(inputs.model), inputs.videos, inputs.create_path(), limit=1
    )  # A report needs a run.
    settings = f"--set=scan_to={inputs.create_path()}", f"--set=model={inputs.model}"
    yield create_notebook_job(
        inputs, "finterp-1-scanning", single_run.path, *settings, videos=inputs.videos
    )


def generate_attribute_jobs(inputs):
    model = vi.load_model(inputs.model, frames=inputs.synthetic_count // 4)
    run = vi.scan(model, inputs.videos, inputs.create_path(), limit=1)
    yield partial(vi.attribute, model, run, next(iter(run.finished)))
    yield from (None, None, create_dashboard_job(run.path))


def generate_metrics_jobs(inputs):
    yield partial(vi.analyze, inputs.scan)
    yield create_command_job("metrics", inputs.scan)
    yield from (
        create_notebook_job(inputs, "finterp-2-metrics", inputs.scan),
        create_dashboard_job(inputs.scan),
    )


def generate_compare_jobs(inputs):
    subprocess.run(["cp", "-al", inputs.scan, copy := inputs.create_path("twin")], check=True)
    yield partial(vi.compare, inputs.scan, copy)
    yield create_command_job("compare", inputs.scan, copy)
    yield from (
        create_notebook_job(inputs, "finterp-10-comparing", inputs.scan, copy),
        create_dashboard_job([inputs.scan, copy]),
    )


def generate_stopping_jobs(inputs):
    run = inputs.scan
    yield lambda: vi.calibrate_stopping(run).apply(run)
    yield create_command_job("stop", run)
    yield from (
        create_notebook_job(inputs, "finterp-9-stopping", run),
        create_dashboard_job(run, {"panel": "stopping"}),
    )


def generate_scene_or_motion_jobs(inputs):
    yield partial(vi.scene_or_motion, inputs.scan)
    yield create_command_job("metrics", inputs.scan, "--probes")
    yield from (
        create_notebook_job(inputs, "finterp-8-scene", inputs.scan),
        create_dashboard_job(inputs.scan, {"panel": "scene"}),
    )


def generate_report_jobs(inputs):
    yield from (None, None, create_command_job("report", inputs.scan, out=inputs.create_path()))


def generate_train_jobs(inputs):
    yield partial(vi.train_detector, inputs.videos, inputs.labels, inputs.create_path(), **TRAINING)
    yield create_command_job(
        "train", inputs.videos, labels=inputs.labels, out=inputs.create_path(), **TRAINING
    )


def generate_uncertainty_jobs(inputs):
    yield partial(
        vi.uncertainty, vi.load_detector(inputs.detector), inputs.videos, inputs.create_path()
    )
    yield create_command_job(
        "uncertainty", inputs.videos, detector=inputs.detector, out=inputs.create_path()
    )


def generate_evaluate_jobs(inputs):
    yield partial(vi.evaluate, vi.load_detector(inputs.detector), inputs.videos, inputs.truth)
    yield create_command_job(
        "evaluate", inputs.videos, detector=inputs.detector, truth=inputs.truth
    )


def generate_select_jobs(inputs):
    yield partial(vi.select, inputs.uncertainty_run, None, "5%")
    yield create_command_job(
        "select", inputs.uncertainty_run, budget="5%", out=inputs.create_path("picks.csv")
    )
    yield from (
        create_notebook_job(inputs, "labeling-2-selection", inputs.uncertainty_run),
        create_dashboard_job(inputs.uncertainty_run),
    )


def generate_entropy_jobs(inputs):
    yield partial(vi.select, inputs.uncertainty_run, None, "5%", "entropy")


def generate_export_jobs(inputs):
    run, out = vi.open_run(inputs.uncertainty_run), inputs.create_path()
    labels = run.load_table("labels")
    yield lambda: vi.export_picks(vi.select(run, labels, "5%"), run.videos, out, "cvat", labels)
    yield create_command_job(
        "select",
        inputs.uncertainty_run,
        budget="5%",
        out=inputs.create_path("picks.csv"),
        export="cvat",
    )


def generate_mgw_jobs(inputs):
    yield partial(
        vi.mgw_weights,
        inputs.uncertainty_count * FRAME_COUNT,
        range(0, inputs.uncertainty_count * FRAME_COUNT, 99),
    )
    yield from (
        None,
        create_notebook_job(inputs, "labeling-1-mgw", inputs.uncertainty_run),
        create_dashboard_job(inputs.uncertainty_run, view="mgw"),
    )


def generate_carry_jobs(inputs):
    yield partial(vi.fill_tracks, inputs.labels, inputs.videos)
    run = vi.uncertainty(vi.load_detector(inputs.detector), inputs.videos, inputs.create_path())
    yield from (
        None,
        create_notebook_job(inputs, "labeling-5-cheaper", run.path, truth=inputs.truth),
    )
    yield create_dashboard_job(inputs.videos, {"carry": True}, labels=inputs.labels)


def generate_fill_masks_jobs(inputs):
    yield partial(vi.fill_masks, inputs.masks, inputs.videos, inputs.create_path())
    yield from (None, None, create_dashboard_job(inputs.videos, labels=inputs.masks))


def generate_segment_jobs(inputs):
    options = TRAINING | {"network": "convlstm", "steps": 2}
    model = vi.train_detector(
        inputs.videos, inputs.masks, directory := inputs.create_path(), **options
    )
    yield partial(vi.predict_masks, model, inputs.videos, inputs.create_path(), split="train")
    yield create_command_job(
        "segment", inputs.videos, detector=directory, out=inputs.create_path(), split="train"
    )


def generate_mask_scoring_jobs(inputs):
    masks, videos = inputs.true_masks, vi.read_manifest(inputs.videos).query("split == 'test'")
    yield lambda: vi.summarize_masks(vi.evaluate_masks(masks, masks, videos))
    yield create_command_job("evaluate", inputs.videos, masks=masks, truth=masks)


def create_study_options(inputs):
    grid = inputs.write_file("grid.toml", GRID)
    return {
        "truth": inputs.truth,
        "out": inputs.create_path(),
        "grid": grid,
        "seeds": 1,
        **TRAINING,
    }


def generate_study_jobs(inputs):
    options = create_study_options(inputs)
    yield partial(vi.study, inputs.videos, **options)
    inputs.study = options
    yield create_command_job("study", inputs.videos, **create_study_options(inputs))


def generate_study_reading_jobs(inputs):
    directory = inputs.study["out"]
    yield lambda: vi.open_study(directory).summary
    yield create_command_job("study", inputs.videos, **inputs.study)
    yield create_notebook_job(inputs, "labeling-3-budget", directory)


def format_sizes(index, unit, factor=1):
    return f"{SMALL[index] * factor:,.0f} / {LARGE[index] * factor:,.0f} {unit}"


SCANNED, SELECTABLE = format_sizes(0, "videos"), format_sizes(1, "frames", FRAME_COUNT)
ALL, HALF = format_sizes(2, "videos"), format_sizes(2, "videos", 1 / 2)
ROWS = {
    f"Build a manifest, {SCANNED}": generate_manifest_jobs,
    f"Fine-tune for 3 epochs, {HALF}": generate_finetune_jobs,
    f"Scan, {ALL}": generate_scan_jobs,
    f"Attribute one clip, {format_sizes(2, 'frames', 1 / 4)}": generate_attribute_jobs,
    f"Open a run, and all metrics, {SCANNED}": generate_metrics_jobs,
    f"Compare two runs, {SCANNED}": generate_compare_jobs,
    f"Calibrate a stopping rule, {SCANNED}": generate_stopping_jobs,
    f"Scene or motion, {SCANNED}": generate_scene_or_motion_jobs,
    f"Every Finterp notebook, with no frames drawn, {SCANNED}": generate_report_jobs,
    f"Train for 20 steps, {HALF}": generate_train_jobs,
    f"Uncertainty, {HALF}": generate_uncertainty_jobs,
    f"Evaluate a detector, {HALF}": generate_evaluate_jobs,
    f"Select 5% by APU, {SELECTABLE}": generate_select_jobs,
    f"Select by entropy, {SELECTABLE}": generate_entropy_jobs,
    f"Select, and export for CVAT, {SELECTABLE}": generate_export_jobs,
    f"MGW weights, {SELECTABLE}": generate_mgw_jobs,
    f"Carry boxes, {ALL} (the notebook takes up to 30, the dashboard one)": generate_carry_jobs,
    f"Interpolate masks, {ALL} (the dashboard takes one)": generate_fill_masks_jobs,
    f"Segment, {HALF}": generate_segment_jobs,
    f"Score masks, {HALF}": generate_mask_scoring_jobs,
    f"Run a study of two strategies and two rounds, {ALL}": generate_study_jobs,
    f"Read that study, {ALL}": generate_study_reading_jobs,
}


def time_job(job):
    start = time.perf_counter()
    job()
    elapsed = time.perf_counter() - start
    return f"{elapsed:.{2 if elapsed < 1 else 1}f}"


def time_row(row, inputs):
    """Time each job of a row. A failure skips only the rest of that row."""
    timings = []
    try:
        with redirect_stdout(sys.stderr):
            for job in row(inputs):
                timings.append(job and time_job(job))
    except Exception:
        traceback.print_exc()
        timings.append("failed")
    return timings + [None] * (len(INTERFACES) - len(timings))


def main(directory, keywords):
    os.environ["VIDINTERP_CACHE"] = str(directory / "cache")
    for name in vi.__all__:  # Import everything before timing.
        getattr(vi, name)
    all_inputs = Inputs(directory / "small", *SMALL), Inputs(directory / "large", *LARGE)
    print(f"| Seconds, small / large | {' | '.join(INTERFACES)} |\n|---|{'--:|' * len(INTERFACES)}")
    for title, row in ROWS.items():
        if not keywords or any(keyword.lower() in title.lower() for keyword in keywords):
            pairs = zip(*(time_row(row, inputs) for inputs in all_inputs), strict=True)
            texts = [" / ".join(filter(None, pair)) for pair in pairs]
            print(f"| {title} | {' | '.join(texts)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory), sys.argv[1:])
