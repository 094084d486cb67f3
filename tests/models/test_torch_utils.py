import threading

import pytest
import torch
from torch import nn

from tests.helpers.networks import build_random_network, create_random_clips
from vidinterp import InputError
from vidinterp.models.pytorchvideo_import import import_pytorchvideo_hub
from vidinterp.models.torch_utils import compute_fingerprint, copy_for_inference, resolve_device


def create_network():
    return nn.Sequential(nn.Conv3d(3, 4, 2), nn.BatchNorm3d(4))


def test_compute_fingerprint_depends_on_weights_and_buffers():
    network = create_network()
    fingerprints = {compute_fingerprint(network)}
    network[0].weight.data[0, 0, 0, 0, 0] += 1e-6
    fingerprints.add(compute_fingerprint(network))
    network[1].running_mean[0] = 1
    fingerprints.add(compute_fingerprint(network))
    assert len(fingerprints) == 3


def test_compute_fingerprint_ignores_dtype_and_layout():
    network = create_network().bfloat16()
    network_copy = copy_for_inference(network).to(memory_format=torch.channels_last_3d)
    assert compute_fingerprint(network_copy) == compute_fingerprint(network)


def test_copy_for_inference_preserves_original():
    network = create_network().double()
    network(create_random_clips(2, 4, 8).double()).sum().backward()
    network[0].bias.requires_grad_(False)

    network_copy = copy_for_inference(network)
    network_copy[0].weight.data.zero_()

    assert not any(layer.training for layer in network_copy.modules())
    assert all(p.grad is None and p.dtype == torch.float32 for p in network_copy.parameters())
    assert network.training
    assert network[0].weight.any()
    assert network[0].weight.grad.dtype == torch.float64


def test_copy_for_inference_preserves_tied_weights():
    network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    network[1].weight = network[0].weight
    assert len(list(copy_for_inference(network).parameters())) == 3


def test_copy_for_inference_accepts_stored_activation():
    network = nn.Linear(2, 2)
    network.last_output = network(torch.ones(2))
    assert torch.equal(copy_for_inference(network).weight, network.weight)
    assert network.last_output.grad_fn is not None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x3d_xs", "slow_r50"])
def test_copy_for_inference_makes_pytorchvideo_compilable(name):
    published = getattr(import_pytorchvideo_hub(), name)(head_activation=None).eval()
    published.load_state_dict(build_random_network(name).state_dict())
    stages, clip = published.blocks[:2], create_random_clips(1, 4, 32)
    stages = nn.Sequential(*stages)

    network_copy = copy_for_inference(stages)

    compiled = torch.compile(network_copy, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(clip), stages(clip))
    assert torch.func.grad(lambda x: network_copy(x).sum())(clip).any()
    strides = [s for m in network_copy.modules() if isinstance(m, nn.Conv3d) for s in m.stride]
    assert {type(stride) for stride in strides} == {int}
    assert not any(isinstance(layer, nn.SiLU) for layer in stages.modules())


@pytest.mark.slow
def test_copy_for_inference_removes_wrappers():
    wrapped = nn.DataParallel(torch.compile(create_network(), backend="eager"))
    network_copy = copy_for_inference(wrapped)
    assert type(network_copy) is nn.Sequential
    assert compute_fingerprint(network_copy) == compute_fingerprint(wrapped)


def test_copy_for_inference_raises_on_uncopyable_module():
    network = create_network()
    network.lock = threading.Lock()
    with pytest.raises(InputError, match="Sequential cannot be copied"):
        copy_for_inference(network)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


def test_resolve_device_assigns_gpu_by_local_rank(two_gpus, monkeypatch):
    assert resolve_device() == torch.device("cuda:0")
    for name, value in {"RANK": "7", "WORLD_SIZE": "8", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    assert resolve_device() == resolve_device("cuda") == torch.device("cuda:1")
    assert resolve_device("cuda:0") == torch.device("cuda:0")
    assert resolve_device("cpu") == torch.device("cpu")


@pytest.mark.parametrize("device", ["cuda:2", "gpu", "meta"])
def test_resolve_device_raises_on_unknown_device(two_gpus, device):
    with pytest.raises(InputError, match=f"'cpu', 'cuda:0', 'cuda:1', got '{device}'"):
        resolve_device(device)


def test_resolve_device_raises_on_cuda_without_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_device() == torch.device("cpu")
    with pytest.raises(InputError, match=r"device must be.*got 'cuda'"):
        resolve_device("cuda")
