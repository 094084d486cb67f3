"""Runs the examples of docs/guide/other-models.md."""

import re
from pathlib import Path

import pytest
import torch

from tests.helpers.numbered_videos import write_numbered_video

GUIDE = Path(__file__).parents[1] / "docs/guide/other-models.md"
SETUP, *EXAMPLES = re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)
HAS_GRADIENTS = {"dump": False, "function": False, "flow": True, "skeletons": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "example"), list(zip(HAS_GRADIENTS, EXAMPLES, strict=True)), ids=HAS_GRADIENTS
)
def test_example_gives_metrics_of_all_videos(tmp_path, monkeypatch, name, example):
    monkeypatch.chdir(tmp_path)
    for index, label in enumerate(["sit", "stand"] * 2):
        Path("clips", label).mkdir(parents=True, exist_ok=True)
        write_numbered_video(Path("clips", label, f"{index}.mp4"), 12 + index, first=20 * index)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        exec(SETUP + example, namespace := {})
    run, result = namespace["run"], namespace["result"]
    assert (run.path.name, run.has_gradients) == (name, HAS_GRADIENTS[name])
    assert run.failures.empty
    assert result.summary["videos"] == 4
    assert result.videos["optimal_frame"].notna().all()
    assert run.prefixes["p_label"].nunique() > 4
