"""A pool of decoder subprocesses, so that a crash or a hang in FFmpeg fails only one video.

`multiprocessing` would run the user's script again, or fork torch's memory and locks.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from vidinterp.errors import InputError
from vidinterp.utils.concurrency import cancellation_event
from vidinterp.video.decoder_worker import HEARTBEAT_SECONDS, DecoderProcessError

PROGRESS_TIMEOUT_SECONDS = 30.0
IDLE_TIMEOUT_SECONDS = 300.0

# vidinterp/__init__.py is not executed: before Python 3.15, it imports torch eagerly.
_BOOTSTRAP_CODE = """
import importlib.util, sys
sys.path[:] = sys.argv[1:]
sys.modules["vidinterp"] = importlib.util.module_from_spec(importlib.util.find_spec("vidinterp"))
from vidinterp.video import decoder, decoder_worker
decoder_worker.serve_requests()
"""
_idle_decoders: deque["_DecoderProcess"] = deque()


def decode_in_subprocess[T](
    path: Path, decode: Callable[[Any], Iterable[T]], items: Any
) -> Iterator[T]:
    """Run `decode(items)` in a subprocess, and yield one result per item of the list or array.

    A subprocess that fails is replaced, since the cause may be an earlier video. A second failure
    on the same item raises InputError for `path`.
    """
    result_count, failed_index = 0, None
    while result_count < len(items):
        decoder = _acquire_decoder() if failed_index is None else _DecoderProcess()
        try:
            for result in decoder.run_request(decode, items[result_count:]):
                result_count += 1
                if result_count == len(items):
                    break
                yield result
        except DecoderProcessError as error:
            if failed_index == result_count or cancellation_event.get().is_set():
                hint = "If the file plays, re-encode it with `ffmpeg -i IN OUT`."
                raise InputError(f"{path}: the decoder {error}. {hint}") from None
            failed_index = result_count
        finally:
            _idle_decoders.append(decoder)
    if result_count:
        yield result  # After the release, since the caller may never resume this generator.


def prestart_decoder() -> None:
    """Start a subprocess for a video that is about to be opened, unless one is idle."""
    _idle_decoders.append(_acquire_decoder())


def _acquire_decoder() -> "_DecoderProcess":
    with suppress(IndexError):
        while True:
            decoder = _idle_decoders.pop()
            # A forked worker inherits the pool, but must not share its parent's pipes.
            if decoder.parent_pid == os.getpid() and decoder.process.returncode is None:
                return decoder
    return _DecoderProcess()


class _DecoderProcess:
    """A subprocess, and a watchdog thread that kills it on a timeout or a cancellation."""

    def __init__(self) -> None:
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP_CODE, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Ctrl-C must reach only the parent.
        )
        self.parent_pid, self.request_id, self.inactive_seconds = os.getpid(), 0, 0.0
        self.cancellation: threading.Event | None = None  # of the thread that awaits a reply
        threading.Thread(target=self._run_watchdog, name="vidinterp-watchdog", daemon=True).start()

    def run_request(self, decode: Callable, items: Any) -> Iterator[Any]:
        self.request_id += 1
        request = pickle.dumps((self.request_id, decode, items), 5)
        while True:
            request_id, value = self._receive_reply(request)
            request = b""
            if request_id == self.request_id and isinstance(value, Exception):
                raise value
            if request_id == self.request_id and value is not None:
                yield value

    def _receive_reply(self, request: bytes) -> tuple[int, Any]:
        """Send `request` if it is not empty, and return the next reply."""
        self.inactive_seconds, self.cancellation = 0, cancellation_event.get()
        try:
            if request:
                self.process.stdin.write(request)
                self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except BaseException as error:  # A partial message leaves the pipe unusable.
            self.process.kill()
            status = self.process.wait()
            with suppress(OSError), self.process:  # closes the pipes
                pass
            if not isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise
            if self.inactive_seconds > (timeout := PROGRESS_TIMEOUT_SECONDS):
                raise DecoderProcessError(f"hung, with no progress for {timeout:g} s") from None
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise DecoderProcessError(f"crashed ({cause})") from None
        finally:
            self.cancellation = None

    def _run_watchdog(self) -> None:
        while self.process.poll() is None:
            time.sleep(HEARTBEAT_SECONDS)
            self.inactive_seconds += HEARTBEAT_SECONDS  # A clock would count a job's suspension.
            cancellation = self.cancellation
            timeout = PROGRESS_TIMEOUT_SECONDS if cancellation else IDLE_TIMEOUT_SECONDS
            if self.inactive_seconds > timeout or (cancellation and cancellation.is_set()):
                self.process.kill()
