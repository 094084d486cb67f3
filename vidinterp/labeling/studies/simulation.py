"""Simulated labeling rounds, in which dense ground truth replaces the annotator.

Picks, detectors and uncertainty runs are stored under a hash of their inputs. Settings therefore
share their common results, and a rerun computes only the missing ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from vidinterp.annotations.labels import Labels, MaskLabels
from vidinterp.data.tables import format_csv
from vidinterp.errors import InputError
from vidinterp.labeling.apu import DEFAULT_TAU
from vidinterp.labeling.evaluation.evaluator import Evaluation, compute_evaluation
from vidinterp.labeling.selection import FrameSelector, create_frame_table, parse_budget
from vidinterp.labeling.strategies import MODEL_FREE_STRATEGIES
from vidinterp.labeling.studies.grid import Setting
from vidinterp.labeling.studies.results import StudyDirectory
from vidinterp.labeling.targets import TargetOptions
from vidinterp.labeling.training import TrainingOptions, fit_detector
from vidinterp.labeling.uncertainty import compute_uncertainty
from vidinterp.models.detectors.base import Detector
from vidinterp.models.detectors.loading import DETECTOR_FORMAT, LABELS_FILE_NAME, read_detector
from vidinterp.models.sam2.tracker import Tracker
from vidinterp.runs.run import UncertaintyRun
from vidinterp.utils.files import PathLike, compute_short_hash
from vidinterp.utils.log import logger
from vidinterp.utils.parquet import read_parquet, write_parquet

_FRAME_KEY = ["video", "frame"]


@dataclass(frozen=True, eq=False)
class LabelingSimulation:
    """The parsed inputs that all rounds of a study share."""

    directory: StudyDirectory
    train_videos: pd.DataFrame  # manifest rows, with each video's number of `frames`
    test_videos: pd.DataFrame
    train_truth: Labels  # read only on picked frames
    test_truth: Labels  # read only by the evaluation
    categories: pd.DataFrame | None  # of the objects in true masks
    options: TrainingOptions
    encoders: dict[str, PathLike | None]  # the initial weights, by `Setting.encoder`
    device: torch.device
    tracker: Tracker | None  # if a setting needs SAM 2

    def run_rounds(self, setting: Setting, seed: int) -> Iterator[dict[str, Any]]:
        """Yield each round's budget, number of labels, and the keys of its picks and its model."""
        labels, model_key, label_count, picks = None, "", 0, None
        for budget in setting.budgets.split():
            total = parse_budget(budget, int(self.train_videos["frames"].sum()))
            key, new_picks = self._select_round_frames(
                setting, seed, labels, model_key, total - label_count
            )
            picks, label_count = pd.concat([picks, new_picks]), total
            labels = self.train_truth.select_frames(picks)
            model_key = self._train_and_evaluate(setting, seed, labels)
            fraction = round(float(budget.removesuffix("%")) / 100, 10)
            yield {"budget": fraction, "labels": total, "picks": key, "model": model_key}

    def _select_round_frames(
        self, setting: Setting, seed: int, labels: Labels | None, model_key: str, budget: int
    ) -> tuple[str, pd.DataFrame]:
        """Return the key and the table of a round's picks."""
        strategy, videos = setting.strategy, self.train_videos
        if labels is None and strategy not in ("equidistant", "videos"):
            strategy = "random"
        is_model_free = labels is None or strategy in MODEL_FREE_STRATEGIES
        tau = DEFAULT_TAU if strategy == "entropy" else setting.tau  # The maps do not depend on τ.
        state = videos[["video", "frames"]] if labels is None else labels.table[_FRAME_KEY]
        model_inputs = is_model_free or (model_key, tau, setting.lam)
        key = compute_short_hash(format_csv(state), budget, strategy, seed, model_inputs)
        if (picks := read_parquet(path := self.directory.get_picks_path(key))) is not None:
            return key, picks
        if is_model_free:
            # One random uncertainty per video makes the "videos" strategy select at random.
            values = np.random.default_rng(int(key, 16)).random(len(videos))
            frames, read_maps = create_frame_table(videos["video"], videos["frames"]), None
            frames["uncertainty"] = values.repeat(videos["frames"])
        else:
            run = self._run_uncertainty(model_key, labels, tau, seed)
            frames, read_maps = run.frames, run.read_quantized_maps
        selector = FrameSelector(frames, None if labels is None else labels.table, read_maps)
        picks = selector.select_frames(budget, strategy, setting.lam, int(key, 16))
        picks = picks.assign(score=np.nan, uncertainty=np.nan) if is_model_free else picks
        write_parquet(picks, path)
        return key, picks

    def _train_and_evaluate(self, setting: Setting, seed: int, labels: Labels) -> str:
        """Return the key of the detector that is trained on `labels`."""
        tracker = self.tracker if setting.method == "sam2" else None
        # The default method adds nothing to the key, and boxes that follow the flow add True.
        is_carried = setting.method == "flow" and not isinstance(labels, MaskLabels)
        optional = filter(None, [setting.encoder, is_carried, tracker and setting.weight])
        frames = labels.table[_FRAME_KEY]
        key = compute_short_hash(format_csv(frames), setting.sigma, seed, *optional)
        if self.directory.get_evaluation_path(key, self.directory.get_measures_version()).exists():
            return key
        # The stored rounds are evaluated again first, so that no table mixes two versions.
        for old_key in self.directory.list_outdated_models():
            logger.info(f"Evaluating the stored detector {old_key} with the current measures.")
            self._evaluate(old_key, self._read_detector(old_key))
        path = self.directory.get_model_directory(key)
        options = replace(self.options, encoder=self.encoders[setting.encoder], seed=seed)
        method = setting.method if is_carried or tracker else None
        targets = TargetOptions(method, setting.weight, tracker)
        options = replace(options, sigma=setting.sigma, targets=targets)
        detector = fit_detector(self.train_videos, labels, path, options, self.device)
        if skipped := DETECTOR_FORMAT.read_skipped_videos(path):
            (path / LABELS_FILE_NAME).unlink()
            DETECTOR_FORMAT.get_weights_path(path).unlink()  # so that a rerun trains again
            raise InputError(f"{skipped[0]!r} cannot be read. A study needs all of its videos.")
        self._evaluate(key, detector)
        return key

    def _evaluate(self, model_key: str, detector: Detector) -> None:
        videos, path = self.test_videos, self.directory.get_evaluation_path(model_key)
        manifest = pd.concat([self.train_videos, videos])
        result = compute_evaluation(detector, manifest, videos, self.test_truth, self.categories)
        table = result.summary.to_frame().T
        if isinstance(result, Evaluation):
            write_parquet(pd.concat([table, result.by_class, result.by_area]), path)
        else:
            write_parquet(table.assign(label=None, area=None), path)

    def _read_detector(self, model_key: str) -> Detector:
        module = None if self.options.detector is None else self.options.detector.module
        directory = self.directory.get_model_directory(model_key)
        return read_detector(directory, module, self.encoders.get(""), self.device)

    def _run_uncertainty(
        self, model_key: str, labels: Labels | None, tau: float, seed: int
    ) -> UncertaintyRun:
        detector = self._read_detector(model_key)
        # The stored paths are not used, since the masks may have moved after the training.
        masks = labels if detector.follows_masks and isinstance(labels, MaskLabels) else None
        videos, directory = self.train_videos, self.directory.get_run_directory(model_key, tau)
        options: dict = {"tau": tau, "seed": seed, "device": self.device, "reference_masks": masks}
        run = compute_uncertainty(detector, videos, videos, directory, **options)
        if len(run.failures):
            raise InputError(f"{run.failures['cause'].iloc[0]}\nA study needs all of its videos.")
        return run
