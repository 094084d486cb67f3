import numpy as np
import pytest
import torch

import vidinterp as vi
from tests.helpers.sam2 import TINY_SIZE, run_transformers_loop
from tests.helpers.segmentation import FRAME_COUNT, select_masks, write_mask_dataset
from vidinterp.annotations.mask_png import load_mask
from vidinterp.models.sam2 import memory
from vidinterp.models.sam2.checkpoint import resolve_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def segmenter(sam2_checkpoint):
    return vi.load_sam2_segmenter(sam2_checkpoint, device="cpu")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_mask_dataset(tmp_path_factory.mktemp("dataset"))


@torch.no_grad()
def test_module_matches_transformers_loop_and_keeps_memory(segmenter, sam2_checkpoint):
    frames = np.random.default_rng(0).integers(0, 256, (4, TINY_SIZE, TINY_SIZE, 3), np.uint8)
    mask = np.pad(np.ones((20, 30), bool), [(10, 34), (20, 14)])
    checkpoint = resolve_checkpoint(sam2_checkpoint, None)
    expected = np.array([*run_transformers_loop(checkpoint, frames, mask, memory.FRAME_COUNT)])
    clips = segmenter.encoder.prepare_inputs(torch.tensor(frames[None]))
    masks = torch.tensor(mask[None, None]).float()
    logits, state = segmenter.module(clips, masks, None)
    # Logits are capped by the object's score, which is about 5.
    np.testing.assert_allclose(logits[0, 1:].clamp(max=4), expected[1:].clip(max=4), atol=0.05)
    continued, next_state = segmenter.module(clips[:, :, 2:], masks, state)
    assert next_state.memory.frames[0] is state.memory.frames[0]
    assert next_state.memory.label_age == 4
    assert not torch.allclose(continued, segmenter.module(clips[:, :, 2:], masks, None)[0])


def test_wrap_segmenter_accepts_module(segmenter, dataset, tmp_path):
    wrapped = vi.wrap_segmenter(segmenter.module, frames=segmenter.frames, size=TINY_SIZE)
    videos, labels = dataset.videos[:1], select_masks(dataset, "frame == 5 and video == 'v0'")
    expected, actual = (
        vi.read_masks(vi.predict_masks(each, videos, tmp_path / each.name, labels))["mask"]
        for each in (segmenter, wrapped)
    )
    assert len(actual) == FRAME_COUNT
    np.testing.assert_array_equal([*actual.map(load_mask)], [*expected.map(load_mask)])


def test_sam2_network_completes_labeling_round(segmenter, sam2_checkpoint, dataset, tmp_path):
    videos, labels = dataset.videos[:1], select_masks(dataset, "frame == 0 and video == 'v0'")
    options = {"network": "sam2", "encoder": sam2_checkpoint, "steps": 2, "batch": 2}
    vi.train_detector(videos, labels, tmp_path / "model", **options)
    trained = vi.load_detector(tmp_path / "model")
    before, after = segmenter.module.state_dict(), trained.module.state_dict()
    changed = {name.split(".")[2] for name in before if not before[name].equal(after[name].cpu())}
    assert {"memory_attention", "memory_encoder", "mask_decoder"} <= changed
    assert "vision_encoder" not in changed
    run = vi.uncertainty(trained, videos, tmp_path / "run")
    assert run.frames["uncertainty"].nunique() == FRAME_COUNT
    assert len(vi.select(run, labels, 2)) == 2
