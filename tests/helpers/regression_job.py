"""A small training job, which a launcher can also start as a script."""

import sys

import torch
from safetensors.torch import save_file
from torch import nn

from vidinterp.models.torch_utils import use_seed
from vidinterp.training.loop import fit_model
from vidinterp.utils.resources import get_worker_info

SLOPES = torch.tensor([2.0, -1.0, 0.5])


def create_network(noisy=False):
    with use_seed(0):
        extras = [nn.BatchNorm1d(3), nn.Dropout(0.2)] if noisy else []
        return nn.Sequential(*extras, nn.Linear(3, 1))


def sample_batch(rng, step):
    x = torch.from_numpy(rng.normal(size=(16, 3))).float()
    return x, x @ SLOPES


def compute_loss(module, batch):
    return (module(batch[0])[:, 0] - batch[1]).square().mean()


def train_network(module, compute_loss=compute_loss, steps=20, **options):
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.2, weight_decay=0)
    fit_model(module, sample_batch, compute_loss, steps=steps, optimizer=optimizer, **options)
    return module.state_dict()


if __name__ == "__main__":
    output_directory, rank = sys.argv[1], get_worker_info().rank
    for name, noisy in [("plain", False), ("noisy", True)]:
        state = train_network(create_network(noisy), steps=2)
        save_file(state, f"{output_directory}/{name}{rank}.safetensors")
