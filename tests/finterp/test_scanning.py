import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import vidinterp as vi
from tests.helpers.numbered_videos import create_numbered_frame, write_frames, write_numbered_video
from tests.helpers.scanning import CLASSES, create_classifier, create_network, write_dataset
from vidinterp.finterp import scanning


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("videos"))


def compute_reference_rows(module, path, label, steps=10):
    """Apply the method's formulas in float64. Only the video reader is shared with the package."""
    module = copy.deepcopy(module).double().eval()
    video = vi.Video(path)
    for k in range(1, steps + 1):
        prefix_length = math.ceil(k * len(video) / steps)
        frames = video.frames([j * (prefix_length - 1) // 3 for j in range(4)])
        images = torch.tensor(frames).permute(0, 3, 1, 2) / 255
        images = F.interpolate(images, (24, 40), mode="bilinear", antialias=True)[..., 8:32]
        logits = module(((images - 0.4) / 0.2).transpose(0, 1)[None].double())
        p, norms = logits.softmax(1)[0].detach(), []
        for target in (CLASSES.index(label), int(p.argmax())):
            module.zero_grad()
            F.cross_entropy(logits, torch.tensor([target])).backward(retain_graph=True)
            norms.append(sum(weight.grad.norm().item() for weight in module.parameters()))
        scalars = p[CLASSES.index(label)], p.max(), -(p * p.log()).sum()
        yield k / steps, prefix_length - 1, label, CLASSES[p.argmax()], *map(float, scalars), *norms


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("auto", 0.03)])
def test_scan_matches_reference_implementation(manifest, tmp_path, precision, tolerance):
    videos = vi.read_manifest(manifest)
    run = vi.scan(create_classifier(), videos, tmp_path, precision=precision)
    columns = "video x last_frame label predicted p_label p_predicted entropy".split()  # noqa: SIM905
    columns += ["grad_norm", "grad_norm_predicted"]
    rows = [
        (row.video, *values)
        for row in videos.itertuples()
        for values in compute_reference_rows(create_network(), row.path, row.label)
    ]
    expected = pd.DataFrame(rows, columns=columns)
    assert (expected["label"] != expected["predicted"]).any()
    pd.testing.assert_frame_equal(run.prefixes.iloc[:, :10], expected, rtol=tolerance)
    p = torch.tensor(run.logits("1.mp4")).softmax(1)[:, 1]
    np.testing.assert_allclose(p, expected["p_label"][10:20], rtol=tolerance)


def test_scan_ignores_frames_after_prefix(tmp_path):
    for name, late_offset in (("a", 0), ("b", 500)):
        (tmp_path / name).mkdir()
        for i in range(10):
            Image.fromarray(create_numbered_frame(i + late_offset * (i >= 6))).save(
                tmp_path / name / f"{i}.png"
            )
    videos = pd.DataFrame({"path": [tmp_path / "a", tmp_path / "b"], "label": "run"})
    run = vi.scan(create_classifier(), videos, tmp_path / "run", precision="float32")
    a, b = (run.logits(video) for video in run.videos["video"])
    assert (a == b).all(axis=1).tolist() == [True] * 6 + [False] * 4


def test_scan_of_segment_matches_trimmed_video(tmp_path):
    lossless = {"codec": "ffv1", "size": (80, 48)}
    write_numbered_video(tmp_path / "long.mkv", 72, **lossless)
    write_numbered_video(tmp_path / "trimmed.mkv", 24, first=24, **lossless)
    (tmp_path / "list.csv").write_text(
        "path,label,start,end\nlong.mkv,run,1,2\ntrimmed.mkv,run,,\n"
    )
    table = vi.scan(create_classifier(), tmp_path / "list.csv", tmp_path / "run").prefixes
    segment, trimmed = (rows.drop(columns="video").to_numpy() for _, rows in table.groupby("video"))
    assert (segment == trimmed).all()


@pytest.mark.slow
@pytest.mark.parametrize("frame_count", [1, 3])
def test_scan_repeats_prefixes_when_video_is_shorter_than_steps(tmp_path, frame_count):
    path = write_numbered_video(tmp_path / "short.mp4", frame_count, size=(80, 48))
    table = vi.scan(create_classifier(), path, tmp_path / "run", precision="float32").prefixes
    expected = [
        row[-2] for row in compute_reference_rows(create_network(), path, table["label"][0])
    ]
    np.testing.assert_allclose(table["grad_norm"], expected, rtol=1e-4)


@pytest.mark.slow
def test_scan_uses_final_prediction_when_label_is_missing(manifest, tmp_path):
    videos = vi.read_manifest(manifest).head(2).assign(label=["SitDown", None])
    table = vi.scan(create_classifier(), videos, tmp_path).prefixes
    assert table["labelled"].tolist() == [True] * 10 + [False] * 10
    assert table["label"].tolist() == ["sit down"] * 10 + [table["predicted"].iloc[-1]] * 10


def test_scan_raises_on_unknown_label_before_writing(manifest, tmp_path):
    videos = vi.read_manifest(manifest).assign(label=["run", "run", "run", "waving"])
    with pytest.raises(vi.InputError, match=r"3\.mp4.*'waving'.*nearest are 'wave'"):
        vi.scan(create_classifier(), videos, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"steps": 10**9}, "limit"),
        ({"limit": -1}, "limit must be"),
        ({"precision": "int8"}, "precision.*int8"),
        ({"device": "cuda:99"}, "device must be.*cuda:99"),
    ],
)
def test_scan_raises_on_invalid_option(manifest, tmp_path, options, message):
    with pytest.raises(vi.InputError, match=message):
        vi.scan(create_classifier(), manifest, tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_layer", "message"),
    [(nn.Softmax(1), "probabilities"), (nn.Linear(7, 3), r"shape \[1, 3, 4, 24, 24\]")],
)
def test_scan_leaves_directory_reusable_when_model_is_invalid(
    manifest, tmp_path, last_layer, message
):
    with pytest.raises(vi.InputError, match=message):
        vi.scan(create_classifier(create_network().append(last_layer)), manifest, tmp_path)
    assert len(vi.scan(create_classifier(), manifest, tmp_path).prefixes) == 40


@pytest.mark.slow
@pytest.mark.parametrize("is_invalid", [False, True])
def test_scan_preserves_module_and_global_settings(manifest, tmp_path, is_invalid):
    module = create_network().double().train()
    module[0].weight.requires_grad_(False)
    module[-1].weight.grad = torch.ones_like(module[-1].weight)

    def capture_state():
        return (
            {name: (t.dtype, t.stride(), t.tolist()) for name, t in module.state_dict().items()},
            [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in module.parameters()],
            [(m.training, len(m._forward_hooks), sorted(vars(m))) for m in module.modules()],
            (torch.get_num_threads(), torch.backends.cudnn.allow_tf32),
            torch.get_rng_state().tolist(),
        )

    before = capture_state()
    if is_invalid:
        with pytest.raises(vi.InputError):
            vi.scan(
                create_classifier(module, classes=["run", "sit down", "wave", "x"]),
                manifest,
                tmp_path,
            )
    else:
        with torch.inference_mode():
            assert vi.scan(create_classifier(module), manifest, tmp_path).failures.empty
    assert capture_state() == before


@pytest.mark.slow
def test_scan_fails_only_video_with_non_finite_output(manifest, tmp_path):
    class DivideByZeroOnBlack(nn.Module):
        def forward(self, clips):
            return clips / (clips.std() > 0.01)

    black = write_frames(tmp_path / "black.mp4", [np.zeros((48, 80, 3), np.uint8)] * 5, 24)
    paths = [str(black), *vi.read_manifest(manifest)["path"]]
    model = create_classifier(nn.Sequential(DivideByZeroOnBlack(), create_network()))
    run = vi.scan(model, pd.DataFrame({"path": paths}), tmp_path / "run")
    assert run.failures["video"].tolist() == [str(black)]
    assert "non-finite" in run.failures["cause"][0]
    assert np.isfinite(run.prefixes["grad_norm"]).sum() == 40


@pytest.mark.slow
def test_scan_reads_or_records_each_odd_video(data, tmp_path):
    expected = pd.read_csv(data / "odd_videos" / "expected.csv")
    videos = pd.DataFrame(
        {"video": expected["file"], "path": data / "odd_videos" / expected["file"]}
    )
    run = vi.scan(create_classifier(), videos, tmp_path, steps=2)
    assert run.failures["video"].tolist() == expected.query("action == 'refuse'")["file"].tolist()
    lengths = run.prefixes.query("x == 1")["last_frame"] + 1
    assert lengths.tolist() == expected["frames"].dropna().tolist()


@pytest.mark.parametrize(
    ("precision", "rows", "median", "tail"),
    [("auto", [0, 40, 80], 0.02, 0.08), ("float32", [20], 0.005, 0.02)],
)
@pytest.mark.network
def test_xclip_scan_matches_reference(data, tmp_path, precision, rows, median, tail):
    videos = vi.read_manifest(data / "kinetics" / "manifest.csv").iloc[rows]
    table = vi.scan(vi.load_model("xclip"), videos, tmp_path, 5, precision=precision).prefixes
    reference = pd.read_csv(data / "kinetics" / "reference_prefixes.csv")
    reference = table[["video", "x"]].merge(reference)
    assert len(reference) == 5 * len(rows)
    for column in ("last_frame", "label", "predicted"):
        assert table[column].tolist() == reference[column].tolist()
    for column in ("grad_norm", "grad_norm_predicted", "entropy"):
        errors = (table[column] / reference[column] - 1).abs()
        assert errors.median() < median
        assert errors.quantile(0.95) < tail


@pytest.mark.slow
def test_analyze_counts_failed_videos_per_split(manifest, tmp_path):
    videos = vi.read_manifest(manifest).assign(split=["val", "val", "train", "train"])
    videos.loc[1, "path"] = str(tmp_path / "absent.mp4")
    for split in ("val", "train"):
        run = vi.scan(create_classifier(), videos, tmp_path / "run", 2, split=split)
    assert vi.analyze(run, split="val").notes == ("Left out 1 video that the scan had to skip.",)
    assert vi.analyze(run, split="train").notes == ()
    with pytest.raises(vi.InputError, match="No video is in split 'val'"):
        vi.analyze(run.prefixes.drop(columns="split"), split="val")


@pytest.mark.slow
def test_scan_estimates_job_length_from_pending_videos(tmp_path, monkeypatch):
    clip_counts, create_engine = [], scanning.GradientEngine

    def record_clip_count(*arguments):
        clip_counts.append(arguments[-1])
        return create_engine(*arguments)

    monkeypatch.setattr(scanning, "GradientEngine", record_clip_count)
    manifest, run_directory = write_dataset(tmp_path / "videos", 5), tmp_path / "run"
    vi.scan(create_classifier(), manifest, run_directory, steps=2, limit=4)
    write_numbered_video(tmp_path / "videos/0.mp4", 9, size=(80, 48), first=99)
    (tmp_path / "videos/1.mp4").unlink()

    vi.scan(create_classifier(), manifest, run_directory, steps=2)

    assert clip_counts == [4 * 2, 2 * 2]  # The second scan has one changed and one new video.
