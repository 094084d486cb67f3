"""Reading checkpoints, without running code from them, and loading their weights into modules."""

import argparse
import pickle
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.formatting import format_count

type StateDict = dict[str, torch.Tensor]

# The state dict's key in checkpoints of pytorchvideo, Lightning, torchvision and torch's tutorials.
_STATE_KEYS = ("model_state", "state_dict", "model", "model_state_dict")


def read_weights(path: PathLike, reference_key: str) -> StateDict:
    """Return the tensors in a safetensors file, a saved state dict or a training checkpoint.

    `reference_key` is a key of the network's state dict. Its prefix in the file, such as
    "module.", is removed from every key.
    """
    content = read_checkpoint(resolve_path(path))
    if isinstance(content, Mapping):
        nested = (content.get(key) for key in _STATE_KEYS)
        content = next((value for value in nested if isinstance(value, Mapping)), content)
    items = content.items() if isinstance(content, Mapping) else ()
    state = {str(key): value for key, value in items if isinstance(value, torch.Tensor)}
    if not state:
        raise InputError(f"{path} has no weights. Save them with torch.save(model.state_dict()).")
    matches = [key for key in state if f".{key}".endswith(f".{reference_key}")]
    prefix = min(matches, key=len, default="").removesuffix(reference_key)
    return {key.removeprefix(prefix): value for key, value in state.items()}


def read_checkpoint(path: Path) -> object:
    """Deserialize a checkpoint file that contains only tensors and plain data."""
    if not path.is_file():
        raise InputError(
            f"{path} is not a file. weights must be one checkpoint file; "
            "pass a Hugging Face directory as the model instead."
        )
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        # torchvision's training script saves its arguments, which are plain data, with the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can raise nearly any type.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} contains pickled Python objects, which could run code when loaded. "
                "Save the weights alone, with torch.save(model.state_dict()) or as safetensors."
            ) from error
        raise InputError(
            f"{path} cannot be read as a checkpoint ({type(error).__name__}). "
            "It may be truncated or in another format: download or save it again."
        ) from error


def apply_weights(module: nn.Module, state: StateDict, source: object, network_name: str) -> None:
    """Load `state`, read from `source`, into `module`. All keys and shapes must match."""
    expected = module.state_dict()
    mismatched = {key for key in expected.keys() & state if expected[key].shape != state[key].shape}
    compatible = {key: value for key, value in state.items() if key not in mismatched}
    missing, unexpected = module.load_state_dict(compatible, strict=False)
    check_weights_match(source, network_name, set(missing) - mismatched, unexpected, mismatched)


def load_backbone_weights(
    module: nn.Module, path: PathLike, skip_pattern: str, network_name: str
) -> None:
    """Load a checkpoint of `network_name`, except the keys that match `skip_pattern`."""
    state = read_weights(path, next(iter(module.state_dict())))
    state = {key: value for key, value in state.items() if not re.search(skip_pattern, key)}
    apply_weights(module, state, path, network_name)


def check_weights_match(
    source: object,
    network_name: str,
    missing: Collection[str],
    unexpected: Collection[str],
    mismatched: Collection[str],
) -> None:
    """Raise InputError if loading `source` into `network_name` left any of these keys."""
    keys_by_problem = {"missing": missing, "of another shape": mismatched, "unexpected": unexpected}
    problems = [
        f"{format_count(len(keys), 'tensor')} {problem} (such as {min(keys)})"
        for problem, keys in keys_by_problem.items()
        if keys
    ]
    if problems:
        raise InputError(
            f"{source} does not fit {network_name}: {', '.join(problems)}.\n"
            "Pass a checkpoint of the same architecture, trained as a classifier."
        )
