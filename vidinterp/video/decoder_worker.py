"""The main loop of a decoder subprocess: pickled requests on stdin, pickled replies on stdout.

A request is (request id, function, items). A reply is (request id, value), where the value is a
result, an exception, or None for a heartbeat.
"""

import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import BinaryIO

from vidinterp.errors import InputError

if sys.platform == "linux":
    import fcntl

HEARTBEAT_SECONDS = 0.25

_active_channel: "_ReplyChannel | None" = None  # None outside a decoder subprocess


class DecoderProcessError(Exception):
    """A decoder subprocess crashed, hung or raised an unexpected exception."""


class _RequestCancelledError(Exception):
    """A newer request replaced the current one."""


class _ReplyChannel:
    def __init__(self, request_id: int, requests: SimpleQueue, pipe: BinaryIO) -> None:
        self.request_id, self.requests, self.pipe = request_id, requests, pipe
        self.last_reply_time = time.monotonic()

    def send_reply(self, value: object) -> None:
        if not self.requests.empty():
            raise _RequestCancelledError
        pickle.dump((self.request_id, value), self.pipe, 5)
        self.pipe.flush()
        self.last_reply_time = time.monotonic()


def send_heartbeat() -> None:
    """Reset the parent's timeout, at most once per HEARTBEAT_SECONDS. Call it in long loops."""
    if _active_channel and time.monotonic() - _active_channel.last_reply_time > HEARTBEAT_SECONDS:
        _active_channel.send_reply(None)


def serve_requests() -> None:
    """Run requests until stdin closes."""
    global _active_channel
    requests: SimpleQueue = SimpleQueue()
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Output from native libraries must not corrupt the replies.
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)

    def receive_requests() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(1)  # The parent has exited.

    threading.Thread(target=receive_requests, daemon=True).start()
    while True:
        request_id, decode, items = requests.get()
        channel = _active_channel = _ReplyChannel(request_id, requests, pipe)
        with suppress(_RequestCancelledError, BrokenPipeError):
            try:
                for result in decode(items):
                    channel.send_reply(result)
            except InputError as error:
                channel.send_reply(error)
            except Exception as error:  # Any error from a malformed file fails only that file.
                channel.send_reply(DecoderProcessError(f"failed ({error!r})"))
