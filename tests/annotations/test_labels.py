import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from vidinterp.annotations.boxes import TRACK_COLUMNS
from vidinterp.annotations.labels import (
    BoxLabels,
    FrameLabels,
    MaskLabels,
    detect_label_type,
    read_labels,
    wrap_labels,
)
from vidinterp.annotations.mask_png import save_mask

VIDEOS = pd.DataFrame({"video": ["a", "b"], "path": ["/missing/a.mp4", "/missing/b.mp4"]})
TRACKS = pd.DataFrame(
    [("a", 0, "0", "cat", 1, 1, 9, 9), ("a", 2, *[None] * 6), ("b", 1, "0", "dog", 2, 2, 8, 8)],
    columns=TRACK_COLUMNS,
)


@pytest.fixture
def sources(tmp_path):
    """Return a source of each type that labels frames 0 and 2 of a, and frame 1 of b."""
    for name, object_id in {"a/0.png": 1, "a/2.png": 0, "b/1.png": 2}.items():
        save_mask(np.full((4, 4), object_id), tmp_path / name)
    return {BoxLabels: TRACKS, MaskLabels: tmp_path, FrameLabels: TRACKS[["video", "frame"]]}


@pytest.mark.parametrize(
    ("label_type", "has_actor", "track_row_count", "mask_videos"),
    [
        (BoxLabels, [True, False, True], 3, []),
        (MaskLabels, [True, False, True], 0, ["a", "b"]),
        (FrameLabels, [True, True, True], 0, []),
    ],
)
def test_read_labels_detects_type(sources, label_type, has_actor, track_row_count, mask_videos):
    labels = read_labels(sources[label_type], VIDEOS)
    assert type(labels) is type(wrap_labels(labels.table)) is label_type
    assert detect_label_type([sources[label_type]] * 2) is label_type
    assert labels.has_actor().tolist() == has_actor
    assert len(labels.get_tracks()) == track_row_count
    assert list(labels.get_mask_paths()) == mask_videos
    assert labels.select_videos(["b"]).table["frame"].tolist() == [1]


def test_read_labels_raises_on_unknown_video_only_when_strict():
    assert len(read_labels(TRACKS, VIDEOS[:1]).table) == 2
    with pytest.raises(vi.InputError, match="no video 'b'"):
        read_labels(TRACKS, VIDEOS[:1], strict=True)
    with pytest.raises(vi.InputError, match="x1"):
        read_labels(TRACKS[["video", "frame"]], VIDEOS, strict=True)


def test_select_frames_marks_track_absent_from_other_frames():
    truth = BoxLabels(vi.read_tracks(TRACKS).dropna())
    labels = truth.select_frames(pd.DataFrame({"video": ["a", "a", "b"], "frame": [5, 0, 7]}))
    assert labels.table["frame"].tolist() == [0, 5, 7]
    assert labels.table["track"].fillna("").tolist() == ["0", "0", ""]
    assert labels.has_annotation().tolist() == [True, False, False]


def test_content_table_depends_on_pixels_and_not_on_location(tmp_path):
    tables = []
    for directory, object_id in {"original": 1, "copy": 1, "edited": 2}.items():
        save_mask(np.full((4, 4), object_id), tmp_path / directory / "a/0.png")
        tables.append(read_labels(tmp_path / directory, VIDEOS).compute_content_table())
    assert [table.equals(tables[0]) for table in tables] == [True, True, False]
