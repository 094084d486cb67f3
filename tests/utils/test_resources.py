import os
import pty
import shlex
import subprocess
import sys

import pytest

from vidinterp.utils import resources

SLURM_TASK = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "0"}
PTY_STEP = SLURM_TASK | {"SLURM_PTY_PORT": "40405"}
TORCHRUN_WORKER = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SLURM_TASK, (0, 4, 0)),
        (PTY_STEP, (0, 1, 0)),
        (PTY_STEP | {"SLURM_PROCID": "3", "SLURM_LOCALID": "1"}, (3, 4, 1)),
        (PTY_STEP | TORCHRUN_WORKER, (1, 2, 1)),
    ],
)
def test_get_worker_info_follows_launcher_variables(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert resources.get_worker_info() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell_option", "has_terminal", "expected_count"),
    [
        pytest.param("-ic", True, 1, id="interactive shell"),
        pytest.param("-c", True, 4, id="script under --pty"),
        pytest.param("-mc", False, 4, id="step launched from an interactive shell"),
    ],
)
def test_get_worker_info_has_one_worker_only_in_interactive_shell(
    tmp_path, shell_option, has_terminal, expected_count
):
    output_path = tmp_path / "count"
    code = "from vidinterp.utils.resources import get_worker_info as f; print(f().world_size)"
    command = f"SLURM_TASK_PID=$$ {shlex.join([sys.executable, '-c', code])} > {output_path}; exit"
    controller, terminal = pty.openpty()
    # The first terminal that a session leader opens becomes its controlling terminal.
    device_path = os.ttyname(terminal) if has_terminal else os.devnull
    shell = shlex.join(["bash", "--norc", shell_option, command])
    subprocess.run(
        ["bash", "-c", f"exec {shell} <> {device_path} 2>&0"],
        env=os.environ | PTY_STEP | {"HISTFILE": os.devnull},
        start_new_session=True,
        check=True,
        timeout=60,
    )
    os.close(controller)
    os.close(terminal)
    assert int(output_path.read_text()) == expected_count
