"""Evaluate the stopping rule on many random divisions of a scan. Without a scan, time it.

python benchmarks/stopping.py [RUN]
"""

import sys
import time

import numpy as np
import pandas as pd

import vidinterp as vi
from vidinterp.finterp.stopping import apply_rule, learn_then_test

MEASURES = ["accuracy", "earliness", "harmonic_mean", "disagreement"]


def compare_partitions(prefixes: pd.DataFrame, risk: float, n: int = 200) -> None:
    trials = pd.concat(vi.compare_stopping(prefixes, risk, "all", seed) for seed in range(n))
    tuned, evaluated = trials[["tuned_on", "videos"]].iloc[0]
    print(
        f"\nRisk {risk:.0%}, {tuned} + {evaluated} videos: mean (5th to 95th centile) of {n} draws"
    )
    pattern = "{:.1%} ({:.1%} to {:.1%})"
    groups = trials.groupby("method", sort=False)[MEASURES]
    print(groups.agg(lambda v: pattern.format(v.mean(), *v.quantile([0.05, 0.95]))).to_string())


def measure_exceedance(prefixes: pd.DataFrame, risk: float, n: int, draws: int = 2000) -> None:
    """Treat the run as the population, so that each rule's true risk is known."""
    shape = prefixes["video"].nunique(), -1
    predicted = pd.factorize(prefixes["predicted"])[0].reshape(shape)
    p, x = (prefixes[name].to_numpy().reshape(shape) for name in ("p_predicted", "x"))
    rng, results = np.random.default_rng(0), []
    for indices in rng.integers(len(p), size=(draws, n)):
        threshold, patience = learn_then_test(predicted[indices], p[indices], risk)
        stop = range(len(p)), apply_rule(predicted, p, threshold, patience)
        results.append([np.mean(predicted[stop] != predicted[:, -1]) > risk, x[stop].mean()])
    exceedance, mean_x = np.mean(results, axis=0)
    print(
        f"n = {n}: above the risk in {exceedance:.1%} of {draws} calibrations; mean x {mean_x:.2f}"
    )


def measure_speed(n: int) -> None:
    logits = np.random.default_rng(0).normal(size=(n, 10, 20)).cumsum(axis=1)
    p = 1 / np.exp(logits - logits.max(axis=2, keepdims=True)).sum(axis=2)
    table = pd.DataFrame(
        {
            "video": np.repeat([f"videos/{i:07}.mp4" for i in range(n)], 10),
            "x": np.tile(np.arange(1, 11) / 10, n),
            "predicted": np.array([*"abcdefghijklmnopqrst"])[logits.argmax(axis=2).ravel()],
            **dict.fromkeys(["p_predicted", "p_label", "entropy", "grad_norm"], p.ravel()),
            "label": "a",
        }
    )
    rule = vi.calibrate_stopping(table)
    for name, job in {
        "calibrate": lambda: vi.calibrate_stopping(table),
        "apply": lambda: rule.apply(table),
        "apply to one video's logits": lambda: rule.apply(logits[0, :3]),
        "compare": lambda: vi.compare_stopping(table),
    }.items():
        start = time.process_time()
        job()
        print(f"{n:,} videos, {name}: {time.process_time() - start:.4f} CPU seconds")


if __name__ == "__main__":
    for path in sys.argv[1:]:
        prefixes = vi.open_run(path).prefixes
        for risk in (0.05, 0.1):
            compare_partitions(prefixes, risk)
            for n in (59, 132, 1000):
                measure_exceedance(prefixes, risk, n)
    for n in () if sys.argv[1:] else (20_000, 240_000):
        measure_speed(n)
