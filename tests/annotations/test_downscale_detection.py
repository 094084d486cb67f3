import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.annotation_tools import create_cvat_xml
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.annotations.boxes import BOX_COLUMNS, TRACK_COLUMNS

VIDEO_IDS = [*"abcdefghijkl"]
# Each fits a 320×240 or 480×360 copy of the 640×480 video.
DOWNSCALED = {
    "large actor in one video": [("a", f, 90, 30 - f, 200 + f, 230) for f in range(3)],
    "three videos": [
        (video, f, 100 * i, 50 * i, 100 * i + 60 + i, 50 * i + 110 + f)
        for i, video in enumerate("abc")
        for f in range(2)
    ],
    "small actor crossing": [("a", f, 15 * f, 11 * f, 15 * f + 20, 11 * f + 20) for f in range(20)],
    "clipped at the lower edge": [("a", f, 99, 40 + 9 * f, 300, 360) for f in range(3)],
    "twelve videos": [
        (v, 0, 40 * i, 30 * i, 40 * i + 30, 30 * i + 25) for i, v in enumerate(VIDEO_IDS)
    ],
}
NATIVE = {
    "one box": [("a", 0, 90, 30, 200, 230)],
    "one size": [(v, 0, 100 + i, 100, 200 + i, 200) for i, v in enumerate("abcd")],
    "small stationary actor": [("a", f, 150 + f, 110, 170 + f, 140 + f % 3) for f in range(20)],
    "small actors on a floor": [(v, 0, 99, 300 + i, 130, 360) for i, v in enumerate("abcd")],
    "one box beyond the copy": [*DOWNSCALED["small actor crossing"], ("b", 0, 500, 9, 560, 99)],
}
SMALL_ACTORS = [(v, 5, 140 + 9 * i, 100, 160 + 9 * i, 130) for i, v in enumerate("abc")]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    path = write_numbered_video(tmp_path_factory.mktemp("videos") / "v.mp4", 20, size=(640, 480))
    return vi.read_manifest(pd.DataFrame({"video": VIDEO_IDS, "path": str(path)}))


def write_csv(path, rows, scale=1, **columns):
    """Write `rows` of (video, frame, x1, y1, x2, y2), with the corners multiplied by `scale`."""
    records = [(video, frame, 0, "cat", *np.multiply(box, scale)) for video, frame, *box in rows]
    pd.DataFrame(records, columns=TRACK_COLUMNS).assign(**columns).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("rows", DOWNSCALED.values(), ids=DOWNSCALED)
def test_read_tracks_raises_on_downscaled_boxes_unless_size_is_stated(videos, tmp_path, rows):
    with pytest.raises(vi.InputError, match=r"a\.csv.*smaller copy.*frame_width"):
        vi.read_tracks(write_csv(tmp_path / "a.csv", rows), videos)
    path = write_csv(tmp_path / "a.csv", rows, frame_width=640, frame_height=480)
    assert vi.read_tracks(path, videos)["x2"].tolist() == [row[4] for row in rows]


@pytest.mark.parametrize("rows", NATIVE.values(), ids=NATIVE)
def test_read_tracks_accepts_top_left_boxes_when_evidence_is_weak(videos, tmp_path, rows):
    assert len(vi.read_tracks(write_csv(tmp_path / "a.csv", rows), videos)) == len(rows)


def test_read_tracks_pools_evidence_of_several_files(videos, tmp_path):
    for row in DOWNSCALED["three videos"]:
        write_csv(tmp_path / f"{row[0]}{row[1]}.csv", [row])
    with pytest.raises(vi.InputError, match="smaller copy"):
        vi.read_tracks(tmp_path, videos)
    write_csv(tmp_path / "d.csv", [("d", 0, 400, 200, 600, 470)])
    assert len(vi.read_tracks(tmp_path, videos)) == 7


@pytest.mark.parametrize("small_name", ["round1.csv", "round3.csv"])
def test_read_tracks_raises_when_rounds_differ_by_a_scale(videos, tmp_path, small_name):
    write_csv(tmp_path / "round2.csv", SMALL_ACTORS, scale=2)
    other_frames = [(video, 9, x1 + 2, y1, x2 + 2, y2) for video, _, x1, y1, x2, y2 in SMALL_ACTORS]
    write_csv(tmp_path / small_name, other_frames)
    with pytest.raises(vi.InputError, match=rf"{small_name}.*enlarged 2\.0 times"):
        vi.read_tracks(tmp_path, videos)
    write_csv(tmp_path / small_name, other_frames, scale=2)
    assert vi.read_tracks(tmp_path, videos)["track"].tolist() == ["0"] * 6


def test_read_tracks_raises_when_boxes_fit_smaller_manifest_size(videos, tmp_path):
    videos = videos.assign(width=320, height=240)
    with pytest.raises(vi.InputError, match=r"320×240.*640×480"):
        vi.read_tracks(write_csv(tmp_path / "a.csv", SMALL_ACTORS), videos)
    assert len(vi.read_tracks(write_csv(tmp_path / "a.csv", SMALL_ACTORS, scale=2), videos)) == 3


def test_read_tracks_checks_cvat_file_without_original_size(videos, tmp_path):
    boxes = [(frame, box, 1, 0) for _, frame, *box in DOWNSCALED["large actor in one video"]]
    xml = create_cvat_xml([("cat", boxes)], "<task><source>a</source></task>")
    (path := tmp_path / "a.xml").write_text(xml)
    with pytest.raises(vi.InputError, match="smaller copy"):
        vi.read_tracks(path, videos)
    size = "<original_size><width>640</width><height>480</height></original_size>"
    path.write_text(xml.replace("</task>", f"{size}</task>"))
    assert len(vi.read_tracks(path, videos)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["jhmdb", "davis_videos"])
def test_read_tracks_accepts_sparse_subsets_of_real_annotations(data, tmp_path, dataset):
    videos = vi.read_manifest(data / dataset / "manifest.csv")
    truth, rng = pd.read_csv(data / dataset / "tracks.csv"), np.random.default_rng(0)
    # The videos whose boxes stay nearest to the top left corner are the hardest cases.
    extents = truth.groupby("video")[BOX_COLUMNS[2:]].max() / truth[BOX_COLUMNS[2:]].max()
    ids = extents.max(axis=1).nsmallest(6).index
    for selected_ids in [*([video] for video in ids), ids[:3], ids]:
        for frame_count in (1, 3, 10):
            subset = truth[truth["video"].isin(selected_ids)].groupby("video")
            subset.sample(frame_count, random_state=rng).to_csv(tmp_path / "a.csv", index=False)
            assert len(vi.read_tracks(tmp_path / "a.csv", videos)) == frame_count * len(
                selected_ids
            )
