"""Labeling jobs on a GPU: repeatability, exact resumption and agreement with the CPU."""

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from PIL import Image

import vidinterp as vi
from tests.helpers.detectors import (
    HEIGHT,
    WIDTH,
    create_wrapped_detector,
    interrupt_training,
    write_squares,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]
NETWORKS = ["light", "capsule", "convlstm"]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """The manifest, the dense boxes, and a directory with the masks of two frames per video."""
    directory = tmp_path_factory.mktemp("squares")
    videos, truth = write_squares(directory)
    for row in truth[truth["frame"].isin([1, 11])].itertuples():
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        mask[row.y1 : row.y2, row.x1 : row.x2] = 1
        (directory / "masks" / row.video).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(directory / "masks" / row.video / f"{row.frame}.png")
    return videos, truth, directory / "masks"


def train_network(dataset, network, output_directory, steps=6):
    videos, _, mask_directory = dataset
    options = {"network": network, "encoder": "tiny", "size": 64, "steps": steps, "batch": 4}
    return vi.train_detector(videos, mask_directory, output_directory, device="cuda", **options)


@pytest.mark.parametrize("network", NETWORKS)
def test_resumed_training_equals_uninterrupted_training(dataset, network, tmp_path):
    expected = train_network(dataset, network, tmp_path / "uninterrupted")
    with interrupt_training(3):
        train_network(dataset, network, tmp_path / "resumed")
    assert train_network(dataset, network, tmp_path / "resumed").settings == expected.settings


@pytest.mark.parametrize("network", [*NETWORKS, "wrapped"])
def test_uncertainty_is_repeatable_and_agrees_with_cpu(dataset, network, tmp_path):
    is_wrapped = network == "wrapped"
    detector = (
        create_wrapped_detector()
        if is_wrapped
        else train_network(dataset, network, tmp_path / "model", 20)
    )
    # With tau=0, rounding cannot move a pixel across the threshold.
    first, second, expected = (
        vi.uncertainty(detector, dataset[0], tmp_path / str(index), tau=0, device=device).frames
        for index, device in enumerate(["cuda", "cuda", "cpu"])
    )
    assert expected["uncertainty"].nunique() > 40
    assert_frame_equal(first, second, check_exact=True)
    assert_frame_equal(first, expected, rtol=5e-3)


def test_study_is_repeatable(dataset, tmp_path):
    videos, truth, _ = dataset
    grid = [{"strategy": "apu", "budgets": ["10%", "25%"]}]
    options = {"encoder": "tiny", "size": 32, "steps": 30, "batch": 4, "device": "cuda"}
    first, second = (vi.study(videos, truth, tmp_path / name, grid, 1, **options) for name in "ab")
    assert_frame_equal(first.rounds, second.rounds, check_exact=True)
    for key in first.rounds["model"]:
        detectors = [vi.load_detector(study.path / "models" / key) for study in (first, second)]
        assert detectors[0].settings == detectors[1].settings
