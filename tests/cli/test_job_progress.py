import pytest

from bitwright.cli.job_progress import JobProgress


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
