"""Grows one tree, best leaf first, without leaving compiled code.

A tree is hundreds of short jobs, too short to hand to threads from Python. So every thread enters `run`. The
leader plans the next job and offers its tasks as numbered tickets, and all threads claim tickets until none
is left. With several ranks the leader returns whenever something must be summed over them, and is resumed.
"""

from typing import Any, NamedTuple

import numpy as np

from bitwright.boost.histograms import LOW, accumulate, flush
from bitwright.boost.native import (
    Array,
    atomic_add,
    atomic_claim,
    atomic_load,
    helper,
    kernel,
    record,
    yield_processor,
)
from bitwright.boost.rows import partition
from bitwright.boost.splitting import split_categories, split_numbers

# The steps, in their usual order. The leader returns at the two that sum over ranks, and at the end.
START, HISTOGRAM, MERGE, SUM_HISTOGRAM, SEARCH, PARTITION, SUM_COUNT, FINISHED = range(8)
# Places in `tickets`, each on a cache line of its own.
CLAIMED, OFFERED, DONE, DISMISSED = range(0, 64, 16)
# Chosen by hand: the rows that repay merging one more histogram, and the idle turns before a thread yields.
_ROWS_PER_PART, _SPINS = 1024, 2000

LEAF = record("rows total tally least depth slot parent feature cut missing_left left", "gain")
"""`total` and `left` are packed sums. `tally` and `least` are the leaf's size and a child's minimum."""
NODE = record("leaf feature cut missing_left left right", "gain")
"""A child is a node's index, or the complement of a leaf's."""
PLAN = record(
    "step first_ticket leaves leaf sibling counting slot parts blocks left_rows shard_rows capacity solo"
)
"""`leaf` gets a histogram, in `slot`, and `sibling` (or -1) gets one by subtraction."""


class Workspace(NamedTuple):
    table: Array  # (group, row, feature in the group)
    columns: Array  # (feature, row)
    offsets: Array  # (feature + 1)
    categorical: Array  # (feature)
    sampled: Array  # (feature): whether this tree may use it
    entries: Array  # (row)
    spans: Array  # (shard, leaf, begin and end)
    middles: Array  # (shard): where the last partition divided the span
    histograms: Array  # (slot, bin); the last slot is for exact counts
    partial: Array  # (part, bin)
    narrow: Array  # (thread, bin)
    scratch: Array  # (thread, row in a shard)
    keys: Array  # (thread, bin of a feature)
    found: Array  # (leaf or sibling, feature)
    found_masks: Array  # (leaf or sibling, feature, bin)
    leaves: Array
    leaf_masks: Array
    nodes: Array
    node_masks: Array
    rules: Array
    plan: Array
    tickets: Array


@helper
def _build_histogram(space: Workspace, plan: Any, task: int, thread: int) -> None:
    """One group of features, over every `parts`-th shard."""
    group, part = task // plan.parts, task % plan.parts
    width = space.table.shape[2]
    offsets = space.offsets[group * width : (group + 1) * width + 1]
    wide = space.partial[part] if part else space.histograms[plan.slot]
    own, narrow, room = wide[offsets[0] : offsets[-1]], space.narrow[thread], plan.capacity
    for index in range(own.size):
        own[index] = 0
    for shard in range(part, space.spans.shape[0], plan.parts):
        start = shard * plan.shard_rows
        begin, end = space.spans[shard, plan.leaf, 0], space.spans[shard, plan.leaf, 1]
        entries = space.entries[start : start + end]
        while begin < end:
            if room == 0:
                flush(narrow, offsets, wide)
                room = plan.capacity
            stop = min(end, begin + room)
            accumulate(
                entries, begin, stop, space.table[group], start, offsets.size - 1, plan.counting != 0, narrow
            )
            room -= stop - begin
            begin = stop
    flush(narrow, offsets, wide)


@helper
def _search(space: Workspace, plan: Any, feature: int, thread: int) -> None:
    begin, end, rules = space.offsets[feature], space.offsets[feature + 1], space.rules[0]
    built = space.histograms[plan.slot, begin:end]
    for side in range(1 + (plan.sibling >= 0)):
        leaf, split = space.leaves[plan.sibling if side else plan.leaf], space.found[side, feature]
        split.gain = 0.0
        if leaf.least == 0 or not space.sampled[feature]:
            continue
        sums = space.histograms[leaf.slot, begin:end]
        if side:
            for index in range(sums.size):
                sums[index] -= built[index]
        tallies = built if plan.counting else sums
        if space.categorical[feature]:
            mask = space.found_masks[side, feature]
            split_categories(
                sums, tallies, leaf, rules, split, mask, space.scratch[thread], space.keys[thread]
            )
        else:
            split_numbers(sums, tallies, leaf, rules, split)


@helper
def _set_limits(leaf: Any, rules: Any, exact: int) -> None:
    """Say how small a child may be, in hessian codes or in rows. `least` is 0 if the leaf cannot split."""
    leaf.gain, leaf.least = 0.0, 0
    leaf.tally = leaf.rows if exact else leaf.total & LOW
    if leaf.rows >= 2 * rules.min_rows and leaf.depth < rules.max_depth and leaf.tally > 0:
        leaf.least = max(1, np.int64(np.ceil((rules.min_rows - 0.5) * leaf.tally / leaf.rows)))


@helper
def _keep_best(space: Workspace, index: int, side: int) -> None:
    leaf, mask = space.leaves[index], space.leaf_masks[index]
    for feature in range(space.found.shape[1]):
        if space.found[side, feature].gain > leaf.gain:
            leaf.gain, leaf.feature = space.found[side, feature].gain, feature
    if leaf.gain > 0:
        split, found = space.found[side, leaf.feature], space.found_masks[side, leaf.feature]
        leaf.cut, leaf.missing_left, leaf.left = split.cut, split.missing_left, split.left
        if space.categorical[leaf.feature]:
            for slot in range(mask.size):
                mask[slot] = found[slot]
        else:
            for slot in range(mask.size):
                mask[slot] = slot <= split.cut
            mask[space.offsets[leaf.feature + 1] - space.offsets[leaf.feature] - 1] = split.missing_left


@helper
def _commit(space: Workspace, plan: Any) -> None:
    """Make the partitioned leaf a node. Its left child keeps its number, and the right one gets the next."""
    index, new = plan.leaf, plan.leaves
    left, right, node = space.leaves[index], space.leaves[new], space.nodes[new - 1]
    node.leaf, node.feature, node.cut, node.gain = index, left.feature, left.cut, left.gain
    node.missing_left, node.left, node.right = left.missing_left, ~index, ~new
    for slot in range(space.node_masks.shape[1]):
        space.node_masks[new - 1, slot] = space.leaf_masks[index, slot]
    if left.parent >= 0:
        parent = space.nodes[left.parent]
        if parent.left == ~index:
            parent.left = new - 1
        else:
            parent.right = new - 1
    for shard in range(space.spans.shape[0]):
        spans = space.spans[shard]
        spans[new, 1] = spans[index, 1]
        spans[new, 0] = spans[index, 1] = space.middles[shard]
    right.rows, right.total = left.rows - plan.left_rows, left.total - left.left
    left.rows, left.total = plan.left_rows, left.left
    left.depth = right.depth = left.depth + 1
    left.parent = right.parent = new - 1
    _set_limits(left, space.rules[0], plan.counting)
    _set_limits(right, space.rules[0], plan.counting)
    plan.leaf, plan.sibling = (index, new) if left.rows <= right.rows else (new, index)
    space.leaves[plan.sibling].slot = left.slot
    plan.slot = space.leaves[plan.leaf].slot = new
    plan.leaves += 1


@helper
def _advance(space: Workspace, plan: Any) -> int:
    """Take in the step that has ended, and move to the next. Returns that step's number of tasks."""
    step, rules, leaves = plan.step, space.rules[0], space.leaves
    shards, groups = space.spans.shape[0], space.table.shape[0]
    if step == HISTOGRAM:
        plan.step = MERGE
        return int(plan.blocks if plan.parts > 1 else 0)
    if step == MERGE:
        plan.step = SUM_HISTOGRAM
        return 0
    if step == SUM_HISTOGRAM:
        if plan.leaves == 1 and not plan.counting:
            leaves[0].total = 0
            for index in range(space.offsets[1]):
                leaves[0].total += space.histograms[0, index]
            _set_limits(leaves[0], rules, plan.counting)
        plan.step = SEARCH
        return int(plan.blocks)
    if step == PARTITION:
        plan.step, plan.left_rows = SUM_COUNT, 0
        for shard in range(shards):
            plan.left_rows += space.middles[shard] - space.spans[shard, plan.leaf, 0]
        return 0
    build = step == START
    if step == SUM_COUNT:
        # Sizes were estimated from the hessians. If a child is too small after all, count and search again.
        plan.counting = min(plan.left_rows, leaves[plan.leaf].rows - plan.left_rows) < rules.min_rows
        if plan.counting:
            plan.sibling, plan.slot = -1, leaves.size
            _set_limits(leaves[plan.leaf], rules, plan.counting)
            build = True
        else:
            _commit(space, plan)
            build = plan.leaves < leaves.size and leaves[plan.leaf].least + leaves[plan.sibling].least > 0
    if build:
        plan.step = HISTOGRAM
        plan.parts = max(1, min(space.partial.shape[0], shards, leaves[plan.leaf].rows // _ROWS_PER_PART))
        return int(groups * plan.parts)
    if step == SEARCH:
        for side in range(1 + (plan.sibling >= 0)):
            _keep_best(space, plan.sibling if side else plan.leaf, side)
    plan.leaf = 0
    for index in range(plan.leaves):
        if leaves[index].gain > leaves[plan.leaf].gain:
            plan.leaf = index
    plan.step = PARTITION if leaves[plan.leaf].gain > 0 and plan.leaves < leaves.size else FINISHED
    return int(shards)


@helper
def _perform(space: Workspace, plan: Any, task: int, thread: int) -> None:
    if plan.step == HISTOGRAM:
        _build_histogram(space, plan, task, thread)
    elif plan.step == PARTITION:
        start = task * plan.shard_rows
        begin, end = space.spans[task, plan.leaf, 0], space.spans[task, plan.leaf, 1]
        entries, mask = space.entries[start + begin : start + end], space.leaf_masks[plan.leaf]
        column = space.columns[space.leaves[plan.leaf].feature, start:]
        space.middles[task] = begin + partition(entries, column, mask, space.scratch[thread])
    else:
        width = space.columns.shape[0]
        first, last = width * task // plan.blocks, width * (task + 1) // plan.blocks
        if plan.step == SEARCH:
            for feature in range(first, last):
                _search(space, plan, feature, thread)
        else:
            begin, end = space.offsets[first], space.offsets[last]
            for part in range(1, plan.parts):
                sums, more = space.histograms[plan.slot, begin:end], space.partial[part, begin:end]
                for index in range(sums.size):
                    sums[index] += more[index]


@kernel
def run(space: Workspace, thread: int) -> None:
    """Thread 0 leads until it needs Python. The others serve until they are dismissed."""
    plan, tickets, idle = space.plan[0], space.tickets, 0
    while not atomic_load(tickets, DISMISSED):
        ticket, offered = atomic_load(tickets, CLAIMED), atomic_load(tickets, OFFERED)
        if ticket < offered:
            if atomic_claim(tickets, CLAIMED, ticket):
                _perform(space, plan, ticket - plan.first_ticket, thread)
                atomic_add(tickets, DONE, 1)
            idle = 0
        elif thread == 0 and atomic_load(tickets, DONE) == offered:
            tasks = _advance(space, plan)
            summing = plan.step == SUM_COUNT or plan.step == SUM_HISTOGRAM
            if plan.step == FINISHED or (summing and not plan.solo):
                return
            plan.first_ticket = offered
            atomic_add(tickets, OFFERED, tasks)
        else:
            idle += 1
            if idle > _SPINS:
                yield_processor()
