"""Matches arrays to a model's inputs, and finds the axis along which each holds its samples."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np

from bitwright.data.roles import fixed, is_derived, quoted
from bitwright.errors import InputError
from bitwright.npz import UNNAMED, StoredArray
from bitwright.records.batch import Array
from bitwright.records.signature import Signature, TensorSpec

Rows = Array | StoredArray
_TIME = re.compile(r"^t$|seq|time|frame|len|step", re.IGNORECASE)


class Held(Enum):
    """How an array holds its samples, where that is not along one of the input's own axes."""

    SHARED = "one value serves every run"
    STACKED = "an extra first axis holds one value for each run"
    BARE = "one sample, without its batch axis"


def whole(rows: Rows) -> Array:
    return rows.whole() if isinstance(rows, StoredArray) else rows


def by_input(arrays: Mapping[str, Rows], signature: Signature) -> tuple[dict[str, Rows], Rows | None]:
    """The arrays that are the model's inputs, and the labels. Unnamed arrays go by position."""
    names = [spec.name for spec in signature.inputs]
    if UNNAMED in arrays and UNNAMED not in names:
        listed = [arrays[key] for place in range(len(arrays)) if (key := f"arr_{place}") in arrays]
        if len(listed) < len(names):
            names = [name for name in names if not is_derived(name)]
        label = listed[len(names)] if len(listed) > len(names) else arrays.get("label")
        return dict(zip(names, listed, strict=False)), label
    label = next((arrays[key] for key in ("label", "labels") if key in arrays and key not in names), None)
    return {name: arrays[name] for name in names if name in arrays}, label


def require(
    signature: Signature, given: Collection[str], carried: Collection[str], where: str, has: Collection[str]
) -> None:
    for spec in signature.inputs:
        optional = spec.name in carried or (given and is_derived(spec.name))
        if spec.name not in given and not optional:
            state = ", or use --state if an output feeds it" if given and len(signature.outputs) > 1 else ""
            if UNNAMED in has:
                raise InputError(
                    f"There is nothing for the input {spec.name!r} in {where}. Give one named array for each "
                    f"of {quoted(spec.name for spec in signature.inputs)}, in a .npz or a dict{state}."
                )
            raise InputError(
                f"There is no array {spec.name!r} in {where} (it has {quoted(has)}). "
                f"Name the arrays after the model's inputs{state}."
            )


def batch_axis(signature: Signature, spec: TensorSpec) -> int | None:
    """The axis of this input or output that the model names as its batch."""
    symbols = [size for each in signature.inputs for size in each.shape or () if isinstance(size, str)]
    firsts = [each.shape[0] for each in signature.inputs if each.shape]
    named = [symbol for symbol in symbols if "batch" in symbol.lower()]
    usual = [symbol for symbol in symbols if symbol.upper() in ("N", "B")]
    if firsts and isinstance(firsts[0], int):  # then an axis called N is the batch only if it leads elsewhere
        usual = [symbol for symbol in usual if symbol in firsts]
    leading = [symbol for symbol in firsts[:1] if not _is_time(symbol)]
    for symbol in named or usual or leading:
        if isinstance(symbol, str) and spec.shape and symbol in spec.shape:
            return spec.shape.index(symbol)
    return None


def _is_time(symbol: int | str | None) -> bool:
    return isinstance(symbol, str) and _TIME.search(symbol) is not None


def _fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    if spec.shape is None:
        return True
    same_rank = len(shape) == len(spec.shape)
    return same_rank and all(fixed(spec, axis) in (None, size) for axis, size in enumerate(shape))


@dataclass(frozen=True, eq=False)
class Cut:
    """How one file or dict of arrays falls into units."""

    arrays: Mapping[str, Rows]
    held: Mapping[str, int | Held]
    count: int
    step: int
    """Samples in a unit."""
    joinable: bool

    @property
    def units(self) -> int:
        return self.count // self.step if self.count else 0

    @property
    def unit_bytes(self) -> int:
        total = sum(math.prod(rows.shape) * rows.dtype.itemsize for rows in self.arrays.values())
        return total // max(self.units, 1)

    def read(self, name: str, first: int, last: int) -> Array:
        """One array's part of the units from `first` up to `last`."""
        rows, held, span = self.arrays[name], self.held[name], slice(first * self.step, last * self.step)
        if held is Held.STACKED:
            return rows[first:last]
        if isinstance(held, Held):
            return whole(rows)[np.newaxis] if held is Held.BARE else whole(rows)
        return whole(rows)[(slice(None),) * held + (span,)] if held else rows[span]

    def unit(self, name: str, number: int) -> Array:
        array = self.read(name, number, number + 1)
        return array[0, ...] if self.held[name] is Held.STACKED else array

    def shape(self, name: str) -> tuple[int, ...]:
        shape, held = self.arrays[name].shape, self.held[name]
        if isinstance(held, Held):
            return {Held.SHARED: shape, Held.STACKED: shape[1:], Held.BARE: (1, *shape)}[held]
        return (*shape[:held], self.step, *shape[held + 1 :])


def _held(signature: Signature, spec: TensorSpec, shape: tuple[int, ...], count: int) -> int | Held:
    if spec.shape is not None and len(shape) == len(spec.shape) + 1 and shape[0] == count:
        return Held.STACKED
    if spec.shape is not None and len(shape) != len(spec.shape):
        return Held.BARE if count == 1 else Held.SHARED
    axes = [axis for axis, size in enumerate(shape) if size == count]
    named = batch_axis(signature, spec)
    if named is not None:
        return named if named in axes else Held.SHARED
    misfits = [axis for axis in axes if fixed(spec, axis) not in (None, count)]
    if misfits:
        return misfits[0]
    return next((axis for axis in axes if fixed(spec, axis) is None), Held.SHARED)


def _claim(signature: Signature, spec: TensorSpec, shape: tuple[int, ...]) -> tuple[bool, bool, bool]:
    """How surely this input's array tells the number of samples."""
    axis = batch_axis(signature, spec)
    stacked = spec.shape is not None and len(shape) > len(spec.shape)
    several = stacked or shape[axis or 0 :][:1] > (1,)
    return axis is not None and several, stacked or (several and fixed(spec, 0) == 1), len(shape) > 1


def plan_cut(
    arrays: Mapping[str, Rows],
    signature: Signature,
    where: str,
    *,
    ready: bool,
    carried: Collection[str] = (),
) -> Cut:
    """`ready` says that the arrays are one of many batches, and may be meant to run as they are."""
    specs = [spec for spec in signature.inputs if spec.name in arrays]
    shapes = {name: rows.shape for name, rows in arrays.items()}
    fed = [spec for spec in specs if spec.name not in carried]
    lead = max(fed, key=lambda spec: _claim(signature, spec, shapes[spec.name]))
    shape, axis = shapes[lead.name], batch_axis(signature, lead) or 0
    extra = 0 if lead.shape is None else len(shape) - len(lead.shape)
    timed = bool(lead.shape and _is_time(lead.shape[axis]))
    if not shape or (extra == -1 and ready):
        count, step, first = 1, 1, Held.BARE if extra else Held.SHARED
    elif extra == 1:
        count, step, first = shape[0], 1, Held.STACKED
    else:
        axis = axis if extra == 0 else 0
        if extra == 0 and timed and fixed(lead, 1) == 1 and (ready or shape[1] > 1):
            axis = 1  # time first, and a fixed batch of one
        count, step, first = shape[axis], fixed(lead, axis) or 1, None
    held = {spec.name: _held(signature, spec, shapes[spec.name], count) for spec in specs}
    held[lead.name] = first or axis
    free = first in (None, Held.BARE) and fixed(lead, axis) is None and not (timed and ready)
    plain = all(how in (0, Held.BARE) and 0 not in shapes[name] for name, how in held.items())
    if ready and all(_fits(shapes[spec.name], spec) for spec in specs):
        recorded = any(name in arrays for name in carried)
        if recorded or not (free and plain):
            return Cut(arrays, dict.fromkeys(arrays, Held.SHARED), count, max(count, 1), joinable=False)
    # A shared array with a free axis (a first state, say) may fit only one sample at a time.
    shared = [spec for spec in specs if held[spec.name] is Held.SHARED]
    alone = any(fixed(spec, axis) is None for spec in shared for axis in range(len(spec.shape or ())))
    joinable = (
        free and not carried and not alone and Held.STACKED not in held.values() and (plain or not ready)
    )
    cut = Cut(arrays, held, count, step, joinable)
    for spec in specs:
        found = cut.shape(spec.name)
        if not _fits(found, spec):
            wanted = ", ".join("?" if size is None else str(size) for size in spec.shape or ())
            raise InputError(
                f"{spec.name!r} in {where} has the shape {list(shapes[spec.name])}, and the model takes "
                f"[{wanted}]. Put the samples along axis 0, and match the other dimensions."
            )
        named = batch_axis(signature, spec)
        if held[spec.name] is Held.SHARED and named is not None and found[named] != 1 and first is None:
            raise InputError(
                f"In {where}, {lead.name!r} has {count:,} samples and {spec.name!r} has {found[named]:,}. "
                "Give each array the same number."
            )
    return cut
