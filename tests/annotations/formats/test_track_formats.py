import json
import os
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vidinterp as vi
from tests.helpers.annotation_tools import create_cvat_xml, get_browser_frame
from tests.helpers.numbered_videos import read_frame_number, write_numbered_video
from vidinterp.annotations.boxes import BOX_COLUMNS, TRACK_COLUMNS
from vidinterp.annotations.formats.keyframes import is_suggestion, mark_suggestion
from vidinterp.labeling.interpolation.linear import interpolate_boxes
from vidinterp.video.reader import open_video

A, B = (10, 10, 30, 50), (100, 20, 140, 60)
NTSC = 30000 / 1001


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    return {
        rate: pd.DataFrame(
            {"path": [str(write_numbered_video(directory / str(rate) / "a.mp4", 150, rate))]}
        )
        for rate in (15, 25, NTSC)
    }


@pytest.fixture
def read_export(tmp_path):
    def read_content(name, content, videos=None):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return vi.read_tracks(tmp_path / name, videos)

    return read_content


def list_rows(tracks):
    """Return (frame, track, x1), with None where there is none."""
    table = tracks[["frame", "track", "x1"]].astype(object)
    return [tuple(row) for row in table.where(table.notna(), None).to_numpy()]


def create_region(keys, rate=25, label="cat"):
    """Create a region from (frame, x in percent, enabled)."""
    box = {"y": 0, "width": 10, "height": 50}
    sequence = [{"frame": f, "x": x, "enabled": on, "time": f / rate, **box} for f, x, on in keys]
    return {"labels": [label], "sequence": sequence}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".csv", ".xml", ".zip", ".json", ".pkl"])
@pytest.mark.parametrize(("rate", "start"), [(NTSC, None), (NTSC, 1.5)])
def test_round_trip_preserves_frame_indices(clips, tmp_path, suffix, rate, start):
    videos = vi.read_manifest(clips[rate].assign(start=start))
    video = open_video(videos.iloc[0])
    frames = [0, 1, 2, 29, 30, 59, 100, len(video) - 1]
    encoded_indices = list(map(read_frame_number, video.frames(frames)))
    tracks = [
        (videos["video"][0], f, 0, "cat", n / 2, 1, 90, 50)
        for f, n in zip(frames, encoded_indices, strict=True)
    ]
    path = vi.write_tracks(
        pd.DataFrame(tracks, columns=TRACK_COLUMNS), tmp_path / f"t{suffix}", videos
    )
    restored = vi.read_tracks(path, videos)
    assert restored["frame"].tolist() == frames
    assert (2 * restored["x1"]).tolist() == encoded_indices
    assert set(restored["track"]) == {"0"}
    assert set(restored["label"]) == {"cat"}
    if suffix == ".xml":
        assert f'frame="{encoded_indices[3]}"' in path.read_text()
    if suffix == ".json":
        (task,) = json.loads(path.read_text())
        keys = task["annotations"][0]["result"][0]["value"]["sequence"]
        displayed = [
            get_browser_frame(vi.Video(video.path), key["frame"], task["data"]["fps"])
            for key in keys
        ]
        assert list(map(read_frame_number, displayed)) == encoded_indices


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".xml", ".json"])
@settings(max_examples=12)
@given(
    positions=st.dictionaries(
        st.integers(0, 12), st.tuples(*[st.sampled_from([None, 5, 40, 77.25])] * 2), min_size=1
    )
)
def test_round_trip_preserves_interpolation(clips, tmp_path_factory, suffix, positions):
    records = []
    for frame, xs in positions.items():
        boxes = [(frame, i, f"c{i}", x, 2, x + 9, 30) for i, x in enumerate(xs) if x]
        records += [("a.mp4", *row) for row in boxes or [(frame, *[None] * 6)]]
        if frame % 3 == 0 and len(boxes) == 1:
            records.append(("a.mp4", frame, 1 - boxes[0][1], *[None] * 5))
    tracks = vi.read_tracks(pd.DataFrame(records, columns=TRACK_COLUMNS), clips[NTSC])
    path = vi.write_tracks(tracks, tmp_path_factory.mktemp("trip") / f"t{suffix}", clips[NTSC])
    restored = vi.read_tracks(path, clips[NTSC])
    assert set(restored["frame"]) == set(positions)
    before, after = (
        interpolate_boxes(t, 15)
        .drop(columns="track")
        .sort_values(["frame", "label"], ignore_index=True)
        for t in (tracks, restored)
    )
    pd.testing.assert_frame_equal(after, before)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.tuples(*[st.floats(0, 2000)] * 2, *[st.floats(0.1, 900)] * 2))
def test_box_checksum_is_small_and_invalidated_by_any_move(frame, values):
    x, y, w, h = values
    box = np.array([x, y, x + w, y + h])
    marked_box = np.array(mark_suggestion(frame, box))
    assert np.abs(marked_box - box).max() < (1.01 if min(w, h) > 2 else 2)
    assert is_suggestion(frame, marked_box.round(2))
    assert not is_suggestion(frame + 1, marked_box)
    assert not is_suggestion(frame, marked_box + np.array([1, 0, 1, 0]))
    assert not is_suggestion(frame, marked_box + np.array([0, 0, 0, 0.02]))


def test_cvat_reads_keyframes_absences_and_held_boxes(read_export):
    tracks = [
        ("cat", [(2, A, 1, 0), (3, A, 0, 0), (4, A, 1, 1)]),
        ("cat", [(2, B, 1, 0), (3, B, 0, 0), (9, B, 0, 0)]),
        ("dog", [(8, A, 1, 0), (9, A, 0, 0)]),
    ]
    expected = [(2, "0", 10), (2, "1", 100), (4, "0", None), (8, "2", 10), (8, "1", 100)]
    assert list_rows(read_export("a.xml", create_cvat_xml(tracks, dumped=True))) == expected


def test_cvat_shape_does_not_mark_next_frame_empty(read_export):
    shapes = [("cat", [(f, A, 1, 0), (f + 5, A, 1, 1)]) for f in (10, 40)]
    steps = "<start_frame>10</start_frame><frame_filter>step=5</frame_filter>"
    meta = f"<task><source>a.mp4</source>{steps}</task>"
    assert list_rows(read_export("a.xml", create_cvat_xml(shapes, meta, dumped=True))) == [
        (10, "0", 10),
        (40, "0", 10),
    ]


def test_cvat_project_offsets_frames_per_subset(read_export):
    def create_task_xml(number, subset, size, extra_xml=""):
        names = f"<id>{number}</id><name>{number}.mp4</name><subset>{subset}</subset>"
        return f"<task>{names}<size>{size}</size>{extra_xml}</task>"

    stepped = "<start_frame>4</start_frame><frame_filter>step=2</frame_filter>"
    tasks = (
        create_task_xml(1, "Test", 50)
        + create_task_xml(2, "Train", 10, stepped)
        + create_task_xml(3, "Train", 30)
        + create_task_xml(4, "Train", 9)
    )
    tracks = [
        ("cat", [(f, A, 1, 0)], f'task_id="{t}"') for t, f in [(1, 7), (2, 6), (4, 24 + 30 + 8)]
    ]
    result = read_export(
        "p.xml", create_cvat_xml(tracks, f"<project><tasks>{tasks}</tasks></project>")
    )
    assert result[["video", "frame"]].to_numpy().tolist() == [
        ["1.mp4", 7],
        ["2.mp4", 6],
        ["4.mp4", 8],
    ]


def test_cvat_job_is_matched_by_file_name(read_export):
    job = create_cvat_xml([("cat", [(70, A, 1, 0)])], "<job><start_frame>60</start_frame></job>")
    videos = pd.DataFrame({"path": ["a.mp4", "b.mp4"]})
    assert read_export("b.xml", job, videos)[["video", "frame"]].to_numpy().tolist() == [
        ["b.mp4", 70]
    ]
    with pytest.raises(vi.InputError, match="names no video"):
        read_export("job_3.xml", job, videos)


def test_cvat_boxes_are_axis_aligned_and_rescaled(read_export, clips):
    size = "<original_size><width>80</width><height>96</height></original_size>"
    meta = f"<task><source>a.mp4</source>{size}</task>"
    xml = create_cvat_xml([("cat", [(0, A, 1, 0)])], meta).replace("xtl", 'rotation="90" xtl')
    assert read_export("a.xml", xml, clips[25])[BOX_COLUMNS].iloc[0].tolist() == pytest.approx(
        [0, 20, 80, 40]
    )


@pytest.mark.slow
def test_cvat_export_uses_stored_pixels_when_not_square(tmp_path):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    videos = pd.DataFrame(
        {"path": [str(write_numbered_video(tmp_path / "a.mp4", 2, prepare=set_pixel_aspect))]}
    )
    tracks = pd.DataFrame([("a.mp4", 0, 0, "cat", 200, 10, 320, 96)], columns=TRACK_COLUMNS)
    path = vi.write_tracks(tracks, tmp_path / "t.xml", videos)
    assert 'xtl="100.00" ytl="10.00" xbr="160.00"' in path.read_text()
    assert vi.read_tracks(path, videos)[BOX_COLUMNS].iloc[0].tolist() == [200, 10, 320, 96]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (create_cvat_xml([("cat", [(150, A, 1, 0)])]), "track 0, frame 150.*past the end"),
        (create_cvat_xml([("cat", [(1, A, 1, 0)])]).replace("10.00", "nan"), "track 0, frame 1"),
        (create_cvat_xml([("cat", [(10**30, A, 1, 0)])]), "over the limit"),
        (create_cvat_xml([("cat", [(1, A, 1, 0)])]).replace("xtl", "x"), "track 0, frame 1.*xtl"),
        (create_cvat_xml([("cat", [(1, A, 1, 0)])]).replace("a.mp4", "b.mp4"), "no video 'b.mp4'"),
        ('<annotations><image name="frame_000001"/></annotations>', "CVAT for video"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', "DOCTYPE"),
        ("<a>" * 100 + "</a>" * 100, "64 levels"),
        ("<annotations><track>", "XML"),
        ("<annotations>é</annotations>".encode("cp1252"), "not UTF-8"),
        ("<View/>", "not CVAT's"),
    ],
    ids=range(11),
)
def test_cvat_raises_on_invalid_file(read_export, clips, xml, message):
    with pytest.raises(vi.InputError, match=message):
        read_export("a.xml", xml, clips[25])


@pytest.mark.parametrize("rate", [15, 25, NTSC])
def test_label_studio_maps_default_rate_to_displayed_frames(read_export, clips, rate):
    video, values = vi.Video(clips[rate]["path"][0]), [1, 4, 7, 24, 27, 50, 99, 118]
    encoded_indices = [read_frame_number(get_browser_frame(video, number, 24)) for number in values]
    task = {
        "video": "/data/upload/1/0123abcd-a.mp4",
        "box": [create_region([(n, 0, True) for n in values], 24)],
    }
    assert read_export("a.json", [task], clips[rate])["frame"].tolist() == encoded_indices
    assert encoded_indices[-1] == int(117 / 24 * rate)


def test_label_studio_ends_track_after_disabled_keyframe(read_export, clips):
    regions = [
        create_region([(3, 10, False), (4, 20, False), (9, 30, True)]),
        create_region([(150, 50, False)]),
    ]
    expected = [
        (2, "0", 16),
        (3, "0", 32),
        (4, "0", None),
        (8, "0", 48),
        (149, "1", 80),
        (149, "0", 48),
    ]
    assert (
        list_rows(read_export("a.json", [{"video": "a.mp4", "box": regions}], clips[25]))
        == expected
    )


def test_label_studio_ignores_box_of_zero_area(read_export, clips):
    empty_region = create_region([(40, 50, False)])
    empty_region["sequence"][0]["height"] = 0
    task = {"video": "a.mp4", "box": [create_region([(1, 10, True)]), empty_region]}
    assert list_rows(read_export("a.json", [task], clips[25])) == [(0, "0", 16)]


def test_label_studio_reads_only_submitted_annotations(read_export, clips):
    def create_annotation(x, **fields):
        return {
            "result": [{"type": "videorectangle", "value": create_region([(1, x, True)])}],
            **fields,
        }

    task = {
        "data": {"clip": "/data/local-files/?d=my%20clips/a.mp4"},
        "annotations": [
            create_annotation(1, updated_at="2"),
            create_annotation(0, updated_at="1"),
            create_annotation(40, was_cancelled=True),
        ],
        "predictions": [create_annotation(60)],
        "drafts": [create_annotation(80)],
    }
    assert list_rows(read_export("a.json", [task], clips[25])) == [(0, "0", 1.6)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            [{"id": 7, "video": "a.mp4", "box": [create_region([(160, 0, True)])]}],
            "task 7, region 1, frame 160.*past",
        ),
        (
            [{"id": 7, "video": "a.mp4", "box": [create_region([(1, "left", True)])]}],
            "task 7 is damaged",
        ),
        (
            [{"id": 7, "video": "a.mp4", "box": [create_region([(1, np.nan, True)])]}],
            "task 7 is damaged",
        ),
        ("[" * 10**5, "not valid JSON"),
        ({"images": []}, "no Label Studio"),
    ],
    ids=range(5),
)
def test_label_studio_raises_on_invalid_file(read_export, clips, content, message):
    with pytest.raises(vi.InputError, match=message):
        read_export("a.json", content, clips[25])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_ucf_uint8_corners_do_not_overflow(read_export, protocol):
    boxes = np.asfortranarray(np.array([[200, 100, 100, 99], [1, 2, 3, 4]], np.uint8))
    tube = {"sf": np.uint8(255), "ef": 257, "label": 3, "boxes": boxes}
    content = pickle.dumps({np.str_("Diving/v"): {"annotations": [tube]}}, protocol)
    assert read_export("p.pkl", content).to_numpy().tolist() == [
        ["Diving/v", 255, "0", "Diving", 200, 100, 300, 199],
        ["Diving/v", 256, "0", "Diving", 1, 2, 4, 6],
    ]


def test_ucf_pickle_cannot_run_code(read_export, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for payload in (DirectoryCreator(), np.array([None]), [1]):
        with pytest.raises(vi.InputError, match="UCF101-24"):
            read_export("p.pkl", pickle.dumps(payload))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(vi.InputError, match="damaged"):
        read_export("p.pkl", b"\x80\x03}r\xff\xff\xff\x00.")


@pytest.mark.slow
def test_ucf_reads_real_annotations_when_videos_are_missing(data):
    source = data / "ucf101_24/pyannot.pkl"
    names = vi.read_tracks(source)["video"].unique()
    videos = pd.DataFrame({"path": [str(data / f"ucf101_24/videos/{name}.avi") for name in names]})
    tracks = vi.read_tracks(source, videos)
    assert (tracks["video"].nunique(), tracks.groupby(["video", "track"]).ngroups) == (3194, 4458)
    assert (len(tracks), tracks["label"].nunique(), tracks["x2"].max()) == (573_862, 24, 320)
    diving = tracks["frame"][tracks["video"].str.endswith("v_Diving_g01_c01.avi")]
    assert diving.tolist() == list(range(122, 208))


def test_read_tracks_reads_real_exports_when_videos_are_missing(data):
    paths = ["18_01_2023_session_7-DJI_0068.MP4", "Video_007_25_4_2025.mp4"]
    videos = pd.DataFrame({"path": paths, "width": 1000, "height": 500, "fps": 25})
    tracks = vi.read_tracks(data / "annotation_tools", videos)
    zebras, car = (tracks[tracks["video"] == path] for path in paths)
    assert list_rows(zebras) == [(0, "0", 2011), (0, "1", 2513)]
    assert car["frame"].tolist() == [0, 7, 15, 22, 30, 38, 39, 44, 45]
    assert car[BOX_COLUMNS].iloc[0].tolist() == pytest.approx(
        [125.763, 180.539, 371.184, 316.205], abs=1e-3
    )
    assert len(tracks) == 11  # The prediction in the directory is not a label.
    with pytest.raises(vi.InputError, match="width, height and fps"):
        vi.read_tracks(data / "annotation_tools", videos[["path"]])

    one = videos.iloc[:1].assign(fps=NTSC)
    predicted = vi.read_tracks(data / "annotation_tools/label_studio_prediction.json", one)
    assert predicted.dropna().query("track == '0'")["frame"].tolist() == list(range(29))
