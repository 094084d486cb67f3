"""Checkpoints, downloads and the classes of a fixed head, on the smallest network."""

import argparse
import io
import os
import urllib.error
import urllib.response
from email.message import Message
from pathlib import Path

import pytest
import safetensors.torch
import torch

import vidinterp as vi
from tests.helpers.networks import build_random_network, create_random_clips
from vidinterp.models.classifiers.kinetics import KINETICS_CLASSES
from vidinterp.models.downloads import download_checkpoint

CLIP = create_random_clips(1, 4, 32)


@pytest.fixture(scope="module")
def network():
    return build_random_network("x3d_xs")


@pytest.fixture(scope="module")
def checkpoint(network, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "X3D_XS.pyth"
    torch.save({"model_state": network.state_dict(), "cfg": "MODEL: x3d", "epoch": 299}, path)
    return path


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "pack",
    [
        lambda state: state,
        lambda state: add_prefix("module._orig_mod.", state),
        lambda state: {"state_dict": add_prefix("model.", state), "epoch": 3},
        lambda state: {"model": state, "args": argparse.Namespace(lr=0.1)},
        lambda state: {k: v for k, v in state.items() if "num_batches_tracked" not in k},
    ],
    ids=["plain", "parallel", "lightning", "torchvision", "no counters"],
)
def test_load_model_reads_trainer_checkpoints(pack, network, tmp_path):
    torch.save(pack(network.state_dict()), tmp_path / "last.ckpt")
    model = vi.load_model("x3d_xs", weights=tmp_path / "last.ckpt")
    assert torch.equal(model.module(CLIP), network(CLIP))


@pytest.mark.slow
def test_load_model_reads_safetensors(network, checkpoint, tmp_path):
    safetensors.torch.save_file(network.state_dict(), tmp_path / "x3d.safetensors")
    model = vi.load_model("X3D-XS", weights=tmp_path / "x3d.safetensors")
    assert (
        model.compute_fingerprint()
        == vi.load_model("x3d_xs", weights=checkpoint).compute_fingerprint()
    )


def test_load_model_never_executes_pickle(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model_state": {}, "extra": DirectoryCreator()}, tmp_path / "net.pt")
    with pytest.raises(vi.InputError, match="pickled Python objects"):
        vi.load_model("x3d_xs", weights=tmp_path / "net.pt")
    assert not (tmp_path / "ran").exists()


def test_load_model_raises_on_pickled_module(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "net.pt")
    with pytest.raises(vi.InputError, match=r"state_dict\(\)"):
        vi.load_model("x3d_xs", weights=tmp_path / "net.pt")


@pytest.mark.parametrize("name", ["net.pth", "net.safetensors"])
@pytest.mark.parametrize("length", [0, 5000])
def test_load_model_raises_on_damaged_file(name, length, checkpoint, tmp_path):
    (tmp_path / name).write_bytes(checkpoint.read_bytes()[:length])
    with pytest.raises(vi.InputError, match="cannot be read as a checkpoint"):
        vi.load_model("x3d_xs", weights=tmp_path / name)


@pytest.mark.slow
def test_load_model_raises_on_mismatched_weights(network, tmp_path):
    state, key = network.state_dict(), "blocks.0.norm.weight"
    for invalid_state, message in [
        ({k: v for k, v in state.items() if k != key}, f"1 tensor missing .such as {key}"),
        ({k: v for k, v in state.items() if "5.proj" not in k}, "2 tensors missing"),
        (state | {key: torch.ones(7)}, "1 tensor of another shape"),
        (state | {"adapter.weight": torch.ones(7)}, "1 tensor unexpected"),
        ({"epoch": 3}, "has no weights"),
    ]:
        torch.save(invalid_state, tmp_path / "net.pt")
        with pytest.raises(vi.InputError, match=message):
            vi.load_model("x3d_xs", weights=tmp_path / "net.pt")


@pytest.mark.slow
def test_load_model_names_retrained_head(tmp_path):
    network, path = build_random_network("x3d_xs", classes=3), tmp_path / "net.pt"
    torch.save(network.state_dict(), path)

    model = vi.load_model("x3d_xs", ["walk", "archery", "fall"], path)

    assert model.classes == ["walk", "archery", "fall"]
    assert torch.equal(model.module(CLIP), network(CLIP))
    for invalid_classes in (None, ["walk", "fall"], {"walk", "archery", "fall"}):
        with pytest.raises(vi.InputError, match="all 3 in training order"):
            vi.load_model("x3d_xs", invalid_classes, path)


@pytest.mark.slow
def test_load_model_restricts_fixed_head(network, checkpoint):
    model = vi.load_model("x3d_xs", ["Bowling", "air_drumming", "Archery"], checkpoint)
    assert model.classes == ["bowling", "air drumming", "archery"]
    assert torch.equal(model.module(CLIP), network(CLIP)[:, [31, 1, 5]])
    with pytest.raises(vi.InputError, match="nearest are 'archery'"):
        vi.load_model("x3d_xs", ["bowling", "archary"], checkpoint)


def test_load_model_changes_clip_length(checkpoint):
    model = vi.load_model("x3d_xs", weights=checkpoint, frames=7)
    assert model.frames == 7
    assert model.module(create_random_clips(1, 7, 32)).shape == (1, 400)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mvit", {"frames": 8}, "exactly 16 frames"),
        ("slowfast", {"frames": 30}, "a multiple of 4 frames"),
        ("s3d", {"frames": 8}, "at least 14 frames"),
        ("i3d", {"frames": 0}, "frames must be.*0"),
        ("i3d", {"weights": "absent.pth"}, "absent.pth is not a file"),
        ("i3d", {"weights": ""}, "weights is empty"),
        ("x3d_xl", {}, "no model called 'x3d_xl'. Try x3d_"),
        ("./models/absent", {}, "no model directory"),
        (__file__, {}, "is a file.*--weights"),
    ],
)
def test_load_model_validates_arguments_before_download(name, options, message, server):
    with pytest.raises(vi.InputError, match=message):
        vi.load_model(name, **options)
    assert server.requested_urls == []


class MockServer:
    """Replaces `urlopen`, and responds to every URL with `body`."""

    def __init__(self):
        self.body, self.requested_urls = None, []

    def __call__(self, request):
        self.requested_urls.append(request.full_url)
        if self.body is None:
            raise urllib.error.URLError("no route to host")
        return urllib.response.addinfourl(io.BytesIO(self.body), Message(), request.full_url)


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "urlopen", server := MockServer())
    return server


def list_cached_files():
    return [path.name for path in Path(torch.hub.get_dir()).glob("checkpoints/*")]


@pytest.mark.slow
def test_load_model_downloads_weights_once(server, network, checkpoint, capsys):
    server.body = checkpoint.read_bytes()
    vi.load_model("x3d_xs")
    model = vi.load_model("x3d_xs")

    assert [url.split("/", 3)[3] for url in server.requested_urls] == [
        "pytorchvideo/model_zoo/kinetics/X3D_XS.pyth"
    ]
    assert list_cached_files() == ["X3D_XS.pyth"]
    assert torch.equal(model.module(CLIP), network(CLIP))
    assert model.classes == KINETICS_CLASSES
    assert capsys.readouterr().out == ""


def test_load_model_never_renames_published_head(server, network, checkpoint):
    server.body = checkpoint.read_bytes()
    model = vi.load_model("x3d_xs", classes=KINETICS_CLASSES[::-1])
    assert torch.equal(model.module(CLIP), network(CLIP).flip(1))


@pytest.mark.parametrize("body", [None, b"<html>Sign in</html>"])
def test_load_model_caches_nothing_when_download_fails(server, body):
    server.body = body
    with pytest.raises(vi.InputError, match=r"(?s)Cannot download .*X3D_XS.pyth.*--weights"):
        vi.load_model("x3d_xs")
    assert list_cached_files() == []


def test_download_checkpoint_verifies_digest_in_file_name(server, checkpoint):
    server.body = checkpoint.read_bytes()
    with pytest.raises(vi.InputError, match="invalid hash"):
        download_checkpoint("https://example.invalid/r3d_18-b3b3357e.pth")
