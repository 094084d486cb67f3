import sys
from pathlib import Path

import pytest
import torch

import vidinterp as vi
from tests.helpers.networks import create_random_clips

SOURCE = """
import torch
from torch import nn
import vidinterp as vi

torch.manual_seed(0)
NET = nn.Sequential(nn.Flatten(), nn.Linear(3 * 2 * 4 * 4, 3))

def build(net=NET):
    return vi.wrap(net, classes=["a", "b", "c"], frames=2, size=4, mean=0, std=1)

def bare():
    return NET

def softmax():
    return build(nn.Sequential(NET, nn.Softmax(1)))
"""
CLIP = create_random_clips(1, 2, 4)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_nets").mkdir()
    for name in ("mine.py", "json.py", "my_nets/small.py"):
        Path(name).write_text(SOURCE)
    Path("my_nets/broken.py").write_text("import a_missing_dependency")
    yield
    for name in [name for name in sys.modules if name.startswith("my_nets")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "location", ["mine", "mine.py", "json", "my_nets.small", "my_nets/small.py"]
)
def test_load_model_finds_function(location):
    path = list(sys.path)
    model = vi.load_model(f"{location}:build")
    assert (model.name, model.classes) == (f"{location}:build", ["a", "b", "c"])
    assert model.module(CLIP).shape == (1, 3)
    assert sys.path == path


def test_load_model_applies_weights_and_classes_to_copy():
    state = {"module.1.weight": torch.zeros(3, 96), "module.1.bias": torch.tensor([1.0, 2, 3])}
    torch.save(state, "best.pt")
    model = vi.load_model("my_nets.small:build", classes=["c", "a"], weights="best.pt")
    assert model.module(CLIP).tolist() == [[3, 1]]
    assert sys.modules["my_nets.small"].NET[1].weight.any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent:build", {}, "no module or Python file 'absent'"),
        ("absent.small:build", {}, "no module or Python file"),
        (":build", {}, "no module or Python file"),
        ("mine:biuld", {}, "no function 'biuld'"),
        ("mine:bare", {}, "returns a Sequential.*vi.wrap"),
        ("mine:softmax", {"classes": ["a", "b"]}, "returns probabilities"),
        ("mine:build", {"frames": 3}, r"input of shape \[1, 3, 3, 4, 4\]"),
    ],
)
def test_load_model_raises_on_invalid_function(name, options, message):
    with pytest.raises(vi.InputError, match=message):
        vi.load_model(name, **options)


def test_load_model_propagates_user_import_error():
    with pytest.raises(ModuleNotFoundError, match="a_missing_dependency"):
        vi.load_model("my_nets.broken:build")


def test_load_model_raises_when_tiny_model_has_no_weights():
    with pytest.raises(vi.InputError, match=r"untrained.*--weights"):
        vi.load_model("vidinterp.models.tiny:synthetic")
