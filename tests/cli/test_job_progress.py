from pathlib import Path

import pytest

import bitwright
from bitwright.cli.job_progress import QUANTIZE, JobProgress


def test_time_left_goes_by_the_stages_that_ran():
    now = [0]
    job = JobProgress({"read": 1, "measure": 5, "try": 2, "verify": 2}, lambda: now[0])
    assert (job.seconds_left(), str(job)) == (None, "0% of the job")
    now[0] = 10
    job.advance("read", 1, 1)
    assert job.seconds_left() == pytest.approx(90)
    now[0] = 20
    job.advance("try plan 1", 2, 4)  # the measurements came from the cache
    assert str(job) == "70% of the job, about 30 s left"
    job.advance("try plan 2", 0, 4)
    job.advance("something else", 1, 1)
    assert job.done == pytest.approx(0.7)


def test_each_share_is_that_of_a_stage():
    """A stage that was renamed would silently stop counting."""
    files = [path for path in Path(bitwright.__file__).parent.rglob("*.py") if path.parent.name != "cli"]
    source = "".join(path.read_text("utf-8") for path in files)
    assert [name for name in QUANTIZE if f'"{name.rstrip("0123456789")}' not in source] == []
