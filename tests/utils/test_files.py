from importlib.metadata import PackageNotFoundError

from vidinterp.utils import files


def test_get_version_reads_source_tree_when_not_installed(monkeypatch, tmp_path):
    def raise_not_found(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(files, "version", raise_not_found)
    monkeypatch.setattr(files, "_PACKAGE_DIRECTORY", tmp_path / "vidinterp")
    assert files.get_version() == "unknown"
    (tmp_path / "pyproject.toml").write_text('[project]\nversion = "7.1"')
    assert files.get_version() == "7.1"
