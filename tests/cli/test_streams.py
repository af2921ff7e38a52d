"""Exit 1 means that the budget was missed, whatever happens to stdout and stderr."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest

LIMIT = 1 << 26


@pytest.fixture
def pack(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.ones((8, 32), np.float32))
    return ["pack", tmp_path / "w.npz", "-o", tmp_path / "packed"]


def command(arguments, **options):
    options = {"stderr": subprocess.PIPE, "text": True, "timeout": 300} | options
    return subprocess.run([sys.executable, "-m", "bitwright", *arguments], **options)


@pytest.fixture
def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_a_reader_that_has_left_stops_nothing(pack, broken_pipe):
    for arguments in (["--help"], pack):
        done = command(arguments, stdout=broken_pipe)
        assert (done.returncode, done.stderr) == (0, "")
    assert pack[-1].exists()
    assert command(["unpack", "nowhere", "-o", pack[-1]], stderr=broken_pipe).returncode == 2


def test_closed_streams(pack):
    assert command(pack, preexec_fn=lambda: os.closerange(1, 3)).returncode == 0
    assert pack[-1].exists()


def test_a_full_stdout_is_a_failed_write(pack, tmp_path):
    with (tmp_path / "log").open("wb") as log:
        log.seek(LIMIT)
        done = command(
            pack, stdout=log, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT, LIMIT))
        )
    assert done.returncode == 2
    assert done.stderr.startswith("error: Cannot write to stdout")
    assert done.stderr.count("\n") == 1


def test_a_link_to_stdout_does_not_replace_the_log(pack, tmp_path):
    (tmp_path / "log").write_text("earlier")
    pack[-1].symlink_to("log")
    with (tmp_path / "log").open("a") as log:
        assert command(pack, stdout=log).returncode == 2
    assert (tmp_path / "log").read_text() == "earlier"
