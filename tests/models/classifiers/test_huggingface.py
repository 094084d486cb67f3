import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import transformers as tf

import vidinterp as vi
from tests.helpers.huggingface_models import LABELS, save_classifier, save_xclip
from tests.helpers.networks import create_random_clips
from vidinterp.finterp.prefixes import compute_prefix_indices
from vidinterp.models.classifiers.loading import XCLIP_ID

CLIP = create_random_clips(2, 4, 32)


def compute_reference_logits(network, clip):
    return network(clip.transpose(1, 2).contiguous()).logits


def compute_xclip_logits(network, tokenizer, classes, clip):
    text = tokenizer(classes, padding=True, return_tensors="pt")
    return network(pixel_values=clip.transpose(1, 2), **text).logits_per_video


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["timesformer", "videomae", "vivit", "vjepa2"])
def test_load_model_matches_transformers(kind, tmp_path, capfd):
    network, processor = save_classifier(tmp_path, kind)
    # Already at the processor's short side, so that it does not resize and round.
    video = np.random.default_rng(0).integers(0, 256, (4, 36, 48, 3), dtype=np.uint8)
    (pixels,) = processor(list(video), return_tensors="pt").values()
    capfd.readouterr()

    model = vi.load_model(tmp_path)

    assert capfd.readouterr() == ("", "")
    assert (model.classes, model.frames, model.open_vocabulary) == (LABELS, 4, False)
    clip = torch.stack([model.preprocess(frame) for frame in video], 1)[None]
    torch.testing.assert_close(clip.transpose(1, 2), pixels)
    torch.testing.assert_close(model.module(clip), network(pixels).logits)


@pytest.mark.parametrize("kind", ["timesformer", "videomae", "vjepa2"])
def test_load_model_changes_clip_length(kind, tmp_path):
    save_classifier(tmp_path, kind)
    assert vi.load_model(tmp_path, frames=6).module(create_random_clips(2, 6, 32)).shape == (2, 4)


@pytest.mark.parametrize(
    ("kind", "rule"), [("videomae", "a multiple of 2"), ("vivit", "exactly 4")]
)
def test_load_model_raises_on_unsupported_clip_length(kind, rule, tmp_path):
    save_classifier(tmp_path, kind)
    with pytest.raises(vi.InputError, match=rule):
        vi.load_model(tmp_path, frames=5)


def test_load_model_reorders_named_head(tmp_path):
    network, _ = save_classifier(tmp_path, "timesformer")
    model = vi.load_model(tmp_path, classes=LABELS[::-1])
    torch.testing.assert_close(model.module(CLIP), compute_reference_logits(network, CLIP).flip(1))


def test_load_model_names_unnamed_head(tmp_path):
    network, _ = save_classifier(tmp_path, "vivit", [f"LABEL_{i}" for i in range(4)])
    model = vi.load_model(tmp_path, classes=LABELS)
    assert model.classes == LABELS
    torch.testing.assert_close(model.module(CLIP), compute_reference_logits(network, CLIP))


def test_load_model_resizes_head_to_checkpoint(tmp_path):
    save_classifier(tmp_path / "base", "videomae")
    tuned, _ = save_classifier(tmp_path / "tuned", "videomae", ["sit", "stand", "lie"])
    weights = tmp_path / "tuned/model.safetensors"

    model = vi.load_model(tmp_path / "base", ["sit", "stand", "lie"], weights)

    torch.testing.assert_close(model.module(CLIP), compute_reference_logits(tuned, CLIP))
    with pytest.raises(vi.InputError, match="all 3 in training order"):
        vi.load_model(tmp_path / "base", weights=weights)
    (classes_path := tmp_path / "classes.txt").write_text("postures\nsit\nstand\nlie\n")
    with pytest.raises(vi.InputError, match=r"one line more.*Delete 'postures' if"):
        vi.load_model(tmp_path / "base", classes_path, weights)


def test_load_model_raises_when_head_is_missing(tmp_path):
    network, _ = save_classifier(tmp_path, "timesformer")
    network.timesformer.save_pretrained(tmp_path)
    with pytest.raises(vi.InputError, match=r"2 tensors missing \(such as classifier.bias"):
        vi.load_model(tmp_path)


def test_load_model_raises_on_mismatched_shape(tmp_path):
    network, _ = save_classifier(tmp_path, "timesformer")
    state = network.state_dict() | {"timesformer.layernorm.bias": torch.zeros(5)}
    torch.save(state, tmp_path / "other.pt")
    with pytest.raises(vi.InputError, match="1 tensor of another shape"):
        vi.load_model(tmp_path, weights=tmp_path / "other.pt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "component"),
    [
        ("config.json", "configuration"),
        ("preprocessor*", "processor"),
        ("*.safetensors", "weights"),
        ("tokenizer*", "tokenizer"),
    ],
)
def test_load_model_raises_on_incomplete_directory(pattern, component, tmp_path):
    save_xclip(tmp_path)
    for file in tmp_path.glob(pattern):
        file.unlink()
    with pytest.raises(vi.InputError, match=f"Cannot read the {component} in"):
        vi.load_model(tmp_path)


def test_load_model_raises_on_image_model(tmp_path):
    tf.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(vi.InputError, match="a vit model, not a video classifier"):
        vi.load_model(tmp_path)


@pytest.mark.slow
def test_load_model_reads_hub_cache_offline(tmp_path):
    """Runs in a subprocess, since huggingface_hub reads its environment on import."""
    repo, revision = tmp_path / "models--lab--net", "0" * 40
    save_classifier(repo / "snapshots" / revision, "timesformer")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(revision)
    code = "import vidinterp as vi; print(vi.load_model('lab/net')); vi.load_model('lab/absent')"
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}

    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)

    assert result.stdout.startswith(b"Classifier('lab/net', 4 classes")
    assert b"Warning" not in result.stderr  # Importing pytorchvideo raises a deprecation warning.
    assert b"InputError: lab/absent is not a directory" in result.stderr
    assert b"hf download lab/absent" in result.stderr


def test_xclip_matches_transformers(tmp_path):
    network, tokenizer = save_xclip(tmp_path)
    classes = ["opening a door", "waving", "falling over", "diving"]
    model = vi.load_model(tmp_path, classes)
    assert model.open_vocabulary
    torch.testing.assert_close(
        model.module(CLIP), compute_xclip_logits(network, tokenizer, classes, CLIP)
    )
    video_parameters = {
        name for name, _ in network.named_parameters() if not name.startswith("text_")
    }
    assert {name for name, _ in model.module.named_parameters()} == video_parameters


@pytest.mark.slow
def test_xclip_splits_identifiers_into_words(tmp_path):
    network, tokenizer = save_xclip(tmp_path)
    model = vi.load_model(tmp_path, ["ApplyEyeMakeup", "high_jump"])
    assert model.classes == ["ApplyEyeMakeup", "high_jump"]
    expected = compute_xclip_logits(network, tokenizer, ["apply eye makeup", "high jump"], CLIP)
    torch.testing.assert_close(model.module(CLIP), expected)


@pytest.mark.slow
def test_xclip_fingerprint_depends_on_text_but_not_rounding(tmp_path):
    network, _ = save_xclip(tmp_path)
    model = vi.load_model(tmp_path, LABELS)
    original = model.compute_fingerprint()
    model.module.class_embeddings += 1e-7
    assert model.compute_fingerprint() == original
    assert vi.load_model(tmp_path, LABELS[::-1]).compute_fingerprint() != original

    shutil.copy(tmp_path / "model.safetensors", weights := tmp_path / "tuned.safetensors")
    assert vi.load_model(tmp_path, LABELS, weights).compute_fingerprint() == original
    network.text_model.final_layer_norm.bias.data += 1
    safetensors.torch.save_file(network.state_dict(), weights)
    assert vi.load_model(tmp_path, LABELS, weights).compute_fingerprint() != original


def test_xclip_raises_on_long_name_or_other_clip_length(tmp_path):
    save_xclip(tmp_path)
    with pytest.raises(vi.InputError, match="77 at most"):
        vi.load_model(tmp_path, ["run", "far " * 30])
    with pytest.raises(vi.InputError, match="exactly 4 frames"):
        vi.load_model(tmp_path, frames=8)


@pytest.mark.network
@torch.no_grad()
def test_published_xclip_matches_transformers_and_reference(data):
    model = vi.load_model("xclip")
    row = pd.read_csv(data / "kinetics/reference_prefixes.csv").query("0.3 < p_label < 0.7").iloc[0]
    video = vi.Video(data / "kinetics" / row.video)
    frames = video.frames(compute_prefix_indices(len(video), 10, 8)[round(row.x * 10) - 1])
    clip = torch.stack([model.preprocess(frame) for frame in frames], 1)[None]

    logits = model.module(clip)

    p_label = logits.softmax(1)[0, model.classes.index(row.label)].item()
    assert p_label == pytest.approx(row.p_label, abs=1e-3)
    network = tf.XCLIPModel.from_pretrained(XCLIP_ID, local_files_only=True)
    tokenizer = tf.AutoTokenizer.from_pretrained(XCLIP_ID, local_files_only=True)
    expected = compute_xclip_logits(network, tokenizer, model.classes[::10], clip)
    torch.testing.assert_close(logits[:, ::10], expected, atol=1e-4, rtol=0)
