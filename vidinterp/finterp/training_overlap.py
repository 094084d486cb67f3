"""Recording in a scan which of its videos a fine-tuned model was trained on."""

from contextlib import suppress
from pathlib import Path

from vidinterp.errors import InputError
from vidinterp.models.classifiers.base import Classifier
from vidinterp.models.classifiers.training_videos import FinetunedClassifier, identify_segment
from vidinterp.runs.base import Run
from vidinterp.runs.records import ManifestRow, compute_input_hash
from vidinterp.runs.training_marks import read_marks, write_mark
from vidinterp.video.reader import Video, open_video


def mark_video(model: Classifier, run_directory: Path, row: ManifestRow, video: Video) -> None:
    """Record whether `model` was trained on the video of `row`, before it is scanned."""
    if isinstance(model, FinetunedClassifier):
        input_hash = compute_input_hash(row["_task"], row["path"])
        _record_overlap(model, run_directory, input_hash, video)


def mark_finished_videos(model: Classifier, run_directory: Path) -> None:
    """Mark the videos that were scanned before the model's training videos were recorded."""
    if not isinstance(model, FinetunedClassifier) or not model.training_videos.ranges:
        return
    run = Run(run_directory)
    unmarked_ids = run.finished.keys() - read_marks(run.path, run.finished).keys()
    for row in run.videos.to_dict("records"):
        with suppress(InputError, OSError):  # An unreadable video stays unmarked.
            if row["video"] in unmarked_ids and run.is_current(row["video"], row["path"]):
                input_hash = run.finished[row["video"]].inputs
                _record_overlap(model, run.path, input_hash, open_video(row))


def _record_overlap(
    model: FinetunedClassifier, directory: Path, input_hash: str, video: Video
) -> None:
    trained_on = model.training_videos.has_overlap(identify_segment(video))
    if trained_on or model.training_videos.complete:
        write_mark(directory, input_hash, trained_on=trained_on)
