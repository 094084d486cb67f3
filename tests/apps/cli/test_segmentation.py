"""Object segmentation through the commands."""

import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.commands import run_command
from tests.helpers.segmentation import (
    create_true_mask,
    has_distinct_samples,
    select_masks,
    write_mask_dataset,
)
from vidinterp.annotations.mask_png import load_mask, save_mask
from vidinterp.models.detectors.segmenter import append_mask_channel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_mask_dataset(tmp_path_factory.mktemp("masks"))


def test_commands_train_and_apply_convlstm(dataset, tmp_path):
    manifest, truth = dataset.truth.with_name("manifest.csv"), dataset.truth
    model, run, picks, masks = (tmp_path / name for name in ("model", "run", "p.csv", "masks"))
    for video, frame, file in select_masks(dataset, "frame in [1, 5, 8]").itertuples(index=False):
        save_mask(load_mask(file), tmp_path / "drawn" / video / f"{frame}.png")
    drawn = ["--labels", tmp_path / "drawn"]
    tiny_options = "--network convlstm --encoder tiny --size 16 --steps 150 --batch 4"
    run_command("train", manifest, *drawn, "--out", model, *tiny_options.split())
    table = run_command("evaluate", manifest, "--detector", model, "--truth", truth, "--csv")
    rows = [line.split(",") for line in table.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["all", "4"], ["seen", "2"], ["unseen", "2"]]
    assert float(rows[0][2]) > 0.6  # Marking both objects, or standing still, gives under 0.6.

    run_command("segment", manifest, "--detector", model, *drawn, "--out", masks)
    table = run_command("evaluate", "--masks", masks, "--truth", truth, "--csv")
    assert float(table.splitlines()[1].split(",")[2]) > 0.6
    run_command("uncertainty", manifest, "--detector", model, "--out", run)
    run_command("select", run, *drawn, "--budget", 4, "--out", picks)
    assert len(set(pd.read_csv(picks).query("frame not in [1, 5, 8]").index)) == 4

    segmenter = vi.load_detector(model)
    _, features, drawn = next(
        segmenter.iter_clips(vi.Video(dataset.videos["path"][0]), {0: create_true_mask(0, 0)})
    )
    assert has_distinct_samples(segmenter, append_mask_channel(features, drawn == 1)[None])
