"""Mapping a file's packets to frame indices, without decoding where the timestamps suffice.

Headers often declare a wrong frame count, or none, so the packets are counted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from vidinterp.errors import InputError
from vidinterp.video.container import (
    MISSING,
    check_frame_count,
    check_frame_size,
    get_declared_frame_count,
    get_format_name,
    open_stream,
)
from vidinterp.video.decoder_worker import send_heartbeat
from vidinterp.video.rgb_conversion import DisplayGeometry, check_color_support, read_geometry
from vidinterp.video.truncation import check_not_truncated

DEFAULT_FPS = 25.0

_PACKET_DTYPE = np.dtype(
    [("pos", "i8"), ("size", "i4"), ("pts", "i8"), ("dts", "i8"), ("key", "?"), ("shown", "?")]
)
# One frame per packet, with the exceptions in `_can_order_by_pts`.
_REGULAR_CODECS = {"av1", "ffv1", "gif", "h264", "hevc", "mpeg2video", "mpeg4", "vp8", "vp9"}
# These formats store presentation timestamps. For the others FFmpeg guesses, often wrongly.
_TIMED_FORMATS = {"flv", "matroska", "mov", "mpegts"}
_MPEG4_PLACEHOLDER_BYTES = 19


@dataclass(frozen=True, eq=False)
class PacketIndex:
    path: Path
    packets: np.ndarray  # [packets] of _PACKET_DTYPE, in the file's order
    frame_indices: np.ndarray  # [packets] the frame index of each packet, or -1
    keyframe_packets: np.ndarray  # indices into `packets`, in presentation order
    times: np.ndarray  # [frames] seconds from the first frame
    fps: float
    geometry: DisplayGeometry
    is_pts_ordered: bool  # False if `frame_indices` required a full decode
    first_timestamp_seconds: float  # the container's timestamp of frame 0


def build_index(path: Path) -> PacketIndex:
    with open_stream(path) as (container, stream):
        check_frame_count(path, get_declared_frame_count(stream))
        packets, first = _scan_packets(path, container, stream)
        check_color_support(path, first, stream)
        geometry = read_geometry(first, stream)
        check_frame_size(path, geometry.width, geometry.height)
        is_pts_ordered = _can_order_by_pts(packets, first, container, stream)
        time_base, fps = float(stream.time_base or 0), float(stream.guessed_rate or DEFAULT_FPS)

    order = _order_by_pts(packets, first) if is_pts_ordered else _order_by_decoding(path, packets)
    frame_indices = np.full(len(packets), -1, np.int32)
    frame_indices[order] = np.arange(len(order))
    keyframes = order[packets["key"][order]]

    times, start_seconds = np.arange(len(order)) / fps, 0.0
    if _has_valid_timestamps(packets) and len(order) > 1:
        pts = np.sort(packets["pts"][order])
        times, start_seconds = (pts - pts[0]) * time_base, float(pts[0] * time_base)
        measured_fps = (len(times) - 1) / float(times[-1])
        # Timestamps are rounded, so the declared rate is preferred where they agree with it.
        fps = fps if abs(measured_fps / fps - 1) < 0.01 else measured_fps
    times.flags.writeable = False
    return PacketIndex(
        path, packets, frame_indices, keyframes, times, fps, geometry, is_pts_ordered, start_seconds
    )


def demux_video_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    for packet in container.demux(stream):
        if packet.size:
            send_heartbeat()
            yield packet


def decode_packet(stream: av.VideoStream, packet: av.Packet | None, tag: int = 0) -> list:
    """Return the decoder's output frames, each with its packet's `tag` as pts. None flushes."""
    if packet is not None:
        packet.pts = tag
    return stream.decode(packet)


def find_first_keyframe(packets: np.ndarray) -> int:
    """Return the index of the first decodable packet. Earlier ones reference missing frames."""
    return int(packets["key"].argmax())


def _scan_packets(
    path: Path, container: InputContainer, stream: av.VideoStream
) -> tuple[np.ndarray, av.VideoFrame]:
    """Return a row for every video packet, and the first frame, decoding no further."""
    first: list[av.VideoFrame] = []
    end_pts: dict[int, int] = {}  # by stream index
    is_vp8 = stream.codec_context.codec.canonical_name == "vp8"
    last_is_partial = has_partial_packet = False  # of the video stream, and of any stream

    def read_packet_rows() -> Iterator[tuple]:
        nonlocal last_is_partial, has_partial_packet
        packet_index, has_keyframe = 0, False
        for packet in container.demux():
            send_heartbeat()
            pts, dts, pos, stream_index = packet.pts, packet.dts, packet.pos, packet.stream_index
            if pts is not None:
                end = pts + (packet.duration or 0)
                end_pts[stream_index] = max(end_pts.get(stream_index, pts), end)
            if packet.size:
                has_partial_packet = packet.is_corrupt
            if stream_index != stream.index or not packet.size:
                continue
            # VP8 stores its invisible reference frames in separate packets.
            shown = not packet.is_discard and not (is_vp8 and not memoryview(packet)[0] & 0x10)
            pos, pts, dts = (MISSING if value is None else value for value in (pos, pts, dts))
            yield pos, packet.size, pts, dts, packet.is_keyframe, shown
            has_keyframe, last_is_partial = has_keyframe or packet.is_keyframe, packet.is_corrupt
            if has_keyframe and not first:
                first.extend(_try_decode_packet(stream, packet, packet_index))
            packet_index += 1
            check_frame_count(path, packet_index)

    packets = np.fromiter(read_packet_rows(), _PACKET_DTYPE)
    if last_is_partial:
        packets = packets[:-1]
    ends = [pts * (container.streams[index].time_base or 0) for index, pts in end_pts.items()]
    end_seconds = float(max(ends, default=0))
    check_not_truncated(path, container, stream, packets, end_seconds, has_partial_packet)
    first = first or _try_decode_packet(stream, None)
    if not first or not len(packets):
        raise InputError(f"{path}: no frame can be decoded. It is damaged or encrypted.")
    return packets, first[0]


def _try_decode_packet(stream: av.VideoStream, packet: av.Packet | None, tag: int = 0) -> list:
    try:
        return decode_packet(stream, packet, tag)
    except av.FFmpegError:
        return []


def _has_valid_timestamps(packets: np.ndarray) -> bool:
    """Return False for a raw stream, and for concatenated recordings whose timestamps restart."""
    pts, dts = packets["pts"][packets["shown"]], packets["dts"][packets["dts"] != MISSING]
    return MISSING not in pts and len(np.unique(pts)) == len(pts) and all(np.diff(dts) >= 0)


def _can_order_by_pts(
    packets: np.ndarray, first: av.VideoFrame, container: InputContainer, stream: av.VideoStream
) -> bool:
    """Return whether the decoder will output one frame per shown packet, in pts order."""
    decoder = stream.codec_context.codec
    codec = decoder.canonical_name
    if not ((codec in _REGULAR_CODECS or decoder.intra_only) and _has_valid_timestamps(packets)):
        return False
    if codec in {"h264", "hevc"} and first.interlaced_frame:
        return False  # Each field may have a separate packet.
    if codec == "mpeg4" and packets["size"].min() <= _MPEG4_PLACEHOLDER_BYTES:
        return False
    pts, key = packets["pts"][packets["shown"]], packets["key"][packets["shown"]]
    if (np.maximum.accumulate(pts) > pts)[key].any():
        return False  # Concatenated parts overlap in time.
    is_reordered = bool((np.diff(pts) < 0).any())
    if stream.codec_context.has_b_frames or is_reordered:
        return is_reordered and get_format_name(container) in _TIMED_FORMATS
    return True


def _order_by_pts(packets: np.ndarray, first: av.VideoFrame) -> np.ndarray:
    """Return each frame's packet index, without the undecodable frames that precede `first`."""
    is_displayed = packets["shown"] & (packets["pts"] >= packets["pts"][first.pts])
    is_displayed[: find_first_keyframe(packets)] = False
    order = np.flatnonzero(is_displayed)
    return order[np.argsort(packets["pts"][order])]


def _order_by_decoding(path: Path, packets: np.ndarray) -> np.ndarray:
    """Return each frame's packet index, by decoding the whole file."""
    order: list[int] = []
    start = find_first_keyframe(packets)
    with open_stream(path) as (container, stream):
        stream.codec_context.options |= {"skip_loop_filter": "all", "skip_idct": "all"}
        video_packets = islice(demux_video_packets(container, stream), len(packets))
        for packet_index, packet in enumerate(video_packets):
            if packet_index >= start:
                # Errors are expected only where the stream may have been truncated: at either end.
                is_interior = order and packet_index < len(packets) - 1
                decode = decode_packet if is_interior else _try_decode_packet
                order += [frame.pts for frame in decode(stream, packet, packet_index)]
        order += [frame.pts for frame in _try_decode_packet(stream, None)]
    # MPEG-4 can repeat its last frame on a flush.
    return np.array([index for index in dict.fromkeys(order) if index is not None])
