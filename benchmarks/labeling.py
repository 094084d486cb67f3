"""Label a dataset through the commands: one random frame a video, then two APU rounds to 9%.

DATA holds manifest.csv, with train and test splits, and tracks.csv, with a box on every frame. The
true boxes of the picked frames replace the annotator. Prints each round's test measures and
each command's time. With --equidistant, one round of equally spaced frames reaches 9% instead.
Set VIDINTERP_CACHE to an empty directory to time the encoder too.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

import vidinterp as vi
from vidinterp.data.tables import read_table, write_table

BUDGET_FRACTIONS = (0.06, 0.09)
MEASURES = ["mask_iou", "class_accuracy", "frame_map@0.5", "frame_map_top_class@0.5"]
MEASURES += ["frame_map@0.75", "video_map@0.2", "video_map@0.5", "frame_hit_rate@0.5"]


def simulate_rounds(
    data_directory: Path, directory: Path, seed: int, is_equidistant: bool
) -> tuple[list[dict], list[dict]]:
    """Return one seed's measures for each round, and the time of each command."""
    manifest, labels = data_directory / "manifest.csv", directory / "labels"
    videos = vi.read_manifest(manifest)
    truth = vi.read_tracks(data_directory / "tracks.csv", videos)
    train = videos[videos["split"] == "train"]
    frame_count = sum(len(vi.Video(path)) for path in train["path"])
    measures, times, labeled = [], [], 0

    def run_command(name: str, source: Path, **options: object) -> str:
        flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in options.items()]
        before = os.times()
        argv = [sys.executable, "-m", "vidinterp", name, str(source), *flags]
        output = subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout
        _, _, user, system, wall = (b - a for a, b in zip(before, os.times(), strict=True))
        times.append(
            {
                "seed": seed,
                "round": round_index,
                "command": name,
                "wall": wall,
                "cpu": user + system,
            }
        )
        return output

    targets = [len(train), *(int(fraction * frame_count) for fraction in BUDGET_FRACTIONS)]
    for round_index, label_target in enumerate(targets[-1:] if is_equidistant else targets, 1):
        picks, detector = (
            directory / f"picks{round_index}.csv",
            directory / f"detector{round_index}",
        )
        select_options = {
            "budget": label_target - labeled,
            "out": picks,
            "export": "cvat",
            "seed": seed,
        }
        if round_index == 1:
            strategy = "equidistant" if is_equidistant else "random"
            run_command("select", manifest, strategy=strategy, **select_options)
        else:
            run = directory / f"run{round_index - 1}"
            run_command(
                "uncertainty",
                manifest,
                detector=directory / f"detector{round_index - 1}",
                out=run,
                seed=seed,
            )
            run_command("select", run, labels=labels, **select_options)
        picked = read_table(picks, integer=["frame"])[["video", "frame"]]
        # A picked frame without a true box becomes a row that marks it as empty.
        write_table(picked.merge(truth, how="left"), labels / f"round{round_index}.csv")
        labeled += len(picked)

        run_command("train", manifest, labels=labels, out=detector, seed=seed)
        output = run_command(
            "evaluate", manifest, detector=detector, truth=data_directory / "tracks.csv", csv=True
        )
        result = pd.read_csv(io.StringIO(output)).iloc[0][MEASURES] * 100
        measures.append(
            {"seed": seed, "labeled": f"{labeled} ({labeled / frame_count:.1%})", **result}
        )
        print(pd.DataFrame(measures[-1:]).round(1).to_string(index=False), file=sys.stderr)
    return measures, times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--equidistant", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new directory to leave each seed's files in")
    arguments = parser.parse_args()
    measures, times = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in arguments.seeds:
            directory = Path(arguments.keep or scratch, f"seed{seed}")
            seed_measures, seed_times = simulate_rounds(
                arguments.data, directory, seed, arguments.equidistant
            )
            measures += seed_measures
            times += seed_times

    table = pd.DataFrame(measures)
    summary = table.groupby("labeled", sort=False)[MEASURES].agg(["mean", "std"])
    print("Seconds", pd.DataFrame(times).round(1).to_string(index=False), sep="\n")
    print("\nTest split, %", table.round(1).to_string(index=False), sep="\n")
    print("\nOver seeds, %", summary.round(1).to_string(), sep="\n")


if __name__ == "__main__":
    main()
