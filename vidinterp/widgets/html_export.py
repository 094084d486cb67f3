"""Exporting a dashboard as one HTML file that needs no server and no network."""

import base64
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike, atomic_write, resolve_path
from vidinterp.utils.log import logger, track_progress
from vidinterp.widgets.frame_source import FrameSource
from vidinterp.widgets.messages import State
from vidinterp.widgets.player import bundle_script, bundle_stylesheets

MAX_FRAMES = 10_000
MAX_BYTES = 400 * 10**6  # Browsers cannot hold a much longer string.

_SIGNATURE = """<!doctype html>
<meta charset="utf-8">
<meta name="generator" content="vidinterp">
"""
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none';
  script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<title>vidinterp</title>
<link rel="icon" href="data:,">
"""
_SIZE_HINT = "Pass fewer videos, or a segment of a long one (start and end in the manifest)."


def check_frame_count(sources: Iterable[FrameSource]) -> None:
    if sum(source.frame_count for source in sources) > MAX_FRAMES:
        raise InputError(f"A saved page holds at most {MAX_FRAMES:,} frames. {_SIZE_HINT}")


def save_page(path: PathLike, chunks: Iterable[bytes]) -> Path:
    """Write the result of `render_page`. Replace no file but a previously saved page."""
    path = resolve_path(path)
    if path.exists() and not (path.is_file() and _is_saved_page(path)):
        raise InputError(f"{path} exists, and is not a saved view. Choose another name.")
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(chunks)
    return path


def render_page(
    state: State, video_states: Iterable[dict], sources: Iterable[FrameSource]
) -> Iterator[bytes]:
    """Yield the chunks of the page that js/saved.js reads."""
    byte_count = 0
    for chunk in map(str.encode, _generate_elements(state, video_states, sources)):
        if (byte_count := byte_count + len(chunk)) > MAX_BYTES:
            raise InputError(f"The page would exceed {MAX_BYTES // 10**6} MB. {_SIZE_HINT}")
        yield chunk


def _generate_elements(
    state: State, video_states: Iterable[dict], sources: Iterable[FrameSource]
) -> Iterator[str]:
    yield f"{_SIGNATURE}{_HEAD}<style>{bundle_stylesheets()}</style>\n"
    yield _format_json("state", state)
    for video_state in video_states:
        if video_state["clip"]["notice"]:  # It contains a local path.
            video_state["clip"]["notice"] = "This page was saved without the video's frames"
        yield _format_json("scene", video_state)
    for source in sources:
        if source.video is None:
            logger.warning(f"{source.video_id} is saved without its frames. {source.error}")
            continue
        frames, total = source.video.stream(), source.frame_count
        for index, pixels in track_progress(frames, "Saving", "frame", total=total):
            images = map(base64.b64encode, source.encode_frame(index, pixels, "frames"))
            yield _format_json(f"{source.cache_key} {index}", [image.decode() for image in images])
    yield f'<script type="module">{bundle_script("saved.js")}</script>\n'


def _format_json(name: str, value: object) -> str:
    # Escaping "<" prevents user text from closing the script element.
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" data-holds="{name}">{text}</script>\n'


def _is_saved_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()
