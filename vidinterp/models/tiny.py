"""The demo's classifier: small enough to train on the synthetic dataset in seconds, on a CPU.

Load a trained one with `load_model("vidinterp.models.tiny:synthetic", weights=FILE)`.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from vidinterp.datasets.synthetic import CLASSES
from vidinterp.models.classifiers.base import Classifier
from vidinterp.models.classifiers.preprocessing import Preprocess
from vidinterp.models.torch_utils import use_seed

TINY_MODEL_NAME = "vidinterp.models.tiny:synthetic"


class TinyNet(nn.Module):
    """Three 3D convolutions over the frames and their differences from the first frame."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise((6, 16, 32, 48)):
            layers += [nn.Conv3d(in_channels, out_channels, 3, stride=2, padding=1, bias=False)]
            layers += [nn.BatchNorm3d(out_channels), nn.ReLU()]
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(out_channels, class_count)

    def forward(self, clips: Tensor) -> Tensor:
        features = self.features(torch.cat([clips, clips - clips[:, :, :1]], dim=1))
        return self.head(features.mean(dim=(2, 3, 4)))


def synthetic(seed: int = 0) -> Classifier:
    """Return the untrained classifier for the synthetic dataset. Saved models store this name."""
    with use_seed(seed):
        network = TinyNet(len(CLASSES)).eval()
    preprocess = Preprocess(side=32, crop=32, mean=(0.5,) * 3, std=(0.25,) * 3)
    return Classifier(network, list(CLASSES), 8, preprocess, "TinyNet", needs_weights=True)
