"""The scene of one scanned video: its classes, gradient norms, prices and attribution."""

from collections.abc import Callable
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import softmax

from vidinterp.finterp.attribution.result import Attribution
from vidinterp.finterp.prefixes import compute_prefix_indices
from vidinterp.utils.formatting import format_percent
from vidinterp.widgets import scene
from vidinterp.widgets.frame_source import HeatmapOverlay, create_palette
from vidinterp.widgets.messages import Badge, Lane, Series
from vidinterp.widgets.scene import Scene, create_lane, create_mark, create_series

format_x = partial(format_percent, trim=True)  # "30%", "12.5%"
_format_probability = partial(format_percent, decimals=0)

_OTHER_CLASS_COLORS = ("orange", "purple", "blue")
_CLASSES_PER_CARD = 4
_SALIENCY_PALETTE = create_palette(
    (0.1, 122, 31, 110, 0),
    (0.35, 122, 31, 110, 110),
    (0.7, 228, 87, 58, 160),
    (1, 251, 216, 74, 190),
)


def build_finterp_scene(
    prefixes: pd.DataFrame,
    logits: np.ndarray | None,
    classes: list[str],
    clip_length: int | None,
    group: str | None,
) -> Scene:
    """Build the scene from a video's rows of `Analysis.prefixes`, and `logits` [steps, classes].

    `group` is that of the label, if a hierarchy applies.
    """
    p, frames = _get_probabilities(prefixes, logits, classes), prefixes["last_frame"].to_numpy()
    label_name, has_label = prefixes["label"].iloc[0], prefixes["labelled"].iloc[0]
    label = classes.index(label_name)
    other_classes = [c for c in _rank_classes(np.fmax.reduce(p)) if c != label]
    colors = {label: "green", **dict(zip(other_classes, _OTHER_CLASS_COLORS, strict=False))}

    class_series = [create_dots(classes[c], color, p[:, c], frames) for c, color in colors.items()]
    entropy = create_dots("Entropy (nats)", "blue", prefixes["entropy"], frames, "{:.2f}".format)
    with np.errstate(divide="ignore"):
        log_norms = np.log(prefixes["grad_norm"])
    lanes = [
        create_lane("classes", *class_series),
        create_log_lane("Gradient norm", "blue", log_norms, frames),
        create_lane("entropy", entropy, y_range=(0, max(prefixes["entropy"].max(), 0.01))),
        create_log_lane("Price", "blue", prefixes["log_price"], frames),
    ]

    if prefixes["grad_norm"].isna().all():
        del lanes[1]

    clip_indices = np.empty((len(prefixes), 0))  # Unknown for imported logits.
    if clip_length:
        clip_indices = compute_prefix_indices(frames[-1] + 1, len(prefixes), clip_length)
    outcomes = ["Wrong", "Correct"] if has_label else ["Disagrees", "Agrees"]
    outcomes[1] += f": {group}" if group else ""
    cards, notes = [], {label: "label" if has_label else "final"}
    for row, row_p, indices in zip(prefixes.itertuples(), p, clip_indices.tolist(), strict=True):
        top = _rank_classes(row_p)[:_CLASSES_PER_CARD]
        top = top if label in top else [*top[: _CLASSES_PER_CARD - 1], label]
        bars = [
            scene.create_bar(classes[c], v, colors.get(c, "grey"), notes.get(c, ""), f"{v:.1%}")
            for c, v in zip(top, row_p[top], strict=True)
        ]
        badge = Badge(text=outcomes[int(row.correct)], color="green" if row.correct else "red")
        card = scene.create_card(bars=bars, until=int(row.last_frame), badge=badge)
        if group and row.correct and row.predicted != label_name:
            card["text"] = f"{row.predicted} is in the same group as {label_name}: {group}."
        if indices:
            card["seen"] = [*map(int, indices)]
        title, subtitle = f"First {format_x(row.x)}", f"Frames 0 to {row.last_frame:,}"
        cards.append(card | {"title": title, "subtitle": subtitle})

    marks = [create_mark(frame) for frame in np.unique(frames)]
    if prefixes["correct"].any():
        name = "First correct" if has_label else "First agrees"
        marks.append(create_mark(frames[prefixes["correct"].argmax()], name, "green"))
    marks.append(create_mark(frames[prefixes["optimal"].argmax()], "Optimal", "accent"))
    text = label_name if has_label else f"No label; ends as {label_name}"
    label_badge = Badge(text=text, color="green" if has_label else "grey")
    return Scene(lanes, marks, [], cards, [label_badge, *create_group_badges(group)])


def create_group_badges(group: str | None) -> list[Badge]:
    return [Badge(text=f"Group: {group}", color="grey")] if group else []


def create_dots(
    name: str, color: str, y: pd.Series, frames: np.ndarray, to_text: Callable = _format_probability
) -> Series:
    """Create a series with a value for each prefix, at its last frame in `frames`."""
    return create_series(name, color, "dots", y, frames) | {"text": [*map(to_text, y)]}


def create_log_lane(name: str, color: str, log_y: pd.Series, frames: np.ndarray) -> Lane:
    """Create a lane from logarithms. log(0) is a minimum, and is drawn below the other values."""
    finite = log_y[np.isfinite(log_y)]
    y = log_y.clip(lower=finite.min() - 0.2 * np.ptp(finite) - 1 if len(finite) else 0)
    series = create_series(name, color, "dots", y, frames) | {"text": [*map(_format_exp, log_y)]}
    return create_lane(name.lower(), series, y_range=(y.min(), y.max())) | {"hint": "log scale"}


def create_attribution_overlay(attribution: Attribution) -> HeatmapOverlay:
    """Overlay each frame of the prefix with the map of the nearest frame in the model's input."""
    frames = attribution.frames["frame"].to_numpy()

    def get_map(frame: int) -> np.ndarray | None:
        return None if frame > frames.max() else attribution.maps[np.abs(frames - frame).argmin()]

    caption = f"Evidence for {attribution.target} ({attribution.method}, nearest frame seen)"
    return HeatmapOverlay(caption, get_map, _SALIENCY_PALETTE, attribution.region)


def create_attribution_lane(attribution: Attribution) -> Lane:
    frames, values = attribution.frames["frame"], attribution.frames[["shapley", "ablation"]]
    shapley = create_series("Shapley value", "red", "bars", values["shapley"], frames)
    ablation = create_series("Frame ablation", "grey", "bars", values["ablation"], frames)
    shapley["shift"], ablation["shift"] = -2.5, 2.5
    y_range = values.to_numpy().min(initial=0), values.to_numpy().max(initial=0)
    return create_lane("attribution", shapley, ablation, y_range=y_range)


def _get_probabilities(
    prefixes: pd.DataFrame, logits: np.ndarray | None, classes: list[str]
) -> np.ndarray:
    """Return [steps, classes]. Without `logits`, only the label and predictions are not NaN."""
    if logits is not None:
        return softmax(logits.astype(float), axis=1)
    p = np.full((len(prefixes), len(classes)), np.nan)
    for column in ("label", "predicted"):
        p[range(len(p)), [*map(classes.index, prefixes[column])]] = prefixes[f"p_{column}"]
    return p


def _rank_classes(p: np.ndarray) -> list[int]:
    """Return the indices of the known probabilities, from the highest."""
    return np.argsort(-p, kind="stable")[: np.isfinite(p).sum()].tolist()


def _format_exp(exponent: float) -> str:
    """Format exp(`exponent`), which may underflow a float."""
    if exponent > -700 or exponent == -np.inf:
        value = np.exp(exponent)
        return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"
    return f"{Decimal(exponent).exp():.1e}" if exponent > -1e5 else "≈ 0"
