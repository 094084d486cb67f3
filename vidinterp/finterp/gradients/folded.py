"""One sample at a time through a traced network, with BatchNorm folded into its convolutions."""

from functools import partial

import torch
from torch import Tensor, nn

from vidinterp.finterp.gradients.batched_network import BatchedNetwork, sum_gradient_norms
from vidinterp.finterp.gradients.reference import GradientEvaluator
from vidinterp.finterp.gradients.replicas import ReplicaExecutor, estimate_replica_count
from vidinterp.finterp.gradients.tracing import CONVOLUTIONS, get_operator


def fold_network(module: nn.Module, sample: Tensor, dtype: torch.dtype) -> BatchedNetwork:
    """Return `module` for a CPU. It has no state, so replicas can share it.

    Raises:
        RuntimeError: If `module` cannot be traced, or a convolution would need torch's backward
            pass, whose faults only `mixed_precision` avoids.
    """
    network = BatchedNetwork(module, sample, dtype, "cpu")
    if any(get_operator(node) in CONVOLUTIONS for node in network.traced.graph.nodes):
        raise RuntimeError("a convolution has no kernel")
    return network


def create_folded_replicas(
    module: nn.Module, sample: Tensor, dtype: torch.dtype
) -> ReplicaExecutor:
    """Return replicas of `fold_network`'s result."""
    network = fold_network(module, sample, dtype)
    count = min(torch.get_num_threads(), estimate_replica_count(network.run_forward, sample))
    return ReplicaExecutor(partial(FoldedEvaluator, network), sample, count)


class FoldedEvaluator(GradientEvaluator):
    """Unlike a batch, it keeps the activations for a second backward pass."""

    def __init__(self, network: BatchedNetwork) -> None:
        super().__init__(nn.Module(), torch.device("cpu"))
        self._network = network

    def run_forward(self, sample: Tensor) -> Tensor:
        self.logits, self.parameters = self._network.run_forward(sample[None])
        return self.logits[0].detach()

    def run_backward(self, direction: Tensor) -> Tensor:
        return sum_gradient_norms(self.logits, self.parameters, direction[None], retain_graph=True)
