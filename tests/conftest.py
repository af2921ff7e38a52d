import pytest

from bitwright.backends import Footprint
from bitwright.backends.onnx_runtime.backend import OnnxRuntime
from bitwright.stages import benchmark


@pytest.fixture
def no_benchmark(monkeypatch):
    """Spares a job its timing. The float model takes twice as long as the result, and neither any memory."""
    monkeypatch.setattr(benchmark, "latencies", lambda runs: [2e-6, 1e-6, 2e-6])
    monkeypatch.setattr(OnnxRuntime, "footprint", lambda *_: (Footprint(0, 0, None, 0), []))
