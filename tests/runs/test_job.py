"""`execute_job` and the run that it writes, on a job that only reads each file's bytes."""

import errno
import json
import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vidinterp as vi
from vidinterp.runs.job import execute_job
from vidinterp.runs.records import Record, RecordStore


class NumberJob:
    """Each "video" holds a number, and its result is that number."""

    def __init__(self, directory):
        self.video_directory, self.run_directory = directory / "files", directory / "run"
        self.video_directory.mkdir()
        for name, text in {"a": "1", "b": "2", "c": "3"}.items():
            self.write_video(name, text)

    def write_video(self, name, text):
        (self.video_directory / name).write_text(text)

    def create_manifest(self, names, **columns):
        paths = [str(self.video_directory / name) for name in names]
        return pd.DataFrame({"video": list(names), "path": paths, "label": "x", **columns})

    def __call__(
        self, names="abc", settings=None, on_compute=lambda row: None, columns=(), **options
    ):
        """Execute the job, and return the names of the videos that it computed."""
        computed = []

        def load(row):
            text = Path(row["path"]).read_text()
            if not text.isdigit():
                raise vi.InputError(f"{row['video']} is not a number")
            yield int(text)

        def compute(row, items):
            value = next(items)
            on_compute(row)
            computed.append(row["video"])
            maps = np.full((1, 2, 2), value, np.uint8)
            return Record({"frame": [0], "uncertainty": [float(value)]}, {"maps": maps})

        videos = self.create_manifest(names, **dict(columns))
        execute_job(
            self.run_directory,
            "uncertainty",
            settings or {"seed": 0},
            videos,
            load,
            compute,
            **options,
        )
        return "".join(computed)

    @property
    def results(self):
        frames = vi.open_run(self.run_directory).frames
        return dict(zip(frames["video"], frames["uncertainty"], strict=True))


@pytest.fixture
def job(tmp_path):
    return NumberJob(tmp_path)


def read_files(directory):
    return {
        p: p.read_bytes() for p in directory.rglob("*") if p.is_file() and ".locks" not in p.parts
    }


@pytest.mark.slow
def test_execute_job_recomputes_only_changed_videos(job):
    assert job() == "abc"
    assert job() == ""
    assert job(columns={"label": ["x", "y", "x"]}) == "b"
    assert job(columns={"start": [None, None, 1.5]}) == "c"
    assert job(columns={"split": ["test", "train", "test"]}) == ""
    assert vi.open_run(job.run_directory).frames["split"].tolist() == ["test", "train", "test"]

    before = (job.video_directory / "a").stat()
    job.write_video("a", "7")  # The same size, and then the same modification time.
    os.utime(job.video_directory / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert job() == "a"
    assert job.results == {"a": 7, "b": 2, "c": 3}


def test_execute_job_reuses_results_of_copied_or_renamed_files(job, tmp_path):
    job()
    opened = vi.open_run(job.run_directory)
    assert len(opened.frames) == 3
    job.video_directory = Path(shutil.copytree(job.video_directory, tmp_path / "copy"))
    assert job() == ""
    assert opened.load_arrays("b")["maps"].max() == 2
    (job.video_directory / "c").rename(job.video_directory / "d")
    assert job("abd", prune=True) == ""
    assert job.results == {"a": 1, "b": 2, "d": 3}


def test_execute_job_deletes_results_only_with_prune(job):
    job()
    vi.open_run(job.run_directory).save_extras("b", "note", {"value": np.ones(1)})
    before = read_files(job.run_directory)
    with pytest.raises(vi.InputError, match=r"(?s)1 video that the manifest lacks.*'b'.*--prune"):
        job("ac")
    assert read_files(job.run_directory) == before
    job("ac", prune=True)
    assert job.results == {"a": 1, "c": 3}
    assert not list(job.run_directory.glob("extras/*"))
    assert job() == "b"


def test_execute_job_keeps_records_outside_subset(job):
    assert job(subset=job.create_manifest("a")) == "a"
    assert job(subset=job.create_manifest("c"), prune=True) == "c"
    assert job.results == {"a": 1, "c": 3}
    assert vi.open_run(job.run_directory).pending_count == 0


def test_execute_job_keeps_results_when_videos_are_deleted(job, capsys):
    job()
    shutil.rmtree(job.video_directory)
    assert job() == ""
    assert job.results == {"a": 1, "b": 2, "c": 3}
    assert "3 videos not found" in capsys.readouterr().err


def test_execute_job_retries_recorded_failures(job):
    job.write_video("b", "junk")
    assert job("abcz") == "ac"
    failures = vi.open_run(job.run_directory).failures
    assert failures["video"].tolist() == ["b", "z"]
    assert failures["cause"].str.contains("b is not a number|z: no such file").all()
    with pytest.raises(vi.InputError, match=r"'b' failed.*not a number"):
        vi.open_run(job.run_directory).maps("b")
    job.write_video("b", "5")
    assert job() == "b"
    assert vi.open_run(job.run_directory).failures.empty


def test_execute_job_hides_record_while_video_is_unreadable(job):
    job()
    job.write_video("a", "junk")
    job()
    assert job.results == {"b": 2, "c": 3}
    job.write_video("a", "1")
    assert job() == ""
    assert job.results["a"] == 1


def test_execute_job_fails_video_modified_while_read(job):
    job(on_compute=lambda row: row["video"] == "a" and job.write_video("a", "99"))
    assert "changed while" in vi.open_run(job.run_directory).failures["cause"][0]
    job()
    assert job.results["a"] == 99


def test_extras_expire_with_their_record(job):
    job()
    run = vi.open_run(job.run_directory)
    run.save_extras("a", "note", {"value": np.arange(2)})
    assert run.load_extras("a")["note"]["value"].tolist() == [0, 1]
    job.write_video("a", "8")
    assert not run.is_current("a", job.video_directory / "a")
    assert run.is_current("b", job.video_directory / "b")
    job()
    assert vi.open_run(job.run_directory).load_extras("a") == {}


def test_execute_job_rejects_other_settings_or_foreign_directory(job):
    job()
    before = read_files(job.run_directory)
    with pytest.raises(vi.InputError, match=r"seed \(stored 0, requested 1\)"):
        job(settings={"seed": 1}, prune=True)
    assert read_files(job.run_directory) == before

    job.run_directory = job.video_directory
    with pytest.raises(vi.InputError, match="holds other files"):
        job()
    job.write_video("run.json", '{"accuracy": 0.9}')
    with pytest.raises(vi.InputError, match="not written by vidinterp"):
        job()
    assert sorted(path.name for path in job.video_directory.iterdir()) == [
        "a",
        "b",
        "c",
        "run.json",
    ]


def test_open_run_raises_on_later_format(job):
    job()
    header = job.run_directory / "run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"vidinterp_format": 2}))
    with pytest.raises(vi.InputError, match="Upgrade"):
        vi.open_run(job.run_directory)


def test_execute_job_rejects_concurrent_job(job):
    def start_second_job(row):
        with pytest.raises(vi.InputError, match="Another job"):
            job()

    assert job(on_compute=start_second_job) == "abc"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_execute_job_resumes_after_interruption(job, capsys, error):
    def interrupt(row):
        if row["video"] == "c":
            raise error

    with pytest.raises(type(error)):
        job(on_compute=interrupt)
    assert job.results == {"a": 1, "b": 2}
    assert "1 of 3 videos to do" in capsys.readouterr().err
    assert job() == "c"


def test_worker_processes_shard_of_absent_worker(job, monkeypatch):
    for name, value in {"PROCID": "1", "STEP_NUM_TASKS": "2", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert job() == "bac"


@pytest.mark.slow
@settings(max_examples=20)
@given(st.sampled_from(["table.parquet", "records/*"]), st.floats(0, 0.999), st.booleans())
def test_execute_job_repairs_damaged_file_without_wrong_results(
    tmp_path_factory, pattern, fraction, is_truncated
):
    job = NumberJob(tmp_path_factory.mktemp("damage"))
    job()
    path = min(job.run_directory.glob(pattern))
    data = bytearray(path.read_bytes())
    position = int(fraction * len(data))
    data[position] ^= 0x10
    path.write_bytes(data[:position] if is_truncated else data)
    assert job.results == {"a": 1, "b": 2, "c": 3}
    assert len(job()) == (pattern == "records/*")
    run = vi.open_run(job.run_directory)
    assert [run.load_arrays(name)["maps"].max() for name in "abc"] == [1, 2, 3]


def test_execute_job_reads_only_records_that_changed_since_last_job(job, monkeypatch):
    job()
    time.sleep(0.02)  # A file system's clock may advance only every 10 ms.
    job()
    path = min(job.run_directory.glob("records/*"))
    path.write_bytes(path.read_bytes())
    read_names, read = [], RecordStore.read_verified_bytes

    def record_read(store, name):
        read_names.append(str(name))
        return read(store, name)

    monkeypatch.setattr(RecordStore, "read_verified_bytes", record_read)
    assert not job()
    assert read_names == [path.name]


def test_execute_job_advances_verified_time_only_after_records_change(job):
    times = []
    for names in ("ab", "ab", "ab", "abc"):
        time.sleep(0.02)  # A file system's clock may advance only every 10 ms.
        job(names)
        times.append(int((job.run_directory / ".verified").read_text()))
    assert 0 < times[1] == times[2] < times[3]


def test_execute_job_repairs_record_damaged_after_previous_job_verified_it(job):
    job("ab")
    (job.run_directory / ".verified").unlink()
    path = min(job.run_directory.glob("records/*"))

    def damage_record(row):
        time.sleep(0.02)  # A file system's clock may advance only every 10 ms.
        path.write_bytes(b"damaged")
        time.sleep(0.02)

    assert job("abc", on_compute=damage_record) == "c"
    assert len(job("abc")) == 1


def test_execute_job_repairs_damage_that_changed_no_time_after_failed_read(job):
    job()
    for path in job.run_directory.glob("records/*"):
        path.write_bytes(b"damaged")
    (job.run_directory / ".verified").write_text(str(time.time_ns() + 10**12))
    with pytest.raises(vi.InputError, match="damaged"):
        vi.open_run(job.run_directory).load_arrays("a")
    assert len(job()) == 3


def test_execute_job_keeps_failures_outside_subset(job):
    def interrupt(row):
        if row["video"] == "c":
            raise KeyboardInterrupt

    job.write_video("b", "junk")
    job.write_video("d", "4")
    with pytest.raises(KeyboardInterrupt):
        job("abcd", subset=job.create_manifest("abc"), on_compute=interrupt)
    assert job("abcd", subset=job.create_manifest("d")) == "d"
    run = vi.open_run(job.run_directory)
    assert (run.failures["video"].tolist(), run.pending_count) == (["b"], 1)


@pytest.mark.parametrize("mistake", ["limit", "wrong root"])
def test_prune_keeps_records_when_videos_were_not_read(job, capsys, mistake):
    job()
    renamed = {"video": ["new/a", "new/b", "new/c"]}
    if mistake == "limit":
        job(columns=renamed, subset=job.create_manifest("abc", **renamed)[:1], prune=True)
    else:
        job(
            columns=renamed | {"path": [str(job.run_directory / name) for name in "abc"]},
            prune=True,
        )
    assert "stay on disk" in capsys.readouterr().err
    assert job(columns=renamed, prune=True) == ""
    assert job.results == {"new/a": 1, "new/b": 2, "new/c": 3}
    assert len(list(job.run_directory.glob("records/*"))) == 3


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["run", "sit", "wave"], "2 values, requested 3"),
        (["run", "Wave"], "'wave', requested 'Wave'"),
    ],
)
def test_settings_error_names_class_difference(job, classes, message):
    job(settings={"weights": "a", "classes": ["run", "wave"]})
    with pytest.raises(vi.InputError, match=rf"settings: classes \(stored {message}\)\."):
        job(settings={"weights": "b", "classes": classes})


@pytest.mark.parametrize("name", ["run.json", "videos.parquet", "table.parquet"])
def test_open_run_detects_flipped_bits(job, name):
    def read_run():
        run = vi.open_run(job.run_directory)
        return run.kind, run.settings, run.frames.to_csv(), run.videos.to_csv()

    job(settings={"classes": ["run", "sit"]}, columns={"split": "test"})
    expected, path = read_run(), job.run_directory / name
    original = path.read_bytes()
    # Names and numbers that a parser would also accept with a bit flipped.
    for match in re.finditer(rb"uncertainty|split|sit|kind|_key", original):
        path.write_bytes(
            original[: match.start()] + bytes([match[0][0] ^ 1]) + original[match.start() + 1 :]
        )
        if name == "table.parquet":
            assert read_run() == expected
        else:
            with pytest.raises(vi.InputError, match=r"damaged\. Delete it and run the same job"):
                read_run()


@pytest.mark.parametrize("name", ["run.json", "videos.parquet"])
def test_execute_job_restores_deleted_file_without_computing(job, name):
    job()
    (job.run_directory / name).unlink()
    with pytest.raises(vi.InputError, match=f"{name} is missing"):
        vi.open_run(job.run_directory)
    assert job() == ""
    assert job.results == {"a": 1, "b": 2, "c": 3}


def test_open_run_accepts_files_without_checksums(job):
    job()
    header = json.loads((job.run_directory / "run.json").read_text())
    del header["checksum"]
    (job.run_directory / "run.json").write_text(json.dumps(header))
    for path in job.run_directory.glob("*.parquet"):
        path.write_bytes(pd.read_parquet(path).to_parquet())
    assert job.results == {"a": 1, "b": 2, "c": 3}


def test_run_tolerates_damaged_extras_or_failure_files(job, capsys):
    job("abcz")
    run = vi.open_run(job.run_directory)
    run.save_extras("a", "note", {"value": np.ones(1)})
    for path in [*job.run_directory.glob("extras/*/*"), *job.run_directory.glob("failures/*")]:
        path.write_bytes(b"PK\x03\x04\xff")
    assert run.load_extras("a") == {}
    assert "note.npz, which is damaged" in capsys.readouterr().err
    assert vi.open_run(job.run_directory).failures["video"].tolist() == ["z"]


def test_execute_job_leaves_no_partial_file_when_disk_is_full(job, monkeypatch, capsys):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"No space left on device: '.*records.[\w.]+npz'"):
        job(
            on_compute=lambda row: (
                row["video"] == "c" and monkeypatch.setattr(os, "fsync", raise_no_space)
            )
        )
    assert "keeps the finished videos" in capsys.readouterr().err
    vi.open_run(job.run_directory).save_tables(picks=pd.DataFrame({"frame": [1]}))
    assert "Not saved with the run" in capsys.readouterr().err
    assert not list(job.run_directory.rglob(".partial*"))
    monkeypatch.undo()
    assert job() == "c"


def test_execute_job_updates_cache_periodically(job, monkeypatch):
    def record_cache_size(row):
        if row["video"] == "c":
            sizes.append(len(pd.read_parquet(job.run_directory / "table.parquet")))

    sizes = []
    monkeypatch.setattr("vidinterp.runs.shard.CACHE_UPDATE_SECONDS", -1)
    job(on_compute=record_cache_size)
    assert sizes == [2]


def test_execute_job_raises_when_directory_is_not_writable(job):
    job.run_directory = job.video_directory / "a" / "run"
    with pytest.raises(vi.InputError, match=r"Cannot write in .*run: Not a directory"):
        job()
