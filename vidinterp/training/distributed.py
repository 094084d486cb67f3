"""Collective operations among the workers that torchrun or srun started. One worker needs none."""

import atexit
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from vidinterp.errors import InputError
from vidinterp.utils.concurrency import capture_input_error, log_while_waiting, prefetch_streams
from vidinterp.utils.log import logger, track_progress
from vidinterp.utils.resources import get_worker_info

# One worker's videos may take much longer to encode than another's.
TIMEOUT = timedelta(hours=2)
_POLL_SECONDS = 0.05


def join_process_group(device: torch.device) -> None:
    """Create the default process group, unless it exists or there is only one worker."""
    rank, world_size, _ = get_worker_info()
    if world_size == 1:
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)  # NCCL gathers objects on the current device.
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = dist.PrefixStore("vidinterp-group", _wait_for_workers(rank, world_size))
        dist.init_process_group(backend, None, TIMEOUT, world_size, rank, store)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def gather_items[T](items: Iterable[T]) -> list[T]:
    """Return the `items` of all workers, in rank order. This also acts as a barrier."""
    if (world_size := get_worker_info().world_size) == 1:
        return list(items)
    items_by_rank: list[Any] = [None] * world_size
    dist.all_gather_object(items_by_rank, list(items))
    return [item for rank_items in items_by_rank for item in rank_items]


def map_readable_videos[Video, Result](
    function: Callable[[Video], Result], videos: Mapping[str, Video], title: str
) -> dict[str, Result]:
    """Return `function(video)` by video id, omitting videos that raise InputError on any rank."""
    streams = prefetch_streams(videos, lambda name: [capture_input_error(function, videos[name])])
    streams_with_progress = track_progress(streams, title, "video", total=len(videos))
    results: dict[str, Any] = {name: next(stream) for name, stream in streams_with_progress}
    errors = dict(gather_items(pair for pair in results.items() if isinstance(pair[1], InputError)))
    if get_worker_info().rank == 0:
        for error in errors.values():
            logger.warning(f"Skipping {error}")
    return {name: result for name, result in results.items() if name not in errors}


def get_rendezvous_address() -> tuple[str, int]:
    """Return rank 0's host and port: those that torchrun sets, or else derived from srun's."""
    # The first host of a list such as "gpu[07-09,12],big1" is "gpu07".
    hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.getenv("SLURM_STEP_NODELIST", "127.0.0.1"))
    # Jobs and steps that share a node must not share a port.
    step_key = int(os.getenv("SLURM_JOB_ID", "0")) * 31 + int(os.getenv("SLURM_STEP_ID", "0"))
    port = 29_500 if "RANK" in os.environ else 15_000 + step_key % 15_000
    return os.getenv("MASTER_ADDR", hosts.split(",")[0]), int(os.getenv("MASTER_PORT", port))


def _wait_for_workers(rank: int, world_size: int) -> "dist.Store":
    """Return the rendezvous store once every worker has joined it. Log the missing ranks."""
    host, port = get_rendezvous_address()
    is_server = rank == 0 and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True"
    missing_ranks = [0] if rank else list(range(1, world_size))

    def describe_wait() -> str:
        return (
            f"Rank {rank} of {world_size} is waiting for ranks {missing_ranks} to join the "
            f"training at {host}:{port}. Run the same command in every task, or run one worker "
            "with RANK, WORLD_SIZE and SLURM_PROCID unset."
        )

    deadline = time.monotonic() + TIMEOUT.total_seconds()
    with log_while_waiting(describe_wait):
        try:
            store = dist.TCPStore(
                host, port, None, is_server, TIMEOUT, wait_for_workers=False, multi_tenant=True
            )
            store.set(f"vidinterp/{rank}", "")
            missing_ranks = list(range(world_size))
            while missing_ranks := [
                other for other in missing_ranks if not store.check([f"vidinterp/{other}"])
            ]:
                if time.monotonic() > deadline:
                    raise InputError(f"Timed out after {TIMEOUT}. {describe_wait()}")
                time.sleep(_POLL_SECONDS)
        except dist.DistError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"The rendezvous failed: {cause}\n{describe_wait()}") from error
    return store
