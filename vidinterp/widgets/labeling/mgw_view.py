"""The MGW dashboard, which shows the targets and loss weights of sparse labels as σ varies."""

# Both import OpenCV.
__lazy_modules__ = [
    "vidinterp.labeling.interpolation.box_flow",
    "vidinterp.widgets.labeling.mask_scene",
]

import math
from collections import Counter
from functools import lru_cache, partial

import pandas as pd
import traitlets

from vidinterp.annotations.labels import FrameLabels, MaskLabels, wrap_labels
from vidinterp.errors import InputError
from vidinterp.labeling.interpolation.box_flow import propagate_boxes
from vidinterp.labeling.interpolation.linear import interpolate_boxes
from vidinterp.labeling.mgw import DEFAULT_SIGMA, mgw_weights
from vidinterp.runs.base import Run
from vidinterp.utils.formatting import format_count, format_percent
from vidinterp.widgets import panels
from vidinterp.widgets.dashboard import BackgroundWorker, Dashboard, mark_setting
from vidinterp.widgets.frame_source import FrameSource, open_frame_source
from vidinterp.widgets.inputs import RunInputs
from vidinterp.widgets.labeling import mgw_scene
from vidinterp.widgets.labeling.mask_scene import build_mask_targets, simulate_mask_label
from vidinterp.widgets.labeling.mgw_scene import Targets, build_box_targets, simulate_box_label
from vidinterp.widgets.labeling.propagated_targets import Propagator, add_unsure_frames
from vidinterp.widgets.messages import Badge, Statistic, Summary
from vidinterp.widgets.panels import Column, Control, create_chart, create_curve
from vidinterp.widgets.scene import Scene, format_decimal

_SIGMAS = (0, 0.3, 0.5, 0.7, 1, 1.3, 1.6, 2, 2.5, 3, 4, 5, 7, 10, 15, 25, 50, 100, math.inf)
_SIGMA_PRESETS = {"Masking": 0, "MGW": DEFAULT_SIGMA, "Interpolation": math.inf}
_COLUMNS = (
    Column("video", "Video", "minmax(0, 2fr)", "path"),
    Column("label", "Class", "minmax(0, 1fr)"),
    Column("split", "Split", "44px"),
    Column("label_count", "Labels", "44px", "number"),
)


class MgwView(Dashboard):
    """`edits` holds the labels of each video that was edited. They are never written to disk."""

    sigma = mark_setting(traitlets.Float(DEFAULT_SIGMA, min=0))
    stride = mark_setting(traitlets.Int(1, min=1))
    carry = mark_setting(traitlets.Bool(False))
    propagate = mark_setting(traitlets.Bool(False))

    _selection_preserving_traits = ("video", "sigma", "stride", "carry", "propagate")

    def __init__(self, inputs: RunInputs) -> None:
        labels, truth = inputs.labels, inputs.matching_truth
        if labels is None:
            raise InputError("There are no labels. Pass tracks or masks as labels= or --labels.")
        if any(isinstance(wrap_labels(t), FrameLabels) for t in (labels, truth) if t is not None):
            raise InputError("The MGW view needs boxes (the columns x1, y1, x2, y2) or masks.")
        self._labels, self._truth = labels, truth
        self._has_masks = isinstance(wrap_labels(labels), MaskLabels)
        self.edits: dict[str, pd.DataFrame] = {}
        self._label_versions = Counter[str]()
        self._get_linear_targets = lru_cache(4)(self._build_linear_targets)
        self._flow_worker = BackgroundWorker(self._request_refresh)
        self._propagator = Propagator(self._request_refresh)
        title = inputs.run.path.name if inputs.run else "Labels"
        super().__init__("mgw", title, "What do the labels teach?", inputs.videos)
        counts = labels.groupby("video")["frame"].nunique()
        rows = self._videos.assign(label_count=counts.reindex(self._videos.index, fill_value=0))
        self._rows = rows.sort_values("label_count", key=lambda count: count == 0, kind="stable")
        value_counts = rows.reindex(columns=["label", "split"]).nunique()
        hidden = {"label": value_counts["label"] == 0, "split": value_counts["split"] < 2}
        columns = [column for column in _COLUMNS if not hidden.get(column.name)]
        self._table_model = panels.TableModel("video", columns)
        if inputs.run:
            self._apply_training_settings(inputs.run)
        self._start_rendering()
        self._propagator.can_start = True

    def close(self) -> None:
        if hasattr(self, "_propagator"):
            self._flow_worker.close()
            self._propagator.process.cancel_tasks()
        super().close()

    def toggle(self, frame: int) -> None:
        """Remove the current video's label at `frame`, or add one from the truth or interpolation.

        Args:
            frame: The frame index.

        Raises:
            InputError: If the video has no such frame.
        """
        frame, labels = self._check_frame(frame), self._get_labels(self.video)
        if (labels["frame"] == frame).any():
            labels = labels[labels["frame"] != frame]
        else:
            source, truth, original = self.frame_source, self._get_truth(self.video), self._labels
            added = original[(original["video"] == self.video) & (original["frame"] == frame)]
            if added.empty and self._has_masks:
                added = simulate_mask_label(labels, truth, source.video, frame)
            elif added.empty:
                added = simulate_box_label(labels, truth, source.frame_count, frame)
            labels = pd.concat([labels, added.assign(video=self.video)], ignore_index=True)
        self._set_edits(self.edits | {self.video: labels.sort_values("frame", kind="stable")})

    _on_toggle = toggle

    def undo_edits(self) -> None:
        """Restore the original labels of the current video."""
        self._set_edits({video: rows for video, rows in self.edits.items() if video != self.video})

    def _apply_training_settings(self, run: Run) -> None:
        """Show the weights and targets that the run's detector was trained with."""
        training = run.info.get("training", {})
        self.stride = run.settings.get("stride", 1)
        self.sigma = float(training.get("sigma", DEFAULT_SIGMA))
        self.carry = training.get("carry", False)
        self.propagate = training.get("method") == "sam2" and self._propagator.is_available

    def _update_dependent_traits(self, changed_name: str) -> None:
        if changed_name in ("carry", "propagate") and getattr(self, changed_name):
            self.carry, self.propagate = changed_name == "carry", changed_name == "propagate"
        if not self.propagate:
            self._propagator.process.cancel_tasks()

    def _get_class_names(self) -> pd.DataFrame:
        return pd.concat([super()._get_class_names(), self._labels.filter(["video", "label"])])

    def _set_edits(self, edits: dict[str, pd.DataFrame]) -> None:
        self.edits = edits
        self._label_versions[self.video] += 1
        self._rows.loc[self.video, "label_count"] = self._get_labels(self.video)["frame"].nunique()
        self._apply_change("video")

    def _get_labels(self, video_id: str) -> pd.DataFrame:
        return self.edits.get(video_id, self._labels[self._labels["video"] == video_id])

    def _get_truth(self, video_id: str) -> pd.DataFrame | None:
        rows = None if self._truth is None else self._truth[self._truth["video"] == video_id]
        return None if rows is None or rows.empty else rows

    def _get_targets(self, source: FrameSource, *, wait: bool = False) -> Targets:
        """Return the targets, or without `wait` a preview if the flow or SAM 2 is pending."""
        video_id, video, frame_count = source.video_id, source.video, source.frame_count
        get_preview, version = partial(self._get_preview, source), self._label_versions[video_id]
        if not (video and (self._has_masks or self.carry or self.propagate)):
            return get_preview()
        labels, truth = self._get_labels(video_id), self._get_truth(video_id)
        if self.propagate:
            row = self._videos.loc[video_id]
            return self._propagator.get_targets(row, version, labels, truth, get_preview, wait)

        def build_targets(use_flow: bool) -> Targets:
            if not use_flow:
                return get_preview()
            if self._has_masks:
                return build_mask_targets(video, labels, truth, use_flow)
            return build_box_targets(propagate_boxes(labels, video), labels, truth, frame_count)

        key = video_id, version
        return mgw_scene.compute_in_background(self._flow_worker, key, build_targets, wait)

    def _get_preview(self, source: FrameSource) -> Targets:
        """Return the targets that need no decoding: linear boxes, or the drawn masks alone."""
        video_id = source.video_id
        if self._has_masks:
            return build_mask_targets(
                source.video, self._get_labels(video_id), self._get_truth(video_id), False
            )
        return self._get_linear_targets(
            video_id, source.frame_count, self._label_versions[video_id]
        )

    def _build_linear_targets(self, video_id: str, frame_count: int, version: int) -> Targets:
        labels, truth = self._get_labels(video_id), self._get_truth(video_id)
        return build_box_targets(interpolate_boxes(labels, frame_count), labels, truth, frame_count)

    def _open_source(self, video_id: str) -> FrameSource:
        tables = self._get_labels(video_id), self._get_truth(video_id)
        last_frame = max([0, *(int(t["frame"].max()) for t in tables if t is not None and len(t))])
        return open_frame_source(self._videos.loc[video_id], fallback_frame_count=last_frame + 1)

    def _get_rows(self) -> pd.DataFrame:
        return self._rows

    def _prepare_export(self, video_ids: list[str]) -> pd.DataFrame:
        self._get_targets(self.frame_source, wait=True)  # The saved charts must be complete.
        self._render_page()
        return super()._prepare_export(video_ids)

    def _build_scene(self, source: FrameSource, row_key: str) -> Scene:
        targets = self._get_targets(source, wait=source is not self.frame_source)  # Exports wait.
        scene = mgw_scene.build_mgw_scene(targets, source.frame_count, self.sigma, self.stride)
        if self.propagate:
            add_unsure_frames(scene, targets.get_confidence(source.frame_count))
        if row_key in self.edits:
            scene.badges.append(Badge(text="Edited in this view only", color="orange"))
        if invalid_count := int((targets.labeled_frames >= source.frame_count).sum()):
            text = f"{format_count(invalid_count, 'label')} past the video's end"
            scene.badges.append(Badge(text=text, color="red"))
        return scene

    def _build_controls(self) -> list[Control]:
        sigma_help = "The width of each label's Gaussian, in clip steps"
        carry_help = "Move the boxes with the optical flow, instead of in straight lines"
        strides = panels.create_numeric_choices((1, 2, 3, 4, 8), self.stride)
        is_video_missing, is_unedited = (
            self.frame_source.video is None,
            self.video not in self.edits,
        )
        carry = Control("switch", "carry", "Carry boxes", carry_help, disabled=is_video_missing)
        return [
            Control("slider", "sigma", "σ", sigma_help, self._get_sigma_choices()),
            Control("segments", "sigma", choices=_SIGMA_PRESETS),
            Control("menu", "stride", "Stride", "Frames per clip step", strides),
            *[carry] * (not self._has_masks),
            self._propagator.create_control(),
            panels.SEARCH_CONTROL,
            Control("button", "undo_edits", "Undo edits", section="video", disabled=is_unedited),
        ]

    def _get_sigma_choices(self) -> dict[str, float]:
        return panels.create_numeric_choices(_SIGMAS, self.sigma)

    def _build_summary(self) -> Summary:
        frame_count, targets = self.frame_source.frame_count, self._get_targets(self.frame_source)
        labeled, sigmas = targets.labeled_frames, self._get_sigma_choices()
        weights = [mgw_weights(frame_count, labeled, s, self.stride) for s in sigmas.values()]
        x, index = [f"σ = {text}" for text in sigmas], list(sigmas.values()).index(self.sigma)
        means, to_percent = [w.mean() for w in weights], partial(format_percent, decimals=0)
        curve = create_curve("Mean weight", "blue", means, to_percent)
        charts = [create_chart(curve["name"], x, [curve], index) | {"top_text": "100%"}]
        weight_sum = f"{weights[index].sum():,.1f}"
        stats = [
            Statistic(name="Labelled frames", text=f"{len(labeled):,} of {frame_count:,}"),
            Statistic(name="Sum of weights", text=weight_sum, help="The effective frame count"),
        ]
        if targets.error is not None:
            errors = [mgw_scene.compute_weighted_error(targets.error, w) for w in weights]
            limit = next(limit for limit in (0.1, 0.2, 0.5, 1) if not max(errors) > limit)
            name, axis = "Weighted error", {"top": limit, "top_text": format_decimal(limit)}
            charts += [create_chart(name, x, [create_curve(name, "purple", errors)], index) | axis]
            description = "1 − IoU of the targets against the truth, weighted like the loss"
            stats.append(Statistic(name=name, text=format_decimal(errors[index]), help=description))
        note = "For the video shown."
        if targets.confidence is not None:
            confidence = mgw_scene.compute_loss_confidence(targets.confidence, weights[index])
            note += f" With SAM 2's confidence as the weight, the sum is {confidence.sum():,.1f}"
            if targets.error is not None:
                error = mgw_scene.compute_weighted_error(targets.error, confidence)
                note += f" and the weighted error {format_decimal(error)}"
            note += "."
        return Summary(stats=stats, charts=charts, note=note)

    def _on_point(self, key: str, index: int) -> None:
        self.sigma = list(self._get_sigma_choices().values())[index]
