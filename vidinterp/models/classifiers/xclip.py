"""X-CLIP (Ni et al. 2022) as a classifier over any class names."""

import hashlib
import re
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from vidinterp.errors import InputError
from vidinterp.models.torch_utils import compute_fingerprint


class XClip(nn.Module):
    """The video path of transformers' XCLIPModel, with the class names embedded once.

    `tokens` has each class name's token ids. The text encoder is discarded. Fine-tuning adds a
    `head` on the video embedding, whose output is added to the zero-shot logits.
    """

    def __init__(self, model: Any, tokens: list[list[int]]) -> None:
        super().__init__()
        self.vision_model = model.vision_model
        self.visual_projection = model.visual_projection
        self.mit = model.mit
        self.prompts_visual_layernorm = model.prompts_visual_layernorm
        self.prompts_visual_projection = model.prompts_visual_projection
        self.prompts_generator = model.prompts_generator
        self.logit_scale = model.logit_scale
        self.head: nn.Module | None = None
        # The embeddings' low-order bits differ between machines. The state dict, and thus the
        # fingerprint, instead contains a digest of the weights and tokens that produce them.
        self.class_embeddings = nn.Buffer(_embed_classes(model, tokens), persistent=False)
        fingerprints = " ".join(map(compute_fingerprint, (model.text_model, model.text_projection)))
        digest = hashlib.sha256(f"{fingerprints} {tokens}".encode()).digest()
        self.text_digest = nn.Buffer(torch.tensor(list(digest)))

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        batch_shape = clips.shape[0], clips.shape[2]
        vision = self.vision_model(clips.transpose(1, 2).flatten(0, 1))
        embeddings = self.visual_projection(vision.pooler_output).unflatten(0, batch_shape)
        patches = self.project_patches(vision.last_hidden_state).unflatten(0, batch_shape)
        return self.classify(embeddings, patches)

    def project_patches(self, states: torch.Tensor) -> torch.Tensor:
        """Project the patch tokens of the vision encoder's output [frames, tokens, width]."""
        return self.prompts_visual_layernorm(states[:, 1:]) @ self.prompts_visual_projection

    def classify(self, embeddings: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
        """Compute logits from frame embeddings [B, T, D] and projected patches [B, T, P, D]."""
        video = F.normalize(self.mit(embeddings).pooler_output, dim=-1)
        text = self.class_embeddings.expand(len(video), -1, -1)
        text = text + self.prompts_generator(text, patches.mean(1))

        logits = self.logit_scale.exp() * (video[:, None] * F.normalize(text, dim=-1)).sum(-1)
        return logits if self.head is None else logits + self.head(video)


def tokenize_classes(tokenizer: Any, classes: list[str], max_length: int) -> list[list[int]]:
    """Return each name's token ids. 'ApplyEyeMakeup' and 'apply_eye_makeup' become three words."""
    prompts = [re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", name) for name in classes]
    tokens = tokenizer(prompts)["input_ids"]
    for name, ids in zip(classes, tokens, strict=True):
        if len(ids) > max_length:
            raise InputError(
                f"The class name {name[:40]!r}... is {len(ids)} tokens long, and X-CLIP accepts "
                f"{max_length} at most. Shorten it."
            )
    return tokens


@torch.no_grad()
def _embed_classes(model: Any, tokens: list[list[int]]) -> torch.Tensor:
    """Return the text embeddings [classes, width]. Batching by length avoids padding."""
    embeddings = torch.empty(len(tokens), model.config.projection_dim)
    by_length = sorted(range(len(tokens)), key=lambda index: len(tokens[index]))
    for _, group in groupby(by_length, key=lambda index: len(tokens[index])):
        rows = list(group)
        ids = torch.tensor([tokens[row] for row in rows])
        embeddings[rows] = model.text_projection(model.text_model(ids).pooler_output)
    return embeddings
