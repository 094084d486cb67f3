"""Fingerprints, copies, hooks, devices and seeds for torch modules."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from vidinterp.errors import ModelError
from vidinterp.models.copying import copy_module
from vidinterp.utils.resources import get_worker_info
from vidinterp.utils.validation import check_choice


def compute_fingerprint(module: nn.Module) -> str:
    """Hash the state dict's shapes and values, independently of device, layout and float dtype."""
    digest = hashlib.sha256()
    for value in module.state_dict().values():
        if isinstance(value, torch.Tensor):
            value = value.float() if value.is_floating_point() else value
            digest.update(str(tuple(value.shape)).encode())
            digest.update(value.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]


def copy_for_inference(module: nn.Module, device: torch.device | None = None) -> nn.Module:
    """Return an independent float32 copy of `module` in eval mode, without its gradients."""
    try:
        module_copy = copy_module(unwrap_module(module))
    except (TypeError, RuntimeError) as error:
        cause = str(error).partition(". ")[0]
        raise ModelError(
            f"{type(module).__name__} cannot be copied: {cause}.\n"
            "Wrap the network alone, without its trainer, loggers or open files."
        ) from error
    convert_for_inference(module_copy, device)
    return patch_pytorchvideo_layers(module_copy)


def convert_for_inference(module: nn.Module, device: torch.device | None) -> None:
    """Convert `module` in place to float32 and eval mode, on `device`."""
    for layer in module.modules():
        for name, value in vars(layer).items():
            if torch.is_tensor(value):  # Module.to skips a tensor that is a plain attribute.
                dtype = torch.float32 if value.is_floating_point() else None
                vars(layer)[name] = value.to(device, dtype)
    # Not chained: an override of these methods may return None.
    module.float()
    if device is not None:
        module.to(device)
    module.eval()


def unwrap_module(module: nn.Module) -> nn.Module:
    """Remove `torch.compile` and data-parallel wrappers, which bind a module to devices."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_module(module.module)
    inner = getattr(module, "_orig_mod", None)
    return module if inner is None else unwrap_module(inner)


def patch_pytorchvideo_layers(module: nn.Module) -> nn.Module:
    """Make pytorchvideo's layers compatible with `torch.func` and `torch.compile`, in place."""
    # A module can contain a Swish only if pytorchvideo is imported, and importing it is slow.
    swish_type = getattr(sys.modules.get("pytorchvideo.layers.swish"), "Swish", None)
    for layer in list(module.modules()):
        for name, child in layer._modules.items():
            if type(child) is swish_type:
                layer._modules[name] = nn.SiLU().train(layer.training)
        stride = getattr(layer, "stride", None)
        if isinstance(stride, tuple) and any(isinstance(step, np.integer) for step in stride):
            vars(layer)["stride"] = tuple(map(int, stride))
    return module


@contextmanager
def register_forward_hooks(layers: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Register `hook` on each of `layers`, and remove it on exit."""
    with ExitStack() as handles:
        for layer in layers:
            handles.enter_context(layer.register_forward_hook(hook))
        yield


def resolve_device(device: str | torch.device | None = None) -> torch.device:
    """Validate a `device` argument. The default is the GPU of the local rank, or else the CPU."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device in (None, "auto"):
        device = "cuda" if gpu_count else "cpu"
    if str(device) == "cuda" and gpu_count:
        return torch.device("cuda", get_worker_info().local_rank % gpu_count)
    available = ["cpu", *(f"cuda:{index}" for index in range(gpu_count))]
    return torch.device(check_choice(str(device), "device", available))


def use_device(device: torch.device) -> torch.cuda.device:
    """Make `device` the current GPU in a block, so that no worker allocates memory on GPU 0."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


@contextmanager
def use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators for the CPU and for `device`, and restore their state on exit."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
