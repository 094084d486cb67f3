"""A SAM 2 checkpoint with random weights, which takes milliseconds a frame."""

from pathlib import Path

import torch
from transformers import (
    Sam2ImageProcessor,
    Sam2VideoConfig,
    Sam2VideoMaskDecoderConfig,
    Sam2VideoModel,
    Sam2VideoProcessor,
    Sam2VideoVideoProcessor,
)

from vidinterp.models.downloads import suppress_transformers_logging
from vidinterp.models.sam2.network import load_video_model
from vidinterp.models.torch_utils import use_seed

TINY_SIZE = 64
_WIDTH = 128  # A pointer is then two of the memory's 64-channel tokens.


@suppress_transformers_logging()
@torch.no_grad()
def write_tiny_checkpoint(directory, object_logit=5.0, seed=0):
    """Save a checkpoint whose objects are always visible, or hidden if `object_logit` < 0."""
    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 1, 3, 1],
        "num_attention_heads_per_stage": [1, 2, 2, 4],
        "window_size_per_stage": [8, 4, 6, 3],  # The last two need padding.
        "global_attention_blocks": [4],
    }
    config = Sam2VideoConfig(
        vision_config={
            "backbone_config": backbone,
            "backbone_channel_list": [64, 32, 16, 8],
            "backbone_feature_sizes": [[TINY_SIZE // stride] * 2 for stride in (4, 8, 16)],
            "fpn_hidden_size": _WIDTH,
        },
        prompt_encoder_config={"hidden_size": _WIDTH, "image_size": TINY_SIZE},
        mask_decoder_config=Sam2VideoMaskDecoderConfig(
            hidden_size=_WIDTH, mlp_dim=32, iou_head_hidden_dim=32
        ),
        image_size=TINY_SIZE,
        memory_attention_hidden_size=_WIDTH,
        memory_attention_num_layers=2,
        memory_attention_feed_forward_hidden_size=32,
        memory_attention_rope_feat_sizes=[TINY_SIZE // 16] * 2,
        memory_encoder_hidden_size=_WIDTH,
        mask_downsampler_embed_dim=_WIDTH,
        memory_fuser_embed_dim=_WIDTH,
        memory_fuser_intermediate_dim=32,
        memory_fuser_num_layers=1,
    )
    with use_seed(seed):
        model = Sam2VideoModel(config)
        # The default initialization has zeros and small weights, which would hide wrong wiring.
        for name, parameter in model.named_parameters():
            if "layer_norm" not in name:
                is_matrix = name.endswith("weight") and "token" not in name.split(".")[-2]
                parameter.normal_(std=parameter[0].numel() ** -0.5 if is_matrix else 0.3)
    score_layer = model.mask_decoder.pred_obj_score_head.proj_out
    score_layer.weight *= 0.1
    score_layer.bias.fill_(object_logit)
    model.save_pretrained(directory)
    return Path(directory)


def run_transformers_loop(checkpoint, frames, prompt, memory_count=None, device="cpu"):
    """Yield the logits of transformers' own loop over uint8 `frames`, from a label on the first.

    `prompt` is a box [4] in pixels or a boolean mask. `memory_count` replaces the default of 7.
    """
    model, size = load_video_model(checkpoint).to(device), checkpoint.size
    model.num_maskmem = memory_count or model.num_maskmem
    shape = {"height": size, "width": size}
    processor = Sam2VideoProcessor(
        Sam2ImageProcessor(size=shape), Sam2VideoVideoProcessor(size=shape)
    )
    session = processor.init_video_session(video=frames, inference_device=device)
    inputs = {"input_masks": prompt} if prompt.ndim == 2 else {"input_boxes": [[prompt.tolist()]]}
    processor.add_inputs_to_inference_session(session, frame_idx=0, obj_ids=1, **inputs)
    for output in model.propagate_in_video_iterator(session, start_frame_idx=0):
        yield output.pred_masks[0, 0].cpu().numpy()
