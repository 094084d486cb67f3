"""The annotation views, driven by the messages that the browser would send."""

import queue
import threading

import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.dashboards import find_series, get_statistics, send_action
from tests.helpers.small_runs import MARKUP, create_run, create_true_tracks
from vidinterp.runs.records import Record
from vidinterp.widgets.labeling import pick_queue
from vidinterp.widgets.labeling.propagated_targets import CHECKPOINT_VARIABLE

pytestmark = pytest.mark.slow

BOX = {"track": "actor", "label": "walk", "box": [20, 10, 150, 90]}
EMPTY = {"track": None, "label": None, "box": None}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def open_view(path):
    views = []
    yield (
        lambda source, **options: (
            views.append(vi.explore(source, annotate=path, **options)) or views[-1]
        )
    )
    for view in views:
        view.close()


@pytest.fixture(scope="module")
def videos(runs):
    return runs.videos[:3]  # The fourth has been deleted.


def send_edit(view, rows, frame=None, advance=False):
    frame = view.frame if frame is None else frame
    expected = view.annotation["frames"].get(str(frame), [])
    edit = {"video": view.video, "frame": frame, "expected": expected, "rows": rows}
    return send_action(view, "edit", **edit, advance=advance)[-1].get("error")


def accept_suggestions(view):
    assert send_edit(view, view.annotation["suggestions"]["rows"], advance=True) is None


def list_keys(table):
    return list(zip(table["video"], table["frame"], strict=True))


def test_view_without_annotate_has_no_edit_action(runs):
    view = vi.explore(runs.uncertainty)
    reply = send_action(view, "edit", video=view.video, frame=0, expected=[], rows=[BOX])[-1]
    assert "_on_edit" in reply["error"]
    with pytest.raises(vi.InputError, match=r"annotate needs .* got a scan"):
        vi.explore(runs.scan, annotate="labels.csv")


def test_accept_saves_suggestion_and_shows_next_pick(runs, open_view, path):
    view = open_view(runs.uncertainty)
    keys = list_keys(view.picks)
    assert (keys[0], path.exists()) == (("late.mp4", 40), False)
    accept_suggestions(view)
    tracks = vi.read_tracks(path)
    # A new file starts with the run's labels: frames 10 and 90, both with this box.
    assert tracks.query("frame == 40").values.tolist() == [
        ["late.mp4", 40, "actor", MARKUP, 30, 20, 70, 80]
    ]
    assert (len(tracks), list_keys(view.picks), view.budget) == (9, keys[1:], 19)
    assert (view.video, view.frame, view.pick) == (*keys[1], 1)
    page = view.save_html(path.with_name("page.html")).read_text()
    assert '"storage_id":' not in page  # A saved page has no editor.


@pytest.mark.parametrize("lam", [0, 0.6])
def test_remaining_picks_equal_new_selection(videos, tmp_path, open_view, path, monkeypatch, lam):
    monkeypatch.setattr(pick_queue, "_RESERVE_COUNT", 2)
    rng = np.random.default_rng(0)

    def create_record(row):
        uncertainty = np.where(rng.random(100) < 0.1, np.nan, rng.random(100))
        maps = np.zeros((100, 2, 2), np.uint8)
        return Record({"frame": np.arange(100), "uncertainty": uncertainty}, {"maps": maps})

    run = create_run(tmp_path / "run", "uncertainty", videos, create_record)
    view = open_view(run)
    view.lam, view.budget = lam, 14
    for rows, is_pick in [([BOX], True), ([BOX], False), ([EMPTY], False), ([EMPTY], True)] * 2:
        view.pick = int(rng.integers(1, view.budget + 1))
        frame = view.frame if is_pick else (view.frame + 2) % 100
        assert send_edit(view, rows, frame) is None
        pd.testing.assert_frame_equal(view.picks, vi.select(run, path, view.budget, lam=lam))
    assert view.budget == 14 - len(vi.read_tracks(path))
    assert send_edit(view, [], frame) is None
    pd.testing.assert_frame_equal(view.picks, vi.select(run, path, view.budget, lam=lam))


def test_videos_without_run_get_equidistant_picks(videos, open_view, path):
    view = open_view(videos.assign(split=["train", "train", "test"]))
    view.budget = 4
    assert list_keys(view.picks) == [(v, f) for v in ("early.mp4", "late.mp4") for f in (25, 75)]
    assert view.annotation["suggestions"]["rows"] == []
    with pytest.raises(vi.InputError, match="no video"):
        view.video = "markup.mp4"
    reply = send_action(view, "edit", video="markup.mp4", frame=0, expected=[], rows=[BOX])[-1]
    assert "test split" in reply["error"]
    send_edit(view, [BOX], frame=70)  # The other pick of this video moves away from the label.
    [first, *others] = list_keys(view.picks)
    assert (first[1] < 30, others) == (True, [("late.mp4", 25), ("late.mp4", 75)])
    send_action(view, "next")
    assert view.annotation["suggestions"]["rows"] == [BOX | {"box": tuple(BOX["box"])}]
    assert list_keys(vi.read_tracks(path)) == [("early.mp4", 70)]


def test_saved_picks_resume_in_another_view(runs, open_view):
    picks = pd.DataFrame({"video": ["early.mp4", "late.mp4"], "frame": [3, 77]})
    accept_suggestions(open_view(runs.uncertainty, picks=picks))
    view = open_view(runs.uncertainty, picks=picks)
    assert (view.video, view.frame, len(view.picks)) == ("late.mp4", 77, 1)
    accept_suggestions(view)
    assert "No pick remains" in view.summary["note"]


def reload_view(view, other):
    """Open the address of `view` in `other`, and check that it shows the same picks."""
    query = {name: text for name, text in view.address.items() if text is not None}
    other._open_address(query | {"frame": str(view.frame)})
    assert (other.page["warning"], other.address) == ("", view.address)
    assert (other.video, other.frame, other.budget) == (view.video, view.frame, view.budget)
    pd.testing.assert_frame_equal(other.picks, view.picks)
    return other


def test_reload_keeps_equidistant_picks(videos, open_view):
    view = open_view(videos)
    for _ in range(6):  # the five picks of the first video, and one of the second
        assert send_edit(view, [BOX], advance=True) is None
    view = reload_view(view, open_view(videos))
    assert (view.budget, view.pick, set(view.picks["video"])) == (9, 1, {"late.mp4", "markup.mp4"})
    other = open_view(videos)
    other._open_address({"earlier": "[1,2]"})
    assert "Ignored earlier in the link" in other.page["warning"]


@pytest.mark.parametrize("strategy", ["equidistant", "apu_local", "random"])
def test_reload_keeps_picks_after_edits_of_other_frames(runs, open_view, strategy):
    view = open_view(runs.uncertainty)
    view.strategy, view.budget, view.video = strategy, 17, "late.mp4"
    for rows, frame in [([BOX], None), ([BOX], 13), ([], 90)]:  # The run has a label on frame 90.
        assert send_edit(view, rows, frame) is None
    view = reload_view(view, open_view(runs.uncertainty))
    assert send_edit(view, [BOX], 90) is None
    reload_view(view, open_view(runs.uncertainty))


def test_reload_selects_pick_of_current_frame(runs, open_view):
    view = open_view(runs.uncertainty)
    view.pick = 6
    other = reload_view(view, open_view(runs.uncertainty))
    assert (other.pick, other.cards) == (6, view.cards)
    view.frame = 10  # It is labeled, and so no pick.
    assert reload_view(view, open_view(runs.uncertainty)).pick == 0


@pytest.mark.parametrize("has_distance", [False, True])
def test_saved_picks_keep_lambda_after_label_out_of_order(runs, open_view, has_distance):
    picks = vi.select(runs.uncertainty, None, 12, lam=0.8)
    picks = picks if has_distance else picks.drop(columns="distance")
    view = open_view(runs.uncertainty, picks=picks)
    view.pick = 4
    assert send_edit(view, [BOX]) is None
    if has_distance:
        assert send_edit(view, [BOX], view.frame + 1) is None
    assert open_view(runs.uncertainty, picks=picks).lam == 0.8


def test_resume_drops_only_edits_that_cannot_be_saved(videos, open_view, path):
    view = open_view(videos[:1])
    assert view.annotation["storage_id"] != open_view(videos[1:]).annotation["storage_id"]
    assert (
        view.annotation["storage_id"] == open_view(videos[:1], view="mgw").annotation["storage_id"]
    )

    def resume_edit(*rows):
        edit = {"video": view.video, "frame": 3, "expected": [], "rows": list(rows)}
        return send_action(view, "resume", **edit)[-1].get("result")

    path.mkdir()
    assert resume_edit(BOX) is None
    path.rmdir()
    assert [resume_edit(BOX, BOX), resume_edit(BOX), resume_edit(EMPTY)] == [False, True, False]


def test_second_annotator_moves_away_after_collision(runs, open_view):
    first, second = open_view(runs.uncertainty), open_view(runs.uncertainty)
    accept_suggestions(first)
    assert "Someone else changed frame 40" in send_edit(second, [BOX], advance=True)
    assert second.annotation["frames"]["40"][0]["box"] == (30, 20, 70, 80)
    send_action(second, "next")
    assert (first.pick, second.pick, second.budget) == (1, 11, 19)


def test_existing_file_takes_earlier_labels_on_request(runs, open_view, path):
    path.write_text("video,frame,track,label,x1,y1,x2,y2\nlate.mp4,12,7,,32,20,72,80\n")
    view = open_view(runs.uncertainty)
    assert view.controls[-1]["label"] == "Add 8 earlier labels"
    send_action(view, "control", id=view.controls[-1]["id"], value=None)
    tracks = vi.read_tracks(path).query("video == 'late.mp4'")
    assert tracks[["frame", "track"]].values.tolist() == [[10, "7"], [12, "7"], [90, "7"]]
    assert (get_statistics(view)["Labelled frames"], len(view.picks)) == ("9", 20)


def test_detector_suggests_boxes(runs, videos, tmp_path, open_view):
    view = open_view(runs.uncertainty, labels=create_true_tracks(videos)[:0])
    [row] = send_action(view, "suggest", video=view.video, frame=3)[-1]["result"]["rows"]
    assert row == {"track": "0", "label": "run", "box": (80, 0, 160, 96)}  # the map's right half

    columns = {"label": "person", "score": [0.6, 0.9, 0.2], "x1": [-5, 100, 60], "y1": 20}
    detections = pd.DataFrame(columns).assign(video="early.mp4", frame=5, y2=80)
    run = vi.uncertainty(detections.assign(x2=detections["x1"] + 55), videos, tmp_path / "run")
    view = open_view(run, labels=create_true_tracks(videos)[:1])
    view.video = "early.mp4"
    rows = send_action(view, "suggest", video=view.video, frame=5)[-1]["result"]["rows"]
    assert [tuple(row.values()) for row in rows] == [
        ("actor", MARKUP, (0, 20, 50, 80)),
        ("0", "walk", (100, 20, 155, 80)),
    ]


def test_mgw_toggle_saves_suggestion_instead_of_truth(runs, open_view, path):
    view = open_view(runs.uncertainty, view="mgw")
    view.toggle(50)
    view.toggle(90)
    tracks = vi.read_tracks(path).query("video == @view.video")
    assert tracks[["frame", "x1"]].values.tolist() == [[10, 30], [50, 30]]  # The truth has 110.
    assert find_series(view, "Labelled frames")["x"] == [10, 50]


def wait_for_propagation(view):
    is_ready = threading.Event()
    while True:
        send_action(view, "refresh")
        view.send = lambda message, buffers=None: is_ready.set()
        if not any(badge.get("pending") for badge in view.caption["badges"]):
            return
        is_ready.wait(1)  # The notification may have come before `send` was replaced.
        is_ready.clear()


def test_new_box_propagates_in_background(videos, open_view, path, sam2_checkpoint, monkeypatch):
    monkeypatch.setenv(CHECKPOINT_VARIABLE, str(sam2_checkpoint))
    segment = vi.read_manifest(videos[:1].assign(start=0, end=0.5))
    view = open_view(segment)
    send_edit(view, [BOX], frame=2)
    assert view.caption["badges"][0]["pending"]
    send_edit(view, [BOX], frame=9)  # This replaces the first task.
    wait_for_propagation(view)
    filled = vi.fill_tracks(path, segment, "sam2", checkpoint=sam2_checkpoint)
    confidence = find_series(view, "SAM 2's confidence")["y"]
    np.testing.assert_allclose(confidence, filled["confidence"], atol=1e-3)
    unsure = find_series(view, "Unsure (below 0.7)")["x"]
    assert unsure == filled.query("confidence < 0.7")["frame"].tolist()
    assert vi.read_tracks(path)["frame"].tolist() == [2, 9]

    mgw_view = vi.explore(segment, labels=path)
    mgw_view.propagate = True
    wait_for_propagation(mgw_view)
    mgw_view.close()
    names = [series["name"] for series in mgw_view.lanes[1]["series"]]
    assert names[:2] == ["Weight (the max)", "SAM 2's confidence"]
    assert find_series(mgw_view, "SAM 2's confidence")["y"] == confidence
    assert [layer["name"] for layer in mgw_view.boxes] == ["Drawn", "Propagated"]


def test_next_pick_image_is_sent_ahead(runs, open_view):
    view, messages = open_view(runs.uncertainty), queue.Queue()
    view.send = lambda message, buffers=None: messages.put(message)
    view._on_hello()
    message = messages.get(timeout=90)
    send_action(view, "next")
    assert (message["key"], message["frames"]) == (view.clip["key"], [view.frame])
