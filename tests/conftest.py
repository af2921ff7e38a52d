import pytest

from bitwright.stages import verify


@pytest.fixture
def no_benchmark(monkeypatch):
    """Spares a job its timing. The float model takes twice as long as the result, and neither any memory."""
    loading = dict.fromkeys(("load_seconds", "memory_bytes", "peak_bytes"), 0)
    monkeypatch.setattr(verify, "latencies", lambda runs: [2e-6, 1e-6, 2e-6])
    monkeypatch.setattr(verify, "footprint", lambda *_: loading)
