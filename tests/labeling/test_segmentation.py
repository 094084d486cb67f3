"""Masks as labels, and the contract of a segmenter."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision.models import vgg16

import vidinterp as vi
from tests.helpers.detectors import Net, create_wrapped_detector
from tests.helpers.segmentation import (
    COLORS,
    ENTRY_FRAME,
    FRAME_COUNT,
    FRAME_SIZE,
    create_true_mask,
    select_masks,
    write_mask_dataset,
    write_video,
)
from vidinterp.annotations.mask_png import load_mask, save_mask
from vidinterp.labeling.training_clips import MaskedVideo
from vidinterp.labeling.uncertainty import compute_video_seed
from vidinterp.models.detectors.architectures import build_detector
from vidinterp.models.detectors.features import VideoFeatures

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_mask_dataset(tmp_path_factory.mktemp("masks"))


class MatchingNetwork(nn.Module):
    """As in STCN, each pixel takes the mask of the most similar pixels in a memory of frames."""

    def __init__(self, noise_scale=0.01):
        super().__init__()
        self.key, self.dropout = nn.Conv2d(3, 3, 1, bias=False), nn.Dropout3d(0.5)
        self.last = nn.Conv3d(8, 1, 1, bias=False)
        with torch.no_grad():
            self.key.weight.copy_(torch.eye(3)[..., None, None])
            self.last.weight.copy_(noise_scale * torch.linspace(0.5, 1.5, 8).view(1, 8, 1, 1, 1))

    def forward(self, clips, mask, memory):
        keys = torch.stack([self.key(frame[..., ::2, ::2]) for frame in clips.unbind(2)], 1)
        memory = memory or []
        memory.append((keys[:, 0].flatten(2).mT, mask[..., ::2, ::2].flatten(2).mT))
        del memory[1:-1]  # Keep the first and the latest frame.
        stored, values = (torch.cat(part, 1) for part in zip(*memory, strict=True))
        affinity = (-4 * torch.cdist(keys.movedim(2, -1).flatten(1, 3), stored)).softmax(-1)
        readout = (affinity @ values).view(len(clips), 1, -1, *keys.shape[-2:]) * 6 - 1
        return readout + self.last(self.dropout(readout.expand(-1, 8, -1, -1, -1))), memory


def create_matching_segmenter(**options):
    return vi.wrap_segmenter(MatchingNetwork(**options), frames=3, size=FRAME_SIZE)


def load_masks(directory, video, frames=FRAME_COUNT):
    return np.stack([load_mask(directory / video / f"{frame}.png") for frame in range(frames)])


def compute_pixel_accuracy(directory, video, frames=FRAME_COUNT):
    expected = np.stack([create_true_mask(video, frame) for frame in range(frames)])
    return (load_masks(directory, f"v{video}", frames) == expected).mean((1, 2))


def test_predict_masks_tracks_object_through_occlusion(tmp_path):
    write_video(tmp_path, 0, frames=40)
    for frame in range(8, 14):
        Image.fromarray(COLORS[np.zeros((FRAME_SIZE, FRAME_SIZE), int)]).save(
            tmp_path / f"v0/{frame}.png"
        )
    videos = pd.DataFrame({"video": ["v0"], "path": [str(tmp_path / "v0")]})
    # The label lies in the second block of frames, so the backward pass crosses a block boundary.
    labels = vi.read_masks(tmp_path / "truth", videos).query("frame == 35")
    output_directory = vi.predict_masks(
        create_matching_segmenter(), videos, tmp_path / "out", labels
    )
    assert not load_masks(output_directory, "v0", 40)[8:14].any()
    assert np.delete(compute_pixel_accuracy(output_directory, 0, 40), range(8, 14)).min() > 0.9
    assert compute_pixel_accuracy(output_directory, 0, 40)[35] == 1
    with pytest.raises(vi.InputError, match="new or empty directory"):
        vi.predict_masks(create_matching_segmenter(), videos, output_directory, labels)


def test_predict_masks_writes_no_directory_on_failure(dataset, tmp_path):
    save_mask(create_true_mask(0, 0), tmp_path / "drawn/v0/0.png")
    save_mask(0 * create_true_mask(0, 0), tmp_path / "drawn/v0/3.png")
    output_directory = vi.predict_masks(
        create_matching_segmenter(), dataset.videos, tmp_path / "a", tmp_path / "drawn"
    )
    assert load_masks(output_directory, "v0").any((1, 2))[:4].tolist() == [True, True, True, False]
    (tmp_path / "drawn/v0/8.png").write_text("damaged")
    with pytest.raises(vi.InputError, match="cannot be read"):
        vi.predict_masks(
            create_matching_segmenter(), dataset.videos, tmp_path / "b", tmp_path / "drawn"
        )
    assert not (tmp_path / "b").exists()


def test_evaluate_passes_only_first_mask_of_each_object(dataset):
    class StaticNetwork(nn.Module):
        def forward(self, clips, mask, state):
            return (20 * mask - 10).expand(-1, clips.shape[2], -1, -1)

    result = vi.evaluate(vi.wrap_segmenter(StaticNetwork(), frames=3, size=FRAME_SIZE), *dataset)
    # A square of side 12 that has moved d pixels from its reference mask.
    d = result.scores["frame"] - result.scores["object"].map({1: 0, 2: ENTRY_FRAME})
    assert d.tolist() == [1, 2, 3, 4, 5, 1, 6, 2, 7, 3, 8, 4] * 2
    np.testing.assert_allclose(result.scores["J"], (12 - d) / (12 + d))
    expected_j = [np.mean([(12 - d) / (12 + d) for d in range(1, n)]) for n in (9, 5)]
    assert result.summary[["j", "j_seen", "j_unseen"]].tolist() == pytest.approx(
        [np.mean(expected_j)] * 3
    )

    categories = pd.DataFrame(
        {"video": ["v0", "v4", "v4"], "track": [1, 1, 2], "label": list("xxy")}
    )
    segmenter = vi.wrap_segmenter(StaticNetwork(), frames=3, size=FRAME_SIZE)
    summary = vi.evaluate(segmenter, *dataset, categories=categories).summary
    assert summary[["j_seen", "j_unseen"]].tolist() == pytest.approx(expected_j)
    parts = summary[["j_seen", "j_unseen", "f_seen", "f_unseen"]]
    assert summary["overall"] == pytest.approx(parts.mean())


def test_evaluate_masks_skips_objects_copied_from_labels(dataset, tmp_path):
    videos, drawn = dataset.videos[:1], tmp_path / "drawn"
    save_mask(create_true_mask(0, 0), drawn / "v0/0.png")
    save_mask(create_true_mask(0, 6) == 1, drawn / "v0/6.png")  # Object 2 has no label.
    scored = {(frame, 1) for frame in range(1, 9)} | {
        (frame, 2) for frame in range(ENTRY_FRAME + 1, 9)
    }
    vi.predict_masks(create_matching_segmenter(), videos, tmp_path / "predicted", drawn)
    vi.fill_masks(drawn, videos, tmp_path / "filled")
    for name, copied in (("predicted", {(6, 1)}), ("filled", {(6, 1), (6, 2)})):
        scores = vi.evaluate_masks(tmp_path / name, dataset.truth, videos)
        assert set(zip(scores["frame"], scores["object"], strict=True)) == scored - copied
    vi.fill_masks(dataset.truth, videos, tmp_path / "copies")
    with pytest.raises(vi.InputError, match="copied from a label"):
        vi.evaluate_masks(tmp_path / "copies", dataset.truth, videos)


def test_evaluate_marks_scores_of_training_videos(dataset, tmp_path):
    labels = select_masks(dataset, "video == 'v0' and frame == 2")
    trained = vi.train_detector(
        dataset.videos, labels, tmp_path, detector=create_matching_segmenter(), steps=1, batch=1
    )
    on_train, on_test = (vi.evaluate(trained, *dataset, split) for split in ("train", "test"))
    assert (on_train.training_video_count, on_test.training_video_count) == (1, 0)
    assert "training metrics" in repr(on_train)
    assert "training metrics" not in repr(on_test)


def test_training_clip_starts_at_first_frame_of_object(dataset, tmp_path):
    segmenter = vi.wrap_segmenter(MatchingNetwork(), frames=4, size=FRAME_SIZE)
    features = VideoFeatures(
        segmenter.encoder, vi.Video(dataset.videos["path"][0]), torch.device("cpu"), tmp_path
    )
    video = MaskedVideo(
        features, select_masks(dataset, "video == 'v0'").assign(label=None), segmenter, 0
    )
    video.interpolate_targets(tmp_path / "masks.npy")
    object_ids = set()
    for seed in range(8):
        clip, targets, weights, _ = video.create_example(
            np.arange(2, 6), (FRAME_SIZE, FRAME_SIZE), np.random.default_rng(seed)
        )
        object_id, frames = (1, [2, 3, 4, 5]) if weights.all() else (2, [4, 5, 5, 5])
        expected = np.stack([create_true_mask(0, frame) for frame in frames])
        assert weights.tolist() == [1, 1, object_id == 1, object_id == 1]
        np.testing.assert_array_equal(clip[..., :3], COLORS[expected])
        np.testing.assert_array_equal(clip[0, ..., 3], expected[0] == object_id)
        np.testing.assert_array_equal(targets, expected == object_id)
        object_ids.add(object_id)
    assert object_ids == {1, 2}


def test_uncertainty_equals_reference_with_carried_memory(dataset, tmp_path):
    videos, segmenter = dataset.videos[:2], create_matching_segmenter(noise_scale=0.2)
    labels = select_masks(dataset, "video == 'v0' and frame == 0")
    run = vi.uncertainty(segmenter, videos, tmp_path, labels=labels)
    uncertainty = run.frames.set_index("video")["uncertainty"]
    assert uncertainty["v1"].isna().all()

    video, net = vi.Video(videos["path"][0]), MatchingNetwork(0.2).eval()
    clips = segmenter.encoder.prepare_inputs(torch.from_numpy(video.frames(range(5)))[None])
    dropout_masks = (
        np.random.default_rng(compute_video_seed(0, video)).random((10, 8, 1, 1, 1), np.float32)
        >= 0.5
    )
    mask, memory, expected = torch.tensor(create_true_mask(0, 0) == 1)[None, None].float(), [], []
    for start in (0, 2):
        clip, passes = clips[:, :, start : start + 3], []
        for keep in torch.from_numpy(dropout_masks):
            with net.dropout.register_forward_hook(lambda *call, k=keep: call[2] * k * 2):
                passes.append(net(clip, mask, list(memory))[0][0, 0].sigmoid())
        mean, memory = torch.stack(passes).mean(0).detach(), net(clip, mask, memory)[1]
        mask = (F.interpolate(mean[None, -1:], FRAME_SIZE, mode="bilinear") > 0.5).float()
        expected += [-p[p > 0.4].log().mean() for p in mean[start > 0 :]]
    np.testing.assert_allclose(uncertainty["v0"][:5], expected, rtol=1e-4)

    # A result is recomputed only if its video's masks change.
    more_labels = select_masks(dataset, "frame == 0 and video in ['v0', 'v1']")
    rerun = vi.uncertainty(segmenter, videos, tmp_path, labels=more_labels)
    assert rerun.frames["uncertainty"].notna().all()
    assert rerun.finished["v0"] == run.finished["v0"]


def test_wrapped_segmenter_loads_without_its_masks(dataset, tmp_path):
    shutil.copytree(dataset.truth / "v0", tmp_path / "drawn/v0")
    options = {"detector": create_matching_segmenter(), "steps": 2, "batch": 2}
    trained = vi.train_detector(dataset.videos, tmp_path / "drawn", tmp_path / "a", **options)
    assert trained.settings != create_matching_segmenter().settings
    save_mask(create_true_mask(1, 0), tmp_path / "drawn/v0/0.png")
    with pytest.raises(vi.InputError, match="other labels"):
        vi.train_detector(dataset.videos, tmp_path / "drawn", tmp_path / "a", **options)

    shutil.rmtree(tmp_path / "drawn")
    loaded = vi.load_detector(tmp_path / "a", MatchingNetwork())
    assert loaded.settings == trained.settings
    assert vi.evaluate(loaded, *dataset).summary["j"] > 0.7
    with pytest.raises(vi.InputError, match=r"0\.png: no such file.*--labels"):
        vi.uncertainty(loaded, dataset.videos, tmp_path / "run")


def test_train_detector_merges_masks_into_one_foreground(dataset, tmp_path):
    start = create_wrapped_detector(
        Net(classes=2), size=FRAME_SIZE // 2, frames=2, classes=["a", "b"]
    )
    options = {"detector": start, "steps": 30, "batch": 2, "lr": 0.05}
    detector = vi.train_detector(dataset.videos, select_masks(dataset), tmp_path, **options)
    result = vi.evaluate(detector, *dataset)
    assert set(result.scores["object"]) == {1}
    assert result.summary["j"] > 0.75


def test_convlstm_loads_torchvision_checkpoint_into_both_vggs(tmp_path):
    with torch.device("meta"):
        shapes = {key: value.shape for key, value in vgg16().state_dict().items()}
    state = {key: torch.tensor(n + 1.0).expand(shapes[key]) for n, key in enumerate(shapes)}
    torch.save(state, tmp_path / "vgg16.pth")
    segmenter = build_detector("convlstm", tmp_path / "vgg16.pth", 32, [])
    for vgg in (segmenter.module.encoder, segmenter.module.initializer):
        assert [p.mean().item() for p in vgg.parameters()] == list(range(1, 27))
    assert segmenter.frames == 32
    assert segmenter.module(torch.zeros(1, 3, 2, 32, 32), torch.ones(1, 1, 32, 32)).shape[1:] == (
        (2, 32, 32)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": "convlstm", "encoder": "tiny"}, "masks, not boxes"),
        ({"network": "convlstm", "encoder": "tiny", "size": 30}, "multiple of 4"),
        ({"network": "stcn"}, "network must be .*stcn"),
    ],
)
def test_train_detector_raises_on_invalid_network_options(dataset, tmp_path, options, message):
    boxes = pd.DataFrame([{"video": "v0", "frame": 0, "x1": 0, "y1": 0, "x2": 9, "y2": 9}])
    with pytest.raises(vi.InputError, match=message):
        vi.train_detector(dataset.videos, boxes, tmp_path, **options)
