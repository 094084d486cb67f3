"""The training loop: its schedule, its seeds and its checkpoints."""

import hashlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from tests.helpers import regression_job as job
from vidinterp.errors import InputError
from vidinterp.models.torch_utils import compute_fingerprint
from vidinterp.training import loop


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """The checkpoint of a job that was stopped during its eighth step."""
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    calls = iter(range(100))

    def interrupt_eighth_step(module, batch):
        if next(calls) == 7:
            raise KeyboardInterrupt
        return job.compute_loss(module, batch)

    path = tmp_path / "checkpoint.safetensors"
    with pytest.raises(KeyboardInterrupt):
        job.train_network(
            job.create_network(noisy=True), interrupt_eighth_step, checkpoint=path, inputs="a"
        )
    return path


@pytest.mark.slow
def test_fit_model_learns_inside_no_grad():
    module = job.create_network()
    with torch.no_grad():
        weights = job.train_network(module, steps=150)
    assert_close(weights["0.weight"][0], job.SLOPES, atol=0.01, rtol=0)
    assert not module.training


def test_fit_model_uses_only_its_seed():
    results = []
    for caller_seed, seed in [(1, 0), (2, 0), (1, 5)]:
        initial_state = torch.manual_seed(caller_seed).get_state()
        results.append(job.train_network(job.create_network(noisy=True), seed=seed)["2.weight"])
        assert torch.equal(torch.get_rng_state(), initial_state)
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_fit_model_resumes_to_uninterrupted_weights(checkpoint, capsys):
    resumed = job.train_network(job.create_network(noisy=True), checkpoint=checkpoint, inputs="a")
    assert "step 7 of 20" in capsys.readouterr().err
    assert_close(resumed, job.train_network(job.create_network(noisy=True)), atol=0, rtol=0)


@pytest.mark.parametrize("change", [{"inputs": "b"}, {"seed": 1}, {"steps": 21}])
def test_fit_model_raises_when_checkpoint_is_from_another_job(checkpoint, change):
    with pytest.raises(InputError, match="other data"):
        job.train_network(
            job.create_network(noisy=True), checkpoint=checkpoint, **{"inputs": "a"} | change
        )


def test_fit_model_raises_when_checkpoint_is_damaged(checkpoint):
    checkpoint.write_bytes(checkpoint.read_bytes()[:-10])
    with pytest.raises(InputError, match="damaged"):
        job.train_network(job.create_network(noisy=True), checkpoint=checkpoint, inputs="a")


def test_fit_model_keeps_weights_when_loss_is_not_finite():
    module = job.create_network()
    with pytest.raises(InputError, match="not finite at step 1 "):
        job.train_network(module, lambda module, batch: job.compute_loss(module, batch) * torch.nan)
    assert_close(module.state_dict(), job.create_network().state_dict())


def test_fit_model_resumes_format_1_checkpoint(tmp_path):
    """The job id of a stored checkpoint has the optimizer's repr without any scheduler's keys."""
    module, path = job.create_network(), tmp_path / "checkpoint.safetensors"
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.2, weight_decay=0)
    settings = f"('a', 20, 0, 'cosine', 1, {optimizer!r}, '{compute_fingerprint(module)}')"
    weights = {"0.weight": torch.full((1, 3), 7.0), "0.bias": torch.ones(1)}
    metadata = {"job": hashlib.sha256(settings.encode()).hexdigest(), "done": "20"}
    save_file({f"module/{name}": tensor for name, tensor in weights.items()}, path, metadata)
    assert_close(dict(job.train_network(module, checkpoint=path, inputs="a")), weights)


def test_fit_model_warms_up_then_decays_learning_rate():
    module, rates = job.create_network(), []
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    loop.fit_model(module, job.sample_batch, job.compute_loss, steps=40, optimizer=optimizer)
    expected = [0.01 * (1 + np.cos(np.pi * step / 40)) / 2 for step in range(40)]
    assert rates == pytest.approx([expected[0] / 2, *expected[1:]])
