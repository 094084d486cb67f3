import numpy as np
import pandas as pd

from vidinterp.labeling.plots import plot_apu, plot_timelines, plot_weights


def test_plot_weights_draws_one_curve_per_sigma():
    plot = plot_weights({"clip": pd.DataFrame({0: [0.0, 1.0], 1.3: [0.7, 1.0]})})
    curves = {trace.name: list(trace.y) for trace in plot.data}
    assert curves == {"masking (σ = 0)": [0, 1], "MGW (σ = 1.3)": [0.7, 1]}


def test_plot_apu_numbers_unlabeled_frames_by_each_ranking():
    before = pd.DataFrame({"frame": range(10, 14), "U": [1, 0.9, 0.2, 0.5], "d": np.arange(4)})
    before = before.assign(D=0.5, score=[1, 0.1, 0.8, 0.7])
    axes = plot_apu(before, before, [13, 11]).axes
    numbered_frames = [[text.get_position()[0] for text in panel.texts] for panel in axes]
    assert numbered_frames == [[11, 13], [], [13, 11], [12, 13]]


def test_plot_timelines_needs_no_video_file():
    picks = pd.DataFrame({"strategy": "apu", "video": "v", "frame": [2, 7], "new": [False, True]})
    _, axes = plot_timelines(picks, {"v": 10}, {"v": None}).axes
    assert axes.collections[0].get_offsets()[:, 0].tolist() == [2, 7]
    assert axes.get_yticklabels()[0].get_text() == "APU (+1)"
