"""SAM 2's two expensive parts, computed from the weights of transformers' modules.

The results equal those of the modules, with fewer operations.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_LENGTH = 512  # in tokens


def encode_images(model: Any, pixels: Tensor, position: Tensor) -> list[Tensor]:
    """Return the features [B, C, h, w] of `pixels` [B, 3, H, W], at the strides 4, 8 and 16."""
    backbone, neck = model.vision_encoder.backbone, model.vision_encoder.neck
    tokens = backbone.patch_embed(pixels.contiguous(memory_format=torch.channels_last)) + position
    stages = []
    for index, block in enumerate(backbone.blocks):
        tokens = _run_hiera_block(block, tokens)
        if index in backbone.stage_ends:
            stages.append(tokens)
    # The neck's 1×1 convolutions and the decoder's compose, which avoids 256 channels at stride 4.
    levels = []
    for tokens, lateral, projection in (
        (stages[0], neck.convs[3], model.mask_decoder.conv_s0),
        (stages[1], neck.convs[2], model.mask_decoder.conv_s1),
    ):
        weight = projection.weight.flatten(1)
        bias = weight @ lateral.bias + projection.bias
        levels.append(F.linear(tokens, weight @ lateral.weight.flatten(1), bias).movedim(-1, 1))
    top_down = F.interpolate(neck.convs[0](stages[3].movedim(-1, 1)), scale_factor=2.0)
    return [*levels, neck.convs[1](stages[2].movedim(-1, 1)) + top_down]


def attend_to_memory(
    attention: Any,
    tokens: Tensor,
    rotation: Tensor,
    memory: Tensor,
    position: Tensor,
    memory_rotation: Tensor,
) -> Tensor:
    """Condition a frame's `tokens` [B, n, C] on `memory` [B, m, 64] and its `position` [m, 64].

    `rotation` [n, C / 2, 2] and `memory_rotation` are rotary encodings. The latter omits the last
    tokens of `memory`, which are object pointers.
    """
    located_memory, length = memory + position, len(memory_rotation)

    def rotate_tokens(values: Tensor, encoding: Tensor = rotation) -> Tensor:
        pairs = torch.view_as_complex(values.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.view_as_complex(encoding)).flatten(-2)

    for layer in attention.layers:
        own, cross, normalized = layer.self_attn, layer.cross_attn_image, layer.layer_norm1(tokens)
        query, key = rotate_tokens(own.q_proj(normalized)), rotate_tokens(own.k_proj(normalized))
        tokens = tokens + own.o_proj(_attend(query, key, own.v_proj(normalized)))
        query = rotate_tokens(cross.q_proj(layer.layer_norm2(tokens)))
        key = cross.k_proj(located_memory)
        key = torch.cat([rotate_tokens(key[:, :length], memory_rotation), key[:, length:]], 1)
        # Attention weights sum to 1, so the values can be projected from 64 channels afterward.
        tokens = tokens + cross.o_proj(cross.v_proj(_attend(query, key, memory)))
        tokens = tokens + layer.linear2(layer.activation(layer.linear1(layer.layer_norm3(tokens))))
    return attention.layer_norm(tokens)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute single-head attention. The CPU's fused kernel needs equally wide keys and values."""
    if query.is_cuda:
        return F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None])[:, 0]
    chunks = (query * query.shape[-1] ** -0.5).split(256, 1)  # The weights then fit in the cache.
    return torch.cat([(chunk @ key.mT).softmax(-1) @ value for chunk in chunks], 1)


def _run_hiera_block(block: Any, tokens: Tensor) -> Tensor:
    """Run one block on `tokens` [B, h, w, C], without projecting the padding of its windows."""
    attention, normalized = block.attn, block.layer_norm1(tokens)
    window = query_window = block.window_size or tokens.shape[1]
    query, key, value = attention.qkv(normalized).chunk(3, -1)
    if block.dim != block.dim_out:
        tokens = block.proj(normalized)
    if stride := block.query_stride:
        tokens, query = (
            F.max_pool2d(grid.movedim(-1, 1), stride).movedim(1, -1) for grid in (tokens, query)
        )
        query_window //= stride[0]
    head_count, biases = attention.num_attention_heads, attention.qkv.bias.chunk(3)
    windows = [
        _partition_windows(grid, side, bias).unflatten(-1, (head_count, -1)).transpose(1, 2)
        for grid, side, bias in zip(
            (query, key, value), (query_window, window, window), biases, strict=True
        )
    ]
    attended = F.scaled_dot_product_attention(*windows).transpose(1, 2)
    side = tokens.shape[1]
    count = -(-side // query_window)
    attended = attended.reshape(len(tokens), count, count, query_window, query_window, -1)
    attended = attended.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, :side, :side]
    tokens = tokens + attention.proj(attended.contiguous())
    # On a CPU, a chunk's hidden layer fits in the cache.
    chunks = [tokens] if tokens.is_cuda else tokens.split(max(_CHUNK_LENGTH // side, 1), 1)
    return torch.cat([chunk + block.mlp(block.layer_norm2(chunk)) for chunk in chunks], 1)


def _partition_windows(grid: Tensor, window: int, padding: Tensor) -> Tensor:
    """Split a square `grid` [B, h, h, C] into [windows, window², C], filled with `padding` [C]."""
    batch_size, side, _, channel_count = grid.shape
    count = -(-side // window)
    if side % window:
        padded = padding.repeat(batch_size, count * window, count * window, 1)
        padded[:, :side, :side] = grid
        grid = padded
    windows = grid.reshape(batch_size, count, window, count, window, -1).transpose(2, 3)
    return windows.reshape(-1, window**2, channel_count)
