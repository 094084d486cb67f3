"""A job identifies its model by what it computes, not only by its weights."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

import vidinterp as vi
from tests.helpers.detectors import Net, create_wrapped_detector, write_squares
from tests.helpers.scanning import create_classifier, create_network, write_dataset
from vidinterp.finterp.model_check import check_scan_model
from vidinterp.runs.model_outputs import OUTPUTS_FILE, ModelOutputs, resolve_job_id


class Preprocessing(nn.Sequential):
    """`network()` on `function(clips)`, with overrides that return None."""

    def __init__(self, function):
        super().__init__(*create_network())
        self.function = function

    def forward(self, clips):
        return super().forward(self.function(clips))

    def train(self, mode=True):
        super().train(mode)

    def to(self, *arguments):
        super().to(*arguments)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("videos"), 2)


def run_scan(manifest, directory, function=lambda clips: clips, **options):
    model = create_classifier(Preprocessing(function))
    return vi.scan(model, manifest, directory, 2, device="cpu", precision="float32", **options)


@pytest.fixture(scope="module")
def finished_scan(manifest, tmp_path_factory):
    return run_scan(manifest, tmp_path_factory.mktemp("scan"), probes=True).path


@pytest.fixture
def directory(finished_scan, tmp_path):
    return shutil.copytree(finished_scan, tmp_path / "scan")


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [lambda x: x.flip(1), lambda x: x.flip(2), lambda x: x.flip(4), lambda x: 1.1 * x],
    ids=["channels", "time", "mirror", "scale"],
)
def test_scan_rejects_changed_code(manifest, directory, function):
    with pytest.raises(vi.InputError, match="computes other outputs"):
        run_scan(manifest, directory, function)
    assert len(run_scan(manifest, directory).prefixes) == 4


@pytest.mark.slow
def test_finished_scan_accepts_rounding_after_one_forward_pass(manifest, directory):
    calls = []
    run_scan(manifest, directory, lambda clips: calls.append(1) or clips * (1 + 1e-4), probes=True)
    assert len(calls) == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_damaged", [False, True])
def test_scan_without_stored_outputs_is_checked_on_a_video(manifest, directory, is_damaged):
    path = directory / OUTPUTS_FILE
    expected = path.read_bytes()
    path.write_bytes(expected[:50]) if is_damaged else path.unlink()
    renamed = vi.read_manifest(manifest).assign(video=["first", "second"])
    with pytest.raises(vi.InputError, match="computes other outputs"):
        run_scan(renamed, directory, lambda clips: 2 * clips, prune=True)
    assert vi.open_run(directory).videos["video"].tolist() == ["0.mp4", "1.mp4"]
    run_scan(renamed, directory, prune=True)
    assert path.read_bytes() == expected


@pytest.mark.slow
def test_scan_rejects_new_video_when_model_cannot_be_checked(tmp_path):
    videos, directory = vi.read_manifest(write_dataset(tmp_path / "videos", 3)), tmp_path / "scan"
    (tmp_path / "videos/1.mp4").write_text("damaged")
    expected = run_scan(videos[:2], directory).prefixes
    (directory / OUTPUTS_FILE).unlink()
    moved = (tmp_path / "videos/0.mp4").rename(tmp_path / "moved.mp4")
    assert run_scan(videos[:2], directory).prefixes.equals(expected)
    with pytest.raises(vi.InputError, match=r"Cannot add '2.mp4'"):
        run_scan(videos, directory, lambda clips: 2 * clips)
    assert list(vi.open_run(directory).finished) == ["0.mp4"]
    moved.rename(tmp_path / "videos/0.mp4")
    assert set(run_scan(videos, directory).finished) == {"0.mp4", "2.mp4"}


@pytest.mark.parametrize("has_outputs", [True, False])
def test_check_scan_model_rejects_changed_code(manifest, directory, has_outputs):
    if not has_outputs:
        (directory / OUTPUTS_FILE).unlink()
    video = vi.Video(manifest.parent / "0.mp4")
    arguments = vi.open_run(directory), "0.mp4", video, torch.device("cpu")
    check_scan_model(create_classifier(), *arguments)
    with pytest.raises(vi.InputError, match="computes other outputs"):
        check_scan_model(create_classifier(Preprocessing(torch.neg)), *arguments)


@pytest.mark.slow
def test_scan_rejects_random_network(manifest, tmp_path):
    with pytest.raises(vi.InputError, match="random in eval mode"):
        run_scan(manifest, tmp_path, nn.functional.dropout)
    assert len(run_scan(manifest, tmp_path).prefixes) == 4


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp("squares"), ["train"])[0]


@pytest.mark.slow
@pytest.mark.parametrize("has_outputs", [True, False])
def test_uncertainty_rejects_changed_code(squares, tmp_path, has_outputs):
    vi.uncertainty(create_wrapped_detector(), squares, tmp_path, device="cpu")
    if not has_outputs:
        (tmp_path / OUTPUTS_FILE).unlink()
    changed = create_wrapped_detector(Net(lambda n, x: n.last(n.dropout(x)) + 0.5))
    with pytest.raises(vi.InputError, match="computes other outputs"):
        vi.uncertainty(changed, squares, tmp_path, device="cpu")
    assert (
        len(vi.uncertainty(create_wrapped_detector(), squares, tmp_path, device="cpu").finished)
        == 1
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z: z + torch.rand(1), "random in eval mode"),
        (lambda z: (z.sigmoid() + z.flip(4).sigmoid()) / 2, "probabilities"),
    ],
)
def test_detector_is_validated(squares, tmp_path, function, message):
    detector = create_wrapped_detector(Net(lambda n, x: function(n.last(n.dropout(x)))))
    with pytest.raises(vi.InputError, match=message):
        vi.uncertainty(detector, squares, tmp_path, device="cpu")
    with pytest.raises(vi.InputError, match=message):
        next(detector.predict(vi.Video(squares["path"][0])))


def test_resolve_job_id_distinguishes_networks_by_outputs(tmp_path):
    def resolve_id(*values):
        return resolve_job_id(tmp_path, "job", ModelOutputs(np.array(values)))

    first, second = resolve_id(1.0, 2.0), resolve_id(2.0, 1.0)
    assert first == "job" != second
    assert [resolve_id(2.0001, 1.0), resolve_id(1.0, 2.0001)] == [second, first]
