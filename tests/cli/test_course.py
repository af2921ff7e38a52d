import pytest

from bitwright.cli.course import Course


def test_time_left_goes_by_the_stages_that_ran():
    now = [0]
    course = Course({"read": 1, "measure": 5, "try": 2, "verify": 2}, lambda: now[0])
    assert (course.seconds_left(), str(course)) == (None, "0% of the job")
    now[0] = 10
    course.advance("read", 1, 1)
    assert course.seconds_left() == pytest.approx(90)
    now[0] = 20
    course.advance("try plan 1", 2, 4)  # the measurements came from the cache
    assert str(course) == "70% of the job, about 30 s left"
    course.advance("try plan 2", 0, 4)
    course.advance("something else", 1, 1)
    assert course.done == pytest.approx(0.7)
