"""A video's frames and heatmaps encoded for the player, or the reason why they are unavailable."""

import io
import math
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from vidinterp.errors import InputError
from vidinterp.video.reader import Video, open_video
from vidinterp.widgets.messages import State

type EncodedFrame = tuple[bytes, bytes]  # the frame as JPEG, and its heatmap as PNG or b""

MAX_LONG_SIDES = {"frames": 1280, "thumbnails": 240}  # pixels, by kind of image
_HEATMAP_LONG_SIDE = 320
_MAX_KEYFRAMES = 1000


def create_palette(*color_stops: tuple[float, int, int, int, int]) -> bytes:
    """Interpolate 256 RGBA colors between stops of (value from 0 to 1, red, green, blue, alpha)."""
    values, *channels = np.transpose(color_stops)
    levels = np.linspace(0, 1, 256)
    return np.stack([np.interp(levels, values, c) for c in channels], 1).astype(np.uint8).tobytes()


@dataclass(frozen=True)
class HeatmapOverlay:
    caption: str
    get_map: Callable[[int], np.ndarray | None]  # frame index -> [h, w] from 0 to 1, or None
    palette: bytes
    region: tuple[float, ...] = (0, 0, 1, 1)  # x1, y1, x2, y2 as fractions of the frame size

    def render_map(self, values: np.ndarray, frame_size: tuple[int, int]) -> Image.Image:
        # Resizing before applying the palette keeps an outline in the palette sharp.
        scale = _HEATMAP_LONG_SIDE / max(frame_size)
        map_size = np.multiply(frame_size, scale).round().clip(1).astype(int)
        x1, y1, x2, y2 = (np.tile(map_size, 2) * self.region).round().astype(int).tolist()
        levels = Image.fromarray((np.clip(values, 0, 1) * 255).round().astype(np.uint8))
        image = Image.new("L", map_size.tolist())
        image.paste(levels.resize((x2 - x1, y2 - y1), Image.Resampling.BICUBIC), (x1, y1))
        image.putpalette(self.palette, "RGBA")
        return image


@dataclass(frozen=True)
class FrameSource:
    """One video of a dashboard. If it cannot be shown, `video` is None and `error` says why."""

    video_id: str
    frame_count: int
    video: Video | None
    error: str = ""
    heatmap: HeatmapOverlay | None = None
    # The browser caches images under this key, so a copy with another heatmap gets a new one.
    cache_key: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)

    def get_state(self) -> State:
        video = self.video
        keyframes = [] if video is None else video.keyframes.tolist()
        return {
            "video": self.video_id,
            "key": self.cache_key,
            "frames": self.frame_count,
            "playable": video is not None,
            "fps": 25 if video is None else video.fps,
            "size": [16, 9] if video is None else [video.width, video.height],
            "keyframes": keyframes[:: 1 + len(keyframes) // _MAX_KEYFRAMES],
            "notice": self.error and f"The video cannot be shown\n{self.error}",
            "heat": self.heatmap and self.heatmap.caption,
            "region": self.heatmap and self.heatmap.region,
        }

    def encode_frame(self, index: int, pixels: np.ndarray, image_kind: str) -> EncodedFrame:
        """Encode frame `index` at the size that MAX_LONG_SIDES gives for `image_kind`."""
        # Shrinking by an integer factor takes a tenth of the time of any other resizing.
        factor = math.ceil(max(pixels.shape) / MAX_LONG_SIDES[image_kind])
        image = Image.fromarray(pixels).reduce(factor)
        jpeg = _encode_image(image, "JPEG", quality=85)
        heatmap = self.heatmap if image_kind == "frames" else None
        if not heatmap or (values := heatmap.get_map(index)) is None:
            return jpeg, b""
        overlay = heatmap.render_map(values, image.size)
        return jpeg, _encode_image(overlay, "PNG", compress_level=1)


def index_by_video(videos: pd.DataFrame) -> pd.DataFrame:
    """Index a manifest by video id, keeping the `video` column."""
    return videos.set_index("video", drop=False).rename_axis(None)


def open_frame_source(
    row: Mapping[str, Any], frame_count: int | None = None, fallback_frame_count: int = 1
) -> FrameSource:
    """Open the video of a manifest `row`, and check it against a run's `frame_count`, if any."""
    try:
        video = open_video(row)
        if frame_count in (None, len(video)):
            return FrameSource(row["video"], len(video), video)
        message = f"{video.path} has {len(video):,} frames, but the run's had {frame_count:,}."
    except InputError as error:
        message = f"{error}\nIf the videos have moved, pass their location as videos= or --videos."
    return FrameSource(row["video"], frame_count or fallback_frame_count, None, message)


def _encode_image(image: Image.Image, file_format: str, **options: Any) -> bytes:
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()
