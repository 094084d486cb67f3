"""Importing pytorchvideo, whose dependency fvcore calls `torch.jit.script`, which torch removed."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from unittest.mock import patch

import torch

_SCRIPTED_MODULE = "fvcore.nn.focal_loss"


class _PassThroughLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with patch.object(torch.jit, "script", lambda function: function, create=True):
            super().exec_module(module)


class _FvcoreFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _SCRIPTED_MODULE else None
        if spec and spec.origin:
            spec.loader = _PassThroughLoader(name, spec.origin)
        return spec


@contextmanager
def allow_pytorchvideo() -> Iterator[None]:
    """Let the block import pytorchvideo or fvcore. Neither is imported unless the block does so.

    A pass-through `torch.jit.script` exists only while the one module that calls it is imported.
    """
    finder = _FvcoreFinder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def import_pytorchvideo_hub() -> ModuleType:
    """Import `pytorchvideo.models.hub`. Afterwards, plain imports of its models work too."""
    with allow_pytorchvideo():
        return importlib.import_module("pytorchvideo.models.hub")
