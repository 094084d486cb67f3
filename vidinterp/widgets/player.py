"""The player widget: one video, its timeline, and the messages to and from the browser."""

import operator
import re
from functools import partial
from pathlib import Path
from typing import Any

import traitlets
from anywidget import AnyWidget

from vidinterp.errors import InputError
from vidinterp.utils.log import logger
from vidinterp.widgets.frame_source import MAX_LONG_SIDES, EncodedFrame, FrameSource
from vidinterp.widgets.frame_streamer import FrameStreamer
from vidinterp.widgets.messages import State
from vidinterp.widgets.scene import Scene

_DIRECTORY = Path(__file__).parent
_IMPORT_PATTERN = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)


def bundle_script(entry_name: str) -> str:
    """Concatenate a module and its dependencies, whose top-level names must therefore differ.

    anywidget sends the browser a single module, in which relative imports cannot be resolved.
    """
    sources: dict[str, str] = {}

    def add_module(name: str) -> None:
        if name not in sources:
            source = (_DIRECTORY / "js" / name).read_text("utf-8")
            for dependency in _IMPORT_PATTERN.findall(source):
                add_module(dependency)
            sources[name] = _IMPORT_PATTERN.sub("", source)

    add_module(entry_name)
    return "\n".join(sources.values())


def bundle_stylesheets() -> str:
    """Concatenate the stylesheets in order of name, which puts base.css first."""
    return "\n".join(path.read_text("utf-8") for path in sorted(_DIRECTORY.glob("css/*.css")))


def create_synced_trait(default: object) -> Any:
    """Create a trait that is sent to the browser whenever it changes."""
    return traitlets.Any(default).tag(sync=True)


def report_error(error: Exception) -> str:
    """Return the message to show on the page, and log the traceback of an unexpected error."""
    if isinstance(error, InputError):
        return str(error)
    logger.error("A dashboard raised an unexpected error.", exc_info=error)
    return f"Unexpected error. {type(error).__name__}: {error}"


class PageWidget(AnyWidget):
    """A widget that js/main.js draws. `page` holds the name of the view and the header."""

    _esm = bundle_script("main.js")
    _css = bundle_stylesheets()
    page = create_synced_trait({})


class Player(PageWidget):
    """Shows a video and its scene. `video` (its id) and `frame` can be read, set and observed.

    The browser steps through frames without Python, and updates `frame` within 0.2 seconds.
    """

    video = traitlets.Unicode()
    frame = traitlets.Any(0)

    clip, cursor, caption = map(create_synced_trait, ({}, {"serial": 0}, {}))
    lanes, marks, boxes, cards = map(create_synced_trait, ([], [], [], []))

    frame_source: FrameSource

    def __init__(self) -> None:
        super().__init__()
        self._browser_frame: int | None = None  # set while a report from the browser is applied
        self._last_replies: dict[str, State] = {}  # by viewer id
        self._streamers = {
            kind: FrameStreamer(kind, partial(self._send_frames, kind), self._send_error)
            for kind in MAX_LONG_SIDES
        }
        self.on_msg(self._handle_request)

    def close(self) -> None:
        for streamer in getattr(self, "_streamers", {}).values():
            streamer.close()
        super().close()

    @traitlets.validate("frame")
    def _validate_frame(self, proposal: Any) -> int:
        return self._check_frame(proposal.value)

    def _check_frame(self, frame: int) -> int:
        frame, last = operator.index(frame), self.frame_source.frame_count - 1
        if not 0 <= frame <= last:
            raise InputError(f"frame must be from 0 to {last:,} in {self.video}, got {frame:,}.")
        return frame

    @traitlets.observe("frame")
    def _observe_frame(self, change: Any) -> None:
        if change.new != self._browser_frame:
            self._move_playhead()

    def _move_playhead(self) -> None:
        """Send `frame` to the browser. The new serial invalidates reports that are in transit."""
        self.cursor = {"frame": self.frame, "serial": self.cursor["serial"] + 1}

    def _send_error(self, error: Exception) -> str:
        self.send({"type": "error", "viewer": None, "text": (text := report_error(error))})
        return text

    def _send_frames(
        self, kind: str, viewer_id: str | None, source: FrameSource, batch: dict[int, EncodedFrame]
    ) -> None:
        header = {"type": kind, "viewer": viewer_id, "key": source.cache_key, "frames": list(batch)}
        self.send(header, [image for images in batch.values() for image in images])

    def _handle_request(self, _: object, request: dict[str, Any], buffers: object) -> None:
        """Call the method `_on_<action>`. The browser can call no other method."""
        self._viewer_id = viewer_id = request["viewer"]
        if (
            request.get("retry")
            and self._last_replies.get(viewer_id, {}).get("id") == request["id"]
        ):
            self.send(self._last_replies[viewer_id])  # Only the reply was lost.
            return
        reply: State = {"type": "done", "viewer": viewer_id, "id": request["id"]}
        try:
            with self.hold_sync():
                result = getattr(self, f"_on_{request['action']}")(**request["args"])
            reply |= {} if result is None else {"result": result}
        except Exception as error:
            reply["error"] = self._send_error(error)
        if request["id"] is not None:
            self._last_replies[viewer_id] = reply
            self.send(reply)

    def _on_want(self, kind: str, key: str, frames: list[int]) -> None:
        if key == self.frame_source.cache_key:
            self._streamers[kind].request_frames(self._viewer_id, self.frame_source, frames)

    def _on_moved(self, frame: int, serial: int) -> None:
        if serial == self.cursor["serial"]:
            frame = self._check_frame(frame)
            # The widget's other views follow. An observer of `frame` may then move them again.
            self.cursor = {"frame": frame, "serial": serial, "viewer": self._viewer_id}
            self._browser_frame = frame
            try:
                self.frame = frame
            finally:
                self._browser_frame = None


def build_video_state(source: FrameSource, scene: Scene) -> State:
    """Return the values of the player's synced traits for one video."""
    state = dict(vars(scene), marks=sorted(scene.marks, key=lambda mark: mark["frame"]))
    caption = {"title": source.video_id, "badges": state.pop("badges")}
    return state | {"clip": source.get_state(), "caption": caption}
