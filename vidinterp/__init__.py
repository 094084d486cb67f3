"""How early does a video classifier know, and which frames should be labelled next?"""

# Each module is imported when one of its names is first used, so reading results loads no torch.
__lazy_modules__ = [
    "vidinterp.annotations.detections",
    "vidinterp.annotations.export",
    "vidinterp.annotations.masks",
    "vidinterp.annotations.pick_export",
    "vidinterp.annotations.tracks",
    "vidinterp.data.manifest",
    "vidinterp.errors",
    "vidinterp.finterp.analysis",
    "vidinterp.finterp.attribution.explanation",
    "vidinterp.finterp.comparison",
    "vidinterp.finterp.gradients.api",
    "vidinterp.finterp.importing",
    "vidinterp.finterp.prefixes",
    "vidinterp.finterp.scanning",
    "vidinterp.finterp.scene_motion",
    "vidinterp.finterp.stopping",
    "vidinterp.finterp.stopping_baselines",
    "vidinterp.labeling.clip_dataset",
    "vidinterp.labeling.detection",
    "vidinterp.labeling.evaluation.evaluator",
    "vidinterp.labeling.evaluation.mask_metrics",
    "vidinterp.labeling.evaluation.mask_prediction",
    "vidinterp.labeling.interpolation.filling",
    "vidinterp.labeling.mgw",
    "vidinterp.labeling.mgw_loss",
    "vidinterp.labeling.selection",
    "vidinterp.labeling.studies.results",
    "vidinterp.labeling.studies.runner",
    "vidinterp.labeling.training",
    "vidinterp.labeling.uncertainty",
    "vidinterp.models.classifiers.base",
    "vidinterp.models.classifiers.loading",
    "vidinterp.models.detectors.base",
    "vidinterp.models.detectors.loading",
    "vidinterp.models.detectors.segmenter",
    "vidinterp.models.sam2.segmenter",
    "vidinterp.runs.run",
    "vidinterp.training.finetuning",
    "vidinterp.video.reader",
    "vidinterp.widgets.explore",
]

from vidinterp.annotations.detections import read_detections
from vidinterp.annotations.export import write_tracks
from vidinterp.annotations.masks import read_masks
from vidinterp.annotations.pick_export import export_picks
from vidinterp.annotations.tracks import read_tracks
from vidinterp.data.manifest import read_manifest
from vidinterp.errors import InputError
from vidinterp.finterp.analysis import analyze
from vidinterp.finterp.attribution.explanation import attribute
from vidinterp.finterp.comparison import compare
from vidinterp.finterp.gradients.api import compute_gradient_norms
from vidinterp.finterp.importing import import_logits
from vidinterp.finterp.prefixes import compute_prefix_indices
from vidinterp.finterp.scanning import scan
from vidinterp.finterp.scene_motion import scene_or_motion
from vidinterp.finterp.stopping import calibrate_stopping, load_stopping
from vidinterp.finterp.stopping_baselines import compare_stopping
from vidinterp.labeling.clip_dataset import SparseClipDataset
from vidinterp.labeling.detection import detect
from vidinterp.labeling.evaluation.evaluator import evaluate
from vidinterp.labeling.evaluation.mask_metrics import evaluate_masks, summarize_masks
from vidinterp.labeling.evaluation.mask_prediction import predict_masks
from vidinterp.labeling.interpolation.filling import fill_masks, fill_tracks
from vidinterp.labeling.mgw import mgw_weights
from vidinterp.labeling.mgw_loss import mgw_loss
from vidinterp.labeling.selection import select
from vidinterp.labeling.studies.results import open_study
from vidinterp.labeling.studies.runner import study
from vidinterp.labeling.training import train_detector
from vidinterp.labeling.uncertainty import uncertainty
from vidinterp.models.classifiers.base import wrap
from vidinterp.models.classifiers.loading import load_model
from vidinterp.models.detectors.base import wrap_detector
from vidinterp.models.detectors.loading import load_detector
from vidinterp.models.detectors.segmenter import wrap_segmenter
from vidinterp.models.sam2.segmenter import load_sam2_segmenter
from vidinterp.runs.run import open_run
from vidinterp.training.finetuning import finetune
from vidinterp.video.reader import Video
from vidinterp.widgets.explore import explore

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "SparseClipDataset",
    "Video",
    "analyze",
    "attribute",
    "calibrate_stopping",
    "compare",
    "compare_stopping",
    "compute_gradient_norms",
    "compute_prefix_indices",
    "detect",
    "evaluate",
    "evaluate_masks",
    "explore",
    "export_picks",
    "fill_masks",
    "fill_tracks",
    "finetune",
    "import_logits",
    "load_detector",
    "load_model",
    "load_sam2_segmenter",
    "load_stopping",
    "mgw_loss",
    "mgw_weights",
    "open_run",
    "open_study",
    "predict_masks",
    "read_detections",
    "read_manifest",
    "read_masks",
    "read_tracks",
    "scan",
    "scene_or_motion",
    "select",
    "study",
    "summarize_masks",
    "train_detector",
    "uncertainty",
    "wrap",
    "wrap_detector",
    "wrap_segmenter",
    "write_tracks",
]
