"""Figures of the MGW weights, the picks and the interpolated boxes in single videos."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.labeling.studies.plots import STRATEGY_TITLES, format_parameter_value
from vidinterp.plotting.chart import INTERVAL_NOTE, Chart
from vidinterp.plotting.matplotlib_renderer import FIGURE_WIDTH, draw_filmstrip
from vidinterp.plotting.matplotlib_style import apply_style
from vidinterp.plotting.panels import BarPanel, LinePanel
from vidinterp.plotting.plotly_renderer import Plot, create_plot
from vidinterp.plotting.style import MUTED_COLOR, TEXT_COLOR, get_color
from vidinterp.utils.formatting import shorten_paths
from vidinterp.video.reader import Video

__all__ = [
    "plot_apu",
    "plot_box_ious",
    "plot_detections",
    "plot_label_quality",
    "plot_targets",
    "plot_timelines",
    "plot_weights",
]

_TIMELINE_TITLES = STRATEGY_TITLES | {"given": "Your picks"}
_TRUTH_STYLE: dict = {"fill": False, "ec": get_color(2), "ls": "--", "lw": 0.8}


def plot_weights(weights: Mapping[str, pd.DataFrame]) -> Plot:
    """Plot the weights across a clip.

    Args:
        weights: By panel title, a table with a row per clip step and a column per σ.
    """
    panels = []
    for title, table in weights.items():
        y, ticks = list(table.to_numpy().T), {float(step): str(step) for step in table.index}
        x = [table.index.to_numpy()] * len(y)
        panels.append(LinePanel(title, "Weight", y, "Step of the clip", x, ticks=ticks))
    return create_plot(Chart([format_parameter_value("sigma", sigma) for sigma in table], panels))


@apply_style
def plot_targets(
    video: Video, boxes: pd.DataFrame, truth: pd.DataFrame, weights: pd.DataFrame
) -> Figure:
    """Draw a row of frames with the labels, and a row with the weighted targets for each σ.

    Args:
        video: The video.
        boxes: Its interpolated boxes, with the column `drawn`.
        truth: Its true boxes, which are dashed. It may be empty.
        weights: A table indexed by the frames to show, with a column per σ.
    """
    frames, row_count = weights.index.to_numpy(), len(weights.columns) + 1
    images, color = video.frames(frames), get_color(4)
    height = min(video.height / video.width, 1.5) * (FIGURE_WIDTH - 0.9) / max(len(frames), 6)
    figure = Figure((FIGURE_WIDTH, (height + 0.22) * row_count), layout="constrained")
    label_axes, *target_axes = figure.subplots(row_count)

    def draw_boxes(axes: Axes, table: pd.DataFrame, frame: int, left: float, style: dict) -> None:
        corners = table.loc[table["frame"] == frame, BOX_COLUMNS].to_numpy(float)
        for x1, y1, x2, y2 in corners.clip(0, [video.width, video.height] * 2):
            axes.add_patch(Rectangle((left + x1, y1), x2 - x1, y2 - y1, **style))

    lefts = draw_filmstrip(label_axes, images, map("frame {}".format, frames))
    for frame, left in zip(frames, lefts, strict=True):
        style = {"fc": "none", "ec": color, "lw": 0.9}
        draw_boxes(label_axes, boxes[boxes["drawn"]], frame, left, style)
    for axes, sigma in zip(target_axes, weights, strict=True):
        draw_filmstrip(axes, images, map("w = {:.2f}".format, weights[sigma]))
        for frame, left, weight in zip(frames, lefts, weights[sigma], strict=True):
            style = {"fc": (color, 0.55 * weight), "ec": (color, float(weight > 0.005)), "lw": 0.9}
            draw_boxes(axes, boxes, frame, left, style)
            draw_boxes(axes, truth, frame, left, _TRUTH_STYLE)
    titles = [format_parameter_value("sigma", sigma).replace(" (", "\n(") for sigma in weights]
    for axes, title in zip(figure.axes, ["labels", *titles], strict=True):
        axes.text(-0.01, 0.5, title, transform=axes.transAxes, ha="right", va="center")
    return figure


@apply_style
def plot_timelines(
    picks: pd.DataFrame, frame_counts: Mapping[str, int], videos: Mapping[str, Video | None]
) -> Figure:
    """Draw each strategy's picks on a timeline under each video.

    Args:
        picks: `strategy, video, frame, new`. New picks are filled, and earlier labels hollow.
        frame_counts: The length of each video, by id.
        videos: The videos to show, by id. None omits the thumbnails.
    """
    strategies = [name for name in _TIMELINE_TITLES if name in set(picks["strategy"])]
    heights = [0.55, 0.14 * len(strategies) + 0.05] * len(videos)
    figure = Figure((FIGURE_WIDTH, sum(heights) + 0.65 * len(videos)), layout="constrained")
    grid = figure.subplots(len(heights), height_ratios=heights).reshape(-1, 2)
    for (image_axes, axes), (name, video) in zip(grid, videos.items(), strict=True):
        if video is not None:
            image_count = round(9 * video.height / video.width) + 1
            frames = (np.arange(image_count) + 0.5) / image_count * len(video)
            draw_filmstrip(image_axes, video.frames(frames.astype(int)))
        image_axes.set(title=shorten_paths(name), aspect="auto")
        image_axes.set_axis_off()
        tick_labels = []
        for y, strategy in enumerate(strategies):
            rows = picks[(picks["video"] == name) & (picks["strategy"] == strategy)]
            style_index = list(_TIMELINE_TITLES).index(strategy)
            color = TEXT_COLOR if strategy == "given" else get_color(style_index)
            fills = [color if is_new else "white" for is_new in rows["new"]]
            axes.scatter(rows["frame"], [y] * len(rows), s=14, c=fills, marker="s", ec=color)
            tick_labels.append(f"{_TIMELINE_TITLES[strategy]} (+{rows['new'].sum()})")
        axes.set_yticks(range(len(strategies)), tick_labels)
        axes.set(xlim=(-0.5, frame_counts[name] - 0.5), ylim=(len(strategies) - 0.4, -0.6))
        axes.set_xlabel("Frame")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


@apply_style
def plot_apu(before: pd.DataFrame, after: pd.DataFrame, picks: Sequence[int]) -> Figure:
    """Plot APU's terms and picks in one video, beside the picks of two fixed rankings.

    Args:
        before: `frame, U, d, D, score` for each frame, before the first pick.
        after: The same columns after the last pick.
        picks: The picked frames, in order.
    """
    before, after = before.set_index("frame"), after.set_index("frame")
    unlabeled = before[before["d"] > 0]
    by_u, by_score = (unlabeled[column].nlargest(len(picks)).index for column in ("U", "score"))
    panels = [  # title, column, numbered frames, whether to draw `after`, color index
        ("(a) Uncertainty U, and the picks by U alone", "U", by_u, False, 3),
        ("(b) Distance D, before and after (dashed) the picks", "D", [], True, 2),
        ("(c) APU's score, and its picks in order", "score", picks, True, 0),
        ("(d) The same score, never updated", "score", by_score, False, 1),
    ]
    figure = Figure((FIGURE_WIDTH, 3.2), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, sharey=True).flat
    for axes, (title, column, frames, draws_after, color_index) in zip(grid, panels, strict=True):
        values, color = before[column], get_color(color_index)
        axes.plot(values, color=color)
        if draws_after:
            axes.plot(after[column], color=color, linestyle="--", linewidth=1)
        axes.vlines(before.index[before["d"] == 0], 0, 1.15, color=MUTED_COLOR, ls=":", lw=1.2)
        levels: dict[int, int] = {}
        for rank, frame in enumerate(frames, 1):
            circle = {"boxstyle": "circle,pad=0.15", "fc": color, "ec": "white"}
            text: dict = {"size": "small", "ha": "center", "va": "center"}
            # The numbers of close picks are stacked, because they would hide each other.
            occupied = {v for other, v in levels.items() if abs(other - frame) < 0.05 * len(before)}
            level = levels[frame] = min(set(range(rank)) - occupied)
            y = values[frame] + 0.18 * level * (-1 if values[frame] > 0.5 else 1)
            axes.vlines(frame, values[frame], y, color=color, linewidth=0.6)
            axes.text(frame, y, rank, c="w", bbox=circle, **text)
        axes.set(title=title, ylim=(-0.07, 1.15), xlabel="Frame (dotted: labelled)")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.label_outer()
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def plot_box_ious(means: Mapping[str, pd.DataFrame], margins: Mapping[str, np.ndarray]) -> Plot:
    """Plot the IoU of interpolated boxes with the truth, by distance from a label.

    Args:
        means: By panel title, a table with a row per range of distances and a column per method.
        margins: The half-widths of the intervals, in the same shapes.
    """
    panels, y_label, x_label = [], "IoU with the truth", "Frames from the nearest label"
    for title, table in means.items():
        y = list(table.to_numpy().T)
        bounds = [y[i] + np.outer([-1, 1], margin) for i, margin in enumerate(margins[title].T)]
        bounds = [values.clip(0, 1) for values in bounds]
        ticks = {float(index): name for index, name in enumerate(table.index)}
        panels.append(
            BarPanel(title * (len(means) > 1), y_label, y, x_label, ticks=ticks, bounds=bounds)
        )
    return create_plot(Chart(list(table), panels, INTERVAL_NOTE))


def plot_label_quality(summaries: Mapping[str, pd.DataFrame], parameter: str, value: str) -> Plot:
    """Plot the quality of filled boxes against the number of labels.

    Args:
        summaries: By panel title, rows of `summarize_label_quality`.
        parameter: "method" or "strategy". Each of its values is a curve.
        value: "iou", or "gain" for the paired gain over the baseline.
    """
    panels, names = [], pd.concat(summaries)[parameter].unique().tolist()
    y_label = "Paired gain in IoU" if value == "gain" else "IoU with the truth"
    for title, table in summaries.items():
        curves = [table[table[parameter] == name] for name in names]
        x, y = ([curve[column].to_numpy() for curve in curves] for column in ("labels", value))
        panel = LinePanel(title * (len(summaries) > 1), y_label, y, "Labels per video", x)
        options: dict = {
            "ticks": {float(count): str(count) for count in table["labels"]},
            "bounds": [curve[[f"{value}_low", f"{value}_high"]].to_numpy().T for curve in curves],
            "reference_lines": {"": 0} if value == "gain" else {},
        }
        panels.append(replace(panel, is_zoomed=True, **options))
    styles = [list(STRATEGY_TITLES).index(n) for n in names] if parameter == "strategy" else []
    titles = [format_parameter_value(parameter, name) for name in names]
    return create_plot(Chart(titles, panels, INTERVAL_NOTE, styles))


@apply_style
def plot_detections(panels: Sequence[tuple[Video, int, pd.DataFrame]]) -> Figure:
    """Draw frames side by side, each with a detector's boxes.

    Args:
        panels: Each panel's video, frame index, and that video's `Example.read_detections`.
    """
    height = max(min(video.height / video.width, 1.5) for video, *_ in panels) * FIGURE_WIDTH / 4
    figure, color = Figure((FIGURE_WIDTH, height + 0.3), layout="constrained"), get_color(0)
    grid = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (video, frame, boxes) in zip(grid, panels, strict=True):
        axes.imshow(video.frames([frame])[0])
        axes.set(title=f"frame {frame}", xlim=(0, video.width), ylim=(video.height, 0))
        axes.set_axis_off()
        rows = boxes.loc[boxes["frame"] == frame, ["label", "score", *BOX_COLUMNS]]
        for label, score, x1, y1, x2, y2 in rows.to_numpy():
            line = "-" if score >= 0.5 else "--"
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, ec=color, ls=line))
            if score >= 0.5:  # More captions would cover each other.
                text = axes.text(x1, y1, label, c="w", size=6, va="top", clip_on=True)
                text.set_bbox({"fc": color, "lw": 0, "pad": 1})
    return figure
