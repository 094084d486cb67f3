import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.models import detection

import vidinterp as vi
from tests.helpers.numbered_videos import read_frame_number, write_numbered_video
from vidinterp.annotations.boxes import NO_BOX, TRACK_COLUMNS

ROWS = [
    ("a", 1, "0", "dog", 10, 10, 40, 50),
    ("a", 9, "0", "dog", 26, 10, 56, 50),
    ("a", 9, "1", "cat", 150, 20, 170, 90),
    ("short", 1, None, None, *NO_BOX),
    ("held out", 0, "0", "ant", 10, 10, 40, 50),
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The paths of the labels and the manifest, in the layout of the demo."""
    (directory := tmp_path_factory.mktemp("clips") / "demo/synthetic").mkdir(parents=True)
    names, frame_counts = ["a", "short", "held out"], [11, 2, 3]
    for name, frame_count in zip(names, frame_counts, strict=True):
        write_numbered_video(directory / f"{name}.mp4", frame_count)
    columns = {"video": names, "path": [f"{n}.mp4" for n in names]}
    paths = directory.parent / "labels.csv", directory / "manifest.csv"
    pd.DataFrame(ROWS, columns=TRACK_COLUMNS).to_csv(paths[0], index=False)
    pd.DataFrame(columns | {"split": ["train", "train", "test"]}).to_csv(paths[1], index=False)
    return paths


def test_dataset_returns_clips_boxes_and_weights(inputs):
    dataset = vi.SparseClipDataset(*inputs, 3, 2, sigma=1, method="linear", size=(48, 320))
    assert dataset.classes == ["ant", "cat", "dog"]
    first, last, short = dataset
    assert [item["frames"].tolist() for item in (first, last)] == [[1, 3, 5], [5, 7, 9]]
    assert [read_frame_number(f.permute(1, 2, 0) * 255) for f in last["clip"]] == [5, 7, 9]
    assert first["weights"].tolist() == pytest.approx(np.exp([0, -0.5, -2]))
    assert first["boxes"][1, 0].tolist() == pytest.approx([28, 5, 88, 25])
    assert first["labels"].tolist() == [[3, 0], [3, 2], [3, 2]]
    assert last["boxes"][2, 1].tolist() == pytest.approx([300, 10, 320, 45])
    assert short["weights"].tolist() == [1, 0, 0]
    assert not short["labels"].any()


def test_dataset_gives_box_without_label_the_class_of_its_video(inputs):
    videos = vi.read_manifest(inputs[1]).assign(label=["walk", "sit", "run"])
    labels = pd.DataFrame(ROWS, columns=TRACK_COLUMNS).drop(columns="label")
    dataset = vi.SparseClipDataset(labels, videos, 1, method="linear")
    assert dataset.classes == ["run", "walk"]
    assert dataset[0]["labels"].tolist() == [[2, 0]]


@pytest.mark.parametrize("options", [{"frames": 0}, {"size": 64}, {"sigma": -1}, {"method": "x"}])
def test_dataset_raises_on_invalid_parameter(inputs, options):
    with pytest.raises(vi.InputError, match=f"{next(iter(options))} must be"):
        vi.SparseClipDataset(*inputs, **options)


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataset_gives_equal_batches_in_workers(inputs, start_method):
    dataset = vi.SparseClipDataset(*inputs, frames=3)
    (expected,) = DataLoader(dataset, 3)
    (actual,) = DataLoader(dataset, 3, num_workers=1, multiprocessing_context=start_method)
    assert actual.pop("video") == expected.pop("video") == ["a", "a", "short"]
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_guide_trains_a_torchvision_detector(inputs, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/guide/own-training.md").read_text("utf-8")
    code = re.search(r"```python\n(.*?)```", guide, re.S)[1]
    assert len(code.splitlines()) < 30
    initial_state = {}

    def create_tiny_detector(num_classes):
        backbone = torch.nn.Conv2d(3, 2, 16, 16)
        backbone.out_channels = 2
        model = detection.FasterRCNN(
            backbone,
            min_size=96,
            rpn_anchor_generator=detection.rpn.AnchorGenerator(((32,),), ((1.0,),)),
            box_head=detection.faster_rcnn.TwoMLPHead(2 * 7 * 7, 8),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, num_classes),
        )
        initial_state.update({name: value.clone() for name, value in model.state_dict().items()})
        return model

    monkeypatch.setattr(detection, "fasterrcnn_mobilenet_v3_large_320_fpn", create_tiny_detector)
    monkeypatch.chdir(inputs[0].parents[1])
    exec(code.replace("num_workers=2", "num_workers=0"), {"__name__": "__main__"})
    state = torch.load("detector.pt", weights_only=True)
    assert all(value.isfinite().all() for value in state.values())
    name = "roi_heads.box_predictor.bbox_pred.weight"  # Only a true box gives it a gradient.
    assert (state[name] - initial_state[name]).abs().max() > 1e-4
