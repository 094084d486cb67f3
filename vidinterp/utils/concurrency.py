"""Thread pools over videos and files, and log messages during long waits."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event, Thread

from vidinterp.errors import InputError, ModelError
from vidinterp.utils.log import logger, track_progress
from vidinterp.utils.resources import get_cpu_count

MAX_THREADS = 8
FIRST_WAIT_MESSAGE_SECONDS = 5.0
WAIT_MESSAGE_INTERVAL_SECONDS = 300.0

_READ_THREAD_COUNT = 16
_READ_BATCH_SIZE = 256
_TIMED_READ_COUNT = 3
_MAX_BLOCKED_SECONDS = 100e-6

# When a thread's event is set, the thread stops waiting for its decoder process.
cancellation_event = ContextVar("cancellation_event", default=Event())  # noqa: B039


def map_concurrently[T, R](function: Callable[[T], R], items: Sequence[T], title: str) -> list[R]:
    """Apply `function` to each item on a thread pool. The progress bar counts items as videos."""
    with ThreadPoolExecutor(min(get_cpu_count(), MAX_THREADS)) as pool:
        return list(track_progress(pool.map(function, items), title, "video", total=len(items)))


def capture_input_error[T, R](function: Callable[[T], R], item: T) -> R | InputError:
    """Return `function(item)`, or the InputError that it raises. A ModelError propagates."""
    try:
        return function(item)
    except ModelError:
        raise
    except InputError as error:
        return error


def map_reads[T, R](read: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Apply `read` to each item in order, on threads only if the file system is slow.

    Reads from the page cache take several times as long on threads, which contend for the GIL.
    The time that the first reads of each batch spend blocked selects the method for the rest.
    """
    with ThreadPoolExecutor(_READ_THREAD_COUNT, "vidinterp-read") as pool:
        for start in range(0, len(items), _READ_BATCH_SIZE):
            batch, blocked_seconds = items[start : start + _READ_BATCH_SIZE], []
            for item in batch[:_TIMED_READ_COUNT]:
                start_offset = time.perf_counter() - time.thread_time()
                result = read(item)
                blocked_seconds.append(time.perf_counter() - time.thread_time() - start_offset)
                yield result
            is_slow = statistics.median(blocked_seconds) > _MAX_BLOCKED_SECONDS
            yield from (pool.map if is_slow else map)(read, batch[_TIMED_READ_COUNT:])


def prefetch_streams[T, R](
    items: Iterable[T], load: Callable[[T], Iterable[R]], thread_count: int | None = None
) -> Generator[tuple[T, Iterator[R]], None, None]:
    """Yield each item with an iterator over `load(item)`, which runs on background threads.

    The streams of the next `thread_count` items each buffer one element, which bounds the memory.
    An exception from `load` is raised where its stream is read. Threads suffice because they
    mostly wait for a decoder process or for torch.
    """
    thread_count = thread_count or min(max(get_cpu_count() // 2, 1), MAX_THREADS)

    def load_lazily(item: T) -> Iterator[R]:
        yield from load(item)

    cancelled, initialize_thread = Event(), lambda: cancellation_event.set(cancelled)
    pool = ThreadPoolExecutor(thread_count, "vidinterp-decode", initialize_thread)
    streams: deque[tuple[T, Iterator[R]]] = deque()
    try:
        for item in items:
            streams.append((item, _PrefetchingIterator(pool, load_lazily(item), cancelled)))
            if len(streams) > thread_count:
                yield streams.popleft()
        while streams:
            yield streams.popleft()
    finally:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)


class _PrefetchingIterator[T](Iterator[T]):
    """Computes the next element of `source` on `pool` while the caller uses the current one."""

    def __init__(self, pool: Executor, source: Iterator[T], cancelled: Event) -> None:
        self._pool, self._source, self._cancelled = pool, source, cancelled
        self._future = pool.submit(source.__next__)

    def __next__(self) -> T:
        try:
            element = self._future.result()  # Raises StopIteration when `source` is exhausted.
        except KeyboardInterrupt:  # Python cannot exit while a thread waits for a hung decoder.
            self._cancelled.set()
            raise
        self._future = self._pool.submit(self._source.__next__)
        return element


@contextmanager
def log_while_waiting(get_message: Callable[[], str]) -> Iterator[None]:
    """Log `get_message()` as a warning periodically while the block runs. A short one logs none."""
    finished = Event()

    def log_messages() -> None:
        delay_seconds = FIRST_WAIT_MESSAGE_SECONDS
        while not finished.wait(delay_seconds):
            logger.warning(get_message())
            delay_seconds = WAIT_MESSAGE_INTERVAL_SECONDS

    thread = Thread(target=log_messages, name="vidinterp-wait", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
