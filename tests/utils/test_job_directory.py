import pytest

from vidinterp.errors import InputError
from vidinterp.utils.job_directory import JobDirectory


@pytest.fixture
def directory(tmp_path):
    return JobDirectory(tmp_path, "study")


def test_check_ownership_accepts_other_files_only_with_header(directory):
    (directory.path / ".DS_Store").touch()
    directory.check_ownership()
    directory.header_path.write_text('{"settings": {}}')
    with pytest.raises(InputError, match=r"holds other files: study\.json"):
        directory.check_ownership()
    directory.check_ownership(file_names=["weights.safetensors"])
    directory.write_header({}, {})
    directory.check_ownership()


def test_read_header_raises_when_missing_or_later_format(directory):
    with pytest.raises(InputError, match=r"is not a study: it has no study\.json"):
        directory.read_header()
    JobDirectory(directory.path, "study", format_version=2).write_header({"seed": 1}, {})
    with pytest.raises(InputError, match=r"study format 2\. Upgrade"):
        directory.read_header()
    directory.write_header({"seed": 1}, {})
    assert directory.read_header()["settings"] == {"seed": 1}


@pytest.mark.parametrize("text", ["", "[]", '{"vidinterp_format": 1}', "[" * 200_000], ids=len)
def test_read_header_raises_when_damaged(directory, text):
    directory.header_path.write_text(text)
    with pytest.raises(InputError, match=r"study\.json is damaged"):
        directory.read_header()


def test_lock_excludes_only_the_same_name(directory):
    with directory.lock(), directory.lock("other"):  # noqa: SIM117
        with pytest.raises(InputError, match="Another job"), directory.lock():
            pass
    with directory.lock():
        pass


def test_check_settings_lists_differences_after_json_conversion(directory):
    stored = {"size": [8, 8], "seed": 0, "lr": 0.1}
    directory.check_settings(stored, stored | {"size": (8, 8)})
    message = r"settings: seed \(stored 0, requested 1\), lr \(stored 0.1, requested None\)\."
    with pytest.raises(InputError, match=message):
        directory.check_settings(stored, {"size": (8, 8), "seed": 1})
