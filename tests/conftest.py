import pytest

from bitwright.stages import benchmark


@pytest.fixture
def no_benchmark(monkeypatch):
    """Spares a job its timing. The float model takes twice as long as the result, and neither any memory."""
    loading = dict.fromkeys(("load_seconds", "memory_bytes", "peak_bytes"), 0)
    monkeypatch.setattr(benchmark, "latencies", lambda runs: [2e-6, 1e-6, 2e-6])
    monkeypatch.setattr(benchmark, "footprint", lambda *_: (loading, []))
