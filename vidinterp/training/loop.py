"""The training loop, with its learning rate schedule and its checkpoints."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils._pytree import tree_map_only

from vidinterp.errors import InputError
from vidinterp.models import execution
from vidinterp.models.serialization import write_tensors
from vidinterp.models.torch_utils import compute_fingerprint, use_seed
from vidinterp.training.distributed import join_process_group
from vidinterp.utils.concurrency import prefetch_streams
from vidinterp.utils.files import verify_checksum
from vidinterp.utils.log import logger, track_progress
from vidinterp.utils.resources import get_worker_info

SECONDS_BETWEEN_CHECKPOINTS = 30.0
WARMUP_FRACTION = 0.05
_THREADS_PER_PREFETCH_THREAD = 2
# The factor on the peak learning rate, from the completed fraction of the training.
DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "poly": lambda progress: (1 - progress) ** 0.9,
}


def fit_model[Batch](
    module: nn.Module,
    sample_batch: Callable[[np.random.Generator, int], Batch],
    compute_loss: Callable[[nn.Module, Batch], Tensor],
    *,
    steps: int,
    optimizer: Optimizer,
    seed: int = 0,
    checkpoint: Path | None = None,
    inputs: str = "",
    decay: str = "cosine",
    prefetch: bool = False,
) -> list[float]:
    """Train `module` in place on its device, leave it in eval mode, and return each step's loss.

    Step i minimizes `compute_loss(module, sample_batch(rng, i))`. With `prefetch`, batches are
    sampled on background threads. The optimizer's learning rate is the peak of a warmup and a
    `decay`. Under torchrun or srun, each worker samples its own batch and gradients are averaged.
    With the same `seed`, hardware and libraries, the weights are bitwise repeatable.

    A rerun resumes exactly from the file `checkpoint`, which the caller deletes. `inputs`
    identifies the data and the loss, so that another job's checkpoint is rejected.
    """
    device, (rank, world_size, _) = next(module.parameters()).device, get_worker_info()
    join_process_group(device)
    # This must precede the scheduler, which changes the optimizer's repr.
    settings = (inputs, steps, seed, decay, world_size, optimizer, compute_fingerprint(module))
    job_id = hashlib.sha256(repr(settings).encode()).hexdigest()
    losses = _load_checkpoint(checkpoint, job_id, module, optimizer) if checkpoint else []
    if first_step := len(losses):
        logger.info(f"Resuming training at step {first_step:,} of {steps:,}.")
    scheduler = LambdaLR(optimizer, lambda i: _compute_lr_factor(first_step + i, steps, decay))

    def load(step: int) -> Iterator[tuple[int, Batch]]:
        # A step's randomness depends on its index alone, so checkpoints store no generator state.
        rng = np.random.default_rng([seed, step, rank])
        yield int(rng.integers(2**63)), sample_batch(rng, step)

    module.train()  # An override of train() or eval() may return None.
    network = module
    if world_size > 1:  # A user's network may have a head that the loss never uses.
        network = DistributedDataParallel(module, find_unused_parameters=True)
    indices = range(first_step, steps)
    streams = prefetch_streams(indices, load) if prefetch else ((i, load(i)) for i in indices)
    next_save_time = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS
    with torch.enable_grad(), ExitStack() as stack:
        if prefetch and device.type == "cuda":
            # Each prefetch thread would otherwise start one OpenMP thread for every core.
            stack.enter_context(execution.limit_threads(_THREADS_PER_PREFETCH_THREAD))
        for step, stream in track_progress(streams, "Training", "step", total=len(indices)):
            step_seed, batch = next(stream)
            if step == first_step:
                thread_count = execution.estimate_thread_count(module, batch)
                stack.enter_context(execution.limit_threads(thread_count))
            with use_seed(step_seed, device), execution.use_deterministic_kernels(device):
                loss = compute_loss(network, tree_map_only(Tensor, lambda t: t.to(device), batch))
                optimizer.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
            if world_size > 1:  # All workers check the same sum, so they stop together.
                dist.all_reduce(loss := loss.detach().clone())
            losses.append(loss.item() / world_size)
            if not math.isfinite(losses[-1]):
                raise InputError(
                    f"The loss is not finite at step {step + 1:,} of {steps:,}. Lower lr, or check "
                    "the network's weights and inputs for NaN."
                )
            optimizer.step()
            scheduler.step()
            if checkpoint and rank == 0 and (now := time.monotonic()) >= next_save_time:
                _save_checkpoint(checkpoint, job_id, losses, module, optimizer)
                # A large network is saved less often, so that saving takes a bounded fraction.
                next_save_time = now + SECONDS_BETWEEN_CHECKPOINTS * max(1, time.monotonic() - now)
    if world_size > 1:  # Each worker's last batch has changed its batch normalization statistics.
        for buffer in module.buffers():
            dist.broadcast(buffer, 0)
    module.eval()
    module.zero_grad()
    return losses


def _compute_lr_factor(step: int, step_count: int, decay: str) -> float:
    return min(1.0, (step + 1) / (WARMUP_FRACTION * step_count)) * DECAYS[decay](step / step_count)


def _save_checkpoint(
    path: Path, job_id: str, losses: list[float], module: nn.Module, optimizer: Optimizer
) -> None:
    tensors = {f"module/{name}": tensor for name, tensor in module.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": torch.as_tensor(value) for name, value in state.items()}
    tensors["history/losses"] = torch.tensor(losses, dtype=torch.float64)
    write_tensors(path, tensors, job=job_id, done=str(len(losses)))


def _load_checkpoint(
    path: Path, job_id: str, module: nn.Module, optimizer: Optimizer
) -> list[float]:
    """Restore `module` and `optimizer` if `path` exists. Return the completed steps' losses."""
    if not path.exists():
        return []
    groups: dict[str, dict[str, Tensor]] = {}
    try:
        if verify_checksum(path) is False:
            raise SafetensorError("its checksum is wrong")
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            for key in file.keys():  # noqa: SIM118 (the file is not a mapping)
                prefix, _, name = key.partition("/")
                groups.setdefault(prefix, {})[name] = file.get_tensor(key)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to start again.") from None
    if metadata.get("job") != job_id:
        raise InputError(
            f"{path} is from an unfinished training with other data, settings, initial weights or "
            "number of workers. Rerun that training to finish it, or delete the file."
        )
    module.load_state_dict(groups.pop("module"))
    history = groups.pop("history", None)  # Release 0.1.0 stored no losses.
    state = {int(index): tensors for index, tensors in groups.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return history["losses"].tolist() if history else [math.nan] * int(metadata["done"])
