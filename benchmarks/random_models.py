"""The benchmarked networks at their published sizes, with well-conditioned random weights."""

import sys
from pathlib import Path

import torch
import transformers
from torch import nn

from vidinterp.models.classifiers.base import Classifier, wrap
from vidinterp.models.classifiers.huggingface import LogitsAdapter
from vidinterp.models.classifiers.kinetics import KINETICS_CLASSES
from vidinterp.models.classifiers.xclip import XClip

sys.path.append(str(Path(__file__).parents[1]))
from tests.helpers.networks import build_random_classifier

NAMES = ["i3d_r50", "x3d_m", "xclip", "slowfast_r50", "mvit_base_16x4", "videomae"]


def create_random_model(name: str) -> Classifier:
    torch.manual_seed(0)
    module: nn.Module
    if name == "xclip":
        config = transformers.XCLIPConfig(text_config={"num_hidden_layers": 1})
        module, frame_count = (
            XClip(transformers.XCLIPModel(config), [[0, 1]] * len(KINETICS_CLASSES)),
            8,
        )
        module.class_embeddings.normal_()
        for parameter in module.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)
    elif name == "videomae":
        config = transformers.VideoMAEConfig(num_labels=len(KINETICS_CLASSES))
        module, frame_count = LogitsAdapter(transformers.VideoMAEForVideoClassification(config)), 16
    else:
        return build_random_classifier(name)
    return wrap(
        module.eval(), classes=KINETICS_CLASSES, frames=frame_count, size=224, mean=0.45, std=0.225
    )
