"""The demo's synthetic videos, in which the first frame that reveals the class is known.

In the "scene" half, that is frame 0. In the "motion" half, a kite hovers identically in all four
classes until the video's `planted_frame`, and then moves in the direction of its class.
"""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import pandas as pd
from PIL import Image

from vidinterp.annotations.mask_png import save_mask
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.tables import write_table
from vidinterp.datasets import synthetic_drawing as drawing
from vidinterp.utils.files import PathLike, atomic_write
from vidinterp.utils.log import track_progress

WIDTH, HEIGHT, FRAME_COUNT, FPS = 384, 240, 40, 20
PLANTED_FRAMES = (14, 18, 22)

# The background, the actor, and the actor's y as a fraction of the frame height.
SCENES = {
    "ballooning": (drawing.draw_mountains, drawing.draw_balloon, 0.42),
    "driving": (drawing.draw_city, drawing.draw_car, 0.75),
    "sailing": (drawing.draw_sea, drawing.draw_boat, 0.58),
    "swimming": (drawing.draw_reef, drawing.draw_fish, 0.45),
}
KITE = (drawing.draw_meadow, drawing.draw_kite, 0.47)
DIRECTIONS = {
    "kite climbing": (0, -1),
    "kite diving": (0, 1),
    "kite going left": (-1, 0),
    "kite going right": (1, 0),
}
CLASSES = [*SCENES, *DIRECTIONS]
GROUPS = np.repeat(["over land", "at sea", "kite up or down", "kite sideways"], 2)


def generate_dataset(
    directory: PathLike, *, train: int = 10, test: int = 5, seed: int = 0
) -> pd.DataFrame:
    """Write `train` + `test` videos of each class, and return their manifest.

    `directory` gets videos/, tracks.csv, Annotations/ (DAVIS masks), hierarchy.csv and, last of
    all, manifest.csv, whose presence therefore means that the dataset is complete.
    """
    directory, rows, tracks = Path(directory), [], []
    jobs = [(index, label) for index in range(train + test) for label in CLASSES]
    for index, label in track_progress(jobs, "Drawing synthetic videos", "video"):
        # The four kite videos with one index are identical before `planted_frame`.
        rng = np.random.default_rng([seed, index, min(CLASSES.index(label), len(SCENES))])
        planted_frame = 0 if label in SCENES else PLANTED_FRAMES[index % len(PLANTED_FRAMES)]
        video = f"synthetic-{label.replace(' ', '-')}-{index:02d}"
        frames, masks = zip(*render_frames(label, planted_frame, rng), strict=True)
        _write_video(directory / "videos" / f"{video}.mp4", frames)
        for t, mask in enumerate(masks):
            save_mask(np.asarray(mask), directory / "Annotations" / video / f"{t:05d}.png")
        tracks += [(video, t, 0, label, *mask.getbbox()) for t, mask in enumerate(masks)]
        split, half = "train" if index < train else "test", "motion" if planted_frame else "scene"
        rows.append((video, f"videos/{video}.mp4", label, split, half, planted_frame))

    for name, table, columns in [
        ("hierarchy", list(zip(CLASSES, GROUPS, strict=True)), "label group"),
        ("tracks", tracks, "video frame track label x1 y1 x2 y2"),
        ("manifest", rows, "video path label split half planted_frame"),
    ]:
        write_table(pd.DataFrame(table, columns=columns.split()), directory / f"{name}.csv")
    return parse_manifest(directory / "manifest.csv")


def render_frames(
    label: str, planted_frame: int, rng: np.random.Generator
) -> Iterator[tuple[Image.Image, Image.Image]]:
    """Yield each RGB frame with its actor's 1-bit mask."""
    draw_background, draw_actor, actor_y = SCENES.get(label, KITE)
    background = drawing.Canvas((WIDTH + FRAME_COUNT, HEIGHT))
    draw_background(background, rng)
    actor_size = int(rng.uniform(0.34, 0.42) * HEIGHT)
    actor = drawing.Canvas((actor_size, actor_size))
    draw_actor(actor, rng.choice(drawing.ACTOR_COLORS))
    panorama, sprite = background.downsample().convert("RGB"), actor.downsample()

    t = np.arange(FRAME_COUNT)
    sway = np.sin(t[:, None] / rng.uniform(4, 6, 2) + rng.uniform(0, 2 * np.pi, 2))
    centers = np.array([WIDTH / 2, actor_y * HEIGHT]) + rng.uniform(-1, 1, 2) * (20, 8)
    if label in SCENES:
        centers = centers + np.outer(t - FRAME_COUNT / 2, (rng.uniform(1, 2.5), 0))
        centers, angles = centers + sway * (0, 2), 2 * sway[:, 0]
    else:
        elapsed = np.maximum(t - planted_frame + 1, 0)
        distance = 1 - np.exp(-elapsed / 7)
        centers = centers + np.outer(distance, DIRECTIONS[label]) * (80, 60)
        centers, angles = centers + 2.5 * sway, 8 * sway[:, 0]

    caption = _draw_caption()
    for i, (center, angle) in enumerate(zip(centers, angles, strict=True)):
        pan = i if label in SCENES else 0
        frame = panorama.crop((pan, 0, pan + WIDTH, HEIGHT))
        integer, fraction = np.divmod(center - actor_size / 2, 1)
        corner = (int(integer[0]), int(integer[1]))
        rotated = sprite.rotate(angle, Image.Resampling.BICUBIC, translate=tuple(fraction))
        frame.paste(rotated, corner, rotated)
        frame.paste(caption, (5, HEIGHT - 20), caption)
        mask = Image.new("1", frame.size)
        mask.paste(rotated.getchannel("A").convert("1", dither=Image.Dither.NONE), corner)
        yield frame, mask


def _draw_caption() -> Image.Image:
    canvas = drawing.Canvas((56, 15))
    canvas.draw_box("#14162b99", 50, 0, 0, canvas.width, 100)
    center = (canvas.image.width / 2, canvas.image.height / 2)
    canvas.context.text(center, "synthetic", "white", anchor="mm", font_size=68 * canvas.unit)
    return canvas.downsample()


def _write_video(path: Path, frames: tuple[Image.Image, ...]) -> None:
    with atomic_write(path) as temporary, av.open(str(temporary.absolute()), "w") as container:
        container.metadata["title"] = "Synthetic video from the vidinterp demo"
        # One thread gives the same file on any number of cores. Without look-ahead or B-frames,
        # the compression of a frame cannot leak later frames.
        options = {"crf": "18", "preset": "superfast", "tune": "zerolatency", "threads": "1"}
        stream = container.add_stream("libx264", FPS, options, width=WIDTH, height=HEIGHT)
        for image in frames:
            frame = av.VideoFrame.from_ndarray(np.asarray(image))
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode())
