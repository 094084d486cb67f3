"""A copy's hooks and patched methods refer to the copy, however they captured the module."""

import functools
import threading
import weakref
from dataclasses import dataclass
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn

from vidinterp.models.copying import copy_module


class FeatureNetwork(nn.Module):
    """Classifies the last item of `features`, which a hook on `body` must append."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.features = nn.Linear(3, 4), nn.Linear(4, 2), []

    def store(self, layer, inputs, output):
        self.features.append(output)

    def forward(self, inputs):
        self.body(inputs)
        return self.head(self.features[-1])


@dataclass(slots=True)
class SlottedHook:
    function: object

    def __call__(self, *arguments):
        self.function(*arguments)


def call_with(function, *arguments):
    function(*arguments)


def create_closure(network):
    return lambda layer, inputs, output: network.features.append(output)


def create_global_hook(network):
    source = (
        "def store(output): network.features.append(output)\n"
        "def hook(layer, inputs, output): store(output)"
    )
    exec(source, namespace := {"network": network})
    return namespace["hook"]


def capture(value, function):
    return lambda layer, inputs, output: function(value, output)


HOOK_FACTORIES = {
    "closure": create_closure,
    "nested closure": lambda n: capture(create_closure(n), lambda hook, x: hook(None, None, x)),
    "bound method": lambda n: n.store,
    "method of a closure": lambda n: MethodType(lambda _, *a: create_closure(n)(*a), n.body),
    "default argument": lambda n: lambda _, __, x, features=n.features: features.append(x),
    "keyword default": lambda n: lambda _, __, x, *, network=n: network.features.append(x),
    "partial": lambda n: functools.partial(create_closure(n)),
    "partial argument": lambda n: functools.partial(call_with, create_closure(n)),
    "builtin method": lambda n: capture(n.features.append, call_with),
    "captured tuple": lambda n: capture((n.features,), lambda t, x: t[0].append(x)),
    "captured object": lambda n: capture(SimpleNamespace(n=n), lambda o, x: o.n.features.append(x)),
    "weak reference": lambda n: capture(weakref.ref(n), lambda ref, x: ref().features.append(x)),
    "slots": lambda n: SlottedHook(create_closure(n)),
    "decorator": lambda n: torch.enable_grad()(create_closure(n)),
    "global variable": create_global_hook,
}


@pytest.mark.parametrize("kind", HOOK_FACTORIES)
def test_copy_module_rebinds_hook(kind):
    network, inputs = FeatureNetwork(), torch.randn(2, 3)
    network.body.register_forward_hook(HOOK_FACTORIES[kind](network))
    network(torch.zeros(2, 3))

    logits = copy_module(copy_module(network), share_weights=True)(inputs)

    assert len(network.features) == 1
    expected = network.head(nn.functional.linear(inputs, network.body.weight, network.body.bias))
    torch.testing.assert_close(logits, expected)
    assert len(network.features) == 1
    torch.testing.assert_close(network(inputs), expected)


@pytest.mark.parametrize("is_method", [False, True])
def test_copy_module_rebinds_patched_forward(is_method):
    layer = nn.Linear(2, 2, bias=False)
    forward = layer.forward
    patch = functools.wraps(forward)(lambda *arguments: forward(arguments[-1]) + 1)
    layer.forward = MethodType(patch, layer) if is_method else patch
    layer_copy = copy_module(layer)
    nn.init.zeros_(layer_copy.weight)
    assert layer_copy(torch.ones(2)).tolist() == [1, 1]
    assert patch.__wrapped__ is forward


def test_copy_module_shares_unrelated_and_uncopyable_variables():
    layer, calls = nn.Linear(2, 2), []
    trainer = SimpleNamespace(layer=layer, lock=threading.Lock())
    layer.register_forward_hook(lambda *_: calls.append(trainer.lock))
    copy_module(layer)(torch.ones(2))
    assert calls == [trainer.lock]
