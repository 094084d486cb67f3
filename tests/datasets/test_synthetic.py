"""The properties of the synthetic dataset that the demo's results depend on."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.ndimage import find_objects

from vidinterp.datasets import synthetic
from vidinterp.video.reader import open_video

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("synthetic")


@pytest.fixture(scope="module")
def videos(directory):
    return synthetic.generate_dataset(directory, train=1, test=1)


def test_each_split_has_every_class(videos, directory):
    assert (pd.crosstab(videos["label"], videos["split"]).to_numpy() == np.ones((8, 2))).all()
    assert videos["video"].str.startswith("synthetic-").all()
    assert set(pd.read_csv(directory / "hierarchy.csv")["label"]) == set(videos["label"])


def test_kite_videos_diverge_at_planted_frame(videos):
    for _, kites in videos[videos["half"] == "motion"].groupby("split"):
        clips = np.stack([open_video(row).frames(range(40)) for _, row in kites.iterrows()])
        distinct = [len({clip.tobytes() for clip in clips[:, t]}) for t in range(40)]
        [planted] = kites["planted_frame"].astype(int).unique()
        assert distinct == [1] * planted + [4] * (40 - planted)


def test_boxes_enclose_masks_and_move_in_class_direction(videos, directory):
    tracks = pd.read_csv(directory / "tracks.csv")
    assert len(tracks) == 16 * 40
    for row in tracks[::7].itertuples():
        mask = np.array(Image.open(directory / "Annotations" / row.video / f"{row.frame:05d}.png"))
        assert find_objects(mask) == [np.s_[row.y1 : row.y2, row.x1 : row.x2]]
    displacement = tracks.groupby("label")[["x1", "y1"]].agg(lambda v: v.iloc[-1] - v.iloc[-40])
    assert (
        displacement.loc["kite climbing", "y1"] < -30 < 30 < displacement.loc["kite diving", "y1"]
    )
    assert (
        displacement.loc["kite going left", "x1"]
        < -30
        < 30
        < displacement.loc["kite going right", "x1"]
    )


def test_masks_cover_actor_pixels(videos, directory):
    # Two kites share their background, so their last frames differ only where a kite is.
    pair = videos.set_index("video").loc[["synthetic-kite-climbing-00", "synthetic-kite-diving-00"]]
    one, other = (open_video(row).frames([39])[0].astype(int) for _, row in pair.iterrows())
    changed = np.abs(one - other).max(axis=2) > 45
    masks = sum(
        np.array(Image.open(directory / "Annotations" / v / "00039.png")) for v in pair.index
    )
    assert (changed & (masks > 0)).sum() / (changed | (masks > 0)).sum() > 0.85


def test_seed_determines_video_bytes(videos, directory, tmp_path):
    for seed in (0, 1):
        output_directory = tmp_path / str(seed)
        synthetic.generate_dataset(output_directory, train=1, test=0, seed=seed)
        is_identical = [
            f.read_bytes() == (directory / "videos" / f.name).read_bytes()
            for f in output_directory.glob("*/*.mp4")
        ]
        assert is_identical == [seed == 0] * 8
