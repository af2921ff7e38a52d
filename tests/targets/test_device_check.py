"""What is concluded from a device's few calls, shown with a device whose faults are known."""

import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
from graphs import mlp, replay, run
from report.test_types import check

import bitwright
from bitwright.backends import catalog
from bitwright.backends.device import Device, DeviceRun
from bitwright.recipes import targets
from bitwright.report import types

pytestmark = pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")
NET = mlp()


@dataclass(frozen=True)
class Faulty(Device):
    """Its outputs are `gain` times as far from the float model's as the CPU's are."""

    gain: float
    products_left: int = 0
    name = "Faulty"
    version = "1.0"
    processor = catalog.WEBGPU.device.processor

    def require(self, scratch):
        pass

    def run(self, path, calls, scratch):
        outputs = []
        for inputs in calls:
            exact = run(NET.model(), inputs)
            outputs.append({"y": exact + np.float32(self.gain) * (run(path, inputs) - exact)})
        on_device = {"MatMul": 3 - self.products_left, "Relu": 2}
        return DeviceRun(outputs, on_device, {"MatMul": self.products_left, "Shape": 40}, is_emulated=True)


@pytest.fixture
def use(monkeypatch):
    (webgpu,) = (target for target in targets.TARGETS if target.name == "webgpu")

    def set_device(device):
        faulty = replace(webgpu, backend=replace(webgpu.backend, device=device))
        monkeypatch.setattr(targets, "TARGETS", (faulty,))

    return set_device


@pytest.fixture(scope="module")
def data():
    return NET.data()


def accuracy(data):
    return replay(NET, "8bit-float", data, target="webgpu", effort="quick").report["accuracy"]


def test_a_noisier_device_raises_the_drop_and_a_quieter_one_does_not_lower_it(use, data):
    found = {}
    for gain in (0.5, 1, 3):
        use(Faulty(gain))
        found[gain] = accuracy(data)
    for key in ("drop", "upper_bound"):
        assert found[0.5][key] == pytest.approx(found[1][key], rel=1e-3)
        assert found[3][key] == pytest.approx(3 * found[1][key], rel=1e-3)


def test_a_report_and_a_comparison_have_exactly_the_declared_keys(use, data):
    use(Faulty(1))
    result = replay(NET, "8bit-float", data, target="webgpu", effort="quick")
    comparison = bitwright.compare(NET.model(), result, data, target="webgpu")
    seen = set()
    check(result.report, types.Report, seen)
    check(comparison, types.Comparison, seen)
    assert types.DeviceCheck in seen


def test_a_safer_plan_ships_if_the_device_takes_the_first_over_the_budget(use, data):
    reports = []
    for gain in (1, 2):
        use(Faulty(gain))
        reports.append(bitwright.quantize(NET.model(), data, 10, target="webgpu", effort="quick").report)
    agreeing, noisy = reports
    assert noisy["size"]["bytes"] > agreeing["size"]["bytes"]
    assert noisy["accuracy"]["upper_bound"] <= 10


@pytest.mark.parametrize(
    ("device", "message"),
    [
        (Faulty(np.inf), "not finite"),
        (Faulty(20), "says nothing of the device"),
        (Faulty(1, products_left=2), "2 of its 3 products fall back"),
    ],
)
def test_a_result_fails_whatever_its_budget(use, data, device, message):
    use(device)
    with pytest.raises(bitwright.BudgetError, match=message):
        accuracy(data)


@pytest.mark.parametrize(
    ("target", "extra"), [("webgpu", "webgpu"), ("webgpu-fp16", "webgpu"), ("qnn", "qnn")]
)
def test_a_missing_plug_in_names_its_extra(monkeypatch, data, target, extra):
    (found,) = (each for each in targets.TARGETS if each.name == target)
    absent = replace(found.backend.device, package="no-such-plug-in")
    monkeypatch.setattr(targets, "TARGETS", (replace(found, backend=replace(found.backend, device=absent)),))
    with pytest.raises(bitwright.InputError, match=rf"pip install 'bitwright\[{extra}\]'"):
        bitwright.quantize(NET.model(), data, target=target)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux finds its drivers by that variable")
def test_a_device_without_a_driver_says_what_it_needs(needs, monkeypatch, tmp_path, data):
    needs("webgpu")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    with pytest.raises(bitwright.InputError, match=r"WebGPU cannot be started here.*libvulkan1"):
        bitwright.quantize(NET.model(), data, target="webgpu")
