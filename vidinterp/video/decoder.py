"""Decoding requested frames exactly, while skipping as many other frames as possible."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from vidinterp.errors import InputError
from vidinterp.video.container import get_format_name, open_stream
from vidinterp.video.packet_index import (
    PacketIndex,
    decode_packet,
    demux_video_packets,
    find_first_keyframe,
)
from vidinterp.video.rgb_conversion import convert_to_rgb

_MIN_SEEK_PACKETS = 100  # Demuxing fewer packets is faster than a seek.
_MIN_THREADED_PIXELS = 1280 * 720
# These formats have no seek index.
_BYTE_SEEK_FORMATS = {"h264", "hevc", "m4v", "mpeg", "mpegts", "mpegvideo"}


def decode_frames(index: PacketIndex, requested: np.ndarray) -> Iterator[np.ndarray]:
    """Yield uint8 [height, width, 3] for each of the distinct, ascending frame indices."""
    frame_count, scaler = 0, VideoReformatter()
    # The frames that the optimized pass cannot verify are decoded sequentially, from the start.
    for optimized in (True, False):
        with open_stream(index.path) as (container, stream):
            reader = _FrameReader(index, container, stream, optimized)
            for frame in reader.read_frames(requested[frame_count:]):
                yield convert_to_rgb(frame, index.geometry, scaler)
                frame_count += 1
        if frame_count == len(requested):
            return
    hint = "Copy it again, or re-encode it with `ffmpeg -i IN OUT`."
    raise InputError(f"{index.path}: damaged at or before frame {requested[frame_count]:,}. {hint}")


class _FrameReader:
    """One pass over a file. It stops at the first difference from the index.

    A frame is identified by its packet, never by a timestamp or a count. An `optimized` pass seeks
    to keyframes, skips non-reference frames and uses threads.
    """

    def __init__(
        self, index: PacketIndex, container: InputContainer, stream: av.VideoStream, optimized: bool
    ):
        self.index, self.container, self.stream = index, container, stream
        self.optimized = optimized
        self.keyframe_packet_indices = (
            index.keyframe_packets if optimized else index.keyframe_packets[:0]
        )
        self.keyframe_indices = index.frame_indices[self.keyframe_packet_indices]
        can_skip = index.is_pts_ordered and _can_skip_nonreference_frames(stream)
        self.skips_nonreference = optimized and can_skip
        self.packets = demux_video_packets(container, stream)
        self.next_packet_index = 0  # of the next packet
        self.last_frame_index = -1  # of the last decoded frame
        self.expected_keyframe: int | None = None  # the first frame after a seek
        context = stream.codec_context
        if optimized and context.width * context.height >= _MIN_THREADED_PIXELS:
            context.thread_type, context.thread_count = "AUTO", 4
        else:
            context.thread_count = 1

    def read_frames(self, requested: np.ndarray) -> Iterator[av.VideoFrame]:
        is_required = np.isin(self.index.frame_indices, requested) | self.index.packets["key"]
        with suppress(av.FFmpegError, _IndexMismatchError):
            self._skip_to_packet(find_first_keyframe(self.index.packets))
            # The first packet may hold codec parameters that are not repeated.
            pending_frames = self._decode_next_packet(is_required)
            for frame_index in requested:
                key = np.searchsorted(self.keyframe_indices, frame_index, side="right") - 1
                if key >= 0 and self.keyframe_packet_indices[key] > self.next_packet_index:
                    self._skip_to_packet(int(self.keyframe_packet_indices[key]))
                    self.stream.codec_context.flush_buffers()
                    pending_frames, self.expected_keyframe = [], int(self.keyframe_indices[key])
                while self.last_frame_index < frame_index:
                    while not pending_frames:
                        pending_frames = self._decode_next_packet(is_required)
                    frame = pending_frames.pop(0)
                    self._advance_to_frame(frame)
                if self.last_frame_index != frame_index:
                    return
                yield frame

    def _decode_next_packet(self, is_required: np.ndarray) -> list[av.VideoFrame]:
        """Decode the next packet, or flush the decoder after the last one."""
        position, packet_count = self.next_packet_index, len(self.index.packets)
        if position > packet_count:
            raise _IndexMismatchError
        self.next_packet_index += 1
        if position == packet_count:
            return decode_packet(self.stream, None)
        packet = next(self.packets, None)
        if packet is None or packet.size != self.index.packets["size"][position]:
            raise _IndexMismatchError
        if self.skips_nonreference:
            self.stream.codec_context.skip_frame = "DEFAULT" if is_required[position] else "NONREF"
        try:
            return decode_packet(self.stream, packet, position)
        except av.FFmpegError:
            # A truncated frame, or one that precedes the keyframe, is expected to fail.
            if self.index.frame_indices[position] >= (self.expected_keyframe or 0):
                raise
            return []

    def _advance_to_frame(self, frame: av.VideoFrame) -> None:
        frame_index = -1 if frame.pts is None else int(self.index.frame_indices[frame.pts])
        if frame_index < (self.expected_keyframe or 0):
            return
        # Some files flag packets as keyframes that cannot be decoded independently.
        is_keyframe = frame.key_frame and frame_index == self.expected_keyframe
        is_false_keyframe = self.expected_keyframe is not None and not is_keyframe
        if is_false_keyframe or frame_index < self.last_frame_index:
            raise _IndexMismatchError
        self.last_frame_index, self.expected_keyframe = frame_index, None

    def _skip_to_packet(self, target: int) -> None:
        """Make packet `target` the next one, without decoding those before it."""
        if self.optimized and target - self.next_packet_index > _MIN_SEEK_PACKETS:
            self._seek_before_packet(target)
        for _ in range(target - self.next_packet_index):
            next(self.packets, None)
        self.next_packet_index = target

    def _seek_before_packet(self, target: int) -> None:
        # Packets can share a byte offset, or have none. The anchor is the first packet at its
        # offset, which can be identified only by reaching it from a smaller offset.
        offsets = self.index.packets["pos"]
        anchor = int(offsets[: target + 1].argmax())
        keys = np.flatnonzero(self.index.packets["key"][:anchor])
        if not len(keys) or keys[-1] <= self.next_packet_index:
            return
        if get_format_name(self.container) in _BYTE_SEEK_FORMATS:
            self.container.seek(int(offsets[: keys[-1] + 1].max()), unsupported_byte_offset=True)
        else:
            self.container.seek(int(self.index.packets["dts"][keys[-1]]), stream=self.stream)
        packets = demux_video_packets(self.container, self.stream)
        for packet_count, packet in enumerate(packets):
            if packet_count and packet.pos == offsets[anchor]:
                self.packets, self.next_packet_index = chain([packet], packets), anchor
                return
            if packet.pos is not None and packet.pos >= offsets[anchor]:
                break
        raise _IndexMismatchError


class _IndexMismatchError(Exception):
    """The file or the decoder's output differs from the packet index."""


def _can_skip_nonreference_frames(stream: av.VideoStream) -> bool:
    """Return whether no frame depends on one that the codec flags as non-reference."""
    codec, header = stream.codec_context.codec.canonical_name, stream.codec_context.extradata or b""
    if codec == "hevc":
        # The flag holds only within a temporal layer, so the hvcC record must declare just one.
        return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return codec == "h264"
