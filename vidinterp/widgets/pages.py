"""The pages of `vidinterp serve`. Each notebook in dashboards/ calls `create_page`."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import pandas as pd

from vidinterp.errors import InputError
from vidinterp.runs.base import Run
from vidinterp.runs.run import ScanRun
from vidinterp.utils.formatting import format_count, get_short_names
from vidinterp.video.decoder_process import prestart_decoder
from vidinterp.widgets.dashboard import Dashboard
from vidinterp.widgets.explore import create_dashboard, get_views
from vidinterp.widgets.inputs import SERVE_VARIABLE, open_served_source
from vidinterp.widgets.messages import State, Statistic
from vidinterp.widgets.player import PageWidget, report_error

type PageKey = tuple[str, int]  # the view, and the index of the run

_HOME: PageKey = "home", 0
_LINK_TEXTS = {
    "finterp": ("Finterp", "Metrics, and each video beside its curves"),
    "compare": ("Compare", "The other scans of these videos, against this one"),
    "apu": ("APU", "Step through the frames to label next"),
    "mgw": ("MGW", "See what the labels teach"),
}
_SUBTITLES = {
    "scan": "How early does the classifier know?",
    "uncertainty": "Which frames should be labelled next?",
    "manifest": "Videos and their labels",
}

# The pages that a spare kernel has built, each with the file stamps from before it was built.
_prepared_pages: dict[PageKey, tuple[PageWidget, list]] = {}


def create_page(view: str, run: Any = None) -> PageWidget:
    """Create the served page `view` ("home" or a dashboard), or in JupyterLab that of `run`."""
    if run is not None and view != "home":
        return create_dashboard(run, None if view == "compare" else view)
    if SERVE_VARIABLE not in os.environ:
        raise InputError("Set run to a run directory, or open this page with `vidinterp serve`.")
    query = dict(parse_qsl(os.environ.get("QUERY_STRING", "")))
    try:
        site = ServedRuns()
        page = site.take_page(site.parse_key(view, query))
        if isinstance(page, Dashboard):
            prestart_decoder()  # A spare kernel's may have timed out.
            page._open_address(query)
    except Exception as error:
        link = {"text": "All runs", "href": "home.ipynb", "help": "Back to the landing page"}
        card = _build_error_card("This page cannot be shown", error)
        return _create_card_page([card | {"links": [link]}])
    return page


def prepare_page(index: int, last_view: str, last_query: str) -> None:
    """Build the `index`th most likely page, given the last one opened, before it is requested."""
    with suppress(Exception):  # `create_page` builds it again, and shows the error.
        site = ServedRuns()
        last_key = site.parse_key(last_view, dict(parse_qsl(last_query)))
        for key in islice(site.list_keys(last_key), index, index + 1):
            page = site.build_page(key)
            if ServedRuns().stamps != site.stamps:  # A file changed while the page was built.
                page.close()
            elif not isinstance(page, Dashboard) or page.frame_source.video is not None:
                _prepared_pages[key] = page, site.stamps


class ServedRuns:
    """The runs and options that the server passes to its kernels."""

    def __init__(self) -> None:
        self.options = json.loads(os.environ[SERVE_VARIABLE])
        self.paths = [Path(path) for path in self.options.pop("runs")]
        self.names = {path: name for name, path in get_short_names(self.paths).items()}
        self.stamps = [_read_stamps(Path(path)) for path in (*self.paths, *self.options.values())]

    def parse_key(self, view: str, query: dict[str, str]) -> PageKey:
        if view == "home":
            return _HOME
        # The URL holds only an index, so that a link cannot open a directory that is not served.
        if (index := query.get("run", "0")) not in map(str, range(len(self.paths))):
            raise InputError("This link names a run that is not being served.")
        return view, int(index)

    def list_keys(self, first: PageKey) -> Iterator[PageKey]:
        """Yield `first`, the landing page, the other pages of the same run, and then the rest."""
        yield from dict.fromkeys([first, _HOME])
        for index in sorted(range(len(self.paths)), key=lambda index: index != first[1]):
            keys = [(view, index) for view in self._list_views(index)]
            yield from (key for key in keys if key != first)

    def take_page(self, key: PageKey) -> PageWidget:
        """Return the prepared page unless its files have changed, and discard the others."""
        page, stamps = _prepared_pages.get(key, (None, None))
        if page is None or stamps != self.stamps:
            page = self.build_page(key)
        while _prepared_pages:
            if (other := _prepared_pages.popitem()[1][0]) is not page:
                other.close()
        _open_source.cache_clear()
        return page

    def build_page(self, key: PageKey) -> PageWidget:
        view, index = key
        if view == "home":
            return _create_card_page([self._build_card(i) for i in range(len(self.paths))])
        run, name = self._open_source(index), self.names[self.paths[index]]
        source = {name: run} | self._find_comparable_scans(index) if view == "compare" else run
        is_shared = len(self.paths) > 1
        dashboard = create_dashboard(source, view, skip_unmatched=is_shared, **self.options)
        links = [link | {"current": link["view"] == view} for link in self._build_links(index)]
        header = dashboard.page | {"standalone": True, "links": links, "home": "home.ipynb"}
        if view != "compare":
            header["title"] = name
        if isinstance(run, Run) and run.pending_count:
            pending = format_count(run.pending_count, "video")
            header["subtitle"] += f" Unfinished, with {pending} to do."
        dashboard.page = header
        return dashboard

    def _open_source(self, index: int) -> Run | pd.DataFrame:
        return _open_source(self.paths[index], tuple(self.options), self.stamps[index])

    def _find_comparable_scans(self, index: int) -> dict[str, ScanRun]:
        """Return by name the other served scans that share a finished video with this run."""
        run, scans = self._open_source(index), dict[str, ScanRun]()
        if not isinstance(run, ScanRun):
            return scans
        for other_index, path in enumerate(self.paths):
            with suppress(InputError):  # That run's card shows the error.
                other = self._open_source(other_index)
                if not isinstance(other, ScanRun) or other.path == run.path:
                    continue
                if not run.finished.keys().isdisjoint(other.finished):
                    scans[self.names[path]] = other
        return scans

    def _list_views(self, index: int) -> list[str]:
        views = get_views(_get_kind(self._open_source(index)), "annotate" in self.options)
        return [*views, *["compare"] * bool(self._find_comparable_scans(index))]

    def _build_links(self, index: int) -> list[dict]:
        return [
            {"view": view, "text": text, "help": description, "href": f"{view}.ipynb?run={index}"}
            for view in self._list_views(index)
            for text, description in [_LINK_TEXTS[view]]
        ]

    def _build_card(self, index: int) -> State:
        path = self.paths[index]
        try:
            run = self._open_source(index)
            facts = [(name, str(value)) for name, value in _list_facts(run).items() if value]
        except Exception as error:
            return _build_error_card(self.names[path], error)
        return {
            "name": self.names[path],
            "path": str(path),
            "question": _SUBTITLES[_get_kind(run)],
            "facts": [Statistic(name=name, text=text, help=text) for name, text in facts],
            "links": self._build_links(index),
        }


@cache
def _open_source(path: Path, option_names: tuple[str, ...], stamps: tuple) -> Run | pd.DataFrame:
    """Open a source once for all of its pages. `stamps` is only a part of the cache key."""
    return open_served_source(path, option_names)


def _read_stamps(path: Path) -> tuple:
    """Return the times and sizes that change when a run, a directory of videos or a file does."""
    stamps = []
    for entry in (path, *path.glob("*"), *path.glob("tables/*")):
        with suppress(OSError):
            status = entry.stat()
            stamps.append((entry.name, status.st_mtime_ns, status.st_ctime_ns, status.st_size))
    return tuple(stamps)


def _create_card_page(cards: list[State]) -> PageWidget:
    return PageWidget(page={"view": "home", "standalone": True, "links": [], "runs": cards})


def _get_kind(source: Run | pd.DataFrame) -> str:
    return source.kind if isinstance(source, Run) else "manifest"


def _build_error_card(name: str, error: Exception) -> State:
    return {"name": name, "problem": report_error(error), "facts": [], "links": []}


def _list_facts(run: Run | pd.DataFrame) -> dict[str, object]:
    if not isinstance(run, Run):
        return {"Videos": f"{len(run):,}"}
    return {
        "Model": run.info.get("model"),
        "Videos": f"{len(run.finished):,}",
        "Classes": run.settings.get("classes") and f"{len(run.settings['classes']):,}",
        "Prefixes": run.settings.get("steps"),
        "Skipped": len(run.failures),
        "Still to do": run.pending_count,
    }
