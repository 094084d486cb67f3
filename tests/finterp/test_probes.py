import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, spearmanr

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from tests.helpers.prefix_tables import CLASSES, create_random_prefixes, write_probes, write_scan
from tests.helpers.scanning import create_classifier, write_dataset
from vidinterp.finterp.prefixes import sample_probe_indices
from vidinterp.runs.base import Run


def read_probe_logits(run):
    stored = Run(run.path / "probes")
    return np.stack([stored.load_arrays(video)["logits"] for video in stored.finished])


def get_record_mtimes(directory):
    return {file: file.stat().st_mtime_ns for file in directory.glob("records/*")}


@given(st.integers(2, 30), st.integers(2, 8), st.integers(0, 99))
def test_sample_probe_indices_permutes_frames_of_full_clip(frame_count, clip_length, seed):
    repeated, shuffled = sample_probe_indices(
        frame_count, clip_length, np.random.default_rng(seed)
    ).tolist()
    assert repeated == [frame_count // 2] * clip_length
    expected = [j * (frame_count - 1) // (clip_length - 1) for j in range(clip_length)]
    assert shuffled != sorted(shuffled) == expected


def test_scan_raises_on_probes_with_single_frame_model(tmp_path):
    assert sample_probe_indices(1, 4, np.random.default_rng(0)).tolist() == [[0] * 4] * 2
    with pytest.raises(vi.InputError, match=r"frames=1.*--probes"):
        vi.scan(create_classifier(frames=1), tmp_path, tmp_path / "run", probes=True)


@pytest.mark.slow
def test_scan_adds_probes_to_finished_run_without_backward_pass(tmp_path, monkeypatch):
    # Two frames have only one shuffle, so the expected clips are known.
    model, videos, run_directory = (
        create_classifier(frames=2),
        write_dataset(tmp_path / "videos", 3),
        tmp_path / "run",
    )
    assert vi.scan(model, videos, run_directory, 2).probes.empty
    with pytest.raises(vi.InputError, match="--probes"):
        vi.scene_or_motion(run_directory)
    mtimes = get_record_mtimes(run_directory)
    monkeypatch.setattr(torch.autograd, "grad", lambda *_, **__: pytest.fail("a backward pass"))
    run = vi.scan(model, videos, run_directory, 2, probes=True)
    assert get_record_mtimes(run_directory) == mtimes
    assert model.module.training

    network = model.module.eval()
    for row, logits in zip(run.videos.itertuples(), read_probe_logits(run), strict=True):
        n = len(video := vi.Video(row.path))
        images = torch.stack([*map(model.preprocess, video.frames([n // 2, n // 2, n - 1, 0]))])
        expected = network(images.unflatten(0, (2, 2)).transpose(1, 2)).detach()
        np.testing.assert_allclose(logits, expected, atol=1e-5)
        names = [model.classes[index] for index in expected.argmax(1)]
        assert run.probes.iloc[row.Index].tolist() == [row.video, *names]

    mtimes = get_record_mtimes(run_directory / "probes")
    for probes in (False, True):
        assert vi.scan(model, videos, run_directory, 2, probes=probes).probes.equals(run.probes)
    assert get_record_mtimes(run_directory / "probes") == mtimes
    with pytest.raises(vi.InputError, match="parent directory"):
        vi.open_run(run_directory / "probes")


@pytest.mark.slow
def test_probes_follow_video_content(tmp_path):
    model, manifest, run_directory = (
        create_classifier(frames=8),
        write_dataset(tmp_path / "a", 3),
        tmp_path / "run",
    )
    assert len(vi.scan(model, manifest, run_directory, 1, limit=1, probes=True).probes) == 1
    vi.scan(model, manifest, run_directory, 1)
    assert "Left out 2 videos with no probes." in vi.scene_or_motion(run_directory).notes
    first = read_probe_logits(vi.scan(model, manifest, run_directory, 1, probes=True))

    shutil.copytree(tmp_path / "a", tmp_path / "b")
    renamed = vi.read_manifest(tmp_path / "b/manifest.csv").assign(video=["x", "y", "z"])
    new_run = vi.scan(model, renamed[::-1], tmp_path / "other", 1, probes=True)
    np.testing.assert_array_equal(read_probe_logits(new_run)[::-1], first)

    write_numbered_video(tmp_path / "b/1.mp4", 9, size=(80, 48), first=99)
    assert vi.scan(model, renamed, run_directory, 1, prune=True).probes["video"].tolist() == [
        "x",
        "z",
    ]
    assert len(vi.scan(model, renamed, run_directory, 1, probes=True).probes) == 3


@pytest.mark.slow
def test_probes_process_shard_of_current_rank_first(tmp_path, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    opened_videos, model = [], create_classifier()
    monkeypatch.setattr(
        "vidinterp.finterp.probes.open_video",
        lambda row: opened_videos.append(row["video"]) or vi.Video(row["path"]),
    )
    vi.scan(model, write_dataset(tmp_path, 2), tmp_path / "run", 1, probes=True)
    assert opened_videos == ["1.mp4", "0.mp4"]


def test_non_finite_probes_keep_video_prefixes(tmp_path):
    class DivideByMotion(torch.nn.Sequential):
        def forward(self, clips):
            return super().forward(clips) / clips.diff(dim=2).abs().max()

    model = replace(model := create_classifier(), module=DivideByMotion(*model.module))
    run = vi.scan(model, write_dataset(tmp_path, 1), tmp_path / "run", 1, probes=True)
    assert (len(run.prefixes), len(run.probes)) == (1, 0)
    assert "non-finite" in Run(run.path / "probes").failures["cause"][0]


@pytest.mark.slow
def test_scene_or_motion_matches_reference_statistics(tmp_path):
    classes = [*CLASSES, "e", "f"]
    table = create_random_prefixes(60, classes=classes).assign(
        split=["train"] * 50 + ["test"] * 250
    )
    run = write_probes(write_scan(tmp_path / "run", table, classes))
    result = vi.scene_or_motion(run.path)

    videos = vi.analyze(run, split="test").videos.merge(run.probes)
    is_correct = {probe: videos[probe] == videos["label"] for probe in ("repeated", "shuffled")}
    is_correct = pd.DataFrame({"real": videos["correct_at_end"], **is_correct})
    instants = videos["optimal_x"].where(is_correct["real"])
    expected = is_correct.assign(optimal_x=instants).groupby(videos["label"]).mean()
    pd.testing.assert_frame_equal(result.classes.set_index("label")[list(expected)], expected)
    for row in result.classes.itertuples():
        bounds = binomtest(round(row.shuffled * row.videos), row.videos).proportion_ci(
            0.95, "wilson"
        )
        assert (row.shuffled_low, row.shuffled_high) == pytest.approx(bounds)

    row, is_repeated_correct = result.summary.iloc[1], is_correct["repeated"]
    assert row["accuracy_difference"] == pytest.approx(
        is_repeated_correct.mean() - is_correct["real"].mean()
    )
    difference = instants[is_repeated_correct].mean() - instants[~is_repeated_correct].mean()
    assert row["optimal_x_difference"] == pytest.approx(difference)
    r = spearmanr(expected["repeated"], expected["optimal_x"].round(9)).statistic
    bounds = np.tanh(np.arctanh(r) + np.array([0, -1.96, 1.96]) * np.sqrt((1 + r * r / 2) / 3))
    assert row.filter(like="correlation").tolist() == pytest.approx(bounds, abs=1e-4)


@pytest.mark.slow
def test_scene_or_motion_accepts_scan_of_training_split(tmp_path):
    run = write_probes(
        write_scan(tmp_path / "run", create_random_prefixes(24).assign(split="train"))
    )
    assert "24 videos of split 'train'" in vi.scene_or_motion(run).notes[0]
    view = vi.explore(run)
    view.panel = "stopping"
    assert "its training videos" in view.summary["note"]
    with pytest.raises(vi.InputError, match="got DataFrame"):
        vi.scene_or_motion(run.prefixes)
