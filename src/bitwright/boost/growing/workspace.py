"""The memory in which trees grow. Every tree reuses it, and all of a rank's threads share it.

The protocols below are layouts for `native.records`. Their sums and gains are in units of the integer codes.
"""

from typing import NamedTuple, Protocol

import numpy as np

from bitwright.boost.arrays import Array, ceil_divide
from bitwright.boost.binning.binned import Binned, group_rows
from bitwright.boost.binning.bins import Bins
from bitwright.boost.growing.rows import SCRATCH_SIZE
from bitwright.boost.native import GROUP_WIDTH, SLOTS, records
from bitwright.boost.settings import Constraints
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool

# The most that the leaves' histograms may take. Set by hand, to refuse a run before it exhausts memory.
MAX_HISTOGRAM_BYTES = 1 << 34
# The blocks into which the features are divided, for each of several threads. Set by hand.
_FEATURE_BLOCKS_PER_THREAD = 2

# The steps of growing a tree, in their usual order.
START = 0
HISTOGRAM = 1  # build a leaf's histogram, in parts
MERGE = 2  # add the parts together
SUM_HISTOGRAM = 3  # sum it over the ranks
SEARCH = 4  # find each feature's best split, for the leaf and its sibling
PARTITION = 5  # divide the rows of the best leaf
SUM_COUNT = 6  # sum the size of its left child over the ranks
FINISHED = 7

# Places in `counts`, which the ranks add up after a partition. Each rank votes for its smaller child.
LEFT_ROWS = 0
LEFT_VOTES = 1
RIGHT_VOTES = 2
COUNTS = 3

# The two lists of entries that each shard has.
ALL_ROWS = 0
OUTLIERS = 1

# A histogram's first plane holds packed codes. With outliers, two more hold their gradients' and hessians'
# excess.
CODES = 0
PLANES_WITH_OUTLIERS = 3

# The two leaves that are searched together.
BUILT = 0
SIBLING = 1

# Places in `tickets`, each on a cache line of its own.
CLAIMED = 0
OFFERED = 16
DONE = 32
DISMISSED = 48
_TICKET_PLACES = 64
_WORDS_IN_A_LINE = 8


class Rules(Protocol):
    """The settings that the search for splits reads."""

    min_rows: int  # in a child
    min_group: int  # the rows that a set of categories must gain between two tries
    max_categories: int  # on the left of a split
    max_onehot: int  # with no more categories, each is tried alone
    max_depth: int
    l1: float
    l2: float
    cat_l2: float  # is added to `l2` for sets of categories
    cat_smooth: float  # is added to a category's hessian when they are sorted
    min_category_rows: float  # a rarer category goes right
    min_hess: float  # in a child
    min_gain: float


class Split(Protocol):
    """The best split of one leaf by one feature."""

    cut: int  # the last bin that goes left, for a feature of numbers
    missing_left: bool
    gain: float  # 0 if there is no split


class Leaf(Protocol):
    """A leaf of the growing tree, with its sums over all ranks and its best split."""

    rows: int
    hess_codes: int  # the sum of its hessian codes
    tally: int  # its size: `rows` after an exact count, or else `hess_codes` as an estimate
    min_tally: int  # the least size of a child, in the same unit; 0 if the leaf cannot split
    depth: int
    slot: int  # where its histogram is
    parent: int  # -1 for the root
    grad: float
    hess: float
    low: float  # the bounds that monotone constraints put on its value
    high: float
    feature: int
    cut: int
    missing_left: bool
    gain: float


class Node(Protocol):
    """A split that has been made. A child is a node's index, or the complement of a leaf's."""

    leaf: int  # the leaf that it divided
    feature: int
    cut: int
    missing_left: bool
    left: int
    right: int
    gain: float


class Plan(Protocol):
    """The step that the threads are working on."""

    step: int
    first_ticket: int  # the ticket of the step's first task
    leaves: int  # how many the tree has so far
    leaf: int  # the leaf that gets a histogram, or is partitioned
    sibling: int  # the leaf that gets a histogram by subtraction, or -1
    slot: int  # where the histogram is built
    source: int  # the leaf whose spans it is built from
    guessing: bool  # whether it is that of a child which is only known to be the smaller on this rank
    counting: bool  # whether the histogram counts rows, instead of summing their codes
    parts: int  # the histogram is built in this many parts, each from the shards that it claims
    planes: int  # how many are in use in each histogram
    narrow_capacity: int  # the rows that narrow words can sum
    feature_blocks: int  # the tasks of a merge or a search
    shard_rows: int
    solo: bool  # whether there is one rank, so that nothing is summed over ranks


class Workspace(NamedTuple):
    """All arrays that growing a tree reads and writes."""

    table: Array  # (group, row, feature in the group): the narrow features' bins
    binned: Binned
    categorical: Array  # (feature)
    directions: Array  # (feature): its monotone constraint
    groups: Array  # (group, feature): the interaction constraints
    sampled: Array  # (feature): whether this tree may use it
    entries: Array  # (all rows or outliers, row)
    spans: Array  # (all rows or outliers, shard, leaf, begin and end)
    middles: Array  # (all rows or outliers, shard): where the last partition divided the span
    counts: Array  # (`COUNTS`), of the last partition
    excess: Array  # (shard, gradient or hessian, place)
    histograms: Array  # (plane, slot, bin); the last slot is for exact counts
    partial: Array  # (part, bin): the parts of a histogram, after the first
    claimed_shards: Array  # (group, cache line): in the first word, how many the parts have claimed
    narrow: Array  # (thread, feature in the group * SLOTS)
    scratch: Array  # (thread, entry)
    sums: Array  # (thread, 4, bin of a feature): the three arrays that `splitting` reads, and its scratch
    splits: Array  # (built leaf or sibling, feature) of `Split`
    split_masks: Array  # (built leaf or sibling, bin): whether it goes left, for categorical features
    leaves: Array  # (leaf) of `Leaf`
    leaf_groups: Array  # (leaf, group): whether the group holds every feature on the path to the leaf
    leaf_masks: Array  # (leaf, bin of a feature): whether it goes left in the leaf's best split
    nodes: Array  # (node) of `Node`
    node_masks: Array  # (node, bin of a feature): whether it goes left
    rules: Array  # (1) of `Rules`
    plan: Array  # (1) of `Plan`
    tickets: Array  # the counters through which threads share tasks


def allocate(
    binned: Binned, bins: Bins, constraints: Constraints, leaves: int, shard_rows: int, pool: Pool
) -> Workspace:
    """Set aside the memory for growing trees on one rank's rows.

    Args:
        binned: The rows.
        bins: The bins that they are in.
        constraints: For the columns of the input.
        leaves: The most leaves in a tree.
        shard_rows: The rows in a shard.
        pool: The threads that will share the memory.

    Raises:
        InputError: If the histograms would be too large.
    """
    threads = pool.size
    rows = binned.columns.shape[1]
    shards = ceil_divide(rows, shard_rows)
    features = len(bins.columns)
    all_bins = int(binned.offsets[-1])
    most_bins = int(np.diff(binned.offsets).max())
    _check_histogram_size(leaves, all_bins)

    plan = records(Plan, 1)
    plan["shard_rows"] = shard_rows
    plan["feature_blocks"] = 1 if threads == 1 else min(features, _FEATURE_BLOCKS_PER_THREAD * threads)
    table = group_rows(binned.columns, pool)
    return Workspace(
        table=table,
        binned=binned,
        categorical=bins.categorical,
        directions=constraints.directions[bins.columns],
        groups=np.ascontiguousarray(constraints.groups[:, bins.columns]),
        sampled=np.ones(features, np.bool_),
        entries=np.empty((2, rows), np.uint32),
        spans=np.zeros((2, shards, leaves, 2), np.int64),
        middles=np.zeros((2, shards), np.int64),
        counts=np.zeros(COUNTS, np.int64),
        excess=np.empty((shards, 2, shard_rows), np.float32),
        histograms=np.empty((1, leaves + 1, all_bins), np.int64),
        partial=np.empty((threads, all_bins), np.int64),
        claimed_shards=np.zeros((len(table) + 1, _WORDS_IN_A_LINE), np.int64),  # the listed are a group too
        narrow=np.zeros((threads, GROUP_WIDTH * SLOTS), np.int32),
        scratch=np.empty((threads, max(SCRATCH_SIZE, most_bins)), np.uint32),
        sums=np.empty((threads, 4, most_bins)),
        splits=records(Split, (2, features)),
        split_masks=np.zeros((2, all_bins), np.uint8),
        leaves=records(Leaf, leaves),
        leaf_groups=np.ones((leaves, len(constraints.groups)), np.bool_),
        leaf_masks=np.zeros((leaves, most_bins), np.uint8),
        nodes=records(Node, leaves),
        node_masks=np.zeros((leaves, most_bins), np.uint8),
        rules=records(Rules, 1),
        plan=plan,
        tickets=np.zeros(_TICKET_PLACES, np.int64),
    )


def with_outlier_planes(space: Workspace) -> Workspace:
    """Return the workspace with room for outliers in its histograms, which most runs never need."""
    planes, slots, bins = space.histograms.shape
    if planes == PLANES_WITH_OUTLIERS:
        return space
    return space._replace(histograms=np.empty((PLANES_WITH_OUTLIERS, slots, bins), np.int64))


def _check_histogram_size(leaves: int, bins: int) -> None:
    needed = (leaves + 1) * bins * np.dtype(np.int64).itemsize
    if needed > MAX_HISTOGRAM_BYTES:
        raise InputError(
            f"The histograms of {leaves:,} leaves need {needed / 2**30:.0f} GiB, and the limit is "
            f"{MAX_HISTOGRAM_BYTES >> 30}. Lower num_leaves or max_bin, or drop features."
        )
