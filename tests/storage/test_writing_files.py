"""Models and reports are written whole or not at all, and keep an earlier file's permissions."""

import errno
import os
import stat
import sys

import pytest

from drift_formula import drift, load

each_writer = pytest.mark.parametrize("method", ["save", "report"])
posix = pytest.mark.skipif(sys.platform == "win32", reason="modes, links and pipes are POSIX's")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Without rows or terms, a report has no figure to draw."""
    path = tmp_path_factory.mktemp("model") / "model.drift"
    drift("y | 1 ~ normal", {"y": [1.2, 1.9, 3.4, 3.8, 5.3, 5.9]}).fit().save(path)
    return load(path)


@posix
@each_writer
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_writing_over_a_file_keeps_its_mode(results, method, mode, tmp_path):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    getattr(results, method)(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert path.stat().st_size > 0


@posix
@each_writer
def test_a_new_file_has_the_mode_of_any_other(results, method, tmp_path):
    (tmp_path / "other").touch()
    getattr(results, method)(tmp_path / "file")
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_tilde_is_the_home_folder(results, tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    results.save("~/model.drift")
    load("~/model.drift").report("~/report.html")
    assert {path.name for path in tmp_path.iterdir()} == {"model.drift", "report.html"}


@each_writer
def test_a_full_disk_leaves_the_earlier_file(results, method, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "file").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        getattr(results, method)(path)
    assert path.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [path]


@posix
@each_writer
def test_a_link_is_followed(results, method, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    getattr(results, method)(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").stat().st_size > 0


@posix
def test_a_pipe_is_written_to_and_stays_a_pipe(results, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        results.report(path)
        assert pipe.read().startswith(b"<!DOCTYPE html>")
    assert path.is_fifo()
