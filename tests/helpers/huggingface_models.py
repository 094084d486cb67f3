"""Small models saved in the formats that transformers publishes."""

import string

import torch
import transformers as tf

LABELS = ["run", "jump", "swim", "dive"]
_BODY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = {**_BODY, "intermediate_size": 64, "image_size": 32, "num_frames": 4}
_CROP = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}


def save_classifier(directory, kind, labels=LABELS):
    """Write a model and its processor to `directory`, and return both."""
    head = {"id2label": dict(enumerate(labels)), "initializer_range": 0.1}
    if kind == "timesformer":
        config = tf.TimesformerConfig(**_VISION, **head, patch_size=8)
        processor = tf.VideoMAEImageProcessor(**_CROP, image_mean=[0.45] * 3, image_std=[0.225] * 3)
    elif kind == "videomae":
        config = tf.VideoMAEConfig(**_VISION, **head, patch_size=8)
        processor = tf.VideoMAEVideoProcessor(**_CROP, image_mean=[0.4, 0.5, 0.6])
    elif kind == "vivit":
        config = tf.VivitConfig(**_VISION, **head, tubelet_size=[2, 8, 8])
        processor = tf.VivitImageProcessor(**_CROP)
    else:
        sizes = {"crop_size": 32, "patch_size": 8, "frames_per_clip": 4, "num_pooler_layers": 1}
        predictor = {f"pred_{key}": value for key, value in _BODY.items()}
        config = tf.VJEPA2Config(**_BODY, **head, **sizes, **predictor)
        processor = tf.VJEPA2VideoProcessor(crop_size=32)
    torch.manual_seed(0)
    network = tf.AutoModelForVideoClassification.from_config(config).eval()
    network.save_pretrained(directory)
    processor.save_pretrained(directory)
    return network, processor


def save_xclip(directory):
    """Write an X-CLIP with one token per character. Return it and its tokenizer."""
    letters = [*string.ascii_lowercase, *string.punctuation]
    words = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = tf.CLIPTokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[])
    mit = {"mit_hidden_size": 16, "mit_intermediate_size": 32, "mit_num_attention_heads": 2}
    config = tf.XCLIPConfig(
        text_config={**_BODY, "intermediate_size": 64, "vocab_size": len(words)},
        vision_config={**_VISION, **mit, "patch_size": 8},
        projection_dim=16,
        prompt_num_attention_heads=2,
    )
    torch.manual_seed(0)
    network = tf.XCLIPModel(config).eval()
    for part in (network, tokenizer, tf.VideoMAEImageProcessor(**_CROP)):
        part.save_pretrained(directory)
    return network, tokenizer
