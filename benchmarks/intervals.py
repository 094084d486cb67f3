"""Measure the coverage of the 95% intervals.

python benchmarks/intervals.py RUN [OTHER]

The videos of a real scan are the population, and samples are drawn from it. With OTHER, a scan of
the same videos, the intervals of the differences are measured too. A scan with splits contributes
its test split.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd

import vidinterp as vi
from vidinterp.finterp.comparison import estimate_metric_difference, restrict_earliness
from vidinterp.finterp.metrics import Metric
from vidinterp.stats import estimate_proportion

SAMPLE_SIZES, SAMPLE_COUNT = (10, 30, 100, 300), 2000


def measure_coverage(estimate, *metrics, sample_size):
    """Return the fraction of samples whose interval contains the population's value, at each x."""
    shape = sample_size, SAMPLE_COUNT
    indices = np.random.default_rng(0).integers(len(metrics[0].terms), size=shape)
    expected = estimate(*metrics).value
    sampled = estimate(*(metric[indices] for metric in metrics))
    is_covered = (sampled.low - 1e-9 <= expected) & (expected <= sampled.high + 1e-9)
    return estimate_proportion(is_covered, among=~np.isnan(sampled.value)).value


def main(run, other=None):
    split = "test" if "split" in vi.analyze(run).curves else None
    analyses = vi.compare(run, other or run, split=split).analyses.values()
    results = [analysis.metrics_by_split[None] for analysis in analyses]
    jobs = {name: (Metric.estimate, metric) for name, metric in results[0].items()}
    if other:
        both_correct = results[0]["accuracy"].terms & results[1]["accuracy"].terms
        baseline, candidate = (restrict_earliness(result, both_correct) for result in results)
        for name in baseline:
            estimate = partial(estimate_metric_difference, name)
            jobs[f"difference in {name}"] = estimate, baseline[name], candidate[name]
    table = {}
    for size in SAMPLE_SIZES:
        by_name = {name: measure_coverage(*job, sample_size=size) for name, job in jobs.items()}
        table[f"{size} videos"] = {
            name: f"{100 * np.nanmean(coverage):.1f} ({100 * np.nanmin(coverage):.1f})"
            for name, coverage in by_name.items()
        }
    print("Coverage in percent: the mean over x, and at the worst x")
    print(pd.DataFrame(table).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
