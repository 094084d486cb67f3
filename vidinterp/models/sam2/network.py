"""One tracking step of SAM 2 for a batch of objects, with its memory as an explicit value."""

__lazy_modules__ = ["transformers", "vidinterp.models.classifiers.huggingface"]

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Sam2VideoConfig, Sam2VideoModel

from vidinterp.errors import ModelError
from vidinterp.models.classifiers.huggingface import disable_remote_kernels
from vidinterp.models.downloads import suppress_transformers_logging
from vidinterp.models.sam2 import layers
from vidinterp.models.sam2.checkpoint import Checkpoint
from vidinterp.models.sam2.memory import WHOLE_FRAME, Memory, Window
from vidinterp.models.torch_utils import use_seed

HIDDEN_LOGIT = -1024.0  # of every pixel, where the object is not visible
_POSITION_BASE = 10_000  # of the rotary and sinusoidal encodings, in every SAM 2 checkpoint

type Features = list[Tensor]  # [B, C, h, w], at the strides 4, 8 and 16


class Prediction(NamedTuple):
    """One frame's mask, whose logits are the dot products of `kernel` and `embedding`."""

    embedding: Tensor  # [B, C, h, w], at stride 4
    kernel: Tensor  # [B, C]
    iou: Tensor  # [B], the model's estimate of the mask's IoU
    object_logit: Tensor  # [B], positive where the object is visible
    pointer: Tensor  # [B, 256]

    def compute_logits(self) -> Tensor:
        """Return the mask's logits [B, h, w]."""
        logits = torch.einsum("bc,bchw->bhw", self.kernel, self.embedding)
        return logits.where(self.object_logit[:, None, None] > 0, HIDDEN_LOGIT)


@suppress_transformers_logging()
def load_video_model(checkpoint: Checkpoint) -> Any:
    """Load transformers' model in float32, configured for frames of `checkpoint.size`."""
    directory, size = checkpoint
    try:
        config: Any = disable_remote_kernels(Sam2VideoConfig.from_pretrained(directory))
        config.image_size = config.prompt_encoder_config.image_size = size
        config.vision_config.backbone_feature_sizes = [[size // n] * 2 for n in (4, 8, 16)]
        config.memory_attention_rope_feat_sizes = [size // 16] * 2
        options: Any = {"use_safetensors": True, "output_loading_info": True}
        with use_seed(0):  # Loading must not advance the caller's random generator.
            model, report = Sam2VideoModel.from_pretrained(
                directory, config=config, dtype=torch.float32, **options
            )
    except Exception as error:  # The libraries raise many types for a damaged file.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"Cannot load {directory}: {cause}\nDownload it again.") from error
    if missing := report["missing_keys"]:
        raise ModelError(
            f"{directory} lacks the weights {min(missing)}. checkpoint must be a whole "
            "Sam2VideoModel: an image-only Sam2Model has no memory."
        )
    return model.eval()


class Sam2Network(nn.Module):
    """The steps of `Sam2VideoModel`, without its session. Gradients flow through all of them."""

    patch_position: Tensor
    frame_position: Tensor
    memory_position: Tensor
    decoder_position: Tensor
    rotation: Tensor

    @torch.no_grad()
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.size, side = checkpoint.size, checkpoint.size // 16
        self.model: Any = (model := load_video_model(checkpoint))

        def encode_positions(module: Any) -> Tensor:
            grid = module.position_encoding((1, 1, side, side), "cpu", torch.float32)
            return grid[0].movedim(0, -1)

        frequencies = _POSITION_BASE ** -(torch.arange(0, model.hidden_dim, 4) / model.hidden_dim)
        points = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)  # (x, y)
        angles = (points[..., None] * frequencies).view(side, side, -1)
        constants = {
            "patch_position": model.vision_encoder.backbone._get_pos_embed((4 * side, 4 * side)),
            "frame_position": encode_positions(model.vision_encoder.neck),
            "memory_position": encode_positions(model.memory_encoder),
            "decoder_position": model.get_image_wide_positional_embeddings(),
            "rotation": torch.stack([angles.cos(), angles.sin()], -1),
        }
        for name, value in constants.items():
            self.register_buffer(name, value.clone(memory_format=torch.contiguous_format), False)
        self.eval()

    def encode_images(self, pixels: Tensor) -> Features:
        """Encode the normalized `pixels` [B, 3, size, size]."""
        return layers.encode_images(self.model, pixels, self.patch_position)

    def predict_from_box(self, features: Features, box: Tensor) -> Prediction:
        """Segment one `box` [1, 4], in pixels of the scaled frame. Its object is visible."""
        model, decoder = self.model, self.model.mask_decoder
        prompt = model.prompt_encoder(None, None, box[:, None], None)
        coarse = features[2] + model.no_memory_embedding.view(1, -1, 1, 1)
        first, *others = self._decode_candidates([*features[:2], coarse], *prompt)
        first = first._replace(object_logit=first.object_logit.clamp(min=1))
        # SAM 2 replaces a mask whose area depends much on the threshold.
        logits, delta = first.compute_logits(), decoder.dynamic_multimask_stability_delta
        minimum_area = decoder.dynamic_multimask_stability_thresh * (logits > -delta).sum()
        if (logits > delta).sum() >= minimum_area:
            return first
        best = max(others, key=lambda candidate: candidate.iou.item())
        return first._replace(kernel=best.kernel, iou=best.iou)

    def predict_from_mask(self, features: Features, masks: Tensor) -> Prediction:
        """Return the prediction that gives the pointer of the float `masks` [B, 1, size, size]."""
        return self._decode_best(features, self.model.mask_downsample(masks))

    def predict_from_memory(
        self, features: Features, memory: Memory[Tensor], window: Window = WHOLE_FRAME
    ) -> Prediction:
        """Find the objects of `memory` on the next frame, whose `features` cover only `window`."""
        model, coarse = self.model, features[2]
        temporal = model.memory_temporal_positional_encoding[:, 0]
        # The labeled frame has the last temporal encoding, and the previous frame the first.
        positions = [
            _select_tokens(self.memory_position, each) + temporal[index - 1]
            for index, each in enumerate(memory.windows)
        ]
        pointers = torch.stack(memory.pointers, 1).view(len(coarse), -1, model.mem_dim)
        tokens = layers.attend_to_memory(
            model.memory_attention,
            coarse.flatten(2).mT + 0.1 * _select_tokens(self.frame_position, window),
            _select_tokens(self.rotation, window),
            torch.cat([*memory.frames, pointers], 1),
            torch.cat([*positions, self._encode_pointer_ages(memory)]),
            torch.cat([_select_tokens(self.rotation, each) for each in memory.windows]),
        )
        conditioned = [*features[:2], tokens.mT.unflatten(2, coarse.shape[2:])]
        return self._decode_best(conditioned, None, window)

    def encode_memory(self, features: Features, masks: Tensor, is_visible: Tensor) -> Tensor:
        """Encode probabilities `masks` [B, 1, H, W] and `is_visible` [B] as tokens [B, n, 64]."""
        model, config = self.model, self.model.config
        masks = masks * config.sigmoid_scale_for_mem_enc + config.sigmoid_bias_for_mem_enc
        tokens = model.memory_encoder(features[2], masks)[0].flatten(2).mT
        if (occlusion := model.occlusion_spatial_embedding_parameter) is not None:
            tokens = tokens + ~is_visible[:, None, None] * occlusion
        return tokens

    def _encode_pointer_ages(self, memory: Memory[Tensor]) -> Tensor:
        """Return the position [tokens, 64] of the pointers, each of which is several tokens."""
        model = self.model
        ages = self.rotation.new_tensor([memory.label_age, *range(1, len(memory.pointers))])
        position = ages.new_zeros(len(ages), model.mem_dim)
        if model.config.enable_temporal_pos_encoding_for_object_pointers:
            half = model.hidden_dim // 2
            periods = _POSITION_BASE ** (torch.arange(half, device=ages.device) // 2 * 2 / half)
            angles = ages[:, None] / (model.config.max_object_pointers_in_encoder - 1) / periods
            encoding = torch.cat([angles.sin(), angles.cos()], 1)
            position = model.temporal_positional_encoding_projection_layer(encoding)
        return position.repeat_interleave(model.hidden_dim // model.mem_dim, 0)

    def _decode_best(
        self, features: Features, masks: Tensor | None, window: Window = WHOLE_FRAME
    ) -> Prediction:
        """Decode without a point prompt, and keep the last three candidates' highest IoU."""
        points = features[2].new_zeros(len(features[2]), 1, 1, 2)
        labels = torch.full_like(points[..., 0], -1, dtype=torch.int32)  # not a point
        sparse, dense = self.model.prompt_encoder(points, labels, None, masks)
        best, *others = self._decode_candidates(features, sparse, dense, window)[1:]
        for other in others:
            is_better = (other.iou > best.iou)[:, None]
            best = best._replace(
                kernel=other.kernel.where(is_better, best.kernel),
                iou=other.iou.maximum(best.iou),
                pointer=other.pointer.where(is_better, best.pointer),
            )
        return best

    def _decode_candidates(
        self,
        features: Features,
        sparse_prompt: Tensor,
        dense_prompt: Tensor,
        window: Window = WHOLE_FRAME,
    ) -> list[Prediction]:
        model, decoder, (fine, middle, coarse) = self.model, self.model.mask_decoder, features
        embeddings = decoder.obj_score_token, decoder.iou_token, decoder.mask_tokens
        queries = torch.cat([each.weight for each in embeddings]).expand(len(coarse), 1, -1, -1)
        queries, tokens = decoder.transformer(
            point_embeddings=torch.cat([queries, sparse_prompt], 2),
            image_embeddings=coarse + dense_prompt[..., *window.get_slices()],
            image_positional_embeddings=self.decoder_position[..., *window.get_slices()],
            attention_similarity=None,
        )
        grid = tokens[:, 0].unflatten(1, coarse.shape[2:]).movedim(-1, 1)
        grid = F.gelu(decoder.upscale_layer_norm(decoder.upscale_conv1(grid) + middle))
        grid = F.gelu(decoder.upscale_conv2(grid) + fine)
        object_query, iou_query, *mask_queries = queries[:, 0].unbind(1)
        object_logit = decoder.pred_obj_score_head(object_query)
        ious = decoder.iou_prediction_head(iou_query).unbind(1)
        candidates = []
        for head, query, iou in zip(
            decoder.output_hypernetworks_mlps, mask_queries, ious, strict=False
        ):
            pointer = model.object_pointer_proj(query)
            pointer = pointer.where(object_logit > 0, model.no_object_pointer)
            candidates.append(Prediction(grid, head(query), iou, object_logit[:, 0], pointer))
        return candidates


def upsample_logits(logits: Tensor) -> Tensor:
    """Convert `logits` [B, h, w] to [B, 1, 4 × h, 4 × w], the resolution of the input."""
    return F.interpolate(logits[:, None], scale_factor=4.0, mode="bilinear")


def _select_tokens(grid: Tensor, window: Window) -> Tensor:
    """Return the cells of `grid` [rows, columns, ...] in `window`, as [n, ...]."""
    return grid[window.get_slices()].flatten(0, 1)
