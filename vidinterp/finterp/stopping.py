"""A rule for predicting before a video ends, calibrated by Learn then Test.

Arrays are [videos, steps]: `predicted` holds class indices, and `p` their probabilities.
"""

import math
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, ValidationError, model_validator
from scipy.special import bdtr, expit

from vidinterp.data.tables import TableSource
from vidinterp.data.text_files import read_text
from vidinterp.errors import InputError
from vidinterp.finterp import prefix_table, splits
from vidinterp.finterp.diagnostics import describe_unknown_videos
from vidinterp.finterp.prefix_table import PREDICTION_COLUMNS, PrefixTable, read_prefix_table
from vidinterp.runs.base import Run
from vidinterp.runs.run import ScanRun
from vidinterp.runs.training_marks import UNASSIGNED_SPLIT, is_training_split
from vidinterp.utils.files import PathLike, atomic_write, compute_short_hash, resolve_path
from vidinterp.utils.log import logger
from vidinterp.utils.validation import check_range

SIGNIFICANCE_LEVEL = 0.05  # The guarantee holds with confidence 1 − SIGNIFICANCE_LEVEL.
# Evenly spaced in log-odds, from 0.01% to the resolution of float32 near 1.
THRESHOLDS = expit(np.linspace(-9, 16, 1251))
GUARANTEE_NOTE = (
    "Only the calibrated rule has a guarantee. Finterp needs the label and the whole video."
)


class StoppingRule(BaseModel, frozen=True, strict=True, extra="forbid"):
    """Stop once `patience` consecutive prefixes predict one class with probability ≥ `threshold`.

    The last prefix always stops.
    """

    vidinterp_stopping: Literal[1]
    threshold: float = Field(ge=0, le=1)
    patience: int = Field(ge=1)
    risk: float = Field(gt=0, lt=1)
    videos: int  # The size of the calibration set.
    x: list[float] = Field(min_length=1)
    classes: list[str] | None  # None, like `model`, for a rule calibrated on a table.
    model: str | None  # A hash of the weights, clip length and preprocessing, if they are known.

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if not (np.diff([0, *self.x]) > 0).all() or self.x[-1] != 1:
            raise ValueError("x must increase to 1")
        if self.videos < compute_min_video_count(self.risk):
            raise ValueError(f"videos={self.videos} is too few for risk={self.risk}")
        return self

    def apply(self, run_or_prefixes: Any) -> pd.DataFrame:
        """Find the prefix at which each video stops.

        Args:
            run_or_prefixes: A scan, a prefixes table, or logits [steps, classes] or
                [videos, steps, classes]. A table or logits may end at any step.

        Returns:
            `video, x, predicted`. The last two are missing for a video that has not stopped yet.

        Raises:
            InputError: The steps, classes or model differ from the rule's.
        """
        x, source = np.array(self.x), run_or_prefixes
        if isinstance(source, Run | str | Path):
            source, run = prefix_table.open_prefixes(source)
            if run:
                self._check_model(run)
        videos, classes, predicted, p = prefix_table.read_predictions(source, x, self.classes)
        step = apply_rule(predicted, p, self.threshold, self.patience)
        class_indices = predicted[np.arange(len(step)), step]
        stops = pd.DataFrame({"x": x[step], "predicted": classes[class_indices]})
        stops = stops[class_indices >= 0].reindex(stops.index)
        stops.insert(0, "video", videos)
        return stops

    def save(self, path: PathLike) -> None:
        """Write the rule as JSON.

        Args:
            path: A new file, or an earlier rule to replace. Any other file raises `InputError`.
        """
        path = resolve_path(path)
        try:
            if path.exists():
                self.model_validate_json(read_text(path))
        except (InputError, ValidationError):
            raise InputError(f"{path} exists and is not a stopping rule. Use a new name.") from None
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(self.model_dump_json(indent=1), "utf-8")

    def _check_model(self, run: ScanRun) -> None:
        model = _compute_model_hash(run)
        is_known = self.model is not None and model is not None
        if not is_known:
            logger.info(f"The weights are not recorded. Check that {run.path} has the same model.")
        has_other_classes = run.has_logits and self.classes not in (None, run.classes)
        if has_other_classes or (is_known and model != self.model):
            raise InputError(
                f"{run.path} was made with other classes, weights or preprocessing than this rule. "
                "Calibrate a rule for it."
            )

    def __repr__(self) -> str:
        if self.patience >= len(self.x):
            rule = "Wait for the whole video: no earlier stop passed the test."
        else:
            rule = f"Stop once the top probability reaches {self.threshold:.8g}"
            rule += f" for one class, {self.patience} times in a row." if self.patience > 1 else "."
        return (
            f"{rule}\nWith 95% confidence, it differs from the whole-video answer on at most "
            f"{100 * self.risk:g}% of videos like the {self.videos:,} that it was calibrated on."
        )

    __str__ = __repr__


def calibrate_stopping(
    run_or_prefixes: Run | TableSource, risk: float = 0.05, split: str | None = None
) -> StoppingRule:
    """Calibrate a rule for predicting before a video ends. No labels are needed.

    Args:
        run_or_prefixes: A scan, its directory, or a table with `video, x, predicted, p_predicted`.
        risk: The largest fraction of new videos on which the early prediction may differ from the
            whole-video prediction. The bound holds with 95% confidence.
        split: A split that resembles the new videos, or "all". By default, test or else the first
            non-training split. A fine-tuned model's training videos are never used.

    Returns:
        The rule, which has `apply` and `save`.

    Raises:
        InputError: There are too few videos for `risk`, or only training videos.

    Example:
        >>> rule = vi.calibrate_stopping("demo/runs/finterp", risk=0.1)
        >>> rule.apply("demo/runs/finterp")
    """
    required_count = compute_min_video_count(risk)
    all_videos = read_prefix_table(run_or_prefixes, required=PREDICTION_COLUMNS)
    table, split = select_calibration_videos(all_videos, split)
    if table.video_count < required_count:
        feasible_percent = math.ceil(100 - 100 * SIGNIFICANCE_LEVEL ** (1 / table.video_count))
        hint = ", choose another --split" if len(splits.list_splits(all_videos.rows)) > 1 else ""
        raise InputError(
            f"A risk of {100 * risk:g}% needs {required_count:,} videos or more, and "
            f"{splits.describe_split(split)} has {table.video_count:,}.\n"
            f"Scan more{hint}, or accept a risk of {feasible_percent}%."
        )
    threshold, patience = learn_then_test(*get_predictions(table), risk)
    return StoppingRule(
        vidinterp_stopping=1,
        threshold=threshold,
        patience=patience,
        risk=float(risk),
        videos=table.video_count,
        x=[*table.x[:-1].tolist(), 1.0],
        classes=table.run.classes if table.run and table.run.has_logits else None,
        model=_compute_model_hash(table.run) if table.run else None,
    )


def load_stopping(path: PathLike) -> StoppingRule:
    """Read a stopping rule.

    Args:
        path: The JSON file that `rule.save` wrote.

    Returns:
        The rule.

    Raises:
        InputError: The file is not a valid rule.

    Example:
        >>> vi.load_stopping("rule.json").apply("demo/runs/finterp")
    """
    try:
        return StoppingRule.model_validate_json(read_text(path))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join(map(str, [*problem["loc"][:1], problem["msg"]]))[:200]
        raise InputError(f"{path} is not a stopping rule ({cause}). Calibrate again.") from None


def select_calibration_videos(table: PrefixTable, split: str | None) -> tuple[PrefixTable, str]:
    """Return the videos that a rule may be calibrated on, and the name of their split."""
    rows = table.rows
    unseen = rows[~rows["trained_on"]] if "trained_on" in rows else rows
    name = splits.resolve_primary_split(rows if split or unseen.empty else unseen, split)
    rows = splits.select_split(rows, name)
    if "trained_on" in rows and (rows := rows[~rows["trained_on"]]).empty:
        raise InputError(
            f"The model was fine-tuned on every video of {splits.describe_split(name)}, so a rule "
            "calibrated on them has no guarantee. Scan videos that it was not trained on."
        )
    is_implicit = not split and name in ("all", UNASSIGNED_SPLIT)
    if is_implicit and (notes := describe_unknown_videos(rows, table.run)):
        hint = f"If it never saw these videos, give --split {name} (split={name!r})."
        raise InputError(f"{notes[0]}\n{hint}")
    if not split and is_training_split(name):
        raise InputError(
            "These are all training videos, on which a model is more confident than on new ones. "
            "Scan another split, or give --split all (split='all') if it never saw these."
        )
    return table.replace_rows(rows), name


def get_predictions(table: PrefixTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the arrays `predicted` and `p`."""
    p = table.get_array("p_predicted")
    return pd.factorize(table.rows["predicted"])[0].reshape(p.shape), p


def learn_then_test(predicted: np.ndarray, p: np.ndarray, risk: float) -> tuple[float, int]:
    """Return the threshold and patience of the last rule to pass, testing the strictest first.

    The order is fixed and the first failure ends the sequence. A rule whose risk is too high thus
    passes with probability at most SIGNIFICANCE_LEVEL, even if the risk is not monotonic.
    """
    video_count, step_count = p.shape
    differs = predicted != predicted[:, -1:]
    # No threshold separates saturated probabilities, so the strictest rules also use patience.
    patiences = np.arange(2, step_count + 2)
    rules = [(t, 1) for t in THRESHOLDS.tolist()] + [(THRESHOLDS[-1], m) for m in patiences]
    streaks = count_streaks(predicted, p >= THRESHOLDS[-1])
    losses = np.r_[sum_at_stop(differs, p, THRESHOLDS), sum_at_stop(differs, streaks, patiences)]
    p_values = bdtr(losses.astype(int), video_count, risk)  # Null hypothesis: a higher risk.
    passed_count = np.logical_and.accumulate(p_values[::-1] <= SIGNIFICANCE_LEVEL).sum()
    threshold, patience = rules[-max(passed_count, 1)]  # The strictest rule never stops early.
    return float(threshold), int(patience)


def compute_min_video_count(risk: float) -> int:
    """Compute the smallest n at which a rule with no loss passes: (1 − risk)ⁿ ≤ the level."""
    check_range(risk, "risk", 1e-9, 1, inclusive="left")
    return math.ceil(math.log(SIGNIFICANCE_LEVEL) / math.log1p(-risk))


def apply_rule(predicted: np.ndarray, p: np.ndarray, threshold: float, patience: int) -> np.ndarray:
    """Return the step at which each video stops, [videos]."""
    stops = count_streaks(predicted, p >= threshold) >= patience
    return np.where(stops.any(axis=1), stops.argmax(axis=1), stops.shape[1] - 1)


def count_streaks(predicted: np.ndarray, is_confident: np.ndarray) -> np.ndarray:
    """Count the consecutive confident prefixes with one prediction that end at each step."""
    streak = is_confident.astype(np.int32)
    for k in range(1, streak.shape[1]):
        streak[:, k] *= 1 + streak[:, k - 1] * (predicted[:, k] == predicted[:, k - 1])
    return streak


def sum_at_stop(values: np.ndarray, score: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """For each of the increasing `levels`, sum `values` where each video's `score` reaches it.

    A video continues past a step for exactly the levels above its highest score so far.
    """
    reached = np.searchsorted(levels, np.maximum.accumulate(score[:, :-1], axis=1), side="right")
    changes = np.bincount(reached.ravel(), np.diff(values * 1.0).ravel(), len(levels) + 1)
    return values[:, 0].sum() + changes.cumsum()[:-1]


def _compute_model_hash(run: ScanRun) -> str | None:
    if run.settings.get("weights") is None:  # Imported logits, or a callable.
        return None
    return compute_short_hash(*map(run.settings.get, ("weights", "frames", "preprocess")))
