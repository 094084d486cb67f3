import pytest
import torch
from torch import nn

import vidinterp as vi
from tests.helpers.networks import create_random_clips
from vidinterp.errors import ModelError
from vidinterp.models.classifiers.kinetics import KINETICS_CLASSES
from vidinterp.models.classifiers.preprocessing import Preprocess
from vidinterp.models.pytorchvideo_import import import_pytorchvideo_hub


def wrap_module(module=None, **overrides):
    options = {"classes": ["a", "b", "c"], "frames": 4, "size": 16, "mean": 0.5, "std": 0.25}
    return vi.wrap(nn.Linear(1, 3) if module is None else module, **options | overrides)


def test_wrap_stores_module_unchanged():
    module = nn.Linear(1, 3)
    model = wrap_module(module, size=(20, 16), mean=torch.tensor([0.5, 0.25, 0]))
    assert model.module is module
    assert module.training
    assert model.preprocess == Preprocess(20, 16, (0.5, 0.25, 0.0), (0.25,) * 3)
    assert repr(model) == "Classifier('Linear', 3 classes, 4 frames of 16×16)"


def test_compute_fingerprint_reflects_current_weights():
    model = wrap_module()
    before = model.compute_fingerprint()
    nn.init.zeros_(model.module.weight)
    assert model.compute_fingerprint() != before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"module": "net.onnx"}, "module must be.*net.onnx"),
        ({"frames": 0}, "frames must be.*0"),
        ({"size": 22.4}, r"size must be.*22\.4"),
        ({"size": (224, 256)}, r"size=\(224, 256\)"),
        ({"mean": (123.7, 116.3, 103.5)}, r"mean must be.*123\.7.*255"),
        ({"std": (1, 1)}, r"std must be.*\(1, 1\)"),
        ({"std": 0}, "std=0"),
        ({"classes": ["a"]}, r"classes=\['a'\]"),
        ({"classes": {"a", "b", "c"}}, "classes must be.*set"),
        ({"classes": 3}, "classes must be.*int"),
    ],
)
def test_wrap_raises_on_invalid_argument(overrides, message):
    with pytest.raises(vi.InputError, match=message):
        wrap_module(**overrides)


LOGITS = torch.tensor([[2.0, -1.0, 0.3], [0.1, 4.0, 1.0]])


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (LOGITS.softmax(1), "probabilities"),
        (LOGITS.bfloat16().softmax(1), "probabilities"),
        (LOGITS[:, :2], r"shape \[2, 2\], not logits \[batch, 3\]"),
        (LOGITS[..., None], r"shape \[2, 3, 1\]"),
        ((LOGITS, LOGITS), "returns a tuple"),
    ],
)
def test_check_output_raises_on_non_logits(output, message):
    with pytest.raises(ModelError, match=message):
        wrap_module().check_output(output)


@pytest.mark.parametrize("output", [LOGITS, LOGITS.abs(), LOGITS.log_softmax(1), LOGITS * 0])
def test_check_output_accepts_logits(output):
    wrap_module().check_output(output)


def test_trace_distinguishes_final_sigmoid_from_small_logits():
    scores = nn.Conv3d(3, 3, 1)
    nn.init.constant_(scores.weight, 0.01)
    nn.init.constant_(scores.bias, 0.6)
    pool = [nn.AdaptiveAvgPool3d(1), nn.Flatten()]
    small_logits_model = wrap_module(nn.Sequential(nn.Sigmoid(), scores, *pool))
    small_logits_model.trace(torch.device("cpu"))
    for layers in ([scores, nn.Sigmoid(), *pool], [scores, *pool, nn.Sigmoid()]):
        sigmoid_model = wrap_module(nn.Sequential(*layers))
        with torch.no_grad(), pytest.raises(ModelError, match="sigmoid"):
            sigmoid_model.trace(torch.device("cpu"))


@pytest.mark.slow
def test_check_output_raises_on_default_pytorchvideo_x3d():
    model = wrap_module(
        import_pytorchvideo_hub().x3d_xs().eval(), classes=KINETICS_CLASSES, size=160
    )
    with pytest.raises(ModelError, match="head_activation=None"):
        model.check_output(model.module(create_random_clips(1, 4, 160)))
