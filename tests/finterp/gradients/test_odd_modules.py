"""Networks as people write them give the scan what plain autograd gives on the network itself."""

import threading
import warnings
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import vidinterp as vi
from tests.helpers.gradient_checks import assert_norms_close, compute_expected_norms, run_engine
from tests.helpers.networks import create_random_clips
from tests.helpers.scanning import create_classifier, create_network
from vidinterp.models.precision import disable_tf32
from vidinterp.models.torch_utils import copy_for_inference

pytestmark = pytest.mark.usefixtures("four_threads")
CLIPS = create_random_clips(4, 4, 24)
FEATURES = {}


def count_replicas(module):
    """Check the engine against autograd on `module` itself, which it must not have reached."""
    actual, executor = run_engine(module, CLIPS)
    assert_norms_close(actual, compute_expected_norms(module, CLIPS, [1] * 4, torch.float32), 1e-3)
    return executor.batch_size if executor else 0


class HookedNetwork(nn.Module):
    """Takes its features from a hook, as feature extractors do."""

    def __init__(self, store=None):
        super().__init__()
        self.body, self.head = create_network()[:-1], create_network()[-1]
        self.features, self.outside = {}, store is not None

        def store_output(layer, inputs, output):
            (self.features if store is None else store)["last"] = output

        self.body.register_forward_hook(store_output)

    def forward(self, clips):
        self.body(clips)
        return self.head((FEATURES if self.outside else self.features)["last"])


@pytest.mark.slow
@pytest.mark.parametrize("grad", [False, True])
def test_engine_supports_hook_that_stores_features_on_module(grad):
    module = HookedNetwork().eval()
    with torch.set_grad_enabled(grad):
        module(torch.zeros(1, 3, 4, 24, 24))
    stale = module.features["last"]
    copy_for_inference(module)(CLIPS[0][None])
    assert module.features["last"] is stale
    assert count_replicas(module)


def test_engine_uses_one_replica_when_hook_stores_features_globally():
    assert count_replicas(HookedNetwork(FEATURES)) == 1


@pytest.mark.slow
def test_self_check_fails_when_replicas_share_state():
    barrier = threading.Barrier(2, timeout=1)

    class ThroughAGlobal(nn.Module):
        def forward(self, values):
            FEATURES["last"] = values.clone()
            if threading.current_thread() is not threading.main_thread():
                with suppress(threading.BrokenBarrierError):
                    barrier.wait()  # Another replica writes between this write and the read.
            return FEATURES["last"]

    module = create_network().insert(0, ThroughAGlobal())
    methods = []
    actual, _ = run_engine(module, CLIPS, prepare=lambda engine: methods.append(engine.method))
    assert methods == ["folded replicas"]  # A traced graph has no global.
    assert_norms_close(actual, compute_expected_norms(create_network(), CLIPS, [1] * 4), 1e-3)


def test_engine_supports_forward_patched_with_closure():
    module = create_network()
    original = module[0].forward
    module[0].forward = lambda clips: 2 * original(clips)
    assert count_replicas(module) == 4


@pytest.mark.slow
@pytest.mark.parametrize("normalize", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_engine_uses_fast_path_with_weight_norm(normalize):
    module = create_network()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        normalize(module[0])
    assert count_replicas(module) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
def test_engine_supports_activation_checkpointing(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, clips):
            return checkpoint(self[1], self[0](clips), use_reentrant=reentrant)

    count_replicas(Checkpointed(create_network()[0], create_network()[1:]))


def test_copy_raises_when_weights_are_uninitialized():
    for module in (create_network().to("meta"), nn.LazyLinear(3)):
        with pytest.raises(vi.InputError, match="no weights yet"):
            create_classifier(module)


def test_copy_converts_plain_tensor_attributes():
    module = create_network().half()
    module.mix, module.order = torch.eye(3).half(), torch.arange(3)
    copied = copy_for_inference(module, torch.device("meta"))
    assert (copied.mix.device.type, copied.mix.dtype) == ("meta", torch.float32)
    assert (copied.order.device.type, copied.order.dtype) == ("meta", torch.int64)
    assert module.mix.dtype == torch.float16


def test_disable_tf32_overrides_and_restores_caller_settings():
    backends = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    with disable_tf32():  # Puts back what this test changes.
        backends.cudnn.allow_tf32 = True
        torch.set_float32_matmul_precision("medium")
        with disable_tf32():
            assert [switch.fp32_precision for switch in switches] == ["ieee"] * 3
            assert not backends.cuda.matmul.allow_tf32
            with backends.cudnn.flags(enabled=False):  # As networks with an LSTM often do.
                pass
        assert [switch.fp32_precision for switch in switches] == ["tf32", "tf32", "bf16"]
        assert torch.get_float32_matmul_precision() == "medium"
