"""How many batches a stage gets."""

from types import SimpleNamespace

import numpy as np
import pytest

from bitwright.metrics.task import Task

BATCHES = list(range(100))


def task(metric, work):
    criterion, batch = SimpleNamespace(name=metric, outputs=("y",)), SimpleNamespace(size=4, mask=None)
    return Task(criterion, batch, {"y": np.zeros((4, 64, 10))}, work, (), {}, {}, False)


@pytest.mark.parametrize(("work", "count"), [(10, 20), (70, 8), (200, 3), (1000, 2)])
def test_a_small_allowance_is_overdrawn_for_32_samples_but_not_without_limit(work, count):
    assert len(task("class", work).affordable(BATCHES, 200)) == count


@pytest.mark.parametrize(
    ("metric", "work", "count"), [("perplexity", 50, 6), ("perplexity", 2, 100), ("class", 50, 32)]
)
def test_costly_texts_stop_at_enough_tokens(metric, work, count):
    assert len(task(metric, work).sufficient(BATCHES, 1600, 1536)) == count
