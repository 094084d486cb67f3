import threading
import time

import pytest

from vidinterp.utils.concurrency import log_while_waiting, map_reads, prefetch_streams


def test_prefetch_streams_loads_ahead_with_bounded_buffer():
    second_started, produced = threading.Event(), []

    def load(row):
        for item in range(100):
            produced.append(row)
            if row == 1:
                second_started.set()
            yield item

    for row, items in prefetch_streams(range(50), load):
        if row == 0:
            assert second_started.wait(30)
            assert len(produced) <= 10
        assert list(items) == list(range(100))


@pytest.mark.parametrize(("latency_seconds", "uses_threads"), [(0, False), (0.001, True)])
def test_map_reads_uses_threads_only_for_slow_reads(latency_seconds, uses_threads):
    def read(row):
        if latency_seconds:
            time.sleep(latency_seconds)
        return row, threading.get_ident()

    rows, threads = zip(*map_reads(read, range(300)), strict=True)

    assert rows == tuple(range(300))
    assert (len(set(threads)) > 1) == uses_threads


def test_log_while_waiting_logs_only_during_long_blocks(monkeypatch, capsys):
    with log_while_waiting(lambda: "short block"):
        pass
    monkeypatch.setattr("vidinterp.utils.concurrency.FIRST_WAIT_MESSAGE_SECONDS", 0)
    requested = threading.Event()
    with log_while_waiting(lambda: requested.set() or "long block"):
        assert requested.wait(30)
    assert capsys.readouterr().err == "long block\n"
