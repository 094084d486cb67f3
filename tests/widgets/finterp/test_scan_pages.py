"""The landing page, the dashboards' panels and the report's page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect

import vidinterp as vi
from tests.helpers.browser import wait_for_frame
from tests.helpers.prefix_tables import create_random_prefixes, write_probes, write_scan
from tests.helpers.serving import start_server
from tests.helpers.small_runs import create_scan_run
from vidinterp.apps.cli.publishing import report_command

SMALL_VIEWPORT = {"width": 1366, "height": 625}


@pytest.fixture(scope="module")
def server(browser, runs, tmp_path_factory):
    """Serve a correct scan, a half correct one, a pilot of four videos and an uncertainty run."""
    directory, table = tmp_path_factory.mktemp("served"), create_random_prefixes(40)
    table["predicted"] = table["label"]
    wrong = table["label"].map(lambda label: "yoga" if label == "archery" else "archery")
    worse = table.assign(predicted=table["label"].where(table.index < 100, wrong))
    paths = []
    for name, rows in {"old/scan": table, "new/scan": worse, "pilot": table[:20]}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        paths.append(write_probes(write_scan(directory / name, rows)).path)
    with start_server(*paths, runs.uncertainty.path) as server:
        yield server


def locate_column(page, column_index=0):
    return page.locator(f".vi-table-row > :nth-child({column_index + 1})")


def assert_fits_viewport(page):
    assert page.locator(".vi-root").evaluate("e => e.scrollHeight - e.clientHeight") == 0


def test_compare_pairs_only_chosen_runs(page, server):
    page.set_viewport_size(SMALL_VIEWPORT)
    page.goto(server.get_url())
    expect(page.locator(".vi-run h2")).to_have_text(
        ["old/scan", "new/scan", "pilot", "uncertainty"]
    )
    page.get_by_role("link", name="Compare").first.click()
    accuracy, video_count = page.locator('[data-stat="Δ Accuracy"] b'), ".vi-table-count"
    expect(accuracy).to_have_text("-50.0")
    expect(page.locator(".vi-verdict")).to_contain_text("new/scan is less accurate than old/scan")
    expect(page.locator(video_count)).to_contain_text("40 videos")
    assert_fits_viewport(page)

    page.get_by_label("Other").select_option("pilot")
    expect(accuracy).to_have_text("+0.0")
    expect(locate_column(page)).to_have_count(4)
    expect(page.locator("[role=columnheader]:has(.vi-key)")).to_have_text(["old/scan", "pilot"])
    page.get_by_label("Other").select_option("new/scan")
    expect(accuracy).to_have_text("-50.0")


def test_every_tab_shows_cost_that_table_uses(page, server):
    page.set_viewport_size(SMALL_VIEWPORT)
    page.goto(server.get_url("finterp"))
    expect(page.locator(".vi-header h1")).to_have_text("old/scan")
    page.get_by_label("Cost").select_option("Time only")
    table = create_random_prefixes(40)
    videos = vi.analyze(table.assign(predicted=table["label"]), cost="time_only").videos
    expect(locate_column(page, 4)).to_have_text([f"{x:.0%}" for x in videos["optimal_x"]])
    tabs = {
        "By class": "Optimal x",
        "Stopping": "Finterp, time_only",
        "Scene or motion": "Shuffled",
    }
    for tab, text in tabs.items():
        page.get_by_role("button", name=tab).press("Enter")
        expect(page.locator(".vi-forest")).to_contain_text(text)
        expect(page.get_by_label("Cost")).to_have_value("Time only")
        expect(page.get_by_role("button", name=tab)).to_be_focused()
        assert_fits_viewport(page)
    means = [f"{x:.1%}" for x in sorted(videos.groupby("label")["optimal_x"].mean())]
    expect(page.locator(".vi-forest .vi-interval:last-child")).to_have_text(means)

    page.get_by_role("button", name="yoga").press("Enter")
    video_count = (videos["label"] == "yoga").sum()
    expect(locate_column(page, 1)).to_have_text(["yoga"] * video_count)


def test_search_and_chart_keys_filter_table(page, server):
    final_rows = create_random_prefixes(40).query("x == 1")
    page.goto(server.get_url("finterp", run=1))
    search, message = page.get_by_label("Search"), page.locator(".vi-table-empty")
    search.fill("Belly_Danc")
    expected = final_rows.query("label == 'belly dancing'")["video"].tolist()
    expect(locate_column(page)).to_have_text(expected)
    search.fill("fencing")
    expect(message).to_have_text("No video matches the search or filters.")
    search.fill("")
    expect(message).to_be_empty()

    page.get_by_label("Cost").press("Tab")
    chart = page.get_by_role("slider", name="X-accuracy")
    expect(chart).to_be_focused()
    for key in ("End", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Correct at 80%")).to_be_visible()
    expect(locate_column(page)).to_have_text(final_rows["video"][:20].tolist())
    expect(page.locator(".vi-tip:visible")).to_contain_text(["80% seenX-accuracy50.0%"])

    # The charts have been rebuilt, and the keyboard continues from the same point.
    for key in ("ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Correct at 60%")).to_be_visible()
    page.get_by_role("slider", name="Confidence").focus()
    for key in ("ArrowDown", "ArrowDown", "Space"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="First correct at 20%")).to_be_visible()


def test_text_control_sends_valid_value_and_reverts_invalid_one(page, server):
    page.goto(server.get_url("apu", run=3))
    text_box, pick_count = page.locator(".vi-text input"), page.locator('[data-stat="Picks"] b')
    text_box.fill(" 2.5% ")
    page.keyboard.press("Enter")
    expect(pick_count).to_have_text("10")
    expect(text_box).to_have_value("2.5%")  # Python's value would overwrite the next fill.
    text_box.fill("many")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("got 'many'")
    expect(text_box).to_have_value("2.5%")
    text_box.fill("7")
    page.keyboard.press("Escape")
    expect(text_box).to_have_value("2.5%")


def test_saved_table_sorts_by_values(page, runs, tmp_path):
    page.goto(vi.explore(runs.scan).save_html(tmp_path / "a.html", runs.videos["video"]).as_uri())
    heading, title = page.get_by_role("columnheader", name="Optimal"), ".vi-caption h2"
    heading.press("Enter")
    expect(locate_column(page, 4)).to_have_text(["10%", "20%", "40%", "70%"])
    page.keyboard.press("Enter")
    expect(locate_column(page, 4)).to_have_text(["70%", "40%", "20%", "10%"])
    expect(page.locator(".vi-table-row[aria-selected=true]")).to_contain_text("early.mp4")
    page.keyboard.press("ArrowUp")
    expect(page.locator(title)).to_have_text("gone.mp4")

    page.locator(".vi-table-row").first.click()
    expect(page.locator(title)).to_have_text("late.mp4")
    page.keyboard.press("End")
    wait_for_frame(page, 99)
    page.locator(".vi-table-row").first.click()
    wait_for_frame(page, 0)


def test_correct_names_group_under_hierarchy(page, runs, tmp_path):
    # The first prediction for late.mp4 is "walk", and its label is "run".
    view = vi.explore(runs.scan, hierarchy={"On Foot": ["walk", "run"]})
    page.goto(view.save_html(tmp_path / "a.html", ["late.mp4", "gone.mp4"]).as_uri())
    page.locator(".vi-table-row", has_text="late.mp4").click()
    badge = page.locator(".vi-inspector .vi-badge")
    expect(badge).to_have_text("Correct: On Foot")
    expect(page.locator(".vi-inspector p")).to_contain_text("walk is in the same group as run")
    expect(page.locator(".vi-caption .vi-badge")).to_have_text(["run", "Group: On Foot"])
    page.locator(".vi-table-row", has_text="gone.mp4").click()
    expect(badge).to_have_text("Correct")
    view.video, view.use_hierarchy = "late.mp4", False
    assert [card["badge"]["text"] for card in view.cards] == ["Wrong"] * 5 + ["Correct"] * 5


def test_compare_names_models_beside_their_colors(page, runs, tmp_path):
    other = create_scan_run(tmp_path / "other", runs.videos[:2])
    view = vi.explore([runs.scan, other], hierarchy={"On Foot": ["walk", "run"]})
    view.panel = "classes"
    page.goto(view.save_html(tmp_path / "a.html", "late.mp4").as_uri())
    for selector in (".vi-chart-keys .vi-entry", ".vi-bar .vi-entry"):
        entries = page.locator(selector)
        expect(entries).to_have_text(["scan (a made-up model)", "other (a made-up model)"])
        expect(entries.last.locator(".vi-key")).to_have_attribute("style", "--c:var(--vi-orange)")
    expect(page.locator(".vi-flag")).to_have_text(["Optimal: scan", "Optimal: other"])
    expect(page.locator(".vi-bar .vi-note")).to_have_text(["✓ On Foot"] * 2)


def test_report_page_downloads_files_when_sent_alone(page, tmp_path):
    output_directory = tmp_path / "report"
    run = write_scan(tmp_path / "run", create_random_prefixes())
    report_command([run.path], output_directory, notebook=["scanning"])
    sent_path = tmp_path / "sent.html"
    shutil.copy(output_directory / "index.html", sent_path)
    page.goto(sent_path.as_uri())
    downloads = {}
    for link in page.locator('a:not([href^="#"])').all():
        with page.expect_download() as download:
            link.click()
        downloads[download.value.suggested_filename] = download.value.path().read_bytes()
    paths = [*output_directory.glob("figures/*.pdf"), *output_directory.glob("tables/*")]
    assert {path.suffix for path in paths} == {".pdf", ".csv", ".tex"}
    assert downloads == {path.name: path.read_bytes() for path in paths}
