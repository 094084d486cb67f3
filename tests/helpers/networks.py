"""Untrained networks that respond to their input as trained ones do."""

import torch
from torch import nn

from vidinterp.models.classifiers import kinetics
from vidinterp.models.classifiers.base import Classifier


def build_random_network(name, classes=400):
    """Return `NETWORKS[name]` with seeded random weights, in eval mode.

    The convolutional networks accept clips of any size from 32×32 and 4 frames up.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = kinetics.adapt_network(name, kinetics.NETWORKS[name].build(classes))
        norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm3d)]
        for norm in norms:
            # Each residual branch starts with a zero scale, which makes its gradients zero.
            low, high = (0.8, 1.2) if norm.weight.any() else (0.1, 0.3)
            nn.init.uniform_(norm.weight, low, high)
            nn.init.normal_(norm.bias, std=0.1)
            norm.momentum = None
            norm.train()
        if norms:
            body, frame_count = (network.features, 8) if name == "s3d" else (network, 4)
            with torch.no_grad():  # Sets the running statistics.
                body(create_random_clips(6, frame_count, 64))
    return network.eval()


def build_random_classifier(name, classes=400):
    """Return `build_random_network(name)` with its published clip length and preprocessing."""
    spec = kinetics.NETWORKS[name]
    names = kinetics.KINETICS_CLASSES[:classes]
    return Classifier(
        build_random_network(name, classes), names, spec.frames, spec.preprocess, name
    )


def create_random_clips(batch, frames, size, seed=0):
    """Return clips [batch, 3, frames, size, size] of low-frequency plus white noise."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(batch, 3, 2, 4, 4, generator=generator)
    coarse = nn.functional.interpolate(coarse, (frames, size, size), mode="trilinear")
    return coarse + 0.5 * torch.randn(coarse.shape, generator=generator)
