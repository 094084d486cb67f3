"""Training with several workers, and their rendezvous."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.helpers import regression_job as job
from vidinterp.errors import InputError
from vidinterp.training import distributed
from vidinterp.training.distributed import get_rendezvous_address


@pytest.mark.slow
def test_fit_model_averages_gradients_of_two_srun_workers(tmp_path):
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}
    slurm |= {"SLURM_JOB_ID": str(os.getpid()), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, job.__file__, tmp_path],
            env=os.environ | slurm | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    module = job.create_network()
    optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0)
    for step, lr in enumerate([0.2, 0.1]):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        for rank in range(2):
            rng = np.random.default_rng([0, step, rank])
            rng.integers(2**63)  # torch's seed is drawn first
            (job.compute_loss(module, job.sample_batch(rng, 0)) / 2).backward()
        optimizer.step()
    for rank in range(2):
        assert_close(load_file(tmp_path / f"plain{rank}.safetensors"), dict(module.state_dict()))
    assert_close(
        load_file(tmp_path / "noisy0.safetensors"),
        load_file(tmp_path / "noisy1.safetensors"),
        atol=0,
        rtol=0,
    )


@pytest.fixture
def slurm_task(monkeypatch):
    """The environment of rank 0 of three tasks, with the rendezvous on a free local port."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    variables = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "3", "SLURM_LOCALID": "0"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    monkeypatch.setattr(distributed, "TIMEOUT", timedelta(seconds=1))
    with mock.patch.dict(os.environ, variables):
        yield


def test_fit_model_runs_as_one_worker_in_interactive_slurm_shell(slurm_task):
    os.environ["SLURM_PTY_PORT"] = "40405"
    assert_close(
        job.train_network(job.create_network(), steps=150)["0.weight"][0],
        job.SLOPES,
        atol=0.01,
        rtol=0,
    )
    assert not torch.distributed.is_initialized()


@pytest.mark.slow
def test_fit_model_names_missing_ranks(slurm_task, monkeypatch, capsys):
    monkeypatch.setattr("vidinterp.utils.concurrency.FIRST_WAIT_MESSAGE_SECONDS", 0.2)
    with pytest.raises(InputError, match=r"ranks \[1, 2\]"):
        job.train_network(job.create_network())
    assert "ranks [1, 2]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [("n1", "n1"), ("gpu[07-09,12],big1", "gpu07"), ("a3,b[1-2]", "a3"), ("r[1-2]n[3,5]", "r1n3")],
)
def test_rendezvous_address_is_first_slurm_host(monkeypatch, hosts, expected):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setenv("SLURM_STEP_NODELIST", hosts)
    assert get_rendezvous_address()[0] == expected
