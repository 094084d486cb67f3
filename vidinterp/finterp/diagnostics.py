"""Notes on excluded videos, and on metrics that do not measure what a reader expects."""

from collections.abc import Iterator

import pandas as pd
from scipy.special import bdtr

from vidinterp.data.class_lists import normalize_class_name
from vidinterp.data.columns import is_in
from vidinterp.finterp.prefix_table import PrefixTable, is_same_class
from vidinterp.finterp.splits import select_split
from vidinterp.runs.run import ScanRun
from vidinterp.runs.training_marks import TRAINED_SUFFIX, UNASSIGNED_SPLIT
from vidinterp.utils.formatting import format_count

# Both are fractions of the distance from chance, 1 / classes, up to 1.
MAX_ACCURACY_ABOVE_CHANCE = 0.15
MIN_CONFIDENCE_ABOVE_CHANCE = 0.4
MIN_VIDEO_COUNT = 5
CALIBRATION_SIGNIFICANCE_LEVEL = 0.001


def collect_notes(table: PrefixTable, selected: PrefixTable, split: str | None) -> Iterator[str]:
    """Yield the notes on the metrics of `selected`, which is the `split` of `table`."""
    counted, run = selected.drop_unlabeled(), table.run
    if selected.is_agreement:
        yield (
            "No video has a label: these curves show agreement with the prediction "
            "on the whole video, not accuracy."
        )
    excluded = {"with no label": selected.video_count - counted.video_count}
    if run and len(run.finished) < len(run.videos):
        videos = select_split(run.videos.fillna({"split": UNASSIGNED_SPLIT}), split)["video"]
        is_skipped = is_in(videos, run.failures["video"])
        is_pending = ~is_skipped & ~is_in(videos, run.finished.keys())
        excluded["that the scan had to skip"] = int(is_skipped.sum())
        excluded["that the scan has not reached"] = int(is_pending.sum())
    if split and "split" in table.rows:
        is_trained_on = table.final_rows["split"] == split + TRAINED_SUFFIX
        excluded["that the model was trained on"] = int(is_trained_on.sum())
    yield from describe_exclusions(excluded)
    yield from diagnose_prefixes(counted.rows, run)


def describe_exclusions(counts: dict[str, int]) -> list[str]:
    """Return a note for each reason in `counts` that excluded any video."""
    return [f"Left out {format_count(n, 'video')} {reason}." for reason, n in counts.items() if n]


def diagnose_prefixes(prefixes: pd.DataFrame, run: ScanRun | None) -> list[str]:
    """Return the notes on training videos and on the class order, for each split of `prefixes`."""
    if prefixes.empty:
        return []
    videos = prefixes[prefixes["x"] == prefixes["x"].max()]
    classes = run.classes if run else [*videos["label"].unique(), *prefixes["predicted"].unique()]
    class_count = len(set(map(normalize_class_name, classes)))
    notes = []
    splits = videos.get("split", pd.Series(UNASSIGNED_SPLIT, videos.index)).fillna(UNASSIGNED_SPLIT)
    for split, rows in videos.groupby(splits, sort=False):
        location = "" if set(splits.unique()) == {UNASSIGNED_SPLIT} else f" in split {split!r}"
        if "trained_on" in rows and (trained_count := int(rows["trained_on"].sum())):
            notes.append(
                f"Training metrics{location}: the model was fine-tuned on "
                f"{format_count(trained_count, 'video')} there, so expect worse on new videos."
            )
        notes += _describe_class_order(rows[rows["labelled"]], class_count, location)
    return notes + describe_unknown_videos(videos, run)


def describe_unknown_videos(prefixes: pd.DataFrame, run: ScanRun | None) -> list[str]:
    """Return a note if a fine-tuned model may or may not have been trained on some videos."""
    if run is None or not run.info.get("model", "").endswith("(fine-tuned)"):
        return []
    if not (unknown := set(prefixes["video"].unique()) - run.trained_on.keys()):
        return []
    return [
        f"It is not recorded whether the model was trained on {format_count(len(unknown), 'video')}"
        ", so these may be training metrics. To record it, rerun the same finetune job and then "
        "the scan: both keep their results."
    ]


def _describe_class_order(videos: pd.DataFrame, class_count: int, location: str) -> list[str]:
    """Return a note if a confident model is no more accurate on `videos` than chance."""
    if len(videos) < MIN_VIDEO_COUNT:
        return []
    is_correct = is_same_class(videos["label"], videos["predicted"])
    accuracy, chance = is_correct.mean(), 1 / class_count
    confidence = min(videos["p_predicted"].mean(), 1)
    if (
        accuracy > chance + MAX_ACCURACY_ABOVE_CHANCE * (1 - chance)
        or confidence < chance + MIN_CONFIDENCE_ABOVE_CHANCE * (1 - chance)
        # The probability of so few correct predictions from a calibrated model.
        or bdtr(is_correct.sum(), len(videos), confidence) > CALIBRATION_SIGNIFICANCE_LEVEL
    ):
        return []
    errors = videos[~is_correct].value_counts(["label", "predicted"])
    (label, predicted), video_count = errors.index[0], format_count(int(errors.iloc[0]), "video")
    return [
        f"Accuracy{location} is {accuracy:.0%}, where chance is {100 * chance:.2g}%, although the "
        f"mean confidence is {confidence:.0%}. This suggests another class order: {label!r} is "
        f"predicted as {predicted!r} in {video_count}. Check that the class list is in the "
        "model's training order, and that numeric labels use the same list."
    ]
