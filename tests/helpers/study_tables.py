"""Random results in the layout of `Study.results`."""

import numpy as np
import pandas as pd

from vidinterp.labeling.studies.grid import read_grid

MEASURES = ["mask_iou"] + [
    f"{unit}_{kind}@0.5" for unit in ("frame", "video") for kind in ("map", "hit_rate")
]


def create_random_results(grid, seeds=4):
    rows = [
        setting._asdict() | {"seed": seed, "round": number, "budget": float(budget[:-1]) / 100}
        for seed in range(seeds)
        for setting in read_grid(grid)
        for number, budget in enumerate(setting.budgets.split(), 1)
    ]
    table = pd.DataFrame(rows)
    table[MEASURES] = np.random.default_rng(0).uniform(0.6, 0.7, (len(table), len(MEASURES)))
    return table
