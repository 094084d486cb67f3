"""Saving and restoring a module's state and the global random generators."""

import operator
import random
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vidinterp.models.object_graph import find_reachable


@contextmanager
def preserve_state(
    module: nn.Module, excluded_ids: Container[int] = (), *, weights: bool = False
) -> Iterator[Callable[[], bool]]:
    """Undo, on exit, each change to the attributes, containers and tensors of `module`.

    Args:
        module: The module to restore. It has no gradients inside the block.
        excluded_ids: The `id` of each object that is not restored.
        weights: Also restore the parameters' values, at the cost of a temporary copy.

    Yields:
        A function that returns whether anything but a parameter has changed so far.
    """
    with ExitStack() as stack:
        change_checks = []
        for value in find_reachable([module], excluded_ids=excluded_ids).values():
            if issubclass(type(value), Tensor):
                change_checks.append(stack.enter_context(_preserve_tensor(value, weights)))
            elif issubclass(type(value), dict | list | set | deque):
                change_checks.append(stack.enter_context(_preserve_container(value)))
            elif type(value) is np.ndarray and value.flags.writeable:
                change_checks.append(stack.enter_context(_preserve_array(value)))
        yield lambda: any(has_changed() for has_changed in change_checks)


@contextmanager
def fork_generators(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Seed and then restore the global generators. Yield a test for whether one was used."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])

    def get_states() -> list[Any]:
        numpy_state = [np.asarray(part).tolist() for part in np.random.get_state()]  # noqa: NPY002
        return [random.getstate(), numpy_state, *(g.get_state().tolist() for g in generators)]

    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(0)
        initial_states = get_states()
        yield lambda: get_states() != initial_states


@contextmanager
def _preserve_tensor(tensor: Tensor, weights: bool) -> Iterator[Callable[[], bool]]:
    if not tensor.is_leaf or nn.parameter.is_lazy(tensor):
        yield lambda: False
        return
    data, gradient, requires_grad = tensor.data, tensor.grad, tensor.requires_grad
    is_parameter = isinstance(tensor, nn.Parameter)
    is_compared = not is_parameter and tensor.layout == torch.strided and not tensor.is_meta
    try:
        tensor.grad = None
        if weights or not is_parameter:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = data.clone()
        yield lambda: is_compared and not torch.equal(tensor.nan_to_num(), data.nan_to_num())
    finally:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = data
            tensor.requires_grad, tensor.grad = requires_grad, gradient


@contextmanager
def _preserve_container(container: Any) -> Iterator[Callable[[], bool]]:
    def list_items() -> list[Any]:
        return [*container, *container.values()] if isinstance(container, dict) else [*container]

    def has_changed() -> bool:
        current = list_items()
        return len(current) != len(items) or not all(map(operator.is_, current, items))

    items, length = list_items(), len(container)
    try:
        yield has_changed
    finally:
        if has_changed():
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(items[:length], items[length:], strict=True):
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(items)


@contextmanager
def _preserve_array(array: np.ndarray) -> Iterator[Callable[[], bool]]:
    saved = array.copy()
    try:
        yield lambda: array.tobytes() != saved.tobytes()
    finally:
        if array.tobytes() != saved.tobytes():
            array[...] = saved
