"""The command, run as a user runs it."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from graphs import error, mlp, resnet, write

COMMAND = [sys.executable, "-m", "bitwright"]
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.defpath]))


def command(*arguments, launcher=(), **options):
    return subprocess.run(
        [*launcher, *COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Arguments for a run that has an earlier result in its way, and a scratch folder of its own."""
    model, data = write(tmp_path, mlp())
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    return ["quantize", model, "--data", data, "--metric", "error", "-o", tmp_path / "out.onnx"]


def test_a_run_and_its_replay(job, tmp_path):
    done = command(*job)
    assert done.returncode == 0, done.stderr
    for words in ("error:", "90% upper bound", "budget 5%", "x smaller", "measured", "In float"):
        assert words in done.stdout
    assert "measure sensitivity" in done.stderr
    out = tmp_path / "out.onnx"
    report, first = json.loads(Path(f"{out}.report.json").read_text()), out.read_bytes()
    assert report["size"]["bytes"] == len(first)
    assert [row["name"] for row in report["layers"]] == ["up", "middle", "down"]
    assert all(row["reason"] for row in report["layers"])
    assert error(tmp_path / "model.onnx", out, mlp().data()) < 0.06
    assert "<html" in Path(f"{out}.report.html").read_text("utf-8")
    again = command(*job, "--plan", f"{out}.plan.json", "--json")
    assert json.loads(again.stdout)["accuracy"]["drop"] == report["accuracy"]["drop"]
    assert out.read_bytes() == first
    assert not list((tmp_path / "scratch").glob("bitwright*"))


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--max-drop", "1e-6"], 1, "The closest loses"),
        (["--max-drop", "-1"], 2, "0 or more"),
        (["--prefer", "beauty"], 2, "balanced, size, speed"),
        (["--max-size", "big"], 2, "25MB"),
        (["--plan", "{}/data.npz"], 2, "not valid JSON"),
        (["-o", "{}/model.onnx"], 2, "is the input"),
        (["-o", "{}/data.npz"], 2, "is the input"),
        (["-o", "{}/nowhere/out.onnx"], 2, "no folder"),
        (["-o", "/proc/out.onnx"], 2, "Cannot write"),
    ],
)
def test_a_failure_loses_nothing(job, tmp_path, flags, code, words):
    before = contents(tmp_path)
    done = command(*job, *(flag.format(tmp_path) for flag in flags))
    assert (done.returncode, done.stdout) == (code, "")
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert code == 1 or "calibrate" not in done.stderr, "it must be refused before the long work"
    assert contents(tmp_path) == before


def test_a_full_disk_loses_nothing(job, tmp_path):
    before = contents(tmp_path)
    done = command(*job, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)))
    assert done.returncode == 2
    assert "TMPDIR" in done.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_nothing_behind(job, tmp_path, how):
    before = contents(tmp_path)
    # A test run in the background inherits an ignored SIGINT, unlike a user's terminal.
    options = {
        "stderr": subprocess.PIPE,
        "text": True,
        "preexec_fn": lambda: signal.signal(how, signal.SIG_DFL),
    }
    with subprocess.Popen([*COMMAND, *map(str, job)], **options) as process:
        assert process.stderr.readline().startswith("prepare")
        process.send_signal(how)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert contents(tmp_path) == before


def test_nohup_is_respected(job):
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    with subprocess.Popen([*COMMAND, "calibrate", *job[1:4], *job[6:]], **options) as process:
        assert process.stderr.readline().startswith(b"prepare")
        process.send_signal(signal.SIGHUP)
        process.stderr.close()
    assert process.returncode == 0


DIES_WHILE_SAVING = """
import os, pathlib
from bitwright.cli import main
def half(path, raw, whole=pathlib.Path.write_bytes):
    if path.name.startswith(".out.onnx.") and ".report" not in path.name and ".plan" not in path.name:
        whole(path, raw[: len(raw) // 2])
        os.kill(os.getpid(), 9)
    return whole(path, raw)
pathlib.Path.write_bytes = half
main()
"""


def test_a_kill_in_mid_write_keeps_the_earlier_file(job, tmp_path):
    done = subprocess.run([sys.executable, "-c", DIES_WHILE_SAVING, *map(str, job)], capture_output=True)
    assert done.returncode == -signal.SIGKILL
    assert (tmp_path / "out.onnx").read_bytes() == b"earlier"


def test_analyze_writes_nothing(job, tmp_path):
    before = contents(tmp_path)
    done = command("analyze", *job[1:6])
    assert "middle" in done.stdout
    assert "estimated" in done.stdout
    assert contents(tmp_path) == before


@pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")
def test_ranks_share_the_work_and_change_nothing(tmp_path):
    model, data = write(tmp_path, resnet())
    ranks, common = [MPIEXEC, "-n", "3"], [model, "--data", data]
    assert command("calibrate", *common, "-o", tmp_path / "one").returncode == 0
    assert command("calibrate", *common, "-o", tmp_path / "three", launcher=ranks).returncode == 0
    assert (tmp_path / "one").read_bytes() == (tmp_path / "three").read_bytes()
    job = ["quantize", *common, "--metric", "error", "--json"]
    one, three = (json.loads(command(*job, launcher=launcher).stdout) for launcher in ((), ranks))
    assert [row["sensitivity"] for row in three["layers"]] == pytest.approx(
        [row["sensitivity"] for row in one["layers"]], rel=1e-3
    )
    onnx.checker.check_model(tmp_path / "model.quantized.onnx")
    failed = command(*job, "--max-drop", "1e-6", launcher=ranks)
    assert (failed.returncode, failed.stderr.count("The closest loses")) == (1, 1)


@pytest.mark.parametrize("verbose", [[], ["--verbose"]])
def test_verbose_logs_each_fallback(tmp_path, verbose):
    net = mlp()
    model, data = write(tmp_path, net, net.data(8))
    done = command("calibrate", model, "--data", data, "-o", tmp_path / "saved", *verbose)
    assert ("note: There is one batch to calibrate on" in done.stderr) == bool(verbose)
