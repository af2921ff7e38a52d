"""The split follows the samples' content. The oracle is always the rows themselves, compared as bytes."""

import warnings

import numpy as np
import pytest
from data.samples import ENCODER, PLAIN, spec, takes

from bitwright import BitwrightWarning
from bitwright.data.split import open_data
from bitwright.records.data_options import DataOptions
from bitwright.support.events import assumptions, listening

pytestmark = pytest.mark.filterwarnings("ignore:There are only")
X = np.random.default_rng(0).standard_normal((400, 4), np.float32)


def sides(data, signature=PLAIN, seed=0, **caps):
    with open_data(data, signature, DataOptions(), seed, **caps) as split:
        return list(split.calibration), list(split.held_out)


def rows(batches, name="x"):
    return [row.tobytes() for batch in batches for row in batch.inputs[name]]


def ids(batches):
    return np.concatenate([batch.ids for batch in batches])


@pytest.mark.parametrize("count", [4, 5, 7, 10, 33, 400])
def test_a_quarter_is_held_out_however_small_the_data(count):
    for seed in range(5):
        first, last = map(ids, sides(X[:count], seed=seed))
        assert len(last) == -(-count // 4)
        assert sorted([*first, *last]) == list(range(count))


def test_order_and_file_names_do_not_matter_and_edits_move_few(tmp_path):
    before = [rows(side) for side in sides(X)]
    for name, part in zip("dcab", np.split(np.random.default_rng(1).permutation(X), 4), strict=True):
        np.savez(tmp_path / f"{name}.npz", x=part)
    assert [rows(side) for side in sides(tmp_path)] == before
    assert len(set(rows(sides(X[40:])[1])) - set(before[1])) < 10
    assert 10 < len(set(rows(sides(X, seed=1)[1])) & set(before[1])) < 40


@pytest.mark.filterwarnings("ignore:.*copies of only")
@pytest.mark.parametrize(
    ("copies", "share"),
    [([3] * 100, 0.25), ([1, 2, 9] * 30, 0.25), ([120] + [1] * 180, 0.25), ([900] + [1] * 100, 0.05)],
)
def test_copies_never_straddle(copies, share):
    data = np.random.default_rng(0).permutation(np.repeat(X[: len(copies)], copies, 0))
    for seed in range(4):
        first, last = map(rows, sides(data, seed=seed, max_calibration=1000))
        assert not set(first) & set(last)
        assert len(first) + len(last) == len(data)
        assert len(last) / len(data) == pytest.approx(share, abs=0.02)
        assert len(set(first[:200])) > 5


def test_data_with_little_variety_is_warned_of():
    with pytest.warns(BitwrightWarning, match="copies of only 1,"):
        first, last = map(rows, sides(np.repeat(X[:2], [99, 5], 0)))
    assert (len(first), len(last), len(set(last))) == (99, 5, 1)
    with pytest.warns(BitwrightWarning, match="all alike"):
        assert len(rows(sides(np.ones((40, 4)))[1])) == 10


def test_copies_within_fixed_batches_do_not_straddle():
    data = X[:240].copy()
    data[200:] = X[:200:5]
    first, last = map(rows, sides(data, takes(spec("x", 2, 4))))
    assert not set(first) & set(last)
    assert len(last) == pytest.approx(60, abs=6)


def test_rows_that_are_only_tokens_do_not_tie_their_sequences_together():
    sequences = np.random.default_rng(0).integers(0, 5, (40, 12))
    data = [{"x": row} for row in (*sequences, *sequences[:10])]
    with warnings.catch_warnings(action="error"):
        parts = sides(data, takes(spec("x", 12, dtype=np.int64)), max_calibration=1000)
    first, last = ({batch.inputs["x"].tobytes() for batch in side} for side in parts)
    assert not first & last
    assert len(parts[1]) == pytest.approx(12.5, abs=1)


def encoded(texts, length):
    """Each text is its first segment and its second."""
    arrays = np.zeros((3, len(texts), length), np.int64)
    for row, (first, second) in enumerate(texts):
        end = len(first) + len(second)
        arrays[0, row, :end], arrays[1, row, :end], arrays[2, row, len(first) : end] = [*first, *second], 1, 1
    return dict(zip(("input_ids", "attention_mask", "token_type_ids"), arrays, strict=True))


def test_padding_does_not_change_a_sample():
    texts = [([1, n, *[7] * (n % 5)], []) for n in range(80)]
    short, long = (ids(sides(encoded(texts, length), ENCODER)[1]) for length in (8, 20))
    assert short.tolist() == long.tolist()


QUERY = np.random.default_rng(2).permutation(np.repeat(np.arange(40), 10))


def table(path, name, values):
    lines = [
        f"{name},a,b,c,d,label",
        *(f"{q},{','.join(map(str, x))},1" for q, x in zip(values, X, strict=True)),
    ]
    (path / "d.csv").write_text("\n".join(lines))
    return path / "d.csv", PLAIN


GROUPED = {
    "numbers": lambda path: ({"x": X, "query_id": QUERY}, PLAIN),
    "strings": lambda path: ({"x": X, "group": [f"q{q}" for q in QUERY]}, PLAIN),
    "dataset": lambda path: ([{"x": x, "qid": int(q)} for x, q in zip(X, QUERY, strict=True)], PLAIN),
    "qid column": lambda path: table(path, "QID", QUERY),
    "group column": lambda path: table(path, "group", [f"q{q}" for q in QUERY]),
    "pairs": lambda path: (
        encoded([([1, q, *[2] * (q % 3)], [n, 2]) for n, q in enumerate(QUERY)], 9),
        ENCODER,
    ),
}


@pytest.mark.parametrize("form", GROUPED)
def test_queries_stay_whole(form, tmp_path):
    with listening(None):
        parts = sides(*GROUPED[form](tmp_path), max_calibration=95, max_held_out=45)
        assert "queries" in assumptions()
    first, last = (QUERY[ids(side)] for side in parts)
    assert not set(first) & set(last)
    for found, count in ((first, 10), (last, 5)):
        assert (found.reshape(count, 10) == found[::10, None]).all()
    groups = np.concatenate([batch.group for side in parts for batch in side])
    assert len(set(groups)) == len(set(zip(groups, [*first, *last], strict=True))) == 15


def test_the_sizes_of_queries_as_lightgbm_takes_them():
    held_out = ids(sides({"x": X, "group": [20] * 20})[1])
    assert sorted(set(np.bincount(held_out // 20))) == [0, 20]


def test_what_does_not_group():
    pairs = encoded([([1, n], [n, 2]) for n in range(40)], 4)
    assert [batch.group for batch in sides(pairs, ENCODER)[1]] == [None, None]
    feature = takes(*PLAIN.inputs, spec("group", "N", dtype=np.int64))
    assert sides({"x": X, "group": QUERY}, feature)[1][0].group is None
    with pytest.warns(BitwrightWarning, match="'qid' in the data is not"):
        assert sides({"x": X, "qid": QUERY[:7]})[1][0].group is None


def test_a_column_called_group_may_be_a_feature(tmp_path):
    with listening(None):
        batch = sides(table(tmp_path, "group", QUERY)[0], takes(spec("x", "N", 5)))[1][0]
        assert assumptions() == {"columns": "features 'group', 'a', ..., 'd' (5 columns); label 'label'"}
    assert (batch.group, batch.inputs["x"][:, 0].tolist()) == (None, QUERY[batch.ids].tolist())


@pytest.mark.parametrize("sizes", [[400], [200, 200], [360] + [4] * 10])
def test_huge_queries_are_cut_and_the_rest_stay_whole(sizes):
    query = np.repeat(np.arange(len(sizes)), sizes)
    with pytest.warns(BitwrightWarning, match="Not every query"):
        first, last = (query[ids(side)] for side in sides({"x": X, "qid": query}))
    assert len(last) == pytest.approx(100, abs=2)
    assert all(sizes[each] > 100 for each in set(first) & set(last))


def test_a_cap_has_room_for_several_large_queries():
    first = ids(sides({"x": X, "qid": np.arange(400) // 50}, max_calibration=40)[0])
    assert sorted(np.unique(first // 50, return_counts=True)[1]) == [10] * 4


@pytest.mark.parametrize("shared", [3, 40])
def test_queries_that_share_a_sample_still_keep_it_on_one_side(shared):
    data = X.copy()
    data[: 10 * shared : 10] = 0
    for seed in range(6):
        first, last = sides({"x": data, "qid": np.arange(400) // 10}, seed=seed)
        assert not set(rows(first)) & set(rows(last))
        assert not set(ids(first) // 10) & set(ids(last) // 10)
        assert 85 <= len(ids(last)) <= 115
