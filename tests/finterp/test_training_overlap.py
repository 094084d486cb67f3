"""A fine-tuned model's training videos, from `finetune` through `scan` to the results."""

import shutil

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from tests.helpers.scanning import CLASSES, create_classifier, write_dataset
from vidinterp.models.classifiers.finetuned import CLASSIFIER_FORMAT
from vidinterp.models.classifiers.training_videos import Segment, TrainingVideos
from vidinterp.runs.records import RecordStore
from vidinterp.runs.training_marks import separate_training_videos


def train_model(model, videos, directory):
    return vi.finetune(model, videos, directory, classes=CLASSES, epochs=1, device="cpu")


def load_model(directory):
    return vi.load_model("tests.helpers.scanning:create_classifier", weights=directory)


def scan_videos(model, videos, directory):
    return vi.scan(model, videos, directory, 2, device="cpu", precision="float32")


def list_splits(run):
    return run.prefixes.groupby("video", sort=False)["split"].first().fillna("").tolist()


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Seven videos without splits. The model is trained on the first three."""
    return vi.read_manifest(write_dataset(tmp_path_factory.mktemp("videos"), 7))


@pytest.fixture(scope="module")
def model_directory(videos, tmp_path_factory):
    train_model(create_classifier(), videos[:3], directory := tmp_path_factory.mktemp("model"))
    return directory


@pytest.fixture(scope="module")
def run(videos, model_directory, tmp_path_factory):
    return scan_videos(load_model(model_directory), videos, tmp_path_factory.mktemp("run"))


@pytest.mark.slow
def test_analyze_separates_training_videos_without_split_column(run):
    result = vi.analyze(run)
    assert result.summary["videos"].to_dict() == {"train": 3, "unassigned": 4}
    (note,) = [note for note in result.notes if note.startswith("Training metrics")]
    assert "'train'" in note
    assert vi.explore(run).split == "unassigned"


@pytest.mark.slow
@pytest.mark.parametrize("split", [None, "all"])
def test_calibrate_stopping_excludes_training_videos(run, split, tmp_path):
    run.prefixes.to_csv(tmp_path / "prefixes.csv", index=False)
    for source in (run, tmp_path / "prefixes.csv"):
        assert vi.calibrate_stopping(source, 0.7, split).videos == 4


@pytest.mark.slow
@pytest.mark.parametrize("function", [vi.calibrate_stopping, vi.compare_stopping])
def test_stopping_raises_on_training_split(run, function):
    with pytest.raises(vi.InputError, match="fine-tuned on every video of split 'train'"):
        function(run, 0.7, "train")


@pytest.mark.slow
def test_scan_finds_renamed_copy_in_test_split(videos, model_directory, tmp_path):
    copy = shutil.copy(videos["path"][0], tmp_path / "copy.mp4")
    manifest = pd.DataFrame({"path": [str(copy), *videos["path"][3:5]], "label": CLASSES})
    manifest["split"] = "test"
    run = scan_videos(load_model(model_directory), manifest, tmp_path / "run")
    assert list_splits(run) == ["test (trained on)", "test", "test"]
    result = vi.analyze(run, split="test")
    assert result.summary["videos"] == 2
    assert "Left out 1 video" in result.notes[0]
    comparison = vi.compare(scan_videos(create_classifier(), manifest, tmp_path / "other"), run)
    assert set(comparison.summary["split"]) == {"test", "test (trained on)"}


def test_scan_finds_overlapping_segments(tmp_path):
    write_numbered_video(path := tmp_path / "long.mp4", 40, size=(80, 48))
    times = vi.Video(path).times

    def list_segments(*ranges):
        rows = [(str(path), times[start], times[stop]) for start, stop in ranges]
        return pd.DataFrame(rows, columns=["path", "start", "end"]).assign(label=CLASSES[:2])

    model = train_model(create_classifier(), list_segments((0, 10), (10, 20)), tmp_path / "model")
    run = scan_videos(
        model, list_segments((19, 30), (20, 30)).assign(split="val"), tmp_path / "run"
    )
    assert list_splits(run) == ["val (trained on)", "val"]


@pytest.mark.slow
def test_analyze_accepts_split_of_only_training_videos(videos, model_directory, tmp_path):
    run = scan_videos(load_model(model_directory), videos[:2].assign(split="val"), tmp_path)
    assert vi.analyze(run, split="val").notes[0].startswith("Training metrics")


@pytest.mark.slow
def test_finetune_inherits_training_videos(videos, model_directory, tmp_path):
    train_model(load_model(model_directory), videos[3:5], tmp_path / "model")
    run = scan_videos(load_model(tmp_path / "model"), videos[2:6], tmp_path / "run")
    assert list_splits(run) == ["train", "train", "train", ""]


def test_interrupted_scan_records_training_videos(videos, model_directory, tmp_path, monkeypatch):
    write = RecordStore.write

    def write_and_interrupt(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(RecordStore, "write", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        scan_videos(load_model(model_directory), videos, tmp_path)
    assert list_splits(vi.open_run(tmp_path)) == ["train"]


@pytest.mark.slow
def test_rerun_records_training_videos_of_format_1_classifier(videos, model_directory, tmp_path):
    metadata, directory = CLASSIFIER_FORMAT.read_metadata(model_directory), tmp_path / "model"
    del metadata["training_videos"]
    CLASSIFIER_FORMAT.write_model(
        directory, load_file(CLASSIFIER_FORMAT.get_weights_path(model_directory)), metadata
    )
    run = scan_videos(load_model(directory), videos, tmp_path / "run")
    assert "may be training metrics" in vi.analyze(run).notes[-1]
    with pytest.raises(vi.InputError, match="--split all"):
        vi.calibrate_stopping(run, 0.7)

    train_model(create_classifier(), videos[:3], directory)
    rerun = scan_videos(load_model(directory), videos, tmp_path / "run")

    assert rerun.finished == run.finished
    assert vi.calibrate_stopping(rerun, 0.7).videos == 4


frame_ranges = st.tuples(st.integers(0, 20), st.integers(1, 8)).map(lambda p: (p[0], sum(p)))


@settings(derandomize=True)
@given(st.lists(frame_ranges, max_size=4), frame_ranges)
def test_has_overlap_matches_frame_sets(trained, scanned):
    videos = TrainingVideos().add_segments(Segment("a", *pair) for pair in trained)
    expected = any(set(range(*pair)) & set(range(*scanned)) for pair in trained)
    assert videos.has_overlap(Segment("a", *scanned)) == expected
    assert not videos.has_overlap(Segment("b", *scanned))


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([None, "train", "test"]), st.booleans()), min_size=1))
def test_separate_training_videos_leaves_no_mixed_split(rows):
    videos = pd.DataFrame(rows, columns=["split", "seen"]).rename(index=str)
    marks = videos["seen"].to_dict()
    result = separate_training_videos(videos.reset_index(names="video"), marks)
    assert result.groupby("split", dropna=False)["seen"].nunique().max() == 1
