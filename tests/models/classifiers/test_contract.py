"""The properties that the scan requires of every built-in model."""

import dataclasses
import json
from functools import partial

import pytest
import torch
import torchvision
from torch.func import functional_call, grad, vmap

import vidinterp as vi
from tests.helpers.huggingface_models import save_classifier, save_xclip
from tests.helpers.networks import build_random_network, create_random_clips
from vidinterp.models.classifiers import kinetics
from vidinterp.models.pytorchvideo_import import import_pytorchvideo_hub
from vidinterp.models.torch_utils import copy_for_inference

TRANSFORMERS = ["timesformer", "videomae", "vivit", "vjepa2", "xclip"]
TORCHVISION = torchvision.models.list_models(torchvision.models.video)
# One network of each architecture runs on real tensors. The others run on the meta device.
ARCHITECTURES = [
    *("i3d_r50", "slow_r50", "slowfast_r50", "x3d_xs", "r2plus1d_r50", "csn_r101"),
    *("mvit_base_16x4", "r3d_18", "s3d", "mvit_v2_s", "swin3d_t"),
]


def build_published_network(name):
    if name in TORCHVISION:
        return torchvision.models.get_model(name).eval()
    return getattr(import_pytorchvideo_hub(), name)().eval()


@pytest.fixture
def small_mvits(monkeypatch):
    """An MViT is built for one clip size. Make that 4×32×32."""
    config = import_pytorchvideo_hub().vision_transformers.mvit_video_base_config
    monkeypatch.setitem(config, "spatial_size", 32)
    monkeypatch.setitem(config, "temporal_size", 4)
    mvit, small = torchvision.models.video.mvit, {"spatial_size": (32, 32), "temporal_size": 4}
    build = mvit.MViT
    monkeypatch.setattr(mvit, "MViT", lambda **options: build(**options | small))


@pytest.fixture(params=ARCHITECTURES + TRANSFORMERS)
def model(request, tmp_path, small_mvits):
    name, directory = request.param, tmp_path
    if name in TRANSFORMERS:
        save_xclip(directory) if name == "xclip" else save_classifier(directory, name)
        return vi.load_model(directory)
    network = build_random_network(name)
    state = getattr(network, "network", network).state_dict()
    torch.save(state if name in TORCHVISION else {"model_state": state}, directory / "net.pyth")
    loaded = vi.load_model(name, weights=directory / "net.pyth")
    (directory / "net.pyth").unlink()
    return loaded


def compute_relative_error(result, expected):
    return ((result.float() - expected).norm() / expected.norm()).item()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_model_satisfies_scan_contract(model):
    assert not any(layer.training for layer in model.module.modules())
    json.dumps([dataclasses.asdict(model.preprocess), model.frames, model.classes])
    module = copy_for_inference(model.module)
    batch = (
        create_random_clips(1, 14, 224) if model.name == "s3d" else create_random_clips(2, 4, 32)
    )
    original_batch = batch.clone()

    logits = module(batch)
    model.check_output(logits)
    assert torch.equal(batch, original_batch)

    def compute_gradients(weights, clip):
        return grad(lambda w: functional_call(module, w, clip[None])[0, 0])(weights)

    # A clip's gradients are independent of its batch.
    weights = dict(module.named_parameters())
    logits[-1, 0].backward()
    mapped = vmap(compute_gradients, (None, 0))({k: w.detach() for k, w in weights.items()}, batch)
    expected_norm = sum(
        weight.grad.norm() for weight in weights.values() if weight.grad is not None
    )
    assert sum(g[-1].norm() for g in mapped.values()).item() == pytest.approx(
        expected_norm.item(), rel=1e-2
    )
    assert [name for name, weight in weights.items() if weight.grad is None] == []

    for weight in weights.values():
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.ndim)
        weight.data = weight.data.to(memory_format=layout or torch.contiguous_format)
    with torch.no_grad():
        half_logits = module.bfloat16()(
            batch.to(torch.bfloat16, memory_format=torch.channels_last_3d)
        )
    assert compute_relative_error(half_logits, logits.detach()) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("name", kinetics.NETWORKS)
def test_network_spec_matches_published_network(name, monkeypatch):
    spec = kinetics.NETWORKS[name]
    if name.startswith("mvit_base"):  # Its builder reads numbers back from tensors.
        for function in ("linspace", "ones"):
            monkeypatch.setattr(torch, function, partial(getattr(torch, function), device="cpu"))
    with torch.device("meta"):
        published, network = build_published_network(name), spec.build(400)
        shapes = {key: value.shape for key, value in network.state_dict().items()}
        assert shapes == {key: value.shape for key, value in published.state_dict().items()}
        assert shapes[spec.head_weight_key][0] == 400
        assert not any(isinstance(layer, torch.nn.Softmax) for layer in network.modules())

        # A pool that leaves one frame is a mean over time, as WindowMean is.
        pooled_lengths = set()
        for layer in published.modules():
            if isinstance(layer, torch.nn.AvgPool3d) and name != "s3d":
                layer.register_forward_hook(
                    lambda _, __, output: pooled_lengths.add(output.shape[2])
                )
        crop = spec.preprocess.crop
        with torch.no_grad():
            kinetics.adapt_network(name, published)(torch.empty(1, 3, spec.frames, crop, crop))
            shortest = torch.empty(1, 3, spec.allowed_frames[0], crop, crop)
            assert kinetics.adapt_network(name, network)(shortest).shape == (1, 400)
    assert pooled_lengths <= {1}


def test_networks_include_all_torchvision_models():
    assert set(TORCHVISION) <= set(kinetics.NETWORKS)


@pytest.mark.slow
def test_x3d_logits_match_published_probabilities():
    network, published, clip = (
        build_random_network("x3d_xs"),
        build_published_network("x3d_xs"),
        create_random_clips(1, 4, 160),
    )
    published.load_state_dict(network.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(network(clip).softmax(1), published(clip), rtol=1e-4, atol=0)


@pytest.mark.parametrize("frames", [4, 8, 32, 64])
def test_slowfast_samples_pathways_as_published(frames):
    clip = torch.arange(frames).view(1, 1, -1, 1, 1)
    slow, fast = kinetics.SlowFast(torch.nn.Identity())(clip)
    assert slow.flatten().tolist() == torch.linspace(0, frames - 1, frames // 4).long().tolist()
    assert torch.equal(fast, clip)


@pytest.mark.slow
def test_random_x3d_depends_on_input():
    with torch.no_grad():
        first, second = build_random_network("x3d_xs")(create_random_clips(2, 4, 64, seed=1))
    assert compute_relative_error(first, second) > 0.1


def test_kinetics_classes_match_official_order(data):
    official = (data / "index/kinetics400/label_map.txt").read_text().splitlines()
    assert official == kinetics.KINETICS_CLASSES
