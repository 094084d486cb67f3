"""Traversal of the Python objects that a module refers to."""

import dis
import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from logging import Logger
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
# Process-wide objects, through which nearly everything else is reachable.
_GLOBAL_TYPES = (type, ModuleType, Logger, FrameType)


def get_members(value: Any) -> list[Any]:
    """Return the objects that `value` contains. Tensors and functions are not inspected."""
    if issubclass(type(value), Tensor | FunctionType):
        return []
    if type(value) in (dict, OrderedDict):  # The common case: each layer has a dozen.
        return [*value.values()]
    members = [*dict.values(value)] if issubclass(type(value), dict) else gc.get_referents(value)
    with suppress(AttributeError):
        members.append(object.__getattribute__(value, "__dict__"))
    return members


def get_references(value: Any) -> list[Any]:
    """Return `get_members(value)`, or what a function captures or a weak reference points to."""
    if type(value) is FunctionType:
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*(value.__closure__ or ()), *defaults, *get_used_globals(value).values()]
    return [value()] if type(value) is weakref.ref else get_members(value)


def get_used_globals(function: FunctionType) -> dict[str, Any]:
    """Return the global variables that `function` reads, except plain imported functions."""
    namespace, names = function.__globals__, _iter_global_names(function.__code__)
    variables = {name: namespace[name] for name in names if name in namespace}
    return {
        name: value
        for name, value in variables.items()
        if type(value) is not FunctionType or value.__globals__ is namespace or value.__closure__
    }


def find_reachable(
    roots: list[Any],
    get_children: Callable[[Any], list[Any]] = get_members,
    excluded_ids: Container[int] = (),
) -> dict[int, Any]:
    """Return, by `id`, the objects reachable from `roots` without passing `excluded_ids`."""
    reachable: dict[int, Any] = {}
    stack = list(roots)
    while stack:
        value = stack.pop()
        if type(value) in _SCALAR_TYPES or issubclass(type(value), _GLOBAL_TYPES):
            continue
        if id(value) not in reachable and id(value) not in excluded_ids:
            reachable[id(value)] = value
            stack += get_children(value)
    return reachable


def _iter_global_names(code: CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_global_names(constant)
