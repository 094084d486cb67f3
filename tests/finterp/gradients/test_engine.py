"""The engine gives plain autograd's results by its fastest method, or falls back and says so."""

import threading
from contextlib import closing, suppress
from itertools import cycle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.helpers.gradient_checks import (
    Apply,
    assert_norms_close,
    compute_expected_norms,
    run_engine,
)
from tests.helpers.networks import create_random_clips
from tests.helpers.scanning import create_network
from vidinterp.finterp.gradients import engine as engine_module
from vidinterp.finterp.gradients import memory, selection
from vidinterp.finterp.gradients.batched import BatchedExecutor
from vidinterp.finterp.gradients.engine import GradientEngine, Request
from vidinterp.finterp.gradients.reference import GradientEvaluator
from vidinterp.finterp.gradients.replicas import ReplicaExecutor
from vidinterp.finterp.gradients.self_check import Verdict
from vidinterp.models.torch_utils import copy_for_inference

pytestmark = pytest.mark.usefixtures("four_threads")
CLIPS = create_random_clips(6, 4, 24)
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(autouse=True)
def _bfloat16_on_any_cpu(monkeypatch):
    native = engine_module.get_half_dtype
    monkeypatch.setattr(engine_module, "get_half_dtype", lambda d: native(d) or torch.bfloat16)


def check_engine(module, precision="auto", **options):
    """Compare the engine with autograd. Return its precision and its final batch size."""
    actual, executor = run_engine(module, CLIPS, precision, **options)
    expected = compute_expected_norms(copy_for_inference(module), CLIPS, [1] * 6, torch.float32)
    assert_norms_close(actual, expected, 1e-3 if actual.precision[0] == "float32" else 0.03)
    return actual.precision[0], executor.batch_size if executor else 0


def insert_step(function):
    return create_network().insert(1, Apply(function))


def set_method_times(monkeypatch, replicas, batched):
    """Replace the measured times, on which the choice of a method depends."""
    measure = selection.ExecutorSelector._measure_signature

    def measure_signature(selector, executor):
        seconds = batched if executor.is_asynchronous else replicas
        return Verdict("", seconds, measure(selector, executor).signature)

    monkeypatch.setattr(selection.ExecutorSelector, "_measure_signature", measure_signature)


@pytest.mark.slow
def test_engine_uses_replicas_for_ordinary_network(capsys):
    assert check_engine(create_network()) == ("bfloat16", 4)
    assert check_engine(create_network(), "float32") == ("float32", 4)
    assert check_engine(insert_step(lambda x: x.view(-1).view(x.shape))) == ("bfloat16", 4)
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_engine_uses_float32_when_half_precision_disagrees(capsys):
    assert check_engine(insert_step(lambda x: 5 * ((x + 3000) - 3000))) == ("float32", 4)
    assert "bfloat16 is off by" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample_count", "batched_seconds", "expected"),
    [(100, 0.001, ReplicaExecutor), (10**5, 0.001, BatchedExecutor), (10**5, 0.1, ReplicaExecutor)],
)
def test_engine_batches_only_when_it_pays(monkeypatch, sample_count, batched_seconds, expected):
    set_method_times(monkeypatch, 0.01, batched_seconds)
    actual, executor = run_engine(create_network(), CLIPS, sample_count=sample_count)
    assert type(executor) is expected
    assert_norms_close(actual, compute_expected_norms(create_network(), CLIPS, [1] * 6), 1e-4)


def test_engine_keeps_replicas_when_network_branches_on_values(monkeypatch):
    set_method_times(monkeypatch, 0.01, 0.001)
    module = insert_step(lambda x: x if x.mean() > 0 else -x)
    assert check_engine(module, "float32", sample_count=10**5) == ("float32", 4)


def test_engine_uses_plain_loop_when_no_method_runs(capsys):
    class NeedsContiguousWeights(nn.Sequential):
        def forward(self, clips):
            assert self[0].weight.is_contiguous() and clips.abs().max() > 0, "custom kernel"  # noqa: PT018
            return super().forward(clips)

    assert check_engine(NeedsContiguousWeights(*create_network())) == ("float32", 0)
    assert capsys.readouterr().err.count("failed (custom kernel") == 2


def test_replicas_do_not_share_module_state():
    barriers = []

    class StoresActivation(nn.Module):
        def forward(self, values):
            self.stored = values
            for barrier in barriers:  # Another replica writes between this write and the read.
                with suppress(threading.BrokenBarrierError):
                    barrier.wait()
            return self.stored

    module = create_network().insert(0, StoresActivation())
    barrier = threading.Barrier(2, timeout=5)
    actual, executor = run_engine(module, CLIPS, prepare=lambda _: barriers.append(barrier))
    assert (executor.batch_size, barrier.broken) == (4, False)
    assert_norms_close(actual, compute_expected_norms(create_network(), CLIPS, [1] * 6), 1e-4)


def test_engine_accepts_recurrent_network_that_overwrites_input():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(72, 3, num_layers=2, dropout=0.5, batch_first=True)

        def forward(self, clips):
            return 5 * self.lstm(clips.mul_(2).mean(-1).transpose(1, 2).flatten(2))[0][:, -1]

    torch.manual_seed(0)
    assert check_engine(Recurrent(), "float32") == ("float32", 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("errors", "expected", "message"),
    [
        ([torch.OutOfMemoryError()], ("bfloat16", 2), "batches of 2"),
        ([torch.OutOfMemoryError()] * 3, ("float32", 0), "plain loop"),
        ([RuntimeError("no kernel")], ("float32", 0), "no kernel"),
    ],
)
def test_engine_recovers_from_failed_batch(capsys, errors, expected, message):
    def inject_errors(engine):
        launch_batch, remaining = engine.executor.launch_batch, list(errors)

        def launch_or_raise(*arguments):
            if remaining:
                raise remaining.pop()
            return launch_batch(*arguments)

        engine.executor.launch_batch = launch_or_raise

    assert check_engine(create_network(), prepare=inject_errors) == expected
    assert message in capsys.readouterr().err


def test_engine_repeats_overflowed_sample_in_float32():
    armed = []
    module = insert_step(lambda x: x * torch.inf if armed and x.dtype != torch.float32 else x)
    assert check_engine(module, prepare=armed.append) == ("float32", 4)


@pytest.mark.slow
def test_engine_closes_executor_when_plain_loop_needs_its_memory(capsys):
    engines = []

    def overflow_then_run_out(values):
        if engines and values.dtype != torch.float32:
            return values * torch.inf
        if engines and engines[0].executor:
            raise torch.OutOfMemoryError
        return values

    assert check_engine(insert_step(overflow_then_run_out), prepare=engines.append) == (
        "float32",
        0,
    )
    assert "out of memory" in capsys.readouterr().err


def test_batch_size_follows_free_memory(monkeypatch):
    little = memory.psutil.virtual_memory()._replace(available=1000)
    assert (
        BatchedExecutor(
            create_network().eval(), CLIPS[0], torch.float32, use_compiler=False
        ).batch_size
        > 8
    )
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: little)
    assert (
        BatchedExecutor(
            create_network().eval(), CLIPS[0], torch.float32, use_compiler=False
        ).batch_size
        == 1
    )
    assert check_engine(create_network()) == ("bfloat16", 1)


@pytest.mark.slow
def test_requests_share_batches_and_repeat_only_misclassified_samples():
    torch.manual_seed(0)
    module, inputs = nn.Linear(4, 3), 3 * torch.randn(24, 4)
    predicted = module(inputs).argmax(1).tolist()
    executor = BatchedExecutor(module, inputs[0], torch.float32, use_compiler=False)
    launch_batch = executor.launch_batch

    @given(
        st.lists(st.integers(0, 2), min_size=24, max_size=24), st.integers(1, 7), st.integers(1, 9)
    )
    def check(labels, request_size, batch_size):
        sizes = []
        executor.resize(batch_size)
        executor.launch_batch = lambda x, targets: sizes.append(len(x)) or launch_batch(x, targets)
        parts = [slice(start, start + request_size) for start in range(0, 24, request_size)]
        requests = [Request(inputs[part], labels[part]) for part in parts]
        for request in requests:
            engine.submit(request)
        assert set(sizes) == {batch_size}
        engine.flush()
        assert sum(sizes) == 24 + np.not_equal(labels, predicted).sum()
        for request, part in zip(requests, parts, strict=True):
            expected = compute_expected_norms(module, inputs[part], labels[part])
            assert_norms_close(request.get_norms(), expected, 1e-4)

    with closing(GradientEngine(module, "net", cycle(inputs), "float32", 1)) as engine:
        engine.close()
        engine.executor = executor
        check()


def count_reference_passes(monkeypatch):
    calls, measure = [], GradientEngine._run_reference
    monkeypatch.setattr(GradientEngine, "_run_reference", lambda *a: calls.append(1) or measure(*a))
    return calls


@pytest.mark.slow
def test_cached_verdict_skips_self_check_until_model_changes(monkeypatch):
    calls = count_reference_passes(monkeypatch)
    for module, expected_count in [
        (insert_step(torch.tanh), 3),
        (insert_step(torch.tanh), 0),
        (insert_step(torch.sin), 3),  # The same layers and weights, with other code.
        (insert_step(torch.sin), 0),
        (create_network(seed=1).insert(1, Apply(torch.sin)), 3),
    ]:
        calls.clear()
        assert check_engine(module, "float32") == ("float32", 4)
        assert len(calls) == expected_count


@pytest.mark.slow
def test_cached_verdict_does_not_admit_changed_code_that_fails_self_check():
    assert check_engine(insert_step(lambda x: 5 * x)) == ("bfloat16", 4)
    assert check_engine(insert_step(lambda x: 5 * ((x + 3000) - 3000))) == ("float32", 4)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["", "[1]", '{"replicas in float32": 3}'])
def test_damaged_verdict_file_is_ignored(tmp_path, monkeypatch, text):
    check_engine(create_network(), "float32")
    (path,) = tmp_path.rglob("self-checks/*.json")
    path.write_text(text)
    calls = count_reference_passes(monkeypatch)
    assert (check_engine(create_network(), "float32"), len(calls)) == (("float32", 4), 3)


@pytest.mark.gpu
@requires_cuda
def test_cuda_graphs_agree_with_cpu_and_yield_to_branching():
    assert check_engine(create_network(), device="cuda:0") == ("float16", 10)
    assert check_engine(create_network(), "float32", device="cuda:0") == ("float32", 10)
    branching = insert_step(lambda x: x if x.mean() > 0 else -x)
    assert check_engine(branching, device="cuda:0", sample_count=10**5) == ("float16", 4)


@pytest.mark.gpu
@requires_cuda
def test_batched_executor_shrinks_when_gpu_memory_runs_out():
    module, sample = (
        copy_for_inference(create_network(), torch.device("cuda:0")),
        create_random_clips(1, 16, 256)[0].cuda(),
    )
    expected = GradientEvaluator(module, sample.device).measure_sample(sample, 1)
    executor = BatchedExecutor(module, sample, torch.float16, use_compiler=False)
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.mem_get_info()[1])
    try:
        selection.allocate_batch(executor, 64)
        (actual,) = executor.launch_batch([sample], [1])()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        executor.close()
    assert 1 < executor.batch_size < 64
    assert actual.norms[1] == pytest.approx(expected.norms[1], rel=0.01)


def test_free_host_bytes_keeps_to_control_group_limit(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/slurm/job_7/step_0\n")
    job = tmp_path / "sys/fs/cgroup/slurm/job_7"
    (job / "step_0").mkdir(parents=True)
    (job / "step_0/memory.max").write_text("max\n")
    assert memory.get_free_host_bytes(tmp_path) > 10**8
    (job / "memory.max").write_text(f"{memory.psutil.Process().memory_info().rss + 10**7}\n")
    assert memory.get_free_host_bytes(tmp_path) < 10**8
