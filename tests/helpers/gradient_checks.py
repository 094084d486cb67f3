"""Plain float64 autograd, as the independent value for every gradient engine."""

import copy
from contextlib import closing
from itertools import cycle

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from vidinterp.finterp.gradients.engine import GradientEngine, Request
from vidinterp.models.precision import disable_tf32
from vidinterp.models.torch_utils import copy_for_inference


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def compute_expected_norms(module, inputs, labels, dtype=torch.float64):
    """Return each sample's logits, G for its label and G for its predicted class."""
    if dtype == torch.float64:
        module = copy.deepcopy(module).double()
    parameters, rows = [p.requires_grad_() for p in module.eval().parameters()], []
    for sample, label in zip(inputs, labels, strict=True):
        sample = sample.to(dtype) if sample.is_floating_point() else sample
        row = []
        for use_label in (True, False):
            module.zero_grad()
            logits = module(sample[None].clone())[0]
            F.cross_entropy(
                logits, torch.tensor(label) if use_label else logits.argmax()
            ).backward()
            row.append(
                sum(p.grad.to_dense().norm().item() for p in parameters if p.grad is not None)
            )
        rows.append((logits.detach().numpy(), *row))
    return [np.array(column) for column in zip(*rows, strict=True)]


def assert_norms_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual.logits, expected[0], atol=tolerance, rtol=tolerance)
    np.testing.assert_allclose(actual.grad_norm, expected[1], rtol=tolerance)
    np.testing.assert_allclose(actual.grad_norm_predicted, expected[2], rtol=tolerance)


def run_engine(module, inputs, precision="float32", device="cpu", prepare=None, sample_count=1):
    """Return the engine's results for label 1, and the executor that it ended with."""
    with disable_tf32():
        module, inputs = copy_for_inference(module, torch.device(device)), inputs.to(device)
        with closing(
            GradientEngine(module, "net", cycle(inputs), precision, sample_count)
        ) as engine:
            if prepare:
                prepare(engine)
            engine.submit(request := Request(inputs, [1] * len(inputs)))
            engine.flush()
            return request.get_norms(), engine.executor


def randomize_batch_norms(module):
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
    return module.eval()
