"""This process's rank among the workers of torchrun or srun, and its CPU count."""

__lazy_modules__ = ["loky", "psutil"]

import os
import sys
from typing import NamedTuple

import loky
import psutil

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_SLURM_VARIABLES = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")


class WorkerInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def get_worker_info() -> WorkerInfo:
    """Read the rank from the launcher's environment variables. Without a launcher, it is 0 of 1."""
    # torchrun comes first because it is often started by srun, and inherits its variables.
    if all(name in os.environ for name in _TORCHRUN_VARIABLES):
        return WorkerInfo(*(int(os.environ[name]) for name in _TORCHRUN_VARIABLES))
    if all(name in os.environ for name in _SLURM_VARIABLES) and not _is_interactive_slurm_task():
        return WorkerInfo(*(int(os.environ[name]) for name in _SLURM_VARIABLES))
    return WorkerInfo()


def _is_interactive_slurm_task() -> bool:
    """Return whether this command was typed into `srun --pty`, whose other tasks do not run it.

    SLURM_PTY_PORT is not sufficient: steps launched from that shell inherit it, and
    `srun --pty COMMAND` runs COMMAND in every task.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ["SLURM_PROCID"] != "0":
        return False
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        # An interactive shell starts each command in a new process group. A REPL defines ps1.
        is_interactive = os.getpgid(task.pid) != os.getpgrp() or hasattr(sys, "ps1")
        return is_interactive and task.terminal() is not None
    except (KeyError, OSError, psutil.Error):  # The task is not visible, as in a container.
        return True


def get_cpu_count() -> int:
    """Return the CPUs per worker that the affinity mask and the container's quota allow."""
    # srun binds each task to separate cores. torchrun does not.
    return max(loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
