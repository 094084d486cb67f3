import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from vidinterp.errors import ModelError
from vidinterp.models.torch_utils import copy_for_inference
from vidinterp.models.validation import ModuleTrace, create_fixed_input

INPUTS = torch.linspace(-1, 2, 6)[None]


class Network(nn.Module):
    """`function(network, inputs)` is its forward."""

    def __init__(self, function=lambda n, x: n.head(n.body(x))):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.body, self.head, self.unused = nn.Linear(6, 4), nn.Linear(4, 4), nn.Linear(4, 4)
            self.lstm = nn.LSTM(4, 4)
        self.scale, self.mean = nn.Parameter(torch.tensor(3.0)), nn.Buffer(torch.zeros(4))
        self.function, self.history, self.counter = function, [], np.zeros(1)

    def forward(self, inputs):
        return self.function(self, inputs)


def validate_module(module, inputs=INPUTS):
    ModuleTrace(module, copy_for_inference(module), inputs, "Network").validate()


def create_network(function):
    return Network(lambda n, x: function(n, n.head(n.body(x))))


def fill_by_column(network, logits):
    result = torch.empty_like(logits)
    for index in range(4):
        result[:, index] = logits[:, index].sigmoid()
    return result


PROBABILITIES = {
    "average": lambda n, z: (z.sigmoid() + (2 * z).sigmoid()) / 2,
    "sum": lambda n, z: z.softmax(1) + (-z).softmax(1),
    "accumulated": lambda n, z: torch.zeros_like(z).add_(z.softmax(1)).add_(z.sigmoid()),
    "percent": lambda n, z: 100 * z.softmax(1),
    "learned scale": lambda n, z: n.scale * z.sigmoid(),
    "learned mixture": lambda n, z: n.head.weight.softmax(1).mm(z.sigmoid().T).T,
    "attention pooling": lambda n, z: z.softmax(1) @ (z.T @ z).sigmoid(),
    "clamp": lambda n, z: z.sigmoid().clamp(1e-4, 0.9),
    "clamped scores": lambda n, z: z.clamp(0, 1),
    "subset": lambda n, z: z.softmax(1)[:, [0, 2]],
    "merged classes": lambda n, z: z.sigmoid() @ torch.ones(4, 2),
    "maximum": lambda n, z: torch.maximum(z.softmax(1), z.flip(1).softmax(1)),
    "geometric mean": lambda n, z: (z.softmax(1) * z.sigmoid()).sqrt(),
    "noisy or": lambda n, z: 1 - (1 - z.sigmoid()) * (1 - z.softmax(1)),
    "explicit sigmoid": lambda n, z: 1 / (1 + torch.exp(-z)),
    "exp of log_softmax": lambda n, z: z.log_softmax(1).exp()[:, :3],
    "normalized": lambda n, z: z.abs() / z.abs().sum(1, keepdim=True),
    "shifted tanh": lambda n, z: (z.tanh() + 1) / 2,
    "scaled and shifted tanh": lambda n, z: 0.5 - 0.5 * z.tanh(),
    "probit": lambda n, z: torch.special.ndtr(z),
    "hardtanh": lambda n, z: F.hardtanh(z, 0, 1),
    "in place": lambda n, z: z.sigmoid_(),
    "by column": fill_by_column,
    "detached": lambda n, z: z.detach().bfloat16().sigmoid().float(),
}
LOGITS = {
    "small": lambda n, z: z / 10 + 0.5,
    "rectified": lambda n, z: z.relu(),
    "log_softmax": lambda n, z: z.log_softmax(1),
    "log of average": lambda n, z: ((z.softmax(1) + z.sigmoid()) / 2).log(),
    "logit": lambda n, z: torch.logit((z + 5).sigmoid()),
    "explicit logit": lambda n, z: (p := (z + 5).sigmoid()).log() - (1 - p).log(),
    "gate": lambda n, z: z.abs() * z.sigmoid(),
    "attention": lambda n, z: z.softmax(1) @ (z.T @ z).abs(),
    "hidden sigmoid": lambda n, z: n.head(z.sigmoid()) + 5,
    "soft cap": lambda n, z: 20 * (z + 5).sigmoid() - 10,
    "positive tanh": lambda n, z: 30 * (z / 30 + 1).tanh(),
    "explicit gelu": lambda n, z: z.abs() * (1 + z.erf()) / 2,
    "hard routing": lambda n, z: torch.stack([z, -z, 2 * z, z + 1])[n.unused(z).argmax()],
    "top-k selection": lambda n, z: z.gather(1, n.unused(z).topk(3).indices),
    "threshold gate": lambda n, z: z * (n.unused(z) > 0),
    "learned temperature": lambda n, z: n.scale.exp() * z.abs(),
    "lstm": lambda n, z: n.lstm(z)[0] + 2,
    "detached maximum": lambda n, z: z - z.max().detach(),
    "unused draw": lambda n, z: z * 2 if torch.rand([]) < 0.5 and n.training else z,
    "unused branch": lambda n, z: (n.unused(z).sigmoid(), z)[1],
    "history": lambda n, z: n.history.append(z) or z,
    "checkpoint": lambda n, z: checkpoint(n.unused, z, use_reentrant=True),
    "kernel noise": lambda n, z: z * (1 + 1e-6 * random.random()),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROBABILITIES)
def test_validate_raises_on_probabilities(kind):
    with pytest.raises(ModelError, match="probabilities"):
        validate_module(create_network(PROBABILITIES[kind]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOGITS)
def test_validate_accepts_logits(kind):
    validate_module(create_network(LOGITS[kind]))


@pytest.mark.slow
@settings(max_examples=8, derandomize=True, deadline=None)
@given(
    st.sampled_from([torch.sigmoid, nn.Softmax(1)]),
    st.lists(
        st.sampled_from(
            [
                lambda p: p * 7,
                lambda p: p + p.flip(1),
                lambda p: p.clamp(min=0.1),
                lambda p: torch.stack([p, p / 2]).mean(0),
                lambda p: torch.cat([p, p], 1)[:, 1:5],
            ]
        ),
        max_size=4,
    ),
)
def test_validate_distinguishes_pooled_probabilities_from_logits(activation, steps):
    def pool(values):
        for step in steps:
            values = step(values)
        return values

    validate_module(create_network(lambda n, z: pool(z)))
    with pytest.raises(ModelError, match="probabilities"):
        validate_module(create_network(lambda n, z: pool(activation(z))))


@pytest.mark.parametrize(
    "function",
    [
        lambda n, z: F.dropout(z, 0.5),
        lambda n, z: F.dropout(z, 0.02),
        lambda n, z: z + 0.01 * np.random.rand(),  # noqa: NPY002
        lambda n, z: z + np.random.default_rng().random(),
        lambda n, z: z.flip(1) if random.random() < 0.3 else z,
    ],
)
def test_validate_raises_on_random_network(function):
    with pytest.raises(ModelError, match="random in eval mode"):
        validate_module(create_network(function))


def add_previous_logits(network, logits):
    network.history.append(logits.detach())
    return (logits + network.history[-2:][0]) / 2


def create_external_state_function():
    counter = itertools.count()
    return lambda n, z: z + next(counter)


@pytest.mark.parametrize(
    "function",
    [
        add_previous_logits,
        lambda n, z: z - n.mean.lerp_(z[0].detach(), 1e-4),
        lambda n, z: z + np.add(n.counter, 1, out=n.counter).item(),
        create_external_state_function(),
    ],
)
def test_validate_raises_on_stateful_network(function):
    module = create_network(function)
    with pytest.raises(ModelError, match="keeps state"):
        validate_module(module)
    assert (module.history, module.mean.any(), module.counter[0]) == ([], False, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "parameter"),
    [
        (lambda n, x: n.head(torch.no_grad()(n.body)(x)), "body.weight"),
        (lambda n, x: n.head(n.body(x).detach()), "body.weight"),
        (lambda n, x: n.head(n.body(x).data), "body.weight"),
        (lambda n, x: n.head(torch.from_numpy(n.body(x).detach().numpy())), "body.weight"),
        (lambda n, x: n.body(x) * n.scale.item(), "scale"),
        (lambda n, x: n.body(x).detach().topk(3).values, "body.weight"),
        (lambda n, x: n.head(x[:, n.body(x)[0].argsort()]).detach(), "head.weight"),
        (lambda n, x: torch.inference_mode()(n.body)(x), "body.weight"),
    ],
)
def test_validate_names_parameter_without_gradient(function, parameter):
    with pytest.raises(ModelError, match=f"'{parameter}'.*no gradient"):
        validate_module(Network(function))


def test_validate_raises_on_unregistered_layer():
    module = Network(lambda n, x: n.history[0](n.body(x)))
    module.history.append(nn.Linear(4, 2).requires_grad_(False))
    with pytest.raises(ModelError, match="ModuleList"):
        validate_module(module)


def test_validate_accepts_frozen_network_with_integer_inputs():
    module = nn.Sequential(nn.Embedding(5, 3), nn.Flatten()).requires_grad_(False)
    validate_module(module, torch.tensor([[4, 0]]))


def test_validate_raises_on_copy_with_other_logits():
    module = Network()
    module_copy = copy_for_inference(module)
    module_copy.head.bias.data += 0.01
    with pytest.raises(ModelError, match=r"copy gives logits that differ by 0\.01"):
        ModuleTrace(module, module_copy, INPUTS, "Network").validate()


@pytest.mark.parametrize("problem", ["uses the original's", "writes to the original"])
def test_validate_raises_on_copy_that_reaches_original(problem):
    class SelfReferring(Network):
        def forward(self, inputs):
            if "writes" in problem:
                module.history.append(inputs)
                return self.body(inputs)
            return module.body(inputs)

    module = SelfReferring()
    with pytest.raises(ModelError, match=problem):
        validate_module(module)
    assert module.history == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_validate_restores_original_and_generators(dtype):
    class Merging(Network):
        def train(self, mode=True):  # As LoRA layers do.
            if self.training and not mode:
                self.body.weight.data += 1
                self.head.requires_grad_(False)
            super().train(mode)

        def forward(self, inputs):
            self.last = self.body(inputs)
            self.history.append(self.mean.add_(1))
            self.counter += random.random() + np.random.rand() + torch.rand(1).item()  # noqa: NPY002
            return self.head(self.last)

    module = Merging().to(dtype)
    module.unused.eval()
    module(INPUTS.to(dtype)).sum().backward()

    def capture_state():
        tensors = [*module.parameters(), *module.buffers(), module.last]
        return (
            [(id(t), t.data_ptr(), t.dtype, t.tolist(), t.requires_grad) for t in tensors],
            [p.grad is None or (p.grad.dtype, p.grad.tolist()) for p in module.parameters()],
            [(layer.training, list(vars(layer))) for layer in module.modules()],
            (len(module.history), module.counter[0]),
            (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()),  # noqa: NPY002
        )

    expected = capture_state()
    validate_module(module)
    assert capture_state() == expected


def test_validate_accepts_network_built_in_inference_mode():
    with torch.inference_mode():
        module = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)).double()
    validate_module(module)
    assert module[0].weight.is_inference()


def test_validate_takes_four_forward_passes():
    calls = []
    module = nn.Linear(6, 2)
    module.register_forward_hook(lambda *_: calls.append(1))
    validate_module(module)
    assert len(calls) == 4


def test_create_fixed_input_is_frozen():
    """Stored runs hold the outputs for these values."""
    # RandomState(0) starts 0.5488135, 0.71518937, 0.60276338, 0.54488318. The ramp is -1, 1.
    logits = 2 * np.array([0.5488135 + 0.60276338, 0.71518937 + 0.54488318]) - 2 + [-1, 1]
    np.testing.assert_allclose(create_fixed_input([2]).logit(), logits, rtol=1e-5)
