"""`tune` fits the cost model to this machine, and `tune_for` reads its file."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from graphs import mlp

import bitwright
from bitwright import InputError
from bitwright.backends.cost_model import processor_class
from bitwright.backends.measured import read_costs
from bitwright.jobs import tune as job
from bitwright.stages.tune.fit import Timing, fit
from bitwright.stages.tune.suite import CASES

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")

VERSION_1 = Path(__file__).with_name("processor-v1.json")


def changed(path, prices=None, **keys):
    content = json.loads(VERSION_1.read_text())
    content["nanoseconds"] |= prices or {}
    path.write_text(json.dumps(content | keys))
    return path


def test_the_fit_finds_the_prices_that_made_the_times():
    start = processor_class("avx2")
    rng = np.random.default_rng(0)
    truth = replace(start, nanoseconds={k: v * rng.uniform(0.3, 3) for k, v in start.nanoseconds.items()})
    works = [{kind: count} for kind in start.nanoseconds for count in (1e3, 1e6)]
    timings = [Timing(lambda priced, work=work: priced.seconds(work), truth.seconds(work)) for work in works]
    assert fit(timings, start).nanoseconds == pytest.approx(truth.nanoseconds, rel=0.02)


def test_the_command_writes_a_file_that_a_job_takes(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "CASES", (CASES[0], CASES[-4], CASES[-1]))
    monkeypatch.setattr(job, "_SECONDS", 0.01)
    steps = []
    content = bitwright.tune(tmp_path / "cpu.json", progress=lambda *step: steps.append(step[1:]))
    assert json.loads((tmp_path / "cpu.json").read_text()) == content
    assert steps == [(0, 3), (1, 3), (2, 3), (3, 3)]
    costs = read_costs(tmp_path / "cpu.json")
    assert costs.name == processor_class().name
    assert costs.nanoseconds == content["nanoseconds"] != processor_class().nanoseconds


def test_the_file_decides_the_kernels_and_only_a_class_is_called_a_guess(tmp_path):
    net = mlp()
    data = net.data()

    def quantize(tune_for):
        return bitwright.quantize(net.model(), data, 15, tune_for=tune_for, batch_size=64, effort="quick")

    slow_floats = quantize(changed(tmp_path / "floats.json", {"float product": 10.0}))
    slow_integers = quantize(changed(tmp_path / "slow.json", {"int8 product": 10.0}))
    assert "float" not in {layer["kernel"] for layer in slow_floats.report["layers"]}
    assert {layer["kernel"] for layer in slow_integers.report["layers"]} == {"float"}
    assert "a guess" not in str(slow_floats)
    assert "a guess" in str(quantize("avx2"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path, "Use one of: avx2.*or a file"),
        (lambda path: path.parent, "Use one of"),
        (lambda path: path.write_bytes(b"\xff\x00 no") and path, "does not hold a processor's costs"),
        (lambda path: changed(path, format="bitwright-plan"), "does not hold a processor's costs"),
        (lambda path: changed(path, version=2), "has version 2"),
        (lambda path: changed(path, **{"class": ["z80"]}), "no known class"),
        (lambda path: changed(path, {"byte": 0}), "no positive cost for 'byte'"),
        (lambda path: changed(path, {"call": "1"}), "no positive cost for 'call'"),
        (lambda path: changed(path, nanoseconds=[]), "no positive cost"),
    ],
)
def test_a_wrong_file_is_refused(make, message, tmp_path):
    with pytest.raises(InputError, match=message):
        bitwright.quantize("unread.onnx", "unread.npz", tune_for=make(tmp_path / "cpu.json"))


def test_a_result_never_replaces_the_file(tmp_path):
    net = mlp()
    costs = changed(tmp_path / "out.onnx.plan.json")
    result = bitwright.quantize(net.model(), net.data(), tune_for=costs, effort="quick")
    with pytest.raises(InputError):
        result.save(tmp_path / "out.onnx")
    assert read_costs(costs).nanoseconds == read_costs(VERSION_1).nanoseconds
