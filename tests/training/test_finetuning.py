"""Fine-tuning: the recipe, resumption, and the saved classifier."""

import json
import re
import shutil
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import typer
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import vidinterp as vi
from tests.helpers.detectors import CPU
from tests.helpers.huggingface_models import save_classifier, save_xclip
from tests.helpers.networks import create_random_clips
from tests.helpers.scanning import create_classifier, create_network, write_dataset
from vidinterp.apps.cli.finterp import finetune_command
from vidinterp.apps.report import config as report_config
from vidinterp.models.classifiers import kinetics
from vidinterp.models.classifiers.finetuned import CLASSIFIER_FORMAT
from vidinterp.models.classifiers.heads import copy_with_new_head, unwrap_class_subset
from vidinterp.models.classifiers.preprocessing import Preprocess
from vidinterp.models.torch_utils import use_seed
from vidinterp.training import finetuning_dataset, loop
from vidinterp.training.finetuning_dataset import FinetuningDataset, compute_clip_indices
from vidinterp.utils.files import get_resource_directory

COLORS = {"blue": (40, 40, 200), "red": (200, 40, 40)}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Noisy one-frame videos of two colors: four for training and two for testing."""
    directory, rng, rows = tmp_path_factory.mktemp("colors"), np.random.default_rng(0), []
    for index, label in enumerate([*COLORS] * 3):
        (directory / f"v{index}").mkdir()
        pixels = COLORS[label] + rng.integers(-30, 30, (24, 24, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"v{index}/0.png")
        rows.append((f"v{index}", label, "train" if index < 4 else "test"))
    pd.DataFrame(rows, columns=["path", "label", "split"]).to_csv(
        directory / "all.csv", index=False
    )
    return vi.read_manifest(directory / "all.csv")


def create_static_clip(model, path):
    image = model.preprocess(vi.Video(path).frames([0])[0])
    return image[:, None].expand(-1, model.frames, -1, -1)


def predict_labels(model, videos):
    logits = model.module(torch.stack([create_static_clip(model, path) for path in videos["path"]]))
    return [model.classes[index] for index in logits.argmax(1)]


def test_clip_indices_are_evenly_spaced_from_offset():
    offsets = np.array([0, 0.5, 0.999])
    assert compute_clip_indices(40, 4, offsets).tolist() == [
        [0, 10, 20, 30],
        [5, 15, 25, 35],
        [9, 19, 29, 39],
    ]
    assert compute_clip_indices(2, 4, offsets).tolist() == [[0, 0, 1, 1]] * 3


def test_workers_partition_each_epoch(videos, monkeypatch):
    dataset = FinetuningDataset(
        videos.assign(target=range(6)), create_classifier(), batch=1, seed=0
    )
    targets = np.zeros((2, 3, 2), int)  # epoch, step, worker
    for epoch, step, rank in np.ndindex(targets.shape):
        monkeypatch.setattr(
            finetuning_dataset, "get_worker_info", lambda rank=rank: (rank, 2, rank)
        )
        targets[epoch, step, rank] = dataset.get_batch_rows(3 * epoch + step)[0]["target"]
    first, second = targets.reshape(2, 6).tolist()
    assert sorted(first) == sorted(second) == [*range(6)]
    assert first != second


@pytest.mark.slow
@pytest.mark.parametrize("decay", ["cosine", "poly"])
def test_finetune_defaults_to_paper_sgd(videos, tmp_path, decay):
    reference = create_network()
    reference[4] = nn.Identity()  # Remove the dropout.
    tuned = vi.finetune(
        create_classifier(reference), videos, tmp_path, epochs=4, batch=4, decay=decay
    )

    reference[7] = nn.Linear(32, 2)
    nn.init.zeros_(reference[7].weight), nn.init.zeros_(reference[7].bias)
    batch = torch.stack([create_static_clip(tuned, path) for path in videos["path"][:4]])
    sgd = torch.optim.SGD(reference.parameters(), 0.01, momentum=0.9, weight_decay=0.0005)
    schedulers = torch.optim.lr_scheduler
    scheduler = (
        schedulers.CosineAnnealingLR(sgd, 4)
        if decay == "cosine"
        else schedulers.PolynomialLR(sgd, 4, 0.9)
    )
    for _ in range(4):
        sgd.zero_grad()
        F.cross_entropy(reference(batch), torch.tensor([0, 1, 0, 1])).backward()
        sgd.step(), scheduler.step()
    assert_close(tuned.module.state_dict(), reference.state_dict(), atol=2e-7, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("head_only", [True, False])
def test_finetune_uses_only_training_split(videos, tmp_path, head_only):
    model = create_classifier(create_network().requires_grad_(False))
    fingerprint = model.compute_fingerprint()
    manifest = videos.assign(
        path=videos["path"].where(videos["split"] == "train", videos["path"] + "x")
    )
    tuned = vi.finetune(model, manifest, tmp_path, head_only=head_only)
    assert predict_labels(tuned, videos) == videos["label"].tolist()
    assert CLASSIFIER_FORMAT.read_metadata(tmp_path)["training"]["skipped"] == []
    assert model.compute_fingerprint() == fingerprint
    assert torch.equal(tuned.module[0].weight, model.module[0].weight) == head_only


@pytest.mark.slow
def test_head_only_features_are_computed_once(videos, tmp_path, monkeypatch):
    monkeypatch.setenv("VIDINTERP_CACHE", str(tmp_path / "cache"))
    calls, load_clips = [], FinetuningDataset.load_clips
    monkeypatch.setattr(
        FinetuningDataset, "load_clips", lambda *a: calls.append(1) or load_clips(*a)
    )
    first = vi.finetune(create_classifier(), videos, tmp_path / "a", head_only=True, epochs=4)
    with next(tmp_path.glob("cache/**/*.npy")).open("r+b") as file:
        file.seek(140), file.write(b"damage")
    second = vi.finetune(create_classifier(), videos, tmp_path / "b", head_only=True, epochs=4)
    assert (len(calls), first.compute_fingerprint()) == (4 + 1, second.compute_fingerprint())
    same_weights = create_network()
    same_weights[2] = nn.Tanh()
    vi.finetune(create_classifier(same_weights), videos, tmp_path / "c", head_only=True, epochs=1)
    assert len(calls) == 5 + 4


class TwoHeadNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = create_network(0), create_network(1)

    def forward(self, clips):
        return self.first(clips) + self.second(clips)


def create_convolutional_network(*pool):
    return nn.Sequential(nn.Conv3d(3, 5, 1), nn.ReLU(), nn.Conv3d(5, 3, 1), *pool, nn.Flatten())


@pytest.mark.parametrize(
    ("build", "expected_head"),
    [
        (create_network, ["7", 32]),
        (lambda: create_convolutional_network(nn.AdaptiveAvgPool3d(1), nn.LogSoftmax(1)), ["2", 5]),
        (lambda: create_convolutional_network(nn.AdaptiveMaxPool3d(1)), ["", 3]),
        (TwoHeadNetwork, ["", 3]),
    ],
)
def test_new_head_replaces_last_layer_or_is_appended(build, expected_head):
    with use_seed(0):
        model, _ = copy_with_new_head(create_classifier(build()), list("abcd"), CPU)
    assert model.blueprint["head"] == expected_head
    assert model.module(create_random_clips(2, 4, 24)).shape == (2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["xclip", "timesformer", "videomae", "vjepa2"])
def test_finetuned_transformer_loads_without_source(videos, tmp_path, kind):
    source, clip = tmp_path / "source", create_random_clips(2, 4 if kind == "xclip" else 6, 32)
    save_xclip(source) if kind == "xclip" else save_classifier(source, kind)
    model = vi.load_model(source, ["swim", "run"], frames=clip.shape[2])
    tuned = vi.finetune(model, videos, tmp_path / "out", epochs=2, batch=4)
    shutil.rmtree(source)

    loaded = vi.load_model(tmp_path / "out")
    assert loaded.compute_settings() == tuned.compute_settings()
    assert loaded.classes == [*COLORS]
    assert_close(loaded.module(clip), tuned.module(clip), atol=0, rtol=0)
    loaded.module(clip)[0, 0].backward()
    assert all(parameter.grad is not None for parameter in loaded.module.parameters())
    # Two steps of AdamW move no weight by more than twice its rate.
    initial_weights = dict(unwrap_class_subset(model.module).named_parameters())
    tuned_weights = loaded.module.state_dict()
    changes = [
        (tuned_weights[k] - v).abs().max()
        for k, v in initial_weights.items()
        if "classifier" not in k
    ]
    assert 0 < max(changes) < 2e-5


@pytest.mark.slow
def test_new_xclip_head_starts_from_zero_shot_logits(tmp_path):
    save_xclip(tmp_path)
    reference, _ = copy_with_new_head(
        vi.load_model(tmp_path, ["x", "y"]), ["run", "sit", "wave"], CPU
    )
    zero_shot = vi.load_model(tmp_path, ["run", "sit", "wave"])
    assert_close(
        reference.module(create_random_clips(2, 4, 32)),
        zero_shot.module(create_random_clips(2, 4, 32)),
    )


def test_load_model_ignores_attention_kernel_in_config(tmp_path):
    save_classifier(tmp_path, "videomae")
    config = json.loads((tmp_path / "config.json").read_text())
    config["attn_implementation"] = "no such kernel"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert vi.load_model(tmp_path).module(create_random_clips(1, 4, 32)).shape == (1, 4)


def test_load_model_does_not_run_stored_function_name(videos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "user.py").write_text(
        "from tests.helpers.scanning import create_classifier as classifier\n"
        "open('ran', 'w').close()"
    )
    tuned = vi.finetune(vi.load_model("user.py:classifier", ["wave", "run"]), videos, "m", epochs=2)
    (tmp_path / "ran").unlink()
    with pytest.raises(vi.InputError, match=r"--model user\.py:classifier --weights m"):
        vi.load_model("m")
    assert not (tmp_path / "ran").exists()
    assert (
        vi.load_model("user.py:classifier", weights="m").compute_settings()
        == tuned.compute_settings()
    )
    with pytest.raises(vi.InputError, match="does not fit"):
        vi.load_model("vidinterp.models.tiny:synthetic", weights="m")


@pytest.mark.slow
@pytest.mark.parametrize("head_only", [True, False])
def test_finetune_resumes_to_uninterrupted_weights(videos, tmp_path, monkeypatch, head_only):
    options = {"epochs": 3, "batch": 2, "head_only": head_only}
    expected = vi.finetune(create_classifier(), videos, tmp_path / "uninterrupted", **options)
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    loss, calls = F.cross_entropy, []

    def interrupt_fourth_step(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return loss(*arguments)

    monkeypatch.setattr(F, "cross_entropy", interrupt_fourth_step)
    with pytest.raises(KeyboardInterrupt):
        vi.finetune(create_classifier(), videos, tmp_path / "out", **options)
    with pytest.raises(vi.InputError, match="unfinished"):
        vi.load_model(tmp_path / "out")
    for _ in ("resumed", "loaded"):
        tuned = vi.finetune(create_classifier(), videos, tmp_path / "out", **options)
        assert (tuned.compute_fingerprint(), len(calls)) == (expected.compute_fingerprint(), 6 + 1)


@pytest.mark.slow
def test_finetune_replaces_model_only_with_overwrite(videos, tmp_path):
    first = vi.finetune(create_classifier(), videos, tmp_path, epochs=1)
    with pytest.raises(vi.InputError, match="--overwrite"):
        vi.finetune(
            create_classifier(), videos.assign(label=["red", "blue"] * 3), tmp_path, epochs=1
        )
    assert_close(load_file(CLASSIFIER_FORMAT.get_weights_path(tmp_path)), first.module.state_dict())
    second = vi.finetune(create_classifier(), videos, tmp_path, epochs=4, overwrite=True)
    state, metadata = second.module.state_dict(), CLASSIFIER_FORMAT.read_metadata(tmp_path)
    assert metadata["weights"] == second.compute_fingerprint() != first.compute_fingerprint()
    for changes, message in [
        ({"format": 2}, "Upgrade vidinterp"),
        ({"blueprint": {}}, "does not fit"),
    ]:
        CLASSIFIER_FORMAT.write_model(tmp_path, state, metadata | changes)
        with pytest.raises(vi.InputError, match=message):
            vi.load_model("tests.helpers.scanning:create_classifier", weights=tmp_path)
    CLASSIFIER_FORMAT.write_model(tmp_path, state, metadata)
    content = (path := CLASSIFIER_FORMAT.get_weights_path(tmp_path)).read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(vi.InputError, match="is damaged"):
        vi.load_model("tests.helpers.scanning:create_classifier", weights=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("head_only", [True, False])
def test_finetune_command_fails_when_videos_are_skipped(videos, tmp_path, head_only, capsys):
    (tmp_path / "empty.mp4").touch()
    # This video opens, and fails only when its second frame is decoded.
    shutil.copytree(videos["path"][0], tmp_path / "cut")
    (tmp_path / "cut/1.png").write_bytes((tmp_path / "cut/0.png").read_bytes()[:200])
    unreadable = pd.DataFrame({"path": ["empty.mp4", "cut"], "label": "red", "split": "train"})
    pd.concat([videos.drop(columns="video"), unreadable]).to_csv(tmp_path / "v.csv", index=False)
    with pytest.raises(typer.Exit) as status:
        finetune_command(
            tmp_path / "v.csv",
            "tests.helpers.scanning:create_classifier",
            tmp_path / "m",
            head_only=head_only,
            epochs=3,
        )
    assert status.value.exit_code == 1
    assert CLASSIFIER_FORMAT.read_skipped_videos(tmp_path / "m") == ["cut", "empty.mp4"]
    assert capsys.readouterr().err.count("Skipping") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "adam"}, "optimizer.*'adam'"),
        ({"epochs": 0}, "epochs must be"),
        ({"classes": ["red", "green"]}, "no class 'blue'"),
        ({"split": "val"}, "split 'val'"),
        (
            {"model": create_classifier(nn.Sequential(create_network(), nn.Softmax(1)))},
            "probabilities",
        ),
    ],
)
def test_finetune_raises_before_writing_when_option_is_invalid(videos, tmp_path, changes, message):
    with pytest.raises(vi.InputError, match=message):
        vi.finetune(
            **{"model": create_classifier(), "videos": videos, "out": tmp_path / "m"} | changes
        )
    assert not (tmp_path / "m").exists()


@pytest.mark.slow
def test_paper_config_scans_models_that_it_trains(videos, tmp_path, monkeypatch):
    """Run the shipped configuration, with its FAR blocks enabled, on small data and networks."""
    text = (get_resource_directory("data_manifests") / "finterp.toml").read_text()
    text = re.sub(r"(?m)^# (\[\[scan|\w+ = )", r"\1", text)
    text = "".join(f"[[scan]]{b}" for b in text.split("[[scan]]")[1:] if "finetune = " in b)
    for directory in ("data", "models", "configs", "hub/checkpoints"):
        (tmp_path / directory).mkdir(parents=True)
    for name in ("diving48", "uav"):
        videos.to_csv(tmp_path / f"data/{name}.csv", index=False)
        (tmp_path / f"data/{name}-classes.txt").write_text("red\nunused\nblue\n")
    for name in ("takeoff", "somersaults"):
        (tmp_path / f"data/diving48-{name}.csv").write_text("label,group\nred,a\nblue,a\n")
    (tmp_path / "models/far.py").write_text(
        "from tests.helpers.scanning import create_classifier as classifier\nx3d = i3d = classifier"
    )

    def build(classes):
        return nn.Sequential(*create_network()[:-1], nn.Linear(32, classes))

    preprocess = Preprocess(8, 8, (0.4,) * 3, (0.2,) * 3)
    spec = kinetics.NetworkSpec(build, "7.weight", "local/x3d.pt", preprocess, 16, range(1, 99))
    monkeypatch.setitem(kinetics.NETWORKS, "x3d_m", spec)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    torch.save(build(400).state_dict(), tmp_path / "hub/checkpoints/x3d.pt")
    config_text = text.replace(
        "finetune = {", 'steps = 1\nprecision = "float32"\nfinetune = { epochs = 2,'
    )
    (tmp_path / "configs/c.toml").write_text(config_text)

    runs = report_config.run_configured_jobs(report_config.read_config(tmp_path / "configs/c.toml"))

    assert [run.settings["frames"] for run in runs] == [16, 32, 16, 32, 16, 8]
    for run, block in zip(runs, tomllib.loads(text)["scan"], strict=True):
        directory = tmp_path / "configs" / block["finetune"]["out"]
        function = f"{tmp_path}/configs/{block['model']}" if "far" in block["model"] else None
        model = vi.load_model(function, weights=directory) if function else vi.load_model(directory)
        assert run.settings["weights"] == model.compute_fingerprint()
        assert run.classes == ["red", "unused", "blue"]
        assert CLASSIFIER_FORMAT.read_metadata(directory)["training"]["optimizer"] == "sgd"


def test_load_model_raises_when_weights_are_finetuned_file(videos, tmp_path):
    vi.finetune(create_classifier(), videos, tmp_path, head_only=True, epochs=1)
    with pytest.raises(vi.InputError, match=r"classifier\.safetensors.*directory"):
        vi.load_model(
            "tests.helpers.scanning:create_classifier", weights=tmp_path / "classifier.safetensors"
        )


def test_finetune_raises_when_network_code_changed(tmp_path):
    videos, module = write_dataset(tmp_path / "videos", 3), create_network()
    options = {"epochs": 1, "device": "cpu"}
    vi.finetune(create_classifier(module), videos, tmp_path / "model", **options)
    module[2] = torch.nn.Tanh()
    with pytest.raises(vi.InputError, match="overwrite"):
        vi.finetune(create_classifier(module), videos, tmp_path / "model", **options)
