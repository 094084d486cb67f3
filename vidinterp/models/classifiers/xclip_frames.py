"""X-CLIP's forward pass on many clips drawn from one set of frames, without repeated work.

Frames exchange a message token in every layer of the vision encoder, so a frame's encoding depends
on its clip. Two things can still be shared exactly:

- The first layer's messages come from the class embedding, which is the same for every frame. So
  the patch embedding and that layer are computed once a frame.
- The encoder has no temporal positions, so the copies of a frame within a clip are equal in every
  layer. One is computed, and repeated only for the attention between messages.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vidinterp.models.classifiers.xclip import XClip

_TOKENS_PER_CHUNK = 800


def bind_xclip_frames(module: XClip, frames: Tensor) -> Callable[[np.ndarray], Tensor]:
    """Return a function from indices [B, T] into `frames` [N, 3, H, W] to logits [B, classes]."""
    vision = module.vision_model
    first_layer, *other_layers = vision.encoder.layers
    frame_rows = torch.arange(len(frames), device=frames.device)
    embeddings = vision.pre_layernorm(vision.embeddings(frames))
    shared_states = _run_layer(first_layer, embeddings, frame_rows[:, None], frame_rows)

    def compute_logits(indices: np.ndarray) -> Tensor:
        # A row for each distinct (clip, frame).
        keys = indices + len(frames) * np.arange(len(indices))[:, None]
        keys, first_positions, rows = np.unique(keys, return_index=True, return_inverse=True)
        frame_indices, positions, clip_rows = (
            torch.from_numpy(array).to(frames.device, non_blocking=True)
            for array in (keys % len(frames), first_positions, rows.reshape(indices.shape))
        )
        states = shared_states[frame_indices]
        for layer in other_layers:
            states = _run_layer(layer, states, clip_rows, positions)
        pooled = module.visual_projection(vision.post_layernorm(states[:, 0]))
        patches = module.project_patches(states)
        class_count = len(module.class_embeddings)
        return _map_chunks(module.classify, class_count, pooled[clip_rows], patches[clip_rows])

    return compute_logits


def _run_layer(layer: Any, states: Tensor, clip_rows: Tensor, positions: Tensor) -> Tensor:
    """Apply an XCLIPVisionEncoderLayer to `states` [rows, tokens, width].

    `clip_rows` [B, T] holds the row at each position of each clip, and `positions` [rows] one flat
    index into `clip_rows` for each row.
    """
    messages = layer.message_fc(states[:, 0])[clip_rows]
    messages = messages + layer.message_attn(layer.message_ln(messages))[0]
    messages = messages.flatten(0, 1)[positions, None]
    return _map_chunks(partial(_update_frames, layer), states.shape[1], states, messages)


def _update_frames(layer: Any, states: Tensor, messages: Tensor) -> Tensor:
    tokens = layer.layer_norm1(torch.cat([states, messages], 1))
    states = states + layer.self_attn(tokens)[0][:, :-1]
    hidden = layer.mlp.fc1(layer.layer_norm2(states))
    if layer.mlp.config.hidden_act == "quick_gelu":  # x·sigmoid(1.702x), without its temporaries
        hidden = F.silu(hidden.mul_(1.702), inplace=True).mul_(1 / 1.702)
    else:
        hidden = layer.mlp.activation_fn(hidden)
    return layer.mlp.fc2(hidden).add_(states)


def _map_chunks(function: Callable[..., Tensor], tokens_per_row: int, *tensors: Tensor) -> Tensor:
    """Apply a row-wise `function`, in chunks on a CPU, where large temporaries page-fault."""
    if not tensors[0].is_cpu:
        return function(*tensors)
    chunk_count = math.ceil(len(tensors[0]) * tokens_per_row / _TOKENS_PER_CHUNK)
    chunks = zip(*(tensor.chunk(chunk_count) for tensor in tensors), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])
