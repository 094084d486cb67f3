"""A torch Dataset of clips with filled boxes and loss weights, for a user's own training loop."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset
from torchvision.transforms.v2.functional import resize

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.tracks import TracksSource, assign_classes, parse_tracks
from vidinterp.data.columns import is_in
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource, get_source_name
from vidinterp.errors import InputError
from vidinterp.labeling.interpolation.filling import fill_boxes
from vidinterp.labeling.mgw import (
    DEFAULT_SIGMA,
    compute_label_distance,
    compute_tracked_weights,
    mgw_weights,
)
from vidinterp.labeling.targets import MIN_ANCHOR_WEIGHT, parse_target_options
from vidinterp.utils.files import PathLike
from vidinterp.utils.validation import check_positive_integer, check_range, create_value_error
from vidinterp.video.reader import open_video


class SparseClipDataset(Dataset[dict[str, Any]]):
    """One clip around each labeled frame, with a box for every actor and a weight for every frame.

    An item is a dict, which the default `DataLoader` can batch if the clips have one size:

    - `clip`: float32 [frames, 3, height, width], RGB from 0 to 1.
    - `boxes`: float32 [frames, K, 4], as x1, y1, x2, y2 in the clip's pixels. K is the most
      boxes on any frame of the dataset, and unused entries are 0.
    - `labels`: int64 [frames, K]. Class `classes[i]` is i + 1, and an unused entry is 0.
    - `drawn`: bool [frames, K], true for a drawn box, and false for a filled or unused one.
    - `weights`: float32 [frames], the loss weights. The last frame of a video that is shorter than
      the clip is repeated, with weight 0. A frame on which SAM 2 lost an object has weight 0.
    - `video` and `frames`: the video's id, and int64 [frames], the frame indices.

    Args:
        labels: Anything that `read_tracks` reads.
        videos: The manifest.
        frames: The number of frames in a clip.
        stride: The step between a clip's frames.
        size: The (height, width) to resize clips and boxes to. By default, each video's own.
        sigma: The MGW width, in clip steps.
        method: How boxes are filled in, as in `fill_tracks`.
        split: The split to use, or "all". By default "train", if the manifest has splits.
        weight: MGW's "gaussian", or with "sam2", "confidence". With "confidence", further clips
            cover the confident frames between the labels.
        checkpoint: For "sam2", as in `fill_tracks`.
        tracker_size: For "sam2", the `size` of `fill_tracks`.
        device: Where SAM 2 runs. The default is a GPU if there is one.

    Attributes:
        classes: The sorted class names in `labels`, which are the same for every split. A box
            without a `label` has that of its video.

    Raises:
        InputError: If a parameter is out of range, or no video of the split has a box.

    Example:
        >>> dataset = vi.SparseClipDataset("labels.csv", "manifest.csv", size=(240, 320))
        >>> loader = torch.utils.data.DataLoader(dataset, 4, shuffle=True, num_workers=2)
    """

    def __init__(
        self,
        labels: TracksSource,
        videos: TableSource,
        frames: int = 8,
        stride: int = 1,
        *,
        size: tuple[int, int] | None = None,
        sigma: float = DEFAULT_SIGMA,
        method: str = "flow",
        split: str | None = None,
        weight: str = "gaussian",
        checkpoint: PathLike | None = None,
        tracker_size: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        self._frame_count = check_positive_integer(frames, "frames")
        self._stride = check_positive_integer(stride, "stride")
        check_range(sigma, "sigma", 0)
        if size is not None and np.shape(size) != (2,):
            raise create_value_error(size, "size", "(height, width)")
        self._size = None if size is None else [check_positive_integer(s, "size") for s in size]
        manifest = parse_manifest(videos)
        tracks = assign_classes(parse_tracks(labels, manifest), manifest)
        self.classes = sorted(tracks.dropna(subset="x1")["label"].unique())
        manifest = select_split_videos(manifest, split, "train")
        tracks = tracks[is_in(tracks["video"], set(manifest["video"]))]
        if not tracks["x1"].count():
            name = get_source_name(labels)
            raise InputError(f"{name} has no box in the videos of split={split or 'train'!r}.")
        tracker = parse_target_options(method, weight, checkpoint, tracker_size, device).tracker
        filled = fill_boxes(tracks, manifest, method, sigma, tracker)
        boxes = filled.dropna(subset="x1")
        self._box_count = int(boxes.groupby(["video", "frame"]).size().max())
        self._box_rows = boxes.groupby("video").indices
        self._box_frames, self._boxes = boxes["frame"].to_numpy(), boxes[BOX_COLUMNS].to_numpy()
        self._labels = pd.Index(self.classes).get_indexer(boxes["label"]) + 1
        self._is_drawn = boxes["drawn"].to_numpy(bool)
        rows = manifest.filter(["video", "path", "start", "end"]).to_dict("records")
        self._videos: dict[Any, Any] = {row["video"]: row for row in rows}
        self._weights, self._items = {}, []
        for video_id, table in filled.groupby("video"):
            labeled = np.unique(table.loc[table["drawn"], "frame"])
            weights = mgw_weights(len(open_video(self._videos[video_id])), labeled, sigma, stride)
            if tracker:
                confidence = table["frame"], table["confidence"]
                weights = compute_tracked_weights(weights, labeled, *confidence, weight)
            anchors = self._add_anchors(labeled, weights) if weight == "confidence" else labeled
            self._weights[video_id] = weights.astype(np.float32)
            self._items += [(video_id, int(frame)) for frame in anchors]

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        video_id, anchor = self._items[index]
        video = open_video(self._videos[video_id])
        # Center the clip on its anchor frame, and shift it by whole steps into the video.
        steps_after = (len(video) - 1 - anchor) // self._stride
        steps_before = max(self._frame_count // 2, self._frame_count - 1 - steps_after)
        steps = np.arange(self._frame_count) - min(steps_before, anchor // self._stride)
        frames = anchor + steps.clip(max=steps_after) * self._stride
        weights = self._weights[video_id][frames] * (steps <= steps_after)

        clip = torch.from_numpy(video.frames(frames)).permute(0, 3, 1, 2)
        clip = resize(clip, self._size) if self._size else clip
        boxes = np.zeros((self._frame_count, self._box_count, 4), np.float32)
        labels, drawn = np.zeros(boxes.shape[:2], np.int64), np.zeros(boxes.shape[:2], bool)
        video_rows = self._box_rows.get(video_id, np.empty(0, int))
        frame_size, clip_size = np.tile([video.width, video.height], 2), [*clip.shape[:1:-1]] * 2
        for step, frame in enumerate(frames):
            rows = video_rows[self._box_frames[video_rows] == frame]
            corners = (self._boxes[rows] / frame_size).clip(0, 1) * clip_size
            is_visible = (corners[:, 2:] - corners[:, :2] > 0.01).all(axis=1)
            count = is_visible.sum()
            boxes[step, :count] = corners[is_visible]
            labels[step, :count] = self._labels[rows[is_visible]]
            drawn[step, :count] = self._is_drawn[rows[is_visible]]
        arrays = {"boxes": boxes, "labels": labels, "drawn": drawn, "weights": weights}
        tensors = {name: torch.as_tensor(a) for name, a in (arrays | {"frames": frames}).items()}
        return {"clip": clip.contiguous() / 255, **tensors, "video": video_id}

    def _add_anchors(self, labeled: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the `labeled` frames, and one confident frame per clip length between them."""
        span = self._frame_count * self._stride
        frames = np.arange(span // 2, len(weights), span)
        is_outside_clips = compute_label_distance(frames, labeled) > span / 2
        return np.union1d(
            labeled, frames[is_outside_clips & (weights[frames] >= MIN_ANCHOR_WEIGHT)]
        )
