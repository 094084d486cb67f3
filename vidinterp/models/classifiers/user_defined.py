"""Loading a classifier from a function, named as "module:function" or "file.py:function"."""

import importlib
import runpy
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from vidinterp.errors import InputError
from vidinterp.models.checkpoints import apply_weights, read_weights
from vidinterp.models.classifiers.base import Classifier, LoadOptions
from vidinterp.models.classifiers.heads import restrict_classes
from vidinterp.models.pytorchvideo_import import allow_pytorchvideo
from vidinterp.models.torch_utils import copy_for_inference
from vidinterp.utils.files import resolve_path


def load_user_classifier(name: str, options: LoadOptions) -> Classifier:
    """Call the function `name`, and apply `options` to the classifier that it returns."""
    model = call_model_function(name)
    if model.needs_weights and not options.weights:
        raise InputError(f"{name} is untrained. Pass its checkpoint as --weights (or weights=).")
    model = replace(model, frames=options.frames or model.frames, needs_weights=False)
    if weights := options.weights:
        state = read_weights(weights, next(iter(model.module.state_dict()), ""))
        apply_weights(model.module, state, weights, name)
    if options.class_list or options.frames:
        model.check_forward_pass()  # Once restricted, probabilities would not sum to 1.
    return restrict_classes(model, options.class_list)


def call_model_function(name: str) -> Classifier:
    """Return a copy of the classifier that the function `name` returns."""
    location, _, function_name = name.rpartition(":")
    path = resolve_path(location.removesuffix(".py") + ".py")
    with ExitStack() as cleanup, allow_pytorchvideo():
        sys.path.insert(0, directory := str(path.parent.resolve()))
        cleanup.callback(sys.path.remove, directory)
        # A file is run by its path, because a module of the same name may be imported already.
        namespace = runpy.run_path(str(path)) if path.is_file() else _import_namespace(location)
        if not callable(namespace.get(function_name)):
            raise InputError(f"{location} has no function {function_name!r}. Check the name.")
        model = namespace[function_name]()
    if not isinstance(model, Classifier):
        raise InputError(
            f"{name} returns a {type(model).__name__}. Make it return "
            "vi.wrap(module, classes=..., frames=..., size=..., mean=..., std=...)."
        )
    # The function may return a global module, whose weights must not be overwritten.
    module = copy_for_inference(model.module, torch.device("cpu"))
    return replace(model, module=module, name=name, blueprint={"function": name})


def _import_namespace(module_name: str) -> dict[str, Any]:
    try:
        if all(part.isidentifier() for part in module_name.split(".")):
            return vars(importlib.import_module(module_name))
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # An import inside the module failed, and the traceback shows which.
    raise InputError(
        f"There is no module or Python file {module_name!r}. "
        "Install it, run from its directory, or pass its path (models/net.py:build)."
    )
