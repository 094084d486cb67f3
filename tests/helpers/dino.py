"""A tiny DINOv2 with random weights."""

__lazy_modules__ = ["transformers"]

import torch
from transformers import Dinov2Config, Dinov2Model


def save_dino(directory, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    network = Dinov2Model(Dinov2Config(**sizes, initializer_range=0.1)).eval()
    network.save_pretrained(directory)
    return network
