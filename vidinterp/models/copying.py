"""Deep-copying a module so that running the copy never reads or writes the original."""

import copy
import weakref
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import islice
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import torch
from torch import nn

from vidinterp.models.object_graph import find_reachable, get_references, get_used_globals


@torch.no_grad()  # A custom __deepcopy__ may clone parameters, which must stay leaves.
def copy_module(module: nn.Module, *, share_weights: bool = False) -> nn.Module:
    """Deep-copy `module`, so that its hooks and patched methods refer to the copy.

    `copy.deepcopy` shares functions. A hook that stores features on `self` would store them on
    the original, and the copy would classify stale features. With `share_weights`, the copy's
    parameters use the original's memory. Gradients are not copied.
    """
    members = find_reachable([module])
    reachable = find_reachable([module], get_references)
    # Torch cannot deep-copy a tensor that is part of a graph.
    memo: dict[int, Any] = {
        key: value.detach().clone()
        for key, value in reachable.items()
        if issubclass(type(value), torch.Tensor) and not value.is_leaf
    }
    if share_weights:
        memo |= {id(p): nn.Parameter(p.data, p.requires_grad) for p in module.parameters()}
    module_copy = copy.deepcopy(module, memo)
    copied = [value for key, value in members.items() if memo.get(key, value) is not value]
    _Rebinder(memo, _find_dependents(reachable, copied)).rebind_copies()
    return module_copy


def _find_dependents(reachable: dict[int, Any], copied: list[Any]) -> dict[int, Any]:
    """Return `copied` and the objects of `reachable` that refer to it, directly or not."""
    referrers = defaultdict(list)
    for value in reachable.values():
        for reference in get_references(value):
            # An external feature store stays shared, even if the module holds the same activation.
            if type(reference) is not torch.Tensor or not issubclass(type(value), dict | list):
                referrers[id(reference)].append(value)
    return find_reachable(copied, lambda value: referrers[id(value)])


class _Rebinder:
    """Replaces the objects that `deepcopy` treats as atomic, where they refer to the original."""

    def __init__(self, memo: dict[int, Any], dependents: dict[int, Any]) -> None:
        self.memo, self.dependents = memo, dependents
        self.replacements: dict[int, Any] = {}  # functions, cells and globals, by original id

    def rebind_copies(self) -> None:
        """Update every object in the memo, which grows as captured variables are copied."""
        done_count = 0
        while entries := list(islice(self.memo.items(), done_count, None)):
            done_count += len(entries)
            for key, value in entries:
                # The memo lists the originals under its own id. A method's __dict__ is shared.
                if key not in (id(value), id(self.memo)) and type(value) is not MethodType:
                    self._rebind_members(value)

    def _rebind_members(self, owner: Any) -> None:
        if isinstance(owner, partial):
            function, arguments = self._rebind(owner.func), self._rebind(owner.args)
            keywords = {name: self._rebind(value) for name, value in owner.keywords.items()}
            owner.__setstate__((function, arguments, keywords, vars(owner)))  # type: ignore[attr-defined]
        for container in (owner, getattr(owner, "__dict__", None)):
            if isinstance(container, dict | list):
                items = container.items() if isinstance(container, dict) else enumerate(container)
                for key, value in list(items):
                    if (replacement := self._rebind(value)) is not value:
                        container[key] = replacement
        for name in getattr(type(owner), "__slots__", ()):
            if isinstance(slot := getattr(type(owner), name, None), MemberDescriptorType):
                with suppress(AttributeError):  # The slot may be unset.
                    slot.__set__(owner, self._rebind(slot.__get__(owner)))

    def _rebind(self, value: Any) -> Any:
        """Return a member of a copied object, redirected to the copy."""
        if issubclass(type(value), tuple):
            items = [self._rebind(item) for item in value]
            is_changed = any(new is not old for new, old in zip(items, value, strict=True))
            return tuple.__new__(type(value), items) if is_changed else value
        if type(value) is MethodType and id(value.__func__) in self.dependents:
            return MethodType(self._rebind(value.__func__), value.__self__)
        if id(value) not in self.dependents:
            return value
        if type(value) is FunctionType:
            return self._copy_function(value)
        if type(value) is BuiltinMethodType:  # such as self.features.append
            return getattr(self._copy_captured(value.__self__), value.__name__)
        return weakref.ref(self._copy_captured(value())) if type(value) is weakref.ref else value

    def _copy_captured(self, value: Any) -> Any:
        """Return the copy of a function's variable. One unrelated to the module stays shared."""
        if id(value) not in self.dependents:
            return value
        entry_count = len(self.memo)
        try:
            value_copy = copy.deepcopy(value, self.memo)
        except (TypeError, RuntimeError):
            # Such as a trainer with open files. Validation fails if the outputs depend on it.
            for key in list(self.memo)[entry_count:]:
                del self.memo[key]
            return value
        return self._rebind(value_copy)

    def _copy_function(self, function: FunctionType) -> FunctionType:
        if id(function) in self.replacements:
            return self.replacements[id(function)]
        cells = function.__closure__ or ()
        uncopied_cells = [cell for cell in cells if id(cell) not in self.replacements]
        new_cells = [cell for cell in uncopied_cells if id(cell) in self.dependents]
        self.replacements |= {id(cell): CellType() for cell in new_cells}
        closure = tuple(self.replacements.get(id(cell), cell) for cell in cells)
        used_globals = get_used_globals(function)
        variables = {name: v for name, v in used_globals.items() if id(v) in self.dependents}
        namespace = function.__globals__
        if variables:
            namespace = self.replacements.setdefault(id(namespace), dict(namespace))
        result = FunctionType(function.__code__, namespace, function.__name__, None, closure)
        self.replacements[id(function)] = result  # Before its variables, which may include itself.

        for cell in new_cells:
            self.replacements[id(cell)].cell_contents = self._copy_captured(cell.cell_contents)
        namespace |= {name: self._copy_captured(value) for name, value in variables.items()}
        result.__defaults__ = tuple(map(self._copy_captured, function.__defaults__ or ()))
        keywords = function.__kwdefaults__ or {}
        result.__kwdefaults__ = {name: self._copy_captured(v) for name, v in keywords.items()}
        vars(result).update({name: self._copy_captured(v) for name, v in vars(function).items()})
        return result
