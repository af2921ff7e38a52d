"""Keys for samples that come as arrays: of their content, and of the query that they belong to."""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from bitwright.data.arrays.named import GROUP_NAMES, NamedArrays, Rows, whole
from bitwright.data.roles import is_segments
from bitwright.data.samples import Flags, Keys, content_key, scramble, text_key
from bitwright.records import Array

_MASK_NAMES = ("attention_mask", "input_mask", "mask")


def _row_keys(rows: Iterable[Array], are_strings: bool = False) -> Keys:
    if are_strings:  # whose bytes depend on the longest string in the array
        contents = (ascii(row.tolist()).encode() for row in rows)
    else:
        contents = (row.tobytes() for row in rows)
    return np.fromiter(map(content_key, contents), np.uint64)


def _attended(arrays: Mapping[str, Array]) -> Flags | None:
    """[samples, positions]. Only a mask's name counts, since a key must not depend on other samples."""
    for name, array in arrays.items():
        if name.lower().split(":")[0] in _MASK_NAMES and array.ndim == 2:
            return array != 0 if array.dtype.kind in "biu" else None
    return None


def _unpadded_rows(array: Array, attended: Flags | None) -> Iterable[Array]:
    if attended is None or array.shape[:2] != attended.shape:
        return array.reshape(len(array), math.prod(array.shape[1:]))
    starts = attended.argmax(axis=1)
    ends = attended.shape[1] - attended[:, ::-1].argmax(axis=1)
    return (row[start:end] for row, start, end in zip(array, starts, ends, strict=True))


def sample_keys(arrays: Mapping[str, Array]) -> Keys:
    """Compute [samples] keys from arrays of [samples, ...], whatever the padding of their sequences."""
    count = len(next(iter(arrays.values())))
    keys = np.zeros(count, np.uint64)
    attended = _attended(arrays)
    for name in sorted(arrays):
        rows = _unpadded_rows(arrays[name], attended)
        keys = scramble(keys) + _row_keys(rows, are_strings=arrays[name].dtype.kind == "U")
    return keys


def first_text_keys(arrays: Mapping[str, Array], tokens: str | None, keys: Keys) -> Keys:
    """Compute the key of each pair's first text, which is its query.

    Args:
        arrays: Inputs of [samples, ...].
        tokens: The name of the one that holds token ids, if any does.
        keys: [samples]: their own keys.

    Returns:
        [samples]. A sample that is no pair keeps its own key.
    """
    segments = next((array for name, array in arrays.items() if is_segments(name)), None)
    if segments is None or tokens is None or tokens not in arrays:
        return keys
    if segments.ndim != 2 or segments.shape != arrays[tokens].shape:
        return keys
    attended = _attended(arrays)
    if attended is None or attended.shape != segments.shape:
        attended = np.ones_like(segments, bool)
    in_second = (segments == 1) & attended
    in_first = attended & (in_second.cumsum(axis=1) == 0)
    first_keys = _row_keys(row[kept] for row, kept in zip(arrays[tokens], in_first, strict=True))
    is_pair = in_second.any(axis=1) & in_first.any(axis=1)
    return np.where(is_pair, first_keys, keys)


def group_name(named: NamedArrays, inputs: Collection[str]) -> str | None:
    """Find the array that groups the samples into queries, which is none of the model's `inputs`."""
    return next((name for name in GROUP_NAMES if name in named.arrays and name not in inputs), None)


def _groups_from_ids(ids: Array, keys: Keys) -> Keys:
    values, inverse = np.unique(ids, return_inverse=True)
    texts = [str(value).removesuffix(".0") for value in values.tolist()]  # so that 7, 7.0 and "7" agree
    groups = np.array([text_key(text) for text in texts], np.uint64)[inverse]
    is_missing = np.isin(texts, ("", "nan"))[inverse]
    return np.where(is_missing[: len(keys)], keys, groups[: len(keys)])


def _groups_from_sizes(sizes: Array, keys: Keys) -> Keys:
    first_of_query = np.repeat(sizes.cumsum() - sizes, sizes)
    return scramble(keys[first_of_query[: len(keys)]])


def query_keys(rows: Rows, count: int, keys: Keys) -> Keys | None:
    """Compute the key of each sample's query from the array that groups them.

    Args:
        rows: An id for each sample, or one for all, or the queries' sizes as LightGBM takes them.
        count: The number of samples that it describes.
        keys: [samples]: the keys of the first of those, which are the ones that are used.

    Returns:
        [samples], or None if the array has none of those forms. A sample without an id keeps its own key.
    """
    if rows.dtype.kind not in "biufUS":
        return None
    values = whole(rows).ravel()
    if len(values) in (1, count):
        return _groups_from_ids(values, keys)
    if values.dtype.kind not in "iu" or not len(values):
        return None
    if values.min() > 0 and values.max() <= count and values.sum() == count:
        return _groups_from_sizes(values.astype(np.int64), keys)
    return None
