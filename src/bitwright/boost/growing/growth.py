"""Grows the splits of one tree, best leaf first, without leaving compiled code.

A tree is hundreds of short steps, too short to hand to threads from Python. So every thread enters `_run`.
The leader plans the next step and offers its tasks as numbered tickets, and all threads claim tickets until
none is left. With several ranks the leader returns whenever something must be summed over them, and is
resumed afterwards.
"""

import numpy as np

from bitwright.boost.distributed.histograms import Traffic, tree_sums
from bitwright.boost.gradients import GradientStats
from bitwright.boost.growing.leader import advance
from bitwright.boost.growing.scales import Quantization
from bitwright.boost.growing.tasks import perform
from bitwright.boost.growing.workspace import (
    CLAIMED,
    DISMISSED,
    DONE,
    FINISHED,
    OFFERED,
    PLANES_WITH_OUTLIERS,
    START,
    SUM_COUNT,
    SUM_HISTOGRAM,
    Workspace,
)
from bitwright.boost.native import atomic_add, atomic_claim, atomic_load, kernel, yield_processor
from bitwright.support.cluster import Cluster
from bitwright.support.threads import Pool

_LEADER = 0
# The idle turns before a thread yields its processor. Set by hand.
_SPINS = 2000
# With fewer cells on a rank, the leader works alone. Set by hand.
_MIN_CELLS_FOR_THREADS = 1 << 14


@kernel
def _run(space: Workspace, thread: int) -> int:
    """Work on the tree. The leader returns the step at which it needs Python; others wait to be dismissed."""
    plan = space.plan[0]
    tickets = space.tickets
    idle_turns = 0
    while not atomic_load(tickets, DISMISSED):
        ticket = atomic_load(tickets, CLAIMED)
        offered = atomic_load(tickets, OFFERED)
        if ticket < offered:
            if atomic_claim(tickets, CLAIMED, ticket):
                perform(space, plan, ticket - plan.first_ticket, thread)
                atomic_add(tickets, DONE, 1)
            idle_turns = 0
        elif thread == _LEADER and atomic_load(tickets, DONE) == offered:
            tasks = advance(space, plan)
            is_summing = plan.step == SUM_COUNT or plan.step == SUM_HISTOGRAM
            if plan.step == FINISHED or (is_summing and not plan.solo):
                break
            plan.first_ticket = offered
            atomic_add(tickets, OFFERED, tasks)
        else:
            idle_turns += 1
            if idle_turns > _SPINS:
                yield_processor()
    return int(plan.step)


def _reset(space: Workspace, quantization: Quantization, rows: int, solo: bool) -> None:
    """Start a tree whose only leaf holds `rows` rows."""
    space.leaves[:1] = 0
    root = space.leaves[0]
    root["rows"] = rows
    root["parent"] = -1
    root["low"] = -np.inf
    root["high"] = np.inf
    space.leaf_groups[0] = True

    plan = space.plan[0]
    plan["step"] = START
    plan["leaves"] = 1
    plan["leaf"] = 0
    plan["sibling"] = -1
    plan["slot"] = 0
    plan["counting"] = False
    plan["guessing"] = False
    plan["narrow_capacity"] = GradientStats.rows_per_word(quantization.bins)
    plan["planes"] = PLANES_WITH_OUTLIERS if quantization.has_outliers else 1
    plan["solo"] = solo
    space.tickets[:] = 0


def _lead_over_ranks(space: Workspace, cluster: Cluster, traffic: Traffic) -> None:
    plan = space.plan[0]
    leaf_rows = space.leaves["rows"]
    planes = int(plan["planes"])
    narrow_capacity = plan["narrow_capacity"] if planes == 1 else 0  # the outliers' excess needs wide words
    with tree_sums(space.binned.offsets, space.sampled, planes, cluster, traffic) as sums:
        while True:
            step = _run(space, _LEADER)
            if step == FINISHED:
                break
            if step == SUM_COUNT:
                sums.sum_counts(space.counts)
            elif plan["counting"]:
                sums.sum_row_counts(space.histograms, plan["slot"])
            elif plan["guessing"]:
                # Each rank took its smaller child, so the sum is of at most half of the leaf's rows.
                fits_narrow_words = bool(leaf_rows[plan["leaf"]] // 2 <= narrow_capacity)
                sums.sum_codes(space.histograms, plan["slot"], fits_narrow_words, space.counts)
            else:
                fits_narrow_words = bool(leaf_rows[plan["leaf"]] <= narrow_capacity)
                sums.sum_codes(space.histograms, plan["slot"], fits_narrow_words)


def grow_splits(
    space: Workspace, quantization: Quantization, rows: int, pool: Pool, cluster: Cluster, traffic: Traffic
) -> int:
    """Grow a tree in the workspace's `nodes` and `leaves`. Each shard's entries end up sorted by leaf.

    Args:
        space: With the entries, the rules and the sampled features of this tree.
        quantization: How the entries' codes were rounded.
        rows: The number of sampled rows on all ranks.
        pool: This rank's threads.
        cluster: The ranks, which all grow the same tree.
        traffic: Is updated with what this rank sends.

    Returns:
        The number of leaves.
    """
    _reset(space, quantization, rows, solo=cluster.size == 1)
    cells = space.entries.shape[1] * space.sampled.size
    threads = pool.size if cells >= _MIN_CELLS_FOR_THREADS else 1
    workers = [pool.executor.submit(_run, space, thread) for thread in range(1, threads)]
    try:
        if cluster.size == 1:
            _run(space, _LEADER)
        else:
            _lead_over_ranks(space, cluster, traffic)
    finally:
        space.tickets[DISMISSED] = 1
        for worker in workers:
            if not worker.cancel():
                worker.result()
    return int(space.plan[0]["leaves"])
