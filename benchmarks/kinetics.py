"""Compute the Kinetics figures of docs/results/finterp.md from a scan.

python benchmarks/kinetics.py RUN KINETICS [--figure docs/images/kinetics.png]

KINETICS is the directory with hierarchy.csv and reference_prefixes.csv.
"""

import argparse
from pathlib import Path

import pandas as pd

import vidinterp as vi
from vidinterp import stats
from vidinterp.finterp.pricing import COSTS
from vidinterp.utils.formatting import format_estimate, format_estimate_columns


def print_agreement(result, reference):
    both = result.prefixes.merge(reference.prefixes, on=["video", "x"], suffixes=("", "_ref"))
    error = (both["grad_norm"] / both["grad_norm_ref"] - 1).abs()
    print(
        f"Against the reference, on {len(both)} prefixes:", dict(both["precision"].value_counts())
    )
    print(f"  G error: median {error.median():.2%}, 95th {error.quantile(0.95):.2%}", end=", ")
    print(f"worst {error.max():.2%}")
    print(f"  same class: {(both['predicted'] == both['predicted_ref']).sum()}")
    print(f"  same optimal instant: {(both['optimal'] & both['optimal_ref']).sum()} videos")
    differences = (result.curves - reference.curves).loc[:, :"confidence_min_frame"]
    print(f"  largest difference in each curve:\n{differences.abs().max()}")
    print(f"  the reference's summary:\n{reference.summary}")


def add_confidences(result):
    rows = result.prefixes
    videos = result.videos.set_index("video")
    p = rows.pivot(index="video", columns="x", values="p_predicted")
    return videos.assign(
        p_optimal=rows[rows["optimal"]].set_index("video")["p_predicted"],
        p_first=rows[rows["correct"]].groupby("video")["p_predicted"].first(),
        p_end=p[1.0],
    )


def print_paired_difference(title, differences):
    estimate = stats.estimate_mean(differences.to_numpy(float), bounds=(-1, 1))
    print(
        f"{title}: {format_estimate(*estimate, is_difference=True)} points, n = {len(differences)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("kinetics", type=Path)
    parser.add_argument("--figure")
    options = parser.parse_args()
    results = {cost: vi.analyze(options.run, cost=cost) for cost in COSTS}
    results["hierarchy"] = vi.analyze(options.run, options.kinetics / "hierarchy.csv")
    full = results.pop("black_scholes")
    print_agreement(full, vi.analyze(options.kinetics / "reference_prefixes.csv"))

    with pd.option_context("display.width", 250, "display.max_columns", 20):
        for result in (full, *results.values()):
            print(f"\n{result.name}\n{format_estimate_columns(result.summary_table)}")
            print(format_estimate_columns(result.curves))

    videos = add_confidences(full)
    correct_videos = videos[videos["correct_at_end"]]
    early_correct = correct_videos[correct_videos["correct_at_optimal"]]
    print(f"\nOf {len(correct_videos)} videos correct at the end,", end=" ")
    print(f"{len(early_correct)} are correct at their instant")
    instant_counts = correct_videos["optimal_x"].value_counts().sort_index()
    print("and their instants are", instant_counts.to_dict())
    print("The others':", videos["optimal_x"].drop(correct_videos.index).value_counts().to_dict())
    g = full.prefixes.pivot(index="video", columns="x", values="grad_norm")
    decreases = g.diff(axis=1).iloc[:, 1:] < 0
    print(f"G falls in {decreases.mean(axis=None):.1%} of steps,", end=" ")
    print(f"and in all of {decreases.all(axis=1).sum()}")
    print(
        f"G(1)/G(0.1): median {(g[1.0] / g[0.1]).median():.2f}, {(g[1.0] < g[0.1]).sum()} below 1"
    )
    correct = full.prefixes.pivot(index="video", columns="x", values="correct").astype(int)
    print_paired_difference("Accuracy, x = 1 minus x = 0.1", correct[1.0] - correct[0.1])
    print_paired_difference(
        "Confidence, optimal minus first correct",
        early_correct["p_optimal"] - early_correct["p_first"],
    )
    print_paired_difference(
        "Confidence, optimal minus whole video", early_correct["p_optimal"] - early_correct["p_end"]
    )
    for name, result in results.items():
        other = add_confidences(result).loc[correct_videos.index]
        print_paired_difference(
            f"Optimal x, {name} minus full price", other["optimal_x"] - correct_videos["optimal_x"]
        )
        both = other["correct_at_optimal"] & correct_videos["correct_at_optimal"]
        print_paired_difference(
            f"Confidence, {name} minus full price",
            (other["p_optimal"] - correct_videos["p_optimal"])[both],
        )

    if options.figure:
        metrics = ["x_accuracy", "min_frame_accuracy", "bs_accuracy"]
        full.plot(results["hierarchy"], metrics=metrics).save(options.figure, overwrite=True)


if __name__ == "__main__":
    main()
