"""What the leading thread does between steps: it records their results, and plans the next.

A helper is compiled anew for each constant that it is given, so a 0 is passed as `np.int64(0)`.
"""

import numpy as np

from bitwright.boost.arrays import Integer
from bitwright.boost.growing.splitting import value_and_score
from bitwright.boost.growing.tasks import count_excess_tasks, count_lists, unpack_bins
from bitwright.boost.growing.workspace import (
    ALL_ROWS,
    BUILT,
    FINISHED,
    HISTOGRAM,
    LEFT_ROWS,
    LEFT_VOTES,
    MERGE,
    PARTITION,
    RIGHT_VOTES,
    SEARCH,
    SIBLING,
    SUM_COUNT,
    SUM_HISTOGRAM,
    Leaf,
    Plan,
    Rules,
    Workspace,
)
from bitwright.boost.native import helper
from bitwright.tensor.kernels.jit import inline

# The rows that repay building one more part of a histogram, and merging it. Set by hand.
_ROWS_PER_PART = 1024


@helper
def _set_limits(leaf: Leaf, rules: Rules, in_rows: bool) -> None:
    """Say how small a child of the leaf may be, in rows or else in hessian codes."""
    leaf.gain = 0.0
    leaf.min_tally = 0
    leaf.tally = leaf.rows if in_rows else leaf.hess_codes
    if leaf.rows >= 2 * rules.min_rows and leaf.depth < rules.max_depth and leaf.tally > 0:
        tally_of_min_rows = (rules.min_rows - 0.5) * leaf.tally / leaf.rows
        leaf.min_tally = max(1, int(np.ceil(tally_of_min_rows)))


@inline
def _sum_root(space: Workspace, plan: Plan) -> None:
    """Give the root its sums. Every row is in one bin of the first feature."""
    root = space.leaves[0]
    grads, hessians, hess_codes = unpack_bins(space, plan, plan.slot, np.int64(0), np.int64(0))
    for index in range(grads.size):
        root.grad += grads[index]
        root.hess += hessians[index]
        root.hess_codes += int(hess_codes[index])
    _set_limits(root, space.rules[0], plan.counting)


@helper
def _keep_best_split(space: Workspace, index: int, side: Integer) -> None:
    """Give leaf `index` the best of its features' splits. Of equal gains, the first wins."""
    leaf = space.leaves[index]
    for feature in range(space.splits.shape[1]):
        if space.splits[side, feature].gain > leaf.gain:
            leaf.gain = space.splits[side, feature].gain
            leaf.feature = feature
    if leaf.gain <= 0:
        return
    split = space.splits[side, leaf.feature]
    leaf.cut = split.cut
    leaf.missing_left = split.missing_left
    first_bin = space.binned.offsets[leaf.feature]
    bins = space.binned.offsets[leaf.feature + 1] - first_bin
    goes_left = space.leaf_masks[index]
    if space.categorical[leaf.feature]:
        for place in range(bins):
            goes_left[place] = space.split_masks[side, first_bin + place]
    else:
        for place in range(bins):
            goes_left[place] = place <= split.cut
        goes_left[bins - 1] = split.missing_left


@inline
def _add_node(space: Workspace, index: int, new_index: int) -> None:
    """Record the split of leaf `index` as a node, and hang that from the leaf's parent."""
    leaf = space.leaves[index]
    node_index = new_index - 1
    node = space.nodes[node_index]
    node.leaf = index
    node.feature = leaf.feature
    node.cut = leaf.cut
    node.gain = leaf.gain
    node.missing_left = leaf.missing_left
    node.left = ~index
    node.right = ~new_index
    for place in range(space.node_masks.shape[1]):
        space.node_masks[node_index, place] = space.leaf_masks[index, place]
    if leaf.parent >= 0:
        parent = space.nodes[leaf.parent]
        if parent.left == ~index:
            parent.left = node_index
        else:
            parent.right = node_index


@inline
def _divide_spans(space: Workspace, plan: Plan, index: int, new_index: int) -> None:
    for kind in range(count_lists(plan)):
        for shard in range(space.spans.shape[1]):
            spans = space.spans[kind, shard]
            middle = space.middles[kind, shard]
            spans[new_index, 0] = middle
            spans[new_index, 1] = spans[index, 1]
            spans[index, 1] = middle


@inline
def _narrow_groups(space: Workspace, index: int, new_index: int) -> None:
    """Leave both children of leaf `index` only those of its groups that hold the feature of its split."""
    feature = space.leaves[index].feature
    for group in range(len(space.groups)):
        is_open = space.leaf_groups[index, group] and space.groups[group, feature]
        space.leaf_groups[index, group] = is_open
        space.leaf_groups[new_index, group] = is_open


@helper
def _divide_sums(space: Workspace, plan: Plan, left: Leaf, right: Leaf) -> None:
    """Give two children their sums and bounds. On entry, `left` still holds their parent."""
    grads, hessians, hess_codes = unpack_bins(space, plan, left.slot, left.feature, np.int64(0))
    goes_left = space.leaf_masks[plan.leaf]
    left.grad = left.hess = right.grad = right.hess = 0.0
    left.hess_codes = right.hess_codes = 0
    for place in range(grads.size):
        child = left if goes_left[place] else right
        child.grad += grads[place]
        child.hess += hessians[place]
        child.hess_codes += int(hess_codes[place])

    right.low = left.low
    right.high = left.high
    direction = space.directions[left.feature]
    if direction == 0:
        return
    # LightGBM's basic method: all values below the children stay on their own sides of the midpoint.
    rules = space.rules[0]
    left_value, _ = value_and_score(left.grad, left.hess, left, rules.l1, rules.l2)
    right_value, _ = value_and_score(right.grad, right.hess, right, rules.l1, rules.l2)
    middle = left_value / 2 + right_value / 2
    if direction > 0:
        left.high = right.low = middle
    else:
        left.low = right.high = middle


@helper
def _commit_split(space: Workspace, plan: Plan) -> None:
    """Make the partitioned leaf a node. Its left child keeps its number, and the right one gets the next."""
    index = plan.leaf
    new_index = plan.leaves
    left = space.leaves[index]
    right = space.leaves[new_index]
    _add_node(space, index, new_index)
    _divide_spans(space, plan, index, new_index)
    _narrow_groups(space, index, new_index)
    _divide_sums(space, plan, left, right)
    right.rows = left.rows - space.counts[LEFT_ROWS]
    left.rows = space.counts[LEFT_ROWS]
    left.depth += 1
    right.depth = left.depth
    left.parent = right.parent = new_index - 1
    _set_limits(left, space.rules[0], plan.counting)
    _set_limits(right, space.rules[0], plan.counting)
    plan.leaves += 1

    # The smaller child's histogram is built in a new slot. The larger child gets its parent's, less that one.
    if left.rows <= right.rows:
        plan.sibling = new_index
    else:
        plan.leaf = new_index
        plan.sibling = index
    space.leaves[plan.sibling].slot = left.slot
    space.leaves[plan.leaf].slot = new_index
    plan.slot = new_index


@helper
def _plan_histogram(space: Workspace, plan: Plan) -> int:
    plan.step = HISTOGRAM
    plan.source = plan.leaves if plan.guessing else plan.leaf
    threads = space.partial.shape[0]
    shards = space.spans.shape[1]
    plan.parts = max(1, min(threads, shards, space.leaves[plan.leaf].rows // _ROWS_PER_PART))
    groups = len(space.table)
    if len(space.binned.columns) < space.sampled.size:  # the listed features make one more group
        groups += 1
    for group in range(groups):
        space.claimed_shards[group, 0] = 0
    return groups * plan.parts + count_excess_tasks(plan)


@helper
def _plan_partition(space: Workspace, plan: Plan) -> int:
    """Choose the leaf with the largest gain, or finish the tree if it is full or nothing gains."""
    leaves = space.leaves
    plan.leaf = 0
    for index in range(plan.leaves):
        if leaves[index].gain > leaves[plan.leaf].gain:
            plan.leaf = index
    can_split = leaves[plan.leaf].gain > 0 and plan.leaves < leaves.size
    plan.step = PARTITION if can_split else FINISHED
    return int(space.spans.shape[1])


@inline
def _after_partition(space: Workspace, plan: Plan) -> int:
    """Count this rank's part of the children. With several ranks, go on to its smaller child's histogram.

    That is nearly always the smaller on every rank. One sum then carries both the counts and the histogram.
    """
    left_rows = right_rows = 0
    for shard in range(space.spans.shape[1]):
        middle = space.middles[ALL_ROWS, shard]
        left_rows += middle - space.spans[ALL_ROWS, shard, plan.leaf, 0]
        right_rows += space.spans[ALL_ROWS, shard, plan.leaf, 1] - middle
    is_left = left_rows <= right_rows
    space.counts[LEFT_ROWS] = left_rows
    space.counts[LEFT_VOTES] = is_left and right_rows > 0  # a rank with no rows here agrees with either
    space.counts[RIGHT_VOTES] = not is_left

    leaf = space.leaves[plan.leaf]
    rules = space.rules[0]
    has_room = plan.leaves + 1 < space.leaves.size and leaf.depth + 1 < rules.max_depth
    if plan.solo or not has_room or leaf.rows < 3 * rules.min_rows:  # or no child can need a histogram
        plan.step = SUM_COUNT
        return 0
    # The number of the right child is still free, and so are the spans and the slot that go with it.
    for kind in range(count_lists(plan)):
        for shard in range(space.spans.shape[1]):
            spans = space.spans[kind, shard]
            middle = space.middles[kind, shard]
            spans[plan.leaves, 0] = spans[plan.leaf, 0] if is_left else middle
            spans[plan.leaves, 1] = middle if is_left else spans[plan.leaf, 1]
    plan.guessing = True
    plan.counting = False
    plan.slot = plan.leaves
    return _plan_histogram(space, plan)


@helper
def _after_count(space: Workspace, plan: Plan) -> int:
    """Go on from a partition, now that the children's sizes on all ranks are known."""
    leaves = space.leaves
    rules = space.rules[0]
    counts = space.counts
    has_histogram = plan.guessing and min(counts[LEFT_VOTES], counts[RIGHT_VOTES]) == 0
    plan.guessing = False
    smaller_child = min(counts[LEFT_ROWS], leaves[plan.leaf].rows - counts[LEFT_ROWS])
    # Sizes were estimated from the hessians. If a child is too small after all, count and search again.
    plan.counting = smaller_child < rules.min_rows
    if plan.counting:
        plan.sibling = -1
        plan.slot = leaves.size
        _set_limits(leaves[plan.leaf], rules, plan.counting)
        return _plan_histogram(space, plan)
    _commit_split(space, plan)
    a_child_can_split = leaves[plan.leaf].min_tally > 0 or leaves[plan.sibling].min_tally > 0
    if plan.leaves == leaves.size or not a_child_can_split:
        return _plan_partition(space, plan)
    if not has_histogram:
        return _plan_histogram(space, plan)
    plan.step = SEARCH
    return plan.feature_blocks


@helper
def advance(space: Workspace, plan: Plan) -> int:
    """Take in the step that has ended, and move to the next. Returns that step's number of tasks."""
    ended = plan.step
    if ended == HISTOGRAM:
        plan.step = MERGE
        return plan.feature_blocks if plan.parts > 1 else 0
    if ended == MERGE:
        plan.step = SUM_HISTOGRAM
        return 0
    if ended == SUM_COUNT or (ended == SUM_HISTOGRAM and plan.guessing):
        return _after_count(space, plan)
    if ended == SUM_HISTOGRAM:
        if plan.leaves == 1 and not plan.counting:
            _sum_root(space, plan)
        plan.step = SEARCH
        return plan.feature_blocks
    if ended == SEARCH:
        _keep_best_split(space, plan.leaf, np.int64(BUILT))
        if plan.sibling >= 0:
            _keep_best_split(space, plan.sibling, np.int64(SIBLING))
        return _plan_partition(space, plan)
    if ended == PARTITION:
        return _after_partition(space, plan)
    return _plan_histogram(space, plan)  # the root's, at the start
