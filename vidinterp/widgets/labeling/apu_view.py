"""The APU dashboard, which shows the frames to label next and the scores that select them."""

__lazy_modules__ = ["vidinterp.widgets.labeling.mask_scene"]  # It imports OpenCV.

from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd
import traitlets

from vidinterp.annotations.labels import Labels, MaskLabels, wrap_labels
from vidinterp.data.columns import is_in
from vidinterp.data.splits import select_split_rows
from vidinterp.data.tables import format_csv, get_source_name
from vidinterp.labeling.apu import DEFAULT_LAMBDA
from vidinterp.labeling.box_uncertainty import has_boxes, load_best_boxes
from vidinterp.labeling.selection import FrameSelector, create_frame_table, parse_budget
from vidinterp.labeling.strategies import MODEL_FREE_STRATEGIES, STRATEGIES
from vidinterp.runs.run import UncertaintyRun
from vidinterp.utils.formatting import format_percent
from vidinterp.utils.validation import check_range
from vidinterp.video.reader import count_frames
from vidinterp.widgets import dashboard, panels
from vidinterp.widgets.dashboard import BackgroundWorker, ChoiceSetting, Dashboard, mark_setting
from vidinterp.widgets.frame_source import FrameSource, open_frame_source
from vidinterp.widgets.inputs import RunInputs
from vidinterp.widgets.labeling import apu_scene
from vidinterp.widgets.labeling.mask_scene import build_mask_targets
from vidinterp.widgets.labeling.mgw_scene import compute_in_background
from vidinterp.widgets.messages import State, Statistic, Summary
from vidinterp.widgets.panels import Column, Control
from vidinterp.widgets.scene import Scene, format_decimal

SAVED_STRATEGY = "given"  # the value of `strategy` for picks that were passed or stored
_TITLES = {name: name.capitalize() for name in STRATEGIES} | {SAVED_STRATEGY: "Saved picks"}
_TITLES |= {"apu": "APU", "apu_local": "APU per video", "videos": "Whole videos"}
_BUDGETS = [f"{percent}%" for percent in (0.5, 1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50)]
_BUDGET_HELP = "A number of frames, or a percentage such as 5%"
_PICK_SETTINGS = ("split", "lam", "budget")  # with `strategy`, they determine the picks
_MAX_FRAMES_TO_COMPARE = 200_000
_MAX_INITIAL_PICKS = 2000  # so that a large run opens quickly
_MAX_VIDEOS_IN_MENU = 1000
_SCORE_NOTE = "The saved picks do not have APU's scores under these labels. The curves are APU's."
_COLUMNS = (
    Column("rank", "Pick", "40px", "number", "{:,.0f}".format),
    Column("video", "Video", "minmax(0, 1fr)", "path"),
    Column("frame", "Frame", "44px", "number", "{:,.0f}".format),
    Column("score", "Score", "42px", "number", format_decimal, "The strategy's score"),
)


class ApuView(Dashboard):
    """A table row is a pick, and `pick` is the rank of the one shown (0 for none).

    Without a run, the frames are those of the videos, and only model-free strategies apply.
    """

    lam = mark_setting(traitlets.Float(DEFAULT_LAMBDA, min=0, max=1))
    budget = mark_setting(traitlets.Union([traitlets.Unicode("5%"), traitlets.Int()]))
    strategy = ChoiceSetting("apu")
    split = ChoiceSetting("all")
    compare = mark_setting(traitlets.Bool())
    pick = mark_setting(traitlets.Int(0))

    _selection_preserving_traits: tuple[str, ...] = (
        "video",
        "pick",
        "lam",
        "budget",
        "strategy",
        "compare",
    )

    def __init__(self, run: UncertaintyRun | None, inputs: RunInputs) -> None:
        videos, labels, truth = inputs.videos, inputs.picks_labels, inputs.matching_truth
        self.run, title = run, run.path.name if run else "Videos"
        if run:
            videos, frames = dashboard.filter_finished_videos(run, videos), run.frames
            if len(videos) < len(run.finished):
                frames = frames[is_in(frames["video"], videos["video"])]
            self._strategies = [s for s in STRATEGIES if s != "entropy" or not has_boxes(run)]
        else:
            frames = create_frame_table(videos["video"], counts := count_frames(videos))
            if "split" in videos:
                frames["split"] = videos["split"].array.repeat(counts)
            self._strategies = sorted(MODEL_FREE_STRATEGIES)
        self._labels = wrap_labels(frames[["video", "frame"]][:0] if labels is None else labels)
        self._truth = None if truth is None else wrap_labels(truth)
        self._all_frames, self._frame_counts = frames, frames["video"].value_counts(sort=False)
        self._saved_picks = inputs.picks
        if inputs.picks is not None:
            name = get_source_name(inputs.overrides.get("picks", run and run.path))
            self._saved_picks = apu_scene.validate_picks(inputs.picks, name, self._frame_counts)
        self._get_selector = cache(self._create_selector)
        self._get_row_slices = cache(self._find_row_slices)
        self._get_picks = lru_cache(32)(self._select_picks)
        self._get_detection_layers = lru_cache(4)(self._build_detection_layers)
        self._strategy_worker = BackgroundWorker(self._request_refresh)
        self._mask_worker = BackgroundWorker(self._request_refresh)
        super().__init__("apu", title, "Which frames should be labelled next?", videos)
        self._table_model = panels.TableModel("pick", _COLUMNS)
        self.compare = len(frames) <= _MAX_FRAMES_TO_COMPARE
        splits = self._get_choices("split")
        self.split = "train" if "train" in splits else splits[0]
        self.strategy = self._strategies[0]
        self._saved_settings: dict[str, Any] = {}  # those that the saved picks were selected with
        self._has_saved_apu_scores = False
        if self._saved_picks is not None and len(self._saved_picks):
            self._infer_saved_settings(self._saved_picks)
        elif self._count_picks(self.budget) > _MAX_INITIAL_PICKS:
            self.budget = _MAX_INITIAL_PICKS
        self.video = self._list_video_ids()[0]
        self._start_rendering()

    @property
    def picks(self) -> pd.DataFrame:
        """The picks under the current settings."""
        return self._get_current_picks()

    def _get_current_picks(self) -> pd.DataFrame:
        if self.strategy == SAVED_STRATEGY and self._saved_picks is not None:
            return self._saved_picks
        return self._get_picks(*self._get_arguments(self.strategy))

    def close(self) -> None:
        if hasattr(self, "_mask_worker"):
            self._strategy_worker.close()
            self._mask_worker.close()
        super().close()

    def _infer_saved_settings(self, picks: pd.DataFrame) -> None:
        """Show the saved `picks`, under the split and λ that they were selected with."""
        self.strategy, self.budget = SAVED_STRATEGY, len(picks)
        if not is_in(picks["video"], self._frames["video"]).all():
            splits = self._videos.loc[picks["video"], "split"]
            self.split = splits.iloc[0] if splits.nunique(dropna=False) == 1 else "all"
        if (lam := self._infer_lambda(picks)) is not None:
            self.lam, self._has_saved_apu_scores = lam, True
        self._saved_settings = {name: getattr(self, name) for name in _PICK_SETTINGS}

    def _infer_lambda(self, picks: pd.DataFrame) -> float | None:
        terms = apu_scene.compute_terms(picks, self._frames, self._labels.table)
        return apu_scene.infer_lambda(terms)

    def _get_strategy_title(self) -> str | None:
        """Name the source of the picks' scores, or return None if they are APU's."""
        is_apu = (
            self._has_saved_apu_scores
            if self.strategy == SAVED_STRATEGY
            else "apu" in self.strategy
        )
        return None if is_apu else _TITLES[self.strategy]

    def _create_selector(self, split: str, labels: pd.DataFrame | None = None) -> FrameSelector:
        frames = select_split_rows(self._all_frames, split, "train")
        read_maps = self.run.read_quantized_maps if self.run else None
        return FrameSelector(frames, self._labels.table if labels is None else labels, read_maps)

    def _find_row_slices(self, split: str) -> dict[str, slice]:
        """Locate each video of the split in `_frames`, where its frames are consecutive rows."""
        videos = self._get_selector(split).videos
        stops = np.cumsum([video.frame_count for video in videos]).tolist()
        return {
            v.name: slice(end - v.frame_count, end) for v, end in zip(videos, stops, strict=True)
        }

    def _get_video_frames(self, video_id: str) -> pd.DataFrame:
        return self._frames.iloc[self._get_row_slices(self.split)[video_id]]

    def _get_video_labels(self, video_id: str) -> Labels:
        return self._labels.select_videos([video_id])

    def _get_class_names(self) -> pd.DataFrame:
        return pd.concat(
            [super()._get_class_names(), self._labels.get_tracks()[["video", "label"]]]
        )

    def _select_picks(self, split: str, *arguments: Any) -> pd.DataFrame:
        return self._get_selector(split).select_frames(*arguments)

    def _get_arguments(self, strategy: str) -> tuple[str, int | str, str, float]:
        """Return the arguments of `_get_picks`. Only APU's depend on λ, to keep cache hits."""
        lam = self.lam if strategy.startswith("apu") else DEFAULT_LAMBDA
        return self.split, self.budget, strategy, lam

    @property
    def _frames(self) -> pd.DataFrame:
        """The frames of the split, with the term U, normalized over the split, as `u`."""
        return self._get_selector(self.split).frames

    def _list_video_ids(self) -> list[str]:
        return list(self._get_row_slices(self.split))

    def _count_picks(self, budget: int | str) -> int:
        return parse_budget(budget, len(self._frames))

    def _compute_terms(self) -> pd.DataFrame:
        return apu_scene.compute_terms(self.picks, self._frames, self._labels.table)

    def _compare_strategies(self, timeout_seconds: float | None) -> dict[str, pd.DataFrame | None]:
        """Return the picks by strategy, with None for those that are still being computed."""
        names = [name for name in self._strategies if self.compare and name != self.strategy]
        names.sort(key=lambda name: name == "entropy")  # It may read every map, so it runs last.
        tasks = {args: partial(self._get_picks, *args) for args in map(self._get_arguments, names)}
        results = self._strategy_worker.run_tasks(tasks, timeout_seconds)
        picks = dict(zip(names, results, strict=True))
        picks |= {SAVED_STRATEGY: self._saved_picks, self.strategy: self.picks}
        return {name: picks[name] for name in self._get_choices("strategy") if name in picks}

    def _get_choices(self, name: str) -> list[str]:
        if name == "strategy":
            return [SAVED_STRATEGY] * (self._saved_picks is not None) + self._strategies
        return [*self._videos.get("split", pd.Series()).dropna().unique(), "all"]

    @traitlets.validate("budget")
    def _validate_budget(self, proposal: Any) -> int | str:
        parse_budget(proposal.value, 1)
        return proposal.value

    @traitlets.validate("pick")
    def _validate_pick(self, proposal: Any) -> float:
        return check_range(proposal.value, "pick", 0, len(self.picks))

    def _update_dependent_traits(self, changed_name: str) -> None:
        if changed_name == "strategy" and self.strategy == SAVED_STRATEGY:
            for name, value in self._saved_settings.items():
                setattr(self, name, value)
            if self.video not in self._get_row_slices(self.split):
                self.video = self._list_video_ids()[0]
        elif changed_name == "video" and self.video not in self._get_row_slices(self.split):
            split = self._videos.at[self.video, "split"]
            self.split, changed_name = "all" if pd.isna(split) else split, "split"
        elif changed_name == "split":
            self.video = self._list_video_ids()[0]
        if changed_name in _PICK_SETTINGS and self.strategy == SAVED_STRATEGY:
            self.strategy = self._strategies[0]
        if changed_name == "pick" and self.pick:
            self._select_row(self.pick)
        elif changed_name in (*_PICK_SETTINGS, "strategy", "video"):
            # Stay on the video, and on the same frame if that is still picked.
            picks = self.picks[self.picks["video"] == self.video]
            frame = self._selection[2] if self._selection and changed_name != "video" else -1
            self.pick = int([*picks["rank"][picks["frame"] == frame], *picks["rank"], 0][0])

    def _get_rows(self) -> pd.DataFrame:
        rows = self.picks.reindex(columns=[column.name for column in _COLUMNS])
        return rows.set_axis(rows["rank"].to_numpy())

    def _prepare_export(self, video_ids: list[str]) -> pd.DataFrame:
        dashboard.check_in_split(video_ids, self._list_video_ids(), self.split)
        self._compare_strategies(timeout_seconds=None)
        rows = self._get_rows().loc[lambda rows: is_in(rows["video"], video_ids)]
        unpicked = [video_id for video_id in video_ids if video_id not in set(rows["video"])]
        placeholders = pd.DataFrame({"video": unpicked}, [0] * len(unpicked), dtype="str")
        return pd.concat([rows, placeholders])

    def _get_selected_row(self) -> int:
        return self.pick

    def _select_row(self, row_key: int) -> None:
        self.pick, self.video = int(row_key), self.picks["video"].iloc[row_key - 1]

    def _get_initial_frame(self, row_key: int) -> int:
        return int(self.picks["frame"].iloc[row_key - 1]) if row_key else 0

    def _open_source(self, video_id: str) -> FrameSource:
        source = open_frame_source(self._videos.loc[video_id], int(self._frame_counts[video_id]))
        if not self.run or has_boxes(self.run):
            return source
        maps = self.run.load_arrays(video_id)["maps"]
        return replace(source, heatmap=apu_scene.create_prediction_overlay(maps))

    def _build_detection_layers(self, video_id: str) -> list[State]:
        if not self.run or not has_boxes(self.run):
            return []
        return apu_scene.build_detection_layers(load_best_boxes(self.run, video_id))

    def _build_scene(self, source: FrameSource, row_key: int) -> Scene:
        def select_video(table: Any) -> Any:
            return None if table is None else table[table["video"] == source.video_id]

        frames, labels = (
            self._get_video_frames(source.video_id),
            self._get_video_labels(source.video_id),
        )
        picks, title = select_video(self.picks), self._get_strategy_title()
        scene = apu_scene.build_apu_scene(
            frames, labels, picks, row_key, len(self.picks), self.lam, title
        )
        if not self.run:
            apu_scene.remove_uncertainty(scene)
        by_title = {_TITLES[k]: select_video(v) for k, v in self._compare_strategies(0.05).items()}
        scene.lanes += apu_scene.build_strategy_lanes(by_title, _TITLES[self.strategy], row_key)
        if isinstance(labels, MaskLabels):
            truth = select_video(self._truth.table) if isinstance(self._truth, MaskLabels) else None
            build = partial(build_mask_targets, source.video, labels.table, truth)
            is_export = source is not self.frame_source
            targets = compute_in_background(self._mask_worker, source.video_id, build, is_export)
            scene.boxes, scene.badges = targets.layers, list(targets.badges)
        scene.boxes = [*self._get_detection_layers(source.video_id), *scene.boxes]
        return scene

    def _build_controls(self) -> list[Control]:
        budgets = {str(b): b for b in sorted([*_BUDGETS, self.budget], key=self._count_picks)}
        strategies = {_TITLES[name]: name for name in self._get_choices("strategy")}
        lambdas = panels.create_numeric_choices([i / 20 for i in range(21)], self.lam)
        splits = {split: split for split in self._get_choices("split")}
        lam = Control("slider", "lam", "λ", "1 is uncertainty alone, and 0 distance alone", lambdas)
        controls = [
            Control("menu", "strategy", "Strategy", choices=strategies),
            *[Control("menu", "split", help="Split", choices=splits)] * (len(splits) > 2),
            Control("switch", "compare", "Compare", "Show every strategy's picks on the timeline"),
            *[lam] * bool(self.run),
            Control("slider", "budget", "Budget", _BUDGET_HELP, budgets),
            Control("text", "budget", help=_BUDGET_HELP),
            panels.SEARCH_CONTROL,
            Control("button", "_send_picks", "Download picks", section="table", icon="download"),
        ]
        if len(self._videos) <= _MAX_VIDEOS_IN_MENU:
            ids = {video_id: video_id for video_id in self._list_video_ids()}
            controls.append(Control("menu", "video", "Go to", "With picks or not", ids, "video"))
        return controls

    def _build_summary(self) -> Summary:
        picks, video_count = self.picks, len(self._list_video_ids())
        texts = {
            "Picks": f"{len(picks):,}",
            "Of all frames": format_percent(len(picks) / len(self._frames)),
            "Videos with picks": f"{picks['video'].nunique():,} of {video_count:,}",
        }
        stats = [Statistic(name=name, text=text) for name, text in texts.items()]
        if picks.empty:
            return Summary(stats=stats, charts=[], note="There is nothing to pick.")
        terms = self._compute_terms()
        title = self._get_strategy_title()
        curves = apu_scene.build_term_curves(terms, self.lam, apu_scene.get_score_name(title))
        x = [f"Pick {rank:,}" for rank in terms["rank"]]
        point_index = int((terms["rank"] - self.pick).abs().argmin()) if self.pick else None
        chart = panels.create_chart("Each pick, as it was made", x, curves, point_index)
        keys = [{"name": curve["name"], "color": curve["color"]} for curve in curves]
        scores_differ = self.strategy == SAVED_STRATEGY and not self._has_saved_apu_scores
        return Summary(stats=stats, charts=[chart], keys=keys, note=_SCORE_NOTE * scores_differ)

    def _send_picks(self) -> None:
        header = {"type": "file", "viewer": self._viewer_id, "name": "picks.csv"}
        self.send(header, [format_csv(self.picks).encode()])

    def _on_point(self, key: str, index: int) -> None:
        self.pick = int(self._compute_terms()["rank"][index])
        self.frame = self._get_initial_frame(self.pick)  # The pick may be the current one.
