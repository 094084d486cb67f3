import numpy as np
import pandas as pd
import pytest
import torch

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from tests.helpers.scanning import create_classifier, write_dataset
from vidinterp.finterp.gradients import selection
from vidinterp.finterp.prefixes import compute_prefix_indices
from vidinterp.models.classifiers import clips as clips_module

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture
def video(tmp_path, monkeypatch):
    """A video whose chunks have three frames each."""
    monkeypatch.setattr(clips_module, "_MAX_CHUNK_BYTES", 3 * 80 * 48 * 3)
    write_numbered_video(tmp_path / "video.mp4", 20, size=(80, 48))
    return vi.Video(tmp_path / "video.mp4")


@pytest.mark.parametrize(("frame_count", "sizes"), [(1, [1]), (6, [3, 3]), (7, [3, 3, 1])])
def test_read_raw_chunks_yields_each_frame_once(video, frame_count, sizes):
    indices = 2 * np.arange(frame_count)
    chunks = list(clips_module._read_raw_chunks(video, indices, lambda s: torch.empty(s).byte()))
    assert [len(chunk) for chunk in chunks] == sizes
    np.testing.assert_array_equal(torch.cat(chunks), video.frames(indices))


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, requires_cuda])]
)
def test_assemble_clips_matches_per_frame_preprocessing(video, device):
    model, frames, device = (
        create_classifier(),
        compute_prefix_indices(20, 5, 4),
        torch.device(device),
    )
    chunks = clips_module.decode_chunks(video, frames, model, device)
    actual = clips_module.assemble_clips(chunks, frames, model, device)
    expected = [torch.stack([model.preprocess(f) for f in video.frames(row)], 1) for row in frames]
    torch.testing.assert_close(actual.cpu(), torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, requires_cuda])]
)
@pytest.mark.parametrize("has_labels", [True, False])
def test_scan_batches_match_replicas(tmp_path, monkeypatch, device, has_labels):
    videos = vi.read_manifest(write_dataset(tmp_path / "videos", 9))
    videos = videos if has_labels else videos.drop(columns="label")
    (tmp_path / "videos/4.mp4").write_text("not a video")
    expected = vi.scan(
        create_classifier(), videos, tmp_path / "replicas", device="cpu", precision="float32"
    )
    monkeypatch.setattr(selection.ExecutorSelector, "_select_method", lambda *_: "batched")
    monkeypatch.setattr(
        selection.ExecutorSelector, "_restore_executor", selection.ExecutorSelector._open_executor
    )
    actual = vi.scan(
        create_classifier(), videos, tmp_path / "batched", device=device, precision="float32"
    )
    assert len(actual.failures) == 1
    pd.testing.assert_frame_equal(actual.prefixes, expected.prefixes, rtol=1e-3)
