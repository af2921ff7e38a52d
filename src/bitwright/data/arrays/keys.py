"""Keys for samples that come as arrays: of their content, and of the query that they belong to."""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from bitwright.data.arrays.named import GROUP_NAMES, NamedArrays, whole
from bitwright.data.roles import is_segments
from bitwright.data.samples import Keys, content_key, scramble
from bitwright.records import Array

_MASKS = ("attention_mask", "input_mask", "mask")


def _keys(rows: Iterable[Array], text: bool = False) -> Keys:
    contents = (ascii(row.tolist()).encode() if text else row.tobytes() for row in rows)
    return np.fromiter(map(content_key, contents), np.uint64)


def _attended(arrays: Mapping[str, Array]) -> NDArray[np.bool_] | None:
    """[samples, positions]. Only a mask's name counts, since a key must not depend on other samples."""
    masks = [x for name, x in arrays.items() if name.lower().split(":")[0] in _MASKS and x.ndim == 2]
    return masks[0] != 0 if masks and masks[0].dtype.kind in "biu" else None


def sample_keys(arrays: Mapping[str, Array]) -> Keys:
    """[samples], for arrays of [samples, ...]. How far a sequence was padded makes no difference."""
    keys, attended = np.zeros(len(next(iter(arrays.values()))), np.uint64), _attended(arrays)
    for name in sorted(arrays):
        array = arrays[name]
        if attended is not None and array.shape[:2] == attended.shape:
            ends = attended.shape[1] - attended[:, ::-1].argmax(axis=1)
            starts = attended.argmax(axis=1)
            rows: Iterable[Array] = (row[a:b] for row, a, b in zip(array, starts, ends, strict=True))
        else:
            rows = array.reshape(len(array), math.prod(array.shape[1:]))
        keys = scramble(keys) + _keys(rows, array.dtype.kind == "U")
    return keys


def first_segments(arrays: Mapping[str, Array], tokens: str, keys: Keys) -> Keys:
    """[samples]: the key of each pair's first text. A sample that is no pair keeps its own."""
    types = next((array for name, array in arrays.items() if is_segments(name)), None)
    if types is None or tokens not in arrays or types.ndim != 2 or types.shape != arrays[tokens].shape:
        return keys
    attended = _attended(arrays)
    attended = (
        attended if attended is not None and attended.shape == types.shape else np.ones_like(types, bool)
    )
    second = (types == 1) & attended
    first = attended & (second.cumsum(axis=1) == 0)
    found = _keys(row[keep] for row, keep in zip(arrays[tokens], first, strict=True))
    return np.where(second.any(axis=1) & first.any(axis=1), found, keys)


def group_name(named: NamedArrays, inputs: Collection[str]) -> str | None:
    return next((name for name in GROUP_NAMES if name in named.arrays and name not in inputs), None)


def named_groups(named: NamedArrays, name: str, count: int, keys: Keys) -> Keys | None:
    """Groups for the first samples of `count`, which have these keys. None if the array does not fit.

    It holds an id for each sample, or one for all, or the queries' sizes as LightGBM takes them.
    """
    if named.arrays[name].dtype.kind not in "biufUS":
        return None
    ids = whole(named.arrays[name]).ravel()
    if len(ids) in (1, count):
        values, inverse = np.unique(ids, return_inverse=True)
        texts = [str(value).removesuffix(".0") for value in values.tolist()]
        found = np.array([content_key(ascii(text).encode()) for text in texts], np.uint64)[inverse]
        missing = np.isin(texts, ("", "nan"))[inverse]
        return np.where(missing[: len(keys)], keys, found[: len(keys)])
    if ids.dtype.kind in "iu" and len(ids) and 0 < ids.min() <= ids.max() <= count == ids.sum():
        sizes = ids.astype(np.int64)
        return scramble(keys[np.repeat(sizes.cumsum() - sizes, sizes)[: len(keys)]])
    return None
