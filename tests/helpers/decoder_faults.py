"""Replacements for the decoding functions that crash or hang, depending on the file's name."""

import ctypes
import os
import resource
import threading
import time

from vidinterp.video import decoder, decoder_worker, packet_index


def build_index(path):
    if path.stem == "crash-at-open":
        trigger_segfault()
    if path.stem == "exception":
        raise IndexError("unexpected")
    return packet_index.build_index(path)


def decode_frames(index, requested):
    if index.path.stem == "slow":
        decoder.decode_packet = decode_packet_slowly
    for frame_index, frame in zip(requested, decoder.decode_frames(index, requested), strict=True):
        if frame_index >= 5 and index.path.stem == "crash":
            trigger_segfault()
        if frame_index >= 5 and index.path.stem == "hang":
            index.path.with_suffix(".pid").write_text(str(os.getpid()))
            threading.Event().wait()
        yield frame
    decoder.decode_packet = packet_index.decode_packet


def decode_packet_slowly(*args):
    time.sleep(decoder_worker.HEARTBEAT_SECONDS / 2)
    return packet_index.decode_packet(*args)


def trigger_segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)
