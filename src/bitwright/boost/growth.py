"""Grows one tree, best leaf first, without leaving compiled code.

A tree is hundreds of short jobs, too short to hand to threads from Python. So every thread enters `run`. The
leader plans the next job and offers its tasks as numbered tickets, and all threads claim tickets until none
is left. With several ranks the leader returns whenever something must be summed over them, and is resumed.
"""

from typing import Any, NamedTuple

import numpy as np

from bitwright.boost.binned import Binned
from bitwright.boost.histograms import LOW, accumulate, accumulate_excess, accumulate_lists, fill_zeros, flush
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
from bitwright.boost.rows import divide
from bitwright.boost.splitting import output, split_categories, split_numbers

# The steps, in their usual order. The leader returns at the two that sum over ranks, and at the end.
START, HISTOGRAM, MERGE, SUM_HISTOGRAM, SEARCH, PARTITION, SUM_COUNT, FINISHED = range(8)
# Places in `tickets`, each on a cache line of its own.
CLAIMED, OFFERED, DONE, DISMISSED = range(0, 64, 16)
# Chosen by hand: the rows that repay merging one more histogram, and the idle turns before a thread yields.
_ROWS_PER_PART, _SPINS = 1024, 2000

LEAF = record("rows codes tally least depth slot parent feature cut missing_left", "grad hess low high gain")
"""`codes` is the sum of the hessian codes. `tally` and `least` are the leaf's size and a child's minimum.
`low` and `high` bound its value."""
NODE = record("leaf feature cut missing_left left right", "gain")
"""A child is a node's index, or the complement of a leaf's."""
PLAN = record(
    "step first_ticket leaves leaf sibling counting slot parts blocks left_rows shard_rows capacity solo "
    "planes"
)
"""`leaf` gets a histogram, in `slot`, and `sibling` (or -1) gets one by subtraction.
A histogram has one plane, of codes, or with outliers two more, of their excess."""


class Workspace(NamedTuple):
    table: Array  # (group, row, feature in the group)
    binned: Binned
    categorical: Array  # (feature)
    directions: Array  # (feature): its monotone constraint
    sampled: Array  # (feature): whether this tree may use it
    entries: Array  # (all rows or outliers, row)
    spans: Array  # (all rows or outliers, shard, leaf, begin and end)
    middles: Array  # (all rows or outliers, shard): where the last partition divided the span
    excess: Array  # (shard, gradient or hessian, place)
    histograms: Array  # (plane, slot, bin); the last slot is for exact counts
    partial: Array  # (part, bin)
    narrow: Array  # (thread, bin)
    scratch: Array  # (thread, entry)
    sums: Array  # (thread, 4, bin of a feature): what `splitting` reads, and its scratch
    found: Array  # (leaf or sibling, feature)
    found_masks: Array  # (leaf or sibling, bin)
    leaves: Array
    leaf_masks: Array
    nodes: Array
    node_masks: Array
    rules: Array
    plan: Array
    tickets: Array


@helper
def _clear(words: Array) -> None:
    for index in range(words.size):
        words[index] = 0


@helper
def _build_group(space: Workspace, plan: Any, group: int, part: int, wide: Array, narrow: Array) -> None:
    """One group of narrow features, over every `parts`-th shard."""
    width, room = space.table.shape[2], plan.capacity
    offsets = space.binned.offsets[group * width : min((group + 1) * width, len(space.binned.columns)) + 1]
    _clear(wide[offsets[0] : offsets[-1]])
    for shard in range(part, space.spans.shape[1], plan.parts):
        start = shard * plan.shard_rows
        begin, end = space.spans[0, shard, plan.leaf, 0], space.spans[0, shard, plan.leaf, 1]
        entries = space.entries[0, start : start + end]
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
def _build_histogram(space: Workspace, plan: Any, task: int, thread: int) -> None:
    """The tasks are each plane of excess, then each part of each group, and of the listed features."""
    binned, total, planes = space.binned, 0, 1 if plan.counting else plan.planes
    plane = task + 1 if task + 1 < planes else 0
    group, part = (-1, 0) if plane else divmod(task + 1 - planes, plan.parts)
    wide = space.partial[part] if part else space.histograms[plane, plan.slot]
    if 0 <= group < len(space.table):
        _build_group(space, plan, group, part, wide, space.narrow[thread])
        return
    _clear(wide[0 if plane else binned.offsets[len(binned.columns)] :])
    for shard in range(part, space.spans.shape[1], 1 if plane else plan.parts):
        start, span = shard * plan.shard_rows, space.spans[min(plane, 1), shard, plan.leaf]
        entries = space.entries[min(plane, 1), start + span[0] : start + span[1]]
        if plane:
            total += accumulate_excess(
                entries, space.excess[shard, plane - 1], space.table, binned, start, wide
            )
        else:
            total += accumulate_lists(entries, binned, start, plan.counting != 0, wide)
    fill_zeros(binned, total, wide)


@helper
def _unpack(space: Workspace, plan: Any, slot: int, feature: Any, thread: Any) -> Any:
    """One feature's bins, as `splitting` reads them."""
    begin, end = space.binned.offsets[feature], space.binned.offsets[feature + 1]
    words, sums = space.histograms[0, slot, begin:end], space.sums[thread]
    grads, hessians, tallies = sums[0, : words.size], sums[1, : words.size], sums[2, : words.size]
    for index in range(words.size):
        grads[index] = np.int32(words[index] >> 32)
        hessians[index] = tallies[index] = np.int32(words[index] & LOW)
    for plane in range(1, plan.planes):
        excess, own = space.histograms[plane, slot, begin:end], sums[plane - 1]
        for index in range(words.size):
            own[index] += excess[index]
    return grads, hessians, tallies


@helper
def _search(space: Workspace, plan: Any, feature: int, thread: int) -> None:
    begin, end, rules = space.binned.offsets[feature], space.binned.offsets[feature + 1], space.rules[0]
    for side in range(1 + (plan.sibling >= 0)):
        leaf, split = space.leaves[plan.sibling if side else plan.leaf], space.found[side, feature]
        split.gain = 0.0
        if leaf.least == 0 or not space.sampled[feature]:
            continue
        for plane in range(plan.planes if side else 0):
            words, built = (
                space.histograms[plane, leaf.slot, begin:end],
                space.histograms[plane, plan.slot, begin:end],
            )
            for index in range(words.size):
                words[index] -= built[index]
        sums = _unpack(space, plan, leaf.slot, feature, thread)
        for index in range(end - begin if plan.counting else 0):
            sums[2][index] = space.histograms[0, plan.slot, begin + index]
        if space.categorical[feature]:
            mask, keys = space.found_masks[side, begin:end], space.sums[thread, 3]
            split_categories(sums, leaf, rules, split, mask, space.scratch[thread], keys)
        else:
            split_numbers(sums, leaf, rules, space.directions[feature], split, space.sums[thread, 3])


@helper
def _set_limits(leaf: Any, rules: Any, exact: int) -> None:
    """Say how small a child may be, in hessian codes or in rows. `least` is 0 if the leaf cannot split."""
    leaf.gain, leaf.least = 0.0, 0
    leaf.tally = leaf.rows if exact else leaf.codes
    if leaf.rows >= 2 * rules.min_rows and leaf.depth < rules.max_depth and leaf.tally > 0:
        leaf.least = max(1, np.int64(np.ceil((rules.min_rows - 0.5) * leaf.tally / leaf.rows)))


@helper
def _keep_best(space: Workspace, index: int, side: int) -> None:
    leaf, mask = space.leaves[index], space.leaf_masks[index]
    for feature in range(space.found.shape[1]):
        if space.found[side, feature].gain > leaf.gain:
            leaf.gain, leaf.feature = space.found[side, feature].gain, feature
    if leaf.gain > 0:
        split, offsets = space.found[side, leaf.feature], space.binned.offsets
        found = space.found_masks[side, offsets[leaf.feature] : offsets[leaf.feature + 1]]
        leaf.cut, leaf.missing_left = split.cut, split.missing_left
        if space.categorical[leaf.feature]:
            for slot in range(found.size):
                mask[slot] = found[slot]
        else:
            for slot in range(found.size):
                mask[slot] = slot <= split.cut
            mask[found.size - 1] = split.missing_left


@helper
def _share_sums(space: Workspace, plan: Any, left: Any, right: Any) -> None:
    """Give the children of the leaf `left` their sums, and their bounds: LightGBM's basic method."""
    grads, hessians, codes = _unpack(space, plan, left.slot, left.feature, np.int64(0))
    mask, rules = space.leaf_masks[plan.leaf], space.rules[0]
    left.grad = left.hess = right.grad = right.hess = 0.0
    left.codes = right.codes = 0
    for slot in range(grads.size):
        child = left if mask[slot] else right
        child.grad += grads[slot]
        child.hess += hessians[slot]
        child.codes += np.int64(codes[slot])
    right.low, right.high, direction = left.low, left.high, space.directions[left.feature]
    if direction:
        middle = output(left.grad, left.hess, left, rules.l1, rules.l2)[0] / 2
        middle += output(right.grad, right.hess, right, rules.l1, rules.l2)[0] / 2
        lower, upper = (left, right) if direction > 0 else (right, left)
        lower.high = upper.low = middle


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
    for kind in range(min(plan.planes, 2)):
        for shard in range(space.spans.shape[1]):
            spans = space.spans[kind, shard]
            spans[new, 1] = spans[index, 1]
            spans[new, 0] = spans[index, 1] = space.middles[kind, shard]
    _share_sums(space, plan, left, right)
    right.rows, left.rows = left.rows - plan.left_rows, plan.left_rows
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
    shards, groups = space.spans.shape[1], len(space.table) + (len(space.binned.columns) < space.sampled.size)
    if step == HISTOGRAM:
        plan.step = MERGE
        return int(plan.blocks if plan.parts > 1 else 0)
    if step == MERGE:
        plan.step = SUM_HISTOGRAM
        return 0
    if step == SUM_HISTOGRAM:
        if plan.leaves == 1 and not plan.counting:
            grads, hessians, codes = _unpack(space, plan, plan.slot, np.int64(0), np.int64(0))
            for index in range(grads.size):
                leaves[0].grad += grads[index]
                leaves[0].hess += hessians[index]
                leaves[0].codes += np.int64(codes[index])
            _set_limits(leaves[0], rules, plan.counting)
        plan.step = SEARCH
        return int(plan.blocks)
    if step == PARTITION:
        plan.step, plan.left_rows = SUM_COUNT, 0
        for shard in range(shards):
            plan.left_rows += space.middles[0, shard] - space.spans[0, shard, plan.leaf, 0]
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
        return int(groups * plan.parts + (0 if plan.counting else plan.planes - 1))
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
        start, feature, mask = (
            task * plan.shard_rows,
            space.leaves[plan.leaf].feature,
            space.leaf_masks[plan.leaf],
        )
        for kind in range(min(plan.planes, 2)):
            begin, end = space.spans[kind, task, plan.leaf, 0], space.spans[kind, task, plan.leaf, 1]
            entries = space.entries[kind, start + begin : start + end]
            space.middles[kind, task] = begin + divide(
                entries, space.binned, start, feature, mask, space.scratch[thread]
            )
    else:
        width = space.sampled.size
        first, last = width * task // plan.blocks, width * (task + 1) // plan.blocks
        if plan.step == SEARCH:
            for feature in range(first, last):
                _search(space, plan, feature, thread)
        else:
            begin, end = space.binned.offsets[first], space.binned.offsets[last]
            for part in range(1, plan.parts):
                sums, more = space.histograms[0, plan.slot, begin:end], space.partial[part, begin:end]
                for index in range(sums.size):
                    sums[index] += more[index]


@kernel
def run(space: Workspace, thread: int) -> int:
    """Thread 0 leads until it needs Python, and returns the step. The others serve until dismissed."""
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
                break
            plan.first_ticket = offered
            atomic_add(tickets, OFFERED, tasks)
        else:
            idle += 1
            if idle > _SPINS:
                yield_processor()
    return int(plan.step)
