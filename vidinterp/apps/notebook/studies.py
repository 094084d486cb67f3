"""The inputs of the labeling notebooks: studies to compare, and example videos."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from vidinterp.annotations.boxes import cast_track_columns
from vidinterp.annotations.labels import FrameLabels, read_labels, wrap_labels
from vidinterp.apps.notebook import Page, find
from vidinterp.data.manifest import parse_manifest, relocate_videos
from vidinterp.data.split_names import find_split
from vidinterp.data.splits import select_split_rows
from vidinterp.errors import InputError
from vidinterp.labeling.box_uncertainty import has_boxes, load_best_boxes
from vidinterp.labeling.interpolation.box_flow import propagate_boxes
from vidinterp.labeling.interpolation.linear import compute_box_error, interpolate_boxes
from vidinterp.labeling.studies.grid import PARAMETERS
from vidinterp.labeling.studies.label_quality import LabelQualitySimulation
from vidinterp.labeling.studies.results import Study, open_study
from vidinterp.labeling.studies.statistics import Contrast, find_contrast
from vidinterp.labeling.targets import load_tracker_if
from vidinterp.runs.run import UncertaintyRun, open_run
from vidinterp.utils.files import PathLike
from vidinterp.utils.validation import check_positive_integer
from vidinterp.video.reader import Video, count_frames
from vidinterp.widgets.frame_source import index_by_video, open_frame_source
from vidinterp.widgets.inputs import RunInputs

__all__ = [
    "compare_label_quality",
    "compute_box_error",
    "find_contrasts",
    "interpolate_boxes",
    "open_examples",
    "open_studies",
    "propagate_boxes",
]

type Directories = PathLike | Sequence[PathLike]


def open_studies(studies: Directories, truth: str = "boxes") -> dict[str, Study]:
    """Open studies, and return them by short name.

    Args:
        studies: One or more study directories.
        truth: The kind of ground truth that they must have: "boxes" or "masks".
    """
    opened = {name: open_study(directory) for name, directory in find(studies).items()}
    for name, study in opened.items():
        if study.truth != truth:
            raise InputError(
                f"{name} is a study of {study.truth}, not {truth}. "
                "Only the segmentation notebook reads studies of masks."
            )
    return opened


def find_contrasts(
    tables: Mapping[str, pd.DataFrame],
    page: Page,
    parameter: str,
    values: Collection[Any] | None = None,
    required_value: Any = None,
) -> dict[str, Contrast]:
    """Return, by study name, the rows of the settings that differ only in `parameter`.

    Args:
        tables: Each study's `results`, `by_class` or `by_area`.
        page: Receives a note about the studies without such settings.
        parameter: A parameter of the grid.
        values: The values to compare, with the baseline first. The default is all of them.
        required_value: A value that the settings must include.
    """
    found = {name: find_contrast(table, parameter, values) for name, table in tables.items()}
    contrasts = {name: c for name, c in found.items() if c and required_value in (None, *c.values)}
    if missing := [name for name in tables if name not in contrasts]:
        among = "" if values is None else f", among {', '.join(map(str, values))}"
        among = among if required_value is None else f", one with {required_value}"
        page.note(
            f"Nothing to compare in {', '.join(missing)}: this needs two settings that differ only "
            f"in {parameter}{among}. Add them to the grid and run the study again."
        )
    if not tables:
        page.note("This comparison needs a study. Run `vidinterp study` to make one.")
    return contrasts


@dataclass(frozen=True)
class Example:
    """One labeling round, from an uncertainty run or the first seed of a study, or only videos.

    Attributes:
        videos: The manifest rows of `split`, indexed by id, with each video's number of `frames`.
        split: The training split, or "all" if there is none.
        labels: The labels so far.
        truth: The true boxes. It may be empty.
        picks: The picks that were stored with the run or passed in. It may be empty.
        stride: The detector's frames per clip step.
        run: The uncertainty run. A study may have none.
        study: The study, if the example is from one.
    """

    videos: pd.DataFrame
    split: str
    labels: pd.DataFrame
    truth: pd.DataFrame
    picks: pd.DataFrame
    stride: int
    run: UncertaintyRun | None
    study: Study | None = None

    @property
    def tracks(self) -> pd.DataFrame:
        """The `labels` if they are boxes, or else an empty tracks table."""
        return wrap_labels(self.labels).get_tracks()

    @property
    def has_boxes(self) -> bool:
        """Whether `run` holds a detector's boxes instead of its maps."""
        return self.run is not None and has_boxes(self.run)

    def open_video(self, video: str) -> Video | None:
        """Open a video, or return None if its file is missing or has changed.

        Args:
            video: The video's id.
        """
        row = self.videos.loc[video]
        return open_frame_source(row, row["frames"]).video

    def read_uncertainty(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the `video, frame, uncertainty` table of `run`, and the labels at that time."""
        assert self.run is not None
        labels = self.labels if self.study is None else self.run.load_table("labels")
        frames = _filter_rows(self.run.frames, self.videos)
        frames = frames.filter(["video", "frame", "uncertainty", "seen"])
        return frames, _filter_rows(labels, self.videos)

    def read_detections(self, video: str) -> pd.DataFrame:
        """Return each frame's best boxes, with the class and score as `label`. Needs `has_boxes`.

        Args:
            video: The video's id.
        """
        assert self.run is not None
        return load_best_boxes(self.run, video)


def open_examples(
    studies: Directories,
    rounds: Directories,
    videos: PathLike | None,
    labels: PathLike | None = None,
    *,
    picks: PathLike | None = None,
    truth: PathLike | None = None,
) -> dict[str, Example]:
    """Open an `Example` for each study and uncertainty run, and return them by short name.

    Args:
        studies: Study directories.
        rounds: Uncertainty run directories.
        videos: The videos' current location, if they have moved. With `truth` and no directory,
            this manifest is itself the example.
        labels: Overrides the labels that a run stores.
        picks: Overrides the picks that a run stores.
        truth: The dense ground truth. It overrides a run's.
    """
    if not (studies or rounds) and videos is not None and truth is not None:
        return {name: _open_manifest_example(path, truth) for name, path in find(videos).items()}
    opened = {study.path: study for study in open_studies(studies).values()}
    examples = {
        name: _open_study_example(opened[path], truth)
        if path in opened
        else _open_run_example(path, labels=labels, picks=picks, truth=truth)
        for name, path in find([*opened, *find(rounds).values()]).items()
    }
    if videos is not None and examples:
        recorded = pd.concat({name: example.videos for name, example in examples.items()})
        relocated = relocate_videos(recorded, videos)
        for name, example in examples.items():
            example.videos["path"] = relocated.loc[name, "path"]
    return examples


def compare_label_quality(
    example: Example,
    sample: int,
    rounds: int,
    checkpoint: PathLike | None = None,
    tracker_size: int | None = None,
) -> pd.DataFrame | None:
    """Simulate labeling rounds on the videos with true boxes, and score the filled boxes.

    The first round labels each video's middle frame. Each later one adds as many frames as there
    are videos, with each strategy. APU uses the uncertainty of `example.run` in every round.

    Args:
        example: A value of `open_examples`.
        sample: The maximum number of videos, which are selected at random.
        rounds: The number of rounds.
        checkpoint: A SAM 2 checkpoint, which adds the method "sam2" and the arm "propagation":
            APU with 1 minus SAM 2's confidence as the uncertainty.
        tracker_size: The `size` of `fill_tracks`.

    Returns:
        `strategy, method, labels, video, iou`: each video's mean IoU over all frames, with `labels`
        per video on average. None if no readable video has true boxes.
    """
    sample, rounds = (
        check_positive_integer(sample, "sample"),
        check_positive_integer(rounds, "rounds"),
    )
    videos = example.videos[example.videos.index.isin(example.truth["video"])]
    videos = videos.sample(frac=1, random_state=0)[:sample]
    videos = videos.loc[[video for video in videos.index if example.open_video(video) is not None]]
    if videos.empty:
        return None
    tracker = load_tracker_if(
        bool(checkpoint), "a checkpoint", checkpoint or None, tracker_size, None
    )
    uncertainty = None if example.run is None else example.read_uncertainty()[0]
    strategies = ["equidistant", "random"] + ["apu"] * (uncertainty is not None)
    strategies += ["propagation"] * bool(tracker)
    rows = videos.reset_index(drop=True)
    simulation = LabelQualitySimulation(rows, example.truth, tracker, uncertainty)
    return simulation.compare_arms(
        strategies, ["linear", "flow"] + ["sam2"] * bool(tracker), rounds
    )


def _open_manifest_example(path: Path, truth: PathLike) -> Example:
    manifest = parse_manifest(path)
    split = find_split(set(manifest.get("split", [])), "train") or "all"
    rows = select_split_rows(manifest, split, "all")
    videos = index_by_video(rows.assign(frames=count_frames(rows)))
    boxes, empty = (
        _get_true_boxes(RunInputs(manifest, truth=truth), videos),
        _filter_rows(None, videos),
    )
    return Example(videos, split, empty, boxes, empty, 1, None)


def _open_run_example(directory: Path, **overrides: PathLike | None) -> Example:
    if not isinstance(run := open_run(directory), UncertaintyRun):
        raise InputError(f"{directory} is a scan. rounds must be uncertainty runs.")
    split = find_split(set(run.frames.get("split", [])), "train") or "all"
    frame_counts = select_split_rows(run.frames, split, "all").groupby("video").size()
    videos = index_by_video(run.videos).loc[frame_counts.index].assign(frames=frame_counts)
    inputs = RunInputs(run, skip_unmatched=True, **overrides)
    labels, picks = (_filter_rows(table, videos) for table in (inputs.picks_labels, inputs.picks))
    boxes = _get_true_boxes(inputs, videos)
    return Example(videos, split, labels, boxes, picks, run.settings.get("stride", 1), run)


def _open_study_example(study: Study, truth: PathLike | None) -> Example:
    rounds = study.rounds[study.rounds["seed"] == study.rounds["seed"].iloc[0]]
    is_dense = (rounds["strategy"] == "videos") | (rounds["budget"] == 1)
    rounds = rounds.loc[is_dense.sort_values(kind="stable").index]  # Prefer sparse labels.
    paths = (study.directory.get_run_directory(*row) for row in rounds[["model", "tau"]].to_numpy())
    run = next((UncertaintyRun(path) for path in paths if path.exists()), None)
    model_key = rounds.merge(rounds[PARAMETERS].head(1))["model"].iloc[-1]
    labels_path = study.directory.get_evaluation_path(model_key).with_name("trained-on.csv")
    labels = read_labels(labels_path, study.videos).table
    stride = study.settings["detector"]["stride"]
    videos = index_by_video(select_split_rows(study.videos, None, "train"))
    boxes = _get_true_boxes(RunInputs(study.videos, truth=truth, skip_unmatched=True), videos)
    return Example(videos, "train", labels, boxes, _filter_rows(None, videos), stride, run, study)


def _filter_rows(table: pd.DataFrame | None, videos: pd.DataFrame) -> pd.DataFrame:
    table = cast_track_columns(pd.DataFrame()) if table is None else table
    return table[table["video"].isin(videos.index)]


def _get_true_boxes(inputs: RunInputs, videos: pd.DataFrame) -> pd.DataFrame:
    if isinstance(truth := wrap_labels(_filter_rows(inputs.truth, videos)), FrameLabels):
        raise InputError("truth has no boxes. Pass tracks with the columns x1, y1, x2, y2.")
    return truth.get_tracks().dropna(subset="x1")
