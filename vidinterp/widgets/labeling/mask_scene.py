"""Converting one video's masks to outlines, which the browser draws like boxes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from vidinterp.annotations.mask_png import MaskSource, list_object_ids, load_mask, resize_mask
from vidinterp.errors import InputError
from vidinterp.labeling.interpolation.mask_flow import interpolate_masks
from vidinterp.video.reader import Video
from vidinterp.widgets.labeling.mgw_scene import LAYER_STYLES, Targets
from vidinterp.widgets.messages import Badge, State

_MAX_LONG_SIDE = 640  # pixels, for tracing outlines and measuring errors


def build_mask_targets(
    video: Video | None,
    labels: pd.DataFrame,
    truth: pd.DataFrame | None,
    use_flow: bool,
    iterate_masks: Callable = interpolate_masks,
) -> Targets:
    """Trace one video's masks from `iterate_masks`. Without `use_flow`, only those in `labels`."""
    labeled_frames = np.unique(labels["frame"].to_numpy(int))
    if video is None:
        return Targets(labeled_frames, [], None)
    drawn_masks, true_masks = _index_masks(labels, video), _index_masks(truth, video)
    try:
        fill = partial(iterate_masks, video, drawn_masks, None if use_flow else drawn_masks)
        layers, errors = _trace_masks(video, drawn_masks, true_masks if use_flow else {}, fill)
    except InputError as error:
        # The message may be saved in a shared page, so it must not contain local directories.
        text = str(error).replace(f"{video.path.parent}/", "")
        for source in (*drawn_masks.values(), *true_masks.values()):
            text = text.replace(source, Path(source).name) if isinstance(source, str) else text
        return Targets(labeled_frames, [], None, (Badge(text=text, color="red"),))
    return Targets(labeled_frames, layers, errors if true_masks else None)


def simulate_mask_label(
    labels: pd.DataFrame, truth: pd.DataFrame | None, video: Video | None, frame: int
) -> pd.DataFrame:
    """Return the row of a new label at `frame`: the true mask, or else the interpolated array."""
    if truth is not None and (truth["frame"] == frame).any():
        return truth[truth["frame"] == frame]
    mask = np.zeros((1, 1), np.uint8)
    if video and (drawn_masks := _index_masks(labels, video)):
        [(_, mask)] = interpolate_masks(video, drawn_masks, [frame])
    return pd.DataFrame({"frame": [frame], "mask": [mask]})


def _index_masks(masks: pd.DataFrame | None, video: Video) -> dict[int, MaskSource]:
    pairs = [] if masks is None else zip(masks["frame"], masks["mask"], strict=True)
    return {frame: source for frame, source in pairs if frame < len(video)}


def _trace_masks(
    video: Video, drawn_masks: dict, true_masks: dict, iterate_masks: Callable
) -> tuple[list[State], np.ndarray]:
    """Return the layers, and each frame's 1 − IoU as a mean over objects (NaN without truth)."""
    full_size = video.width, video.height
    scale = min(1, _MAX_LONG_SIDE / max(full_size))
    size = max(1, round(video.width * scale)), max(1, round(video.height * scale))
    segments: dict[str, list[dict]] = {name: [] for name in LAYER_STYLES}
    errors, empty_mask = np.full(len(video), np.nan), np.zeros(size[::-1], np.uint8)
    masks = iterate_masks(size)
    previous_mask, outlines = None, list[State]()
    for frame, mask in masks if drawn_masks else ((frame, empty_mask) for frame in true_masks):
        if mask is not previous_mask:  # Far from any label, frames share one array.
            previous_mask, outlines = mask, _trace_outlines(mask)
        _add_frame(segments["Drawn" if frame in drawn_masks else "Interpolated"], frame, outlines)
        if frame in true_masks:
            true_mask = resize_mask(load_mask(true_masks[frame], full_size), size)
            _add_frame(segments["Truth"], frame, _trace_outlines(true_mask))
            object_ids = {*list_object_ids(mask), *list_object_ids(true_mask)}
            pairs = [(mask == object_id, true_mask == object_id) for object_id in object_ids]
            ious = [np.count_nonzero(a & b) / np.count_nonzero(a | b) for a, b in pairs]
            errors[frame] = 1 - np.mean(ious) if ious else np.nan
    return [
        {"name": name, "color": color, "line": line, "size": size, "masks": segments[name]}
        for name, (color, line) in LAYER_STYLES.items()
        if segments[name]
    ], errors


def _trace_outlines(mask: np.ndarray) -> list[State]:
    """Return each object's outline as an SVG path, with its topmost point."""
    outlines: list[State] = []
    for object_id in list_object_ids(mask):
        binary = (mask == object_id).view(np.uint8)
        contours = cv2.findContours(binary, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        polygons = (cv2.approxPolyDP(contour, 0.7, True).ravel().tolist() for contour in contours)
        path = "".join(f"M{' '.join(map(str, polygon))}Z" for polygon in polygons)
        top, left = divmod(int(binary.argmax()), binary.shape[1])
        outlines.append({"object": object_id, "path": path, "top": [left, top]})
    return outlines


def _add_frame(segments: list[dict], frame: int, outlines: list[State]) -> None:
    """Add a frame to a run-length encoded layer."""
    if segments and segments[-1]["stop"] == frame and segments[-1]["outlines"] == outlines:
        segments[-1]["stop"] += 1
    elif outlines:
        segments.append({"start": frame, "stop": frame + 1, "outlines": outlines})
