"""The feature cache's size limit."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from vidinterp.errors import InputError
from vidinterp.models.feature_cache import get_feature_directory, load_or_compute

LIMIT_BYTES = 55_000  # five entries


@pytest.fixture(autouse=True)
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDINTERP_CACHE", str(tmp_path))
    monkeypatch.setenv("VIDINTERP_CACHE_GB", str(LIMIT_BYTES / 1e9))


def fetch_entry(key):
    """Return whether the entry had to be computed."""
    calls = []

    def compute():
        calls.append(key)
        return np.full(10_000, key, np.uint8)

    array = load_or_compute(get_feature_directory() / ("0" * 16) / f"{key:016x}" / "0.npy", compute)
    assert array.tolist() == [key] * 10_000
    return bool(calls)


def measure_cache_bytes():
    return sum(path.stat().st_size for path in get_feature_directory().rglob("*.npy"))


def test_cache_evicts_least_recently_used_entries():
    for key in [0, 1, 2, 3, 4]:
        assert fetch_entry(key)
    for key in [4, 1, 2, 3, 0]:
        assert not fetch_entry(key)
    assert fetch_entry(5)
    assert measure_cache_bytes() <= LIMIT_BYTES
    assert not fetch_entry(0)
    assert not (get_feature_directory() / ("0" * 16) / f"{4:016x}").exists()


@pytest.mark.slow
def test_cache_returns_correct_arrays_when_workers_evict_concurrently():
    keys = np.random.default_rng(0).integers(12, size=120).tolist()
    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(fetch_entry, keys)) > 12
    assert 0 < measure_cache_bytes() <= LIMIT_BYTES


def test_cache_counts_existing_entries_and_keeps_foreign_files(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("VIDINTERP_CACHE_GB", "inf")
        assert all(map(fetch_entry, range(10)))
    (get_feature_directory() / "usage").unlink()
    (foreign_path := get_feature_directory() / "user/data/features.npy").parent.mkdir(parents=True)
    foreign_path.write_text("mine")
    fetch_entry(10)
    assert measure_cache_bytes() <= LIMIT_BYTES
    assert foreign_path.read_text() == "mine"


@pytest.mark.parametrize("value", ["0", "-1", "nan", "20 GB"])
def test_cache_raises_when_limit_is_invalid(monkeypatch, value):
    monkeypatch.setenv("VIDINTERP_CACHE_GB", value)
    with pytest.raises(InputError, match=f"VIDINTERP_CACHE_GB.*{value}"):
        fetch_entry(0)
