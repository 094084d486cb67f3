"""The paper's object segmentation network: the sequence-to-sequence model of Xu et al. 2018."""

__lazy_modules__ = ["torchvision.models.vgg"]

from itertools import pairwise

import torch
from torch import Tensor, nn
from torchvision.models.vgg import VGG16_Weights, cfgs, make_layers

from vidinterp.models.checkpoints import load_backbone_weights
from vidinterp.models.detectors.base import BuildSpec
from vidinterp.models.detectors.encoders import RANDOM, TINY, PixelEncoder, resolve_input_size
from vidinterp.models.detectors.segmenter import Segmenter
from vidinterp.models.downloads import download_checkpoint

CONVLSTM = "convlstm"


def build_convlstm_segmenter(encoder: str, size: int | None, classes: list[str]) -> Segmenter:
    """Build an untrained segmenter from "imagenet", a vgg16 checkpoint, "random" or "tiny".

    A segmenter has no class head, so `classes` is ignored.
    """
    # The layers are in torchvision's notation: a number of channels, or "M" for max pooling.
    layers, decoder_widths, frame_count = cfgs["D"], [512, 256, 128, 64, 64], 32
    if encoder == TINY:
        layers, decoder_widths, frame_count = [8, "M", 16, "M", 16], [16], 4
    frame_encoder = PixelEncoder(resolve_input_size(size, encoder, multiple=2 ** layers.count("M")))
    module = ConvLSTM(layers, decoder_widths)
    if encoder not in (RANDOM, TINY):
        url = VGG16_Weights.IMAGENET1K_V1.url
        path = download_checkpoint(url) if encoder == "imagenet" else encoder
        load_backbone_weights(module.encoder, path, "classifier", "torchvision's vgg16")
        module.initializer.load_state_dict(module.encoder.state_dict())
    spec = BuildSpec(CONVLSTM, TINY if encoder == TINY else RANDOM)
    return Segmenter(module, frame_encoder, [], frame_count, 1, CONVLSTM, spec)


class ConvLSTM(nn.Module):
    """Maps clips [B, 3, T, H, W] and the first frame's mask [B, 1, H, W] to logits [B, T, h, w]."""

    def __init__(self, layers: list, decoder_widths: list[int]) -> None:
        super().__init__()
        channels = [layer for layer in layers if layer != "M"]
        width = channels[-1]
        self.encoder, self.initializer = make_layers(layers), make_layers(layers)
        # The initializer's fourth input channel is separate, so that a checkpoint fits the rest.
        self.from_mask = nn.Conv2d(1, channels[0], 3, padding=1, bias=False)
        self.to_state, self.to_input = nn.Conv2d(width, 2 * width, 1), nn.Conv2d(width, width, 1)
        self.gates = nn.Conv2d(2 * width, 4 * width, 3, padding=1)
        self.decoder = nn.Sequential()
        for in_width, out_width in pairwise([width, *decoder_widths]):
            self.decoder.extend([nn.ConvTranspose2d(in_width, out_width, 4, 2, 1), nn.ReLU()])
        self.dropout = nn.Dropout3d(0.5)
        self.last = nn.Conv2d(decoder_widths[-1], 1, 3, padding=1)

        # With torch's default initialization, activations vanish without normalization, so
        # small objects are not learned. Thus the mask weights and the forget bias start large.
        for layer in (*self.encoder, *self.initializer, *self.decoder):
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.kaiming_normal_(layer.weight)
        nn.init.normal_(self.from_mask.weight, std=4)
        nn.init.constant_(self.gates.get_parameter("bias")[width : 2 * width], 2)
        nn.init.normal_(self.last.weight, std=0.01)
        self.last.bias = nn.Parameter(torch.tensor([-3.5]))

    def forward(self, clips: Tensor, mask: Tensor, state: None = None) -> Tensor:
        first_frame = self.initializer[0](clips[:, :, 0]) + self.from_mask(mask)
        h, c = self.to_state(self.initializer[1:](first_frame)).tanh().chunk(2, 1)
        images = clips.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last)
        hidden_states = []
        for x in self.to_input(self.encoder(images)).unflatten(0, (len(clips), -1)).unbind(1):
            i, f, o, g = self.gates(torch.cat([x, h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            hidden_states.append(h)
        y = self.decoder(torch.stack(hidden_states, 1).flatten(0, 1)).unflatten(0, (len(clips), -1))
        y = self.dropout(y.transpose(1, 2)).transpose(1, 2)
        return self.last(y.flatten(0, 1))[:, 0].unflatten(0, (len(clips), -1))
