import pytest
import torch


@pytest.fixture(autouse=True)
def _empty_verdict_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDINTERP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def four_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)
