"""How many batches a stage gets."""

import pytest

from bitwright.model.workload import Workload

BATCHES = list(range(100))


@pytest.mark.parametrize(("work", "count"), [(10, 20), (70, 8), (200, 3), (1000, 2)])
def test_a_small_allowance_is_overdrawn_for_32_samples_but_not_without_limit(work, count):
    assert len(Workload(work, batch_size=4).affordable(BATCHES, 200)) == count


@pytest.mark.parametrize(("tokens", "work", "count"), [(256, 50, 6), (256, 2, 100), (None, 50, 32)])
def test_costly_texts_stop_at_enough_tokens(tokens, work, count):
    assert len(Workload(work, 4, tokens).sufficient(BATCHES, 1600, 1536)) == count
