"""Log messages and progress bars. Both go to stderr, so that stdout holds only results."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from operator import length_hint

from tqdm.auto import tqdm

from vidinterp.utils.formatting import escape_control_characters
from vidinterp.utils.resources import get_worker_info

_PROGRESS_LOG_SECONDS = 10


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        # This erases a progress bar until its next update. tqdm.write would draw hidden bars too.
        erase_line = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(erase_line + escape_control_characters(self.format(record)), file=sys.stderr)


# Every rank logs warnings and errors. Only rank 0 logs lower levels.
logger = logging.getLogger("vidinterp")
logger.addFilter(lambda record: record.levelno >= logging.WARNING or get_worker_info().rank == 0)
logger.addHandler(_StderrHandler())
logger.setLevel(logger.level or logging.INFO)  # A level that the user set before import is kept.
logger.propagate = False


def track_progress[T](
    items: Iterable[T], title: str, unit: str, *, total: int | None = None
) -> Iterable[T]:
    """Yield `items` and show their progress, on rank 0 and at level INFO. Short loops show none."""
    if get_worker_info().rank != 0 or not logger.isEnabledFor(logging.INFO):
        return items
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(items, title, total, unit=unit, delay=1, mininterval=0.2)
    return _log_progress(items, title, unit, total or length_hint(items))


def _log_progress[T](items: Iterable[T], title: str, unit: str, total: int) -> Iterator[T]:
    """Yield `items`, and log a complete line periodically. A log file cannot redraw a bar."""
    start_time = last_log_time = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) > last_log_time + _PROGRESS_LOG_SECONDS:
            elapsed = now - start_time
            logger.info(tqdm.format_meter(count, total or None, elapsed, 0, title, unit=unit))
            last_log_time = now
