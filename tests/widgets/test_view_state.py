"""Setting a view's state as a whole, in a block or from an address, without a browser."""

import math

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import vidinterp as vi
from tests.helpers.dashboards import get_table_ids, send_action

VIDEO_IDS = ["early.mp4", "late.mp4", "markup.mp4"]
SEARCH_TEXTS = ["", "a", "1", "null", '"', "é &="]
VALUES = {
    "finterp": {
        "cost": ["black_scholes", "spot"],
        "label": [None, "run", "walk"],
        "changed_mind": [False, True],
        "point": [None, ("x_accuracy", 7)],
    },
    "apu": {
        "lam": [0.5, 0.85],
        "budget": ["5%", "2%", 7],
        "strategy": ["apu", "random"],
        "pick": [0, 1, 6],
    },
    "mgw": {"sigma": [0, 1.3, math.inf], "stride": [1, 4]},
}


def create_view(runs, name):
    return vi.explore(runs.scan if name == "finterp" else runs.uncertainty, view=name)


def get_query(view):
    address = view.address | {"frame": str(view.frame)}
    return {name: text for name, text in address.items() if text is not None}


@pytest.mark.slow
@pytest.mark.parametrize("view_name", VALUES)
@settings(max_examples=8, phases=[Phase.generate])  # Shrinking would take minutes.
@given(source=st.data())
def test_address_reproduces_state(runs, view_name, source):
    values = VALUES[view_name] | {"video": VIDEO_IDS, "frame": [3, 99], "search": SEARCH_TEXTS}
    changes = st.sampled_from([(name, value) for name in values for value in values[name]])
    view, restored = create_view(runs, view_name), create_view(runs, view_name)
    for name, value in source.draw(st.lists(changes, min_size=3, max_size=6)):
        setattr(view, name, value)
    assert restored._restore_address(get_query(view)) == ""
    assert [getattr(restored, name) for name in values] == [getattr(view, name) for name in values]
    assert (restored.table["rows"], restored.summary) == (view.table["rows"], view.summary)
    assert restored.cursor["frame"] == view.frame
    view.close()
    restored.close()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("frame", "100"),
        ("frame", "1.5"),
        ("frame", "[" * 5000),
        ("lam", "NaN"),
        ("lam", "9" * 400),
        ("pick", "21"),
        ("budget", "{}"),
        ("strategy", "[1]"),
    ],
    ids=lambda text: text[:8],
)
def test_address_reports_invalid_value_and_applies_others(runs, name, text):
    view = vi.explore(runs.uncertainty)
    message = view._restore_address({"video": "early.mp4", name: text, "other": "ignored"})
    assert message.startswith(f"Ignored {name} in the link")
    assert view.caption["title"] == "early.mp4"


def test_address_ignores_frame_of_unknown_video(runs):
    view = vi.explore(runs.scan)
    assert "nowhere" in view._restore_address({"video": "nowhere", "frame": "5", "label": "run"})
    assert (view.video, view.frame) == ("late.mp4", 0)


@pytest.mark.parametrize("names", [("video", "frame"), ("frame", "video")])
@pytest.mark.parametrize("previous_frame", [0, 23])
def test_hold_sets_video_and_frame_together(runs, names, previous_frame):
    view, observed = vi.explore(runs.scan), []
    view.frame = previous_frame
    view.observe(lambda change: observed.append((change.new, view.frame)), "video")
    with view.hold_trait_notifications():
        for name in names:
            setattr(view, name, {"video": "late.mp4", "frame": 23}[name])
        assert observed == []
    assert observed == [("late.mp4", 23)]
    assert (view.caption["title"], view.frame, view.cursor["frame"]) == ("late.mp4", 23, 23)


def test_hold_restores_state_when_value_is_invalid(runs):
    view = vi.explore(runs.scan)
    view.frame = 7

    def assign_invalid_frame():
        with view.hold_trait_notifications():
            view.label, view.video, view.frame = "run", "late.mp4", 100

    with pytest.raises(vi.InputError, match="frame must be from 0 to 99"):
        assign_invalid_frame()
    assert (view.label, view.video, view.frame, view.cursor["frame"]) == (None, "early.mp4", 7, 7)
    assert (view.caption["title"], len(get_table_ids(view))) == ("early.mp4", 4)


def test_observer_can_change_setting_after_hold(runs):
    view = vi.explore(runs.scan)
    view.observe(lambda _: setattr(view, "search", "late"), "video")
    with view.hold_trait_notifications():
        view.video = "late.mp4"
    assert get_table_ids(view) == ["late.mp4"]


def test_step_reaches_other_views_of_widget(runs):
    view = vi.explore(runs.scan)
    send_action(view, "moved", frame=30, serial=view.cursor["serial"])
    assert (view.cursor["frame"], view.cursor["viewer"]) == (30, "a")
