"""Running SAM 2 jobs in a subprocess, so that a dashboard imports no torch and stays responsive.

A job is a picklable function of a tracker and a progress callback. Only the two processes of one
dashboard exchange these pickles.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

type Job = Callable[[Any, Callable[[int, int], None]], Any]

_IDLE_TIMEOUT_SECONDS = 300  # The subprocess then exits, which frees the model's memory.
_PROGRESS_INTERVAL_SECONDS = 2
_MAX_TASK_COUNT = 16
_BOOTSTRAP_CODE = """
import os, sys
checkpoint, *sys.path[:] = sys.argv[1:]
getattr(os, "nice", int)(10)
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
from vidinterp.models.sam2.tracker import load_tracker
from vidinterp.widgets.labeling.propagation_process import serve_jobs
serve_jobs(lambda: load_tracker(checkpoint or None), replies)
"""


class _PreemptedError(Exception):
    """Another job arrived. The finished steps of this one stay in the feature cache."""


@dataclass(eq=False)
class Task:
    """A job for one `version` of a video's labels, with its progress from 0 to 1 and outcome."""

    version: Hashable
    job: Job
    progress: float = 0
    result: Any = None
    error: str = ""

    @property
    def is_done(self) -> bool:
        return self.result is not None or bool(self.error)


class PropagationProcess:
    """Runs the most recently requested task first, and calls `on_change` as that one advances."""

    def __init__(self, checkpoint: str | None, on_change: Callable[[], object]) -> None:
        self._checkpoint, self._on_change = checkpoint, on_change
        self._tasks: dict[str, Task] = {}  # by video id, in order of request
        self._condition = threading.Condition()
        self._process: Any = None
        self._has_thread = False

    def request_task(self, video_id: str, version: Hashable, job: Job) -> Task:
        """Return the task for this `version` of a video's labels, which replaces any other."""
        with self._condition:
            task = self._tasks.pop(video_id, None)
            if task is None or task.version != version:
                task = Task(version, job)
            self._tasks = dict([*self._tasks.items(), (video_id, task)][-_MAX_TASK_COUNT:])
            if not task.is_done and not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._run_tasks, name="vidinterp-sam2", daemon=True).start()
            self._condition.notify_all()
            return task

    def wait_for_task(self, task: Task) -> None:
        with self._condition:
            self._condition.wait_for(lambda: task.is_done or task not in self._tasks.values())

    def cancel_tasks(self) -> None:
        """Drop the unfinished tasks, and stop the subprocess."""
        with self._condition:
            self._tasks = {video_id: t for video_id, t in self._tasks.items() if t.is_done}
            if self._process:
                self._process.kill()
            self._condition.notify_all()

    def _find_next_task(self) -> Task | None:
        with self._condition:
            return next((t for t in reversed(self._tasks.values()) if not t.is_done), None)

    def _run_tasks(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(self._find_next_task, _IDLE_TIMEOUT_SECONDS)
                if (task := self._find_next_task()) is None:
                    self._stop_process()
                    self._has_thread = False
                    return
            try:
                self._run_task(task)
            except (EOFError, OSError, pickle.UnpicklingError):
                self._stop_process()
                task.error = "its process stopped, perhaps for lack of memory"
            with self._condition:
                self._condition.notify_all()
            if task.is_done:
                self._on_change()

    def _run_task(self, task: Task) -> None:
        """Run `task` until it is done, or another one takes precedence."""
        if self._process is None or self._process.poll() is not None:
            self._stop_process()
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _BOOTSTRAP_CODE,
                    self._checkpoint or "",
                    *map(str, sys.path),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                process_group=0,  # Interrupting a cell must not reach it.
            )
        _send_message(self._process.stdin, task.job)
        report_time = time.monotonic()
        while True:
            name, value = pickle.load(self._process.stdout)
            setattr(task, name, value)
            if name != "progress":
                return
            is_current = self._find_next_task() is task
            _send_message(self._process.stdin, is_current)
            if not is_current:
                return
            if time.monotonic() > report_time + _PROGRESS_INTERVAL_SECONDS:
                report_time = time.monotonic()
                self._on_change()

    def _stop_process(self) -> None:
        with self._condition:
            process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), process:  # closes the pipes
                pass


def serve_jobs(load_tracker: Callable[[], Any], replies: Any) -> None:
    """Run the jobs on stdin until the parent closes it. Each reply is a field of `Task`."""

    def report_progress(done_count: int, total_count: int) -> None:
        _send_message(replies, ("progress", done_count / max(total_count, 1)))
        if not pickle.load(sys.stdin.buffer):
            raise _PreemptedError

    with suppress(EOFError, BrokenPipeError):
        while True:
            job = pickle.load(sys.stdin.buffer)
            try:
                _send_message(replies, ("result", job(load_tracker(), report_progress)))
            except _PreemptedError:
                continue
            except Exception as error:
                _send_message(replies, ("error", str(error) or type(error).__name__))


def _send_message(stream: Any, message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()
