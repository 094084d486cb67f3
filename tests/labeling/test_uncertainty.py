"""Frame uncertainty by Monte Carlo dropout."""

import copy
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn

import vidinterp as vi
from tests.helpers import detectors
from tests.helpers.detectors import FRAME_COUNT, Net, create_wrapped_detector, write_squares
from vidinterp.labeling.uncertainty import compute_frame_uncertainty, compute_video_seed


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("squares")


@pytest.fixture(scope="module")
def videos(data_directory):
    return write_squares(data_directory)[0]


@pytest.fixture(scope="module")
def run(videos, tmp_path_factory):
    return vi.uncertainty(create_wrapped_detector(), videos, tmp_path_factory.mktemp("run"))


def test_frame_uncertainty_counts_only_pixels_above_tau():
    mean = torch.tensor([[[0.9, 0.5, 0.25, 0.0]], [[0.25, 0.1, 0.0, 0.2]]])
    values = compute_frame_uncertainty(mean, 0.25)
    assert values[0].item() == pytest.approx(-(math.log(0.9) + math.log(0.5)) / 2)
    assert values[1].isnan()


@pytest.mark.slow
def test_uncertainty_equals_definition(videos, tmp_path):
    module, video = Net().eval(), vi.Video(videos["path"][0])
    detector = create_wrapped_detector(module, frames=FRAME_COUNT, size=(32, 48), mean=0, std=1)
    run = vi.uncertainty(detector, videos[:1], tmp_path, seed=3, tau=0.5)

    kept = (
        np.random.default_rng(compute_video_seed(3, video)).random((10, 8, 1, 1, 1), np.float32)
        >= 0.5
    )
    clip = torch.from_numpy(video.frames(range(FRAME_COUNT))).permute(3, 0, 1, 2)[None] / 255
    with torch.no_grad():
        features = module.trunk(clip).relu()
        maps = [module.last(features * torch.from_numpy(mask) * 2).sigmoid() for mask in kept]
    mean = np.mean([probabilities[0, 0].numpy() for probabilities in maps], axis=0)
    expected = [-np.log(p[p > 0.5]).mean() if p.max() > 0.5 else math.nan for p in mean]
    assert 0 < np.isnan(expected).sum() < FRAME_COUNT
    np.testing.assert_allclose(run.frames["uncertainty"], expected, rtol=1e-4)
    np.testing.assert_allclose(run.maps("v0"), mean, atol=0.51 / 255)


def test_uncertainty_covers_each_training_frame(run):
    assert run.frames["video"].unique().tolist() == ["v0", "v1", "v2", "v3"]
    assert run.frames["frame"].tolist() == [*range(FRAME_COUNT)] * 4
    assert run.frames["uncertainty"].nunique() == 4 * FRAME_COUNT
    assert run.maps("v1").shape == (FRAME_COUNT, 32, 48)


def test_dropout_masks_depend_only_on_seed_and_content(run, videos, tmp_path):
    renamed = pd.DataFrame({"path": [str(shutil.copytree(videos["path"][2], tmp_path / "other"))]})
    expected = run.frames.query("video == 'v2'")["uncertainty"].tolist()
    same, other = (
        vi.uncertainty(create_wrapped_detector(), renamed, tmp_path / f"{s}", seed=s)
        for s in (0, 1)
    )
    assert same.frames["uncertainty"].tolist() == expected
    assert other.frames["uncertainty"].tolist() != expected


def test_uncertainty_preserves_module_and_generator(videos, tmp_path):
    module = Net().double()
    weights, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    vi.uncertainty(create_wrapped_detector(module), videos[:1], tmp_path)
    torch.testing.assert_close(module.state_dict(), weights, atol=0, rtol=0)
    assert all(layer.training and not layer._forward_hooks for layer in module.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_uncertainty_resumes_only_with_same_weights(run, videos, tmp_path):
    calls = []
    module = Net(lambda n, x: calls.append(1) or n.last(n.dropout(x)))
    with_missing_video = videos.assign(
        path=videos["path"].replace(videos["path"][0], str(tmp_path / "no.mp4"))
    )
    run_directory = tmp_path / "run"
    assert vi.uncertainty(
        create_wrapped_detector(module), with_missing_video, run_directory
    ).failures["video"].tolist() == ["v0"]
    assert_frame_equal(
        vi.uncertainty(create_wrapped_detector(module), videos, run_directory).frames, run.frames
    )
    calls.clear()
    vi.uncertainty(create_wrapped_detector(module), videos, run_directory)
    assert len(calls) == 1  # The fixed clip, which identifies the model.
    nn.init.ones_(module.last.bias)
    with pytest.raises(vi.InputError, match="weights"):
        vi.uncertainty(create_wrapped_detector(module), videos, run_directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Net(dropout=nn.Identity()), "identical"),
        (Net(lambda n, x: n.last(n.dropout(x)) * math.nan), "returns NaN"),
    ],
)
def test_uncertainty_leaves_directory_usable_when_detector_is_invalid(
    videos, tmp_path, module, message
):
    with pytest.raises(vi.InputError, match=message):
        vi.uncertainty(create_wrapped_detector(module, frames=2), videos, tmp_path)
    assert (
        len(vi.uncertainty(create_wrapped_detector(), videos[:1], tmp_path).frames) == FRAME_COUNT
    )


@pytest.mark.slow
def test_torchrun_workers_reproduce_single_process_results(run, data_directory, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [*command, detectors.__file__, data_directory, tmp_path], env=env, check=True, timeout=600
    )
    assert_frame_equal(vi.open_run(tmp_path / "run").frames, run.frames)
