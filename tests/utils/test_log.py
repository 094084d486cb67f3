"""Log messages and progress, on a terminal, in a log file and on other ranks."""

import logging
import sys

import pytest

from vidinterp.utils import log
from vidinterp.utils.log import logger, track_progress


@pytest.fixture
def log_every_item(monkeypatch):
    monkeypatch.setattr(log, "_PROGRESS_LOG_SECONDS", -1)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


def test_logger_escapes_control_characters_without_drawing_hidden_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bar = track_progress([1], "scan", "video")
    bar.delay = 1000
    for _ in bar:
        logger.info("a\x1b[2J.mp4")
    assert capsys.readouterr().err == "\r\x1b[Ka\\x1b[2J.mp4\n"


def test_track_progress_logs_complete_lines_when_not_a_terminal(capsys, log_every_item):
    assert list(track_progress("ab", "scan", "video")) == ["a", "b"]
    lines = capsys.readouterr().err.split("\n")
    assert [line[:14] for line in lines] == ["scan:  50% 1/2", "scan: 100% 2/2", ""]


def test_logger_writes_only_warnings_when_rank_is_not_zero(capsys, monkeypatch, log_every_item):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    logger.info("progress")
    logger.warning("skipped")
    assert list(track_progress("ab", "scan", "video")) == ["a", "b"]
    assert capsys.readouterr().err == "skipped\n"


def test_track_progress_draws_no_bar_when_level_is_warning(monkeypatch, request):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    request.addfinalizer(lambda: logger.setLevel(logging.INFO))
    logger.setLevel(logging.WARNING)
    items = [1, 2]
    assert track_progress(items, "scan", "video") is items
