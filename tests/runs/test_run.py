"""Reading a run whose directory changes, and the fast paths of a rerun."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.prefix_tables import create_random_prefixes, write_probes, write_scan
from vidinterp.runs.records import RecordStore, compute_task_hashes
from vidinterp.runs.run import ScanRun

READERS = {
    "prefixes": lambda run, video: run.prefixes,
    "probes": lambda run, video: run.probes,
    "failures": lambda run, video: run.failures,
    "logits": lambda run, video: run.logits(video),
    "extras": lambda run, video: run.load_extras(video),
    "tables": lambda run, video: run.load_table("hierarchy"),
}


@pytest.fixture
def run(tmp_path):
    return ScanRun(write_probes(write_scan(tmp_path / "run", create_random_prefixes(3))).path)


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("change", ["moved", "emptied", "replaced"])
def test_run_raises_when_directory_changes_after_opening(run, tmp_path, change, reader):
    run.path.rename(tmp_path / "moved")
    if change == "emptied":
        run.path.mkdir()
    if change == "replaced":
        write_scan(run.path, create_random_prefixes(2, classes=["x", "y"]), ["x", "y"])

    assert len(run.finished) == 3
    with pytest.raises(vi.InputError, match=f"{run.path} was moved"):
        READERS[reader](run, run.videos["video"][0])
    assert vi.open_run(tmp_path / "moved").prefixes["video"].nunique() == 3


def test_run_does_not_recreate_moved_directory(run, tmp_path, capsys):
    run.path.rename(tmp_path / "moved")

    run.save_tables(picks=pd.DataFrame({"frame": [1]}))
    run.save_extras(run.videos["video"][0], "note", {"value": np.ones(1)})

    assert not run.path.exists()
    assert capsys.readouterr().err.count("Not saved") == 2


def test_open_run_raises_when_copy_lacks_records(run, tmp_path):
    shutil.copytree(run.path, tmp_path / "copy", ignore=shutil.ignore_patterns("records"))
    with pytest.raises(vi.InputError, match="records is missing"):
        vi.open_run(tmp_path / "copy")


@pytest.mark.slow
@pytest.mark.parametrize("damage", [b"", b"PAR1 junk", None])
def test_update_cache_rewrites_only_an_outdated_table(run, damage):
    path = run.path / "table.parquet"
    expected, inode = pd.read_parquet(path), path.stat().st_ino
    run.update_cache()
    assert path.stat().st_ino == inode

    path.write_bytes(expected[1:].to_parquet() if damage is None else damage)
    run.update_cache()

    assert pd.read_parquet(path).to_csv() == expected.to_csv()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_records_read_returns_the_saved_arrays(tmp_path, save):
    arrays = {
        "rows": np.rec.fromarrays([[1, 2], ["a", "é"]], names=["frame", "label"]),
        "maps": np.random.default_rng(0).integers(256, size=(200, 40, 50), dtype=np.uint8).T,
        "empty": np.zeros((0, 3)),
    }
    save(buffer := io.BytesIO(), **arrays)
    records = RecordStore(tmp_path)
    records.write("a" * 16, "b" * 16, "c" * 16, buffer.getvalue())

    stored = records.read(*records.list_names())

    assert list(stored) == list(arrays)
    for name, expected in arrays.items():
        np.testing.assert_array_equal(stored[name], expected, strict=True)


def test_task_hashes_do_not_depend_on_other_rows():
    rows = [{"label": label, "start": start} for label in ("a", None) for start in (0.0, -0.0, 1)]
    rows += [{"label": "a", "start": 1, "mask_digest": digest} for digest in ("x", None)]
    hashes = compute_task_hashes({}, rows * 2)
    assert hashes == [compute_task_hashes({}, [row])[0] for row in rows] * 2
    assert len(set(hashes)) == len(rows)
