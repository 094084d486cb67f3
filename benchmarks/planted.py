"""Whether Finterp finds the synthetic set's planted instant, over several seeds.

Each seed generates new videos and trains a new classifier, with and without label smoothing.
"""

import tempfile
from pathlib import Path

import pandas as pd

import vidinterp as vi
from vidinterp.apps import demo
from vidinterp.apps.demo import train_tiny_classifier
from vidinterp.datasets import synthetic
from vidinterp.models import tiny


def measure_optimal_instants(videos, directory, seed):
    weights = directory / "classifier.safetensors"
    train_tiny_classifier(videos[videos["split"] == "train"], weights, seed)
    model = vi.load_model(tiny.TINY_MODEL_NAME, weights=weights)
    result = vi.analyze(vi.scan(model, videos, directory / "run", split="test"))
    correct_videos = result.prefixes.query("x == 1 and correct")[["video"]]
    table = result.videos.merge(correct_videos).merge(videos[["video", "half", "planted_frame"]])
    scene, motion = (table[table["half"] == half] for half in ("scene", "motion"))
    lag = motion["optimal_frame"] - motion["planted_frame"].astype(int)
    return {
        "scene mean x": scene["optimal_x"].mean(),
        "scene at x <= 0.2": f"{(scene['optimal_x'] <= 0.2).sum()} of {len(scene)}",
        "motion mean x": motion["optimal_x"].mean(),
        "motion not before planted": f"{(lag >= 0).sum()} of {len(motion)}",
        "median lag, frames": lag.median(),
    }


def main():
    rows, smoothing_values = [], (demo.LABEL_SMOOTHING, 0.0)
    for seed in range(3):
        with tempfile.TemporaryDirectory() as name:
            videos = synthetic.generate_dataset(name, seed=seed)
            for smoothing in smoothing_values:
                demo.LABEL_SMOOTHING = smoothing
                statistics = measure_optimal_instants(videos, Path(name, str(smoothing)), seed)
                rows.append({"smoothing": smoothing, "seed": seed, **statistics})
    table = pd.DataFrame(rows).sort_values("smoothing", ascending=False, kind="stable")
    print(table.to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
