"""The tasks that threads perform side by side while a tree grows. `leader` decides which come next."""

import numpy as np

from bitwright.boost.arrays import Array, Integer
from bitwright.boost.growing.histograms import (
    HESSIAN_BITS,
    accumulate_excess,
    accumulate_group,
    accumulate_lists,
    fill_zero_bins,
    flush,
)
from bitwright.boost.growing.rows import partition
from bitwright.boost.growing.splitting import BinSums, split_categories, split_numbers
from bitwright.boost.growing.workspace import (
    ALL_ROWS,
    CODES,
    HISTOGRAM,
    OUTLIERS,
    PARTITION,
    SEARCH,
    SIBLING,
    Plan,
    Workspace,
)
from bitwright.boost.native import atomic_add, helper
from bitwright.tensor.kernels.jit import inline


@inline
def count_lists(plan: Plan) -> int:
    """Return how many lists of entries each shard has: that of all rows, and perhaps that of the outliers."""
    return min(plan.planes, 2)


@inline
def count_excess_tasks(plan: Plan) -> int:
    """Return how many planes of excess the planned histogram has. Each is one task."""
    return 0 if plan.counting else plan.planes - 1


@helper
def _clear(words: Array) -> None:
    for index in range(words.size):
        words[index] = 0


@inline
def _claim_shard(space: Workspace, group: int) -> int:
    """Take a group's next shard. So a thread that runs faster takes more, and none waits long for another."""
    shard: int = atomic_add(space.claimed_shards[group], 0, 1)
    return shard


@helper
def _build_group(space: Workspace, plan: Plan, group: int, wide: Array, narrow: Array) -> None:
    """Build one part of the histogram, for one group of narrow features."""
    group_width = space.table.shape[2]
    end_feature = min((group + 1) * group_width, len(space.binned.columns))
    offsets = space.binned.offsets[group * group_width : end_feature + 1]
    width = offsets.size - 1
    _clear(wide[offsets[0] : offsets[-1]])
    room = plan.narrow_capacity
    shard = _claim_shard(space, group)
    while shard < space.spans.shape[1]:
        start = shard * plan.shard_rows
        begin = space.spans[ALL_ROWS, shard, plan.source, 0]
        end = space.spans[ALL_ROWS, shard, plan.source, 1]
        entries = space.entries[ALL_ROWS, start : start + end]
        while begin < end:
            if room == 0:
                flush(narrow, offsets, wide)
                room = plan.narrow_capacity
            stop = min(end, begin + room)
            accumulate_group(entries, begin, stop, space.table[group], start, width, plan.counting, narrow)
            room -= stop - begin
            begin = stop
        shard = _claim_shard(space, group)
    flush(narrow, offsets, wide)


@inline
def _build_listed(space: Workspace, plan: Plan, group: int, wide: Array) -> None:
    """Build one part of the histogram, for the listed features, which are the last group."""
    binned = space.binned
    first_listed_bin = binned.offsets[len(binned.columns)]
    _clear(wide[first_listed_bin:])
    total = 0
    shard = _claim_shard(space, group)
    while shard < space.spans.shape[1]:
        start = shard * plan.shard_rows
        span = space.spans[ALL_ROWS, shard, plan.source]
        entries = space.entries[ALL_ROWS, start + span[0] : start + span[1]]
        total += accumulate_lists(entries, binned, start, plan.counting, wide)
        shard = _claim_shard(space, group)
    fill_zero_bins(binned, total, wide)


@inline
def _build_excess(space: Workspace, plan: Plan, which: int) -> None:
    """Build the plane of the outliers' excess gradients (`which` is 0), or of their hessians (1)."""
    wide = space.histograms[1 + which, plan.slot]
    _clear(wide)
    total = 0
    for shard in range(space.spans.shape[1]):
        start = shard * plan.shard_rows
        span = space.spans[OUTLIERS, shard, plan.source]
        outliers = space.entries[OUTLIERS, start + span[0] : start + span[1]]
        excess = space.excess[shard, which]
        total += accumulate_excess(outliers, excess, space.table, space.binned, start, wide)
    fill_zero_bins(space.binned, total, wide)


@helper
def _build_histogram(space: Workspace, plan: Plan, task: int, thread: int) -> None:
    """The tasks are each plane of excess, then each part of each group, then each of the listed features."""
    excess_tasks = count_excess_tasks(plan)
    if task < excess_tasks:
        _build_excess(space, plan, task)
        return
    group, part = divmod(task - excess_tasks, plan.parts)
    wide = space.histograms[CODES, plan.slot] if part == 0 else space.partial[part]
    if group < len(space.table):
        _build_group(space, plan, group, wide, space.narrow[thread])
    else:
        _build_listed(space, plan, group, wide)


@inline
def _merge_parts(space: Workspace, plan: Plan, first_feature: int, end_feature: int) -> None:
    begin = space.binned.offsets[first_feature]
    end = space.binned.offsets[end_feature]
    sums = space.histograms[CODES, plan.slot, begin:end]
    for part in range(1, plan.parts):
        words = space.partial[part, begin:end]
        for index in range(sums.size):
            sums[index] += words[index]


@helper
def unpack_bins(space: Workspace, plan: Plan, slot: int, feature: Integer, thread: Integer) -> BinSums:
    """Unpack one feature's bins of the histogram in `slot`, into the thread's `sums`."""
    begin = space.binned.offsets[feature]
    end = space.binned.offsets[feature + 1]
    words = space.histograms[CODES, slot, begin:end]
    sums = space.sums[thread]
    grads = sums[0, : words.size]
    hessians = sums[1, : words.size]
    tallies = sums[2, : words.size]
    for index in range(words.size):
        hess_codes = np.int32(words[index] & HESSIAN_BITS)
        grads[index] = np.int32(words[index] >> 32)
        hessians[index] = hess_codes
        tallies[index] = hess_codes
    for plane in range(1, plan.planes):
        excess = space.histograms[plane, slot, begin:end]
        target = sums[plane - 1]
        for index in range(words.size):
            target[index] += excess[index]
    return grads, hessians, tallies


@inline
def _subtract_built(histograms: Array, plan: Plan, slot: int, begin: int, end: int) -> None:
    """Turn some bins of the parent's histogram, in `slot`, into those of the sibling."""
    for plane in range(plan.planes):
        words = histograms[plane, slot, begin:end]
        built = histograms[plane, plan.slot, begin:end]
        for index in range(words.size):
            words[index] -= built[index]


@inline
def _may_split(space: Workspace, leaf_index: int, feature: int) -> bool:
    """Return whether a leaf may test the feature. If not, nor may any below it, so none needs its bins."""
    shares_a_group = False
    for group in range(len(space.groups)):
        shares_a_group |= space.leaf_groups[leaf_index, group] & space.groups[group, feature]
    return bool(shares_a_group and space.sampled[feature])


@helper
def _search(space: Workspace, plan: Plan, feature: int, thread: int) -> None:
    """Find one feature's best split of the leaf whose histogram was built, and of its sibling."""
    begin = space.binned.offsets[feature]
    end = space.binned.offsets[feature + 1]
    rules = space.rules[0]
    sides = 2 if plan.sibling >= 0 else 1
    for side in range(sides):
        leaf_index = plan.sibling if side == SIBLING else plan.leaf
        leaf = space.leaves[leaf_index]
        split = space.splits[side, feature]
        split.gain = 0.0
        if leaf.min_tally == 0 or not _may_split(space, leaf_index, feature):
            continue
        if side == SIBLING:
            _subtract_built(space.histograms, plan, leaf.slot, begin, end)
        sums = unpack_bins(space, plan, leaf.slot, feature, thread)
        if plan.counting:
            tallies = sums[2]
            for index in range(end - begin):
                tallies[index] = space.histograms[CODES, plan.slot, begin + index]
        floats = space.sums[thread, 3]
        if space.categorical[feature]:
            mask = space.split_masks[side, begin:end]
            split_categories(sums, leaf, rules, split, mask, space.scratch[thread], floats)
        else:
            split_numbers(sums, leaf, rules, space.directions[feature], split, floats)


@inline
def _partition_shard(space: Workspace, plan: Plan, shard: int, thread: int) -> None:
    start = shard * plan.shard_rows
    feature = space.leaves[plan.leaf].feature
    goes_left = space.leaf_masks[plan.leaf]
    for kind in range(count_lists(plan)):
        begin = space.spans[kind, shard, plan.leaf, 0]
        end = space.spans[kind, shard, plan.leaf, 1]
        entries = space.entries[kind, start + begin : start + end]
        left = partition(entries, space.binned, start, feature, goes_left, space.scratch[thread])
        space.middles[kind, shard] = begin + left


@helper
def perform(space: Workspace, plan: Plan, task: int, thread: int) -> None:
    """Perform one task of the planned step. A partition has a task for each shard."""
    if plan.step == HISTOGRAM:
        _build_histogram(space, plan, task, thread)
        return
    if plan.step == PARTITION:
        _partition_shard(space, plan, task, thread)
        return
    features = space.sampled.size
    first_feature = features * task // plan.feature_blocks
    end_feature = features * (task + 1) // plan.feature_blocks
    if plan.step == SEARCH:
        for feature in range(first_feature, end_feature):
            _search(space, plan, feature, thread)
    else:
        _merge_parts(space, plan, first_feature, end_feature)
