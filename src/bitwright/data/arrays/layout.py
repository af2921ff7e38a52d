"""Matches arrays to a model's inputs, and finds the axis along which each holds its samples."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np

from bitwright.data.arrays.named import NamedArrays, Rows, size_in_bytes, whole
from bitwright.data.roles import fits, fixed, is_derived, quoted
from bitwright.records import Array, Signature, TensorSpec
from bitwright.support.errors import InputError
from bitwright.support.npz import UNNAMED

_TIME = re.compile(r"^t$|seq|time|frame|len|step", re.IGNORECASE)


class NoAxis(Enum):
    """How an array holds its samples, where that is not along one of the input's own axes."""

    SHARED = "one value serves every run"
    STACKED = "an extra first axis holds one value for each run"
    SINGLE = "one sample, without its batch axis"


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


def missing_input(signature: Signature, named: NamedArrays, carried: Collection[str]) -> InputError | None:
    given, names = by_input(named.arrays, signature)[0], [spec.name for spec in signature.inputs]
    lacking = [name for name in names if name not in (*given, *carried) and not (given and is_derived(name))]
    if not lacking:
        return None
    state = ", or use --state if an output feeds it" if given and len(signature.outputs) > 1 else ""
    if UNNAMED in named.arrays:
        return InputError(
            f"There is nothing for the input {lacking[0]!r} in {named.where}. Give one named array for each "
            f"of {quoted(names)}, in a .npz or a dict{state}."
        )
    return InputError(
        f"There is no array {lacking[0]!r} in {named.where} (it has {quoted(named.arrays)}). "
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


@dataclass(frozen=True, eq=False)
class ArrayLayout:
    """How one file or dict of arrays falls into units."""

    arrays: Mapping[str, Rows]
    axes: Mapping[str, int | NoAxis]
    count: int
    step: int  # samples in a unit
    joinable: bool
    sample_axes: Mapping[str, int | NoAxis]  # as `axes`, but within a ready batch too

    @property
    def units(self) -> int:
        return self.count // self.step if self.count else 0

    @property
    def unit_bytes(self) -> int:
        return size_in_bytes(self.arrays) // max(self.units, 1)

    def read(self, name: str, first: int, last: int) -> Array:
        """One array's part of the units from `first` up to `last`."""
        rows, axis, span = self.arrays[name], self.axes[name], slice(first * self.step, last * self.step)
        if axis is NoAxis.STACKED:
            return rows[first:last]
        if isinstance(axis, NoAxis):
            return whole(rows)[np.newaxis] if axis is NoAxis.SINGLE else whole(rows)
        return whole(rows)[(slice(None),) * axis + (span,)] if axis else rows[span]

    def unit(self, name: str, number: int) -> Array:
        array = self.read(name, number, number + 1)
        return array[0, ...] if self.axes[name] is NoAxis.STACKED else array

    def by_sample(self, parts: Mapping[str, Array], count: int) -> dict[str, Array]:
        """What `read` gave for `count` samples, as [samples, ...], without what they all share."""
        found = {}
        for name, array in parts.items():
            if isinstance(axis := self.sample_axes[name], int):
                found[name] = np.moveaxis(array, axis, 0)
            elif axis is not NoAxis.SHARED:
                found[name] = np.repeat(array, self.step, 0) if self.step > 1 else array
        found = {name: array for name, array in found.items() if array.shape[:1] == (count,)}
        return found or {name: np.broadcast_to(x, (count, *x.shape)) for name, x in parts.items()}

    def shape(self, name: str) -> tuple[int, ...]:
        shape, axis = self.arrays[name].shape, self.axes[name]
        if isinstance(axis, NoAxis):
            return {NoAxis.SHARED: shape, NoAxis.STACKED: shape[1:], NoAxis.SINGLE: (1, *shape)}[axis]
        return (*shape[:axis], self.step, *shape[axis + 1 :])


def _sample_axis(signature: Signature, spec: TensorSpec, shape: tuple[int, ...], count: int) -> int | NoAxis:
    if spec.shape is not None and len(shape) == len(spec.shape) + 1 and shape[0] == count:
        return NoAxis.STACKED
    if spec.shape is not None and len(shape) != len(spec.shape):
        return NoAxis.SINGLE if count == 1 else NoAxis.SHARED
    axes = [axis for axis, size in enumerate(shape) if size == count]
    named = batch_axis(signature, spec)
    if named is not None:
        return named if named in axes else NoAxis.SHARED
    misfits = [axis for axis in axes if fixed(spec, axis) not in (None, count)]
    if misfits:
        return misfits[0]
    return next((axis for axis in axes if fixed(spec, axis) is None), NoAxis.SHARED)


def _confidence(signature: Signature, spec: TensorSpec, shape: tuple[int, ...]) -> tuple[bool, bool, bool]:
    """How surely this input's array tells the number of samples."""
    axis = batch_axis(signature, spec)
    stacked = spec.shape is not None and len(shape) > len(spec.shape)
    several = stacked or shape[axis or 0 :][:1] > (1,)
    return axis is not None and several, stacked or (several and fixed(spec, 0) == 1), len(shape) > 1


def find_layout(
    arrays: Mapping[str, Rows], signature: Signature, where: str, ready: bool, carried: Collection[str]
) -> ArrayLayout:
    """`ready` says that the arrays are one of many batches, and may be meant to run as they are."""
    specs = [spec for spec in signature.inputs if spec.name in arrays]
    shapes = {name: rows.shape for name, rows in arrays.items()}
    fed = [spec for spec in specs if spec.name not in carried]
    lead = max(fed, key=lambda spec: _confidence(signature, spec, shapes[spec.name]))
    shape, axis = shapes[lead.name], batch_axis(signature, lead) or 0
    extra = 0 if lead.shape is None else len(shape) - len(lead.shape)
    timed = bool(lead.shape and _is_time(lead.shape[axis]))
    if not shape or (extra == -1 and ready):
        count, step, first = 1, 1, NoAxis.SINGLE if extra else NoAxis.SHARED
    elif extra == 1:
        count, step, first = shape[0], 1, NoAxis.STACKED
    else:
        axis = axis if extra == 0 else 0
        if extra == 0 and timed and fixed(lead, 1) == 1 and (ready or shape[1] > 1):
            axis = 1  # time first, and a fixed batch of one
        count, step, first = shape[axis], fixed(lead, axis) or 1, None
    axes = {spec.name: _sample_axis(signature, spec, shapes[spec.name], count) for spec in specs}
    axes[lead.name] = first or axis
    free = first in (None, NoAxis.SINGLE) and fixed(lead, axis) is None and not (timed and ready)
    leading = all(at in (0, NoAxis.SINGLE) and 0 not in shapes[name] for name, at in axes.items())
    if ready and all(fits(shapes[spec.name], spec) for spec in specs):
        recorded = any(name in arrays for name in carried)
        if recorded or not (free and leading):
            as_given = dict.fromkeys(arrays, NoAxis.SHARED)
            return ArrayLayout(arrays, as_given, count, max(count, 1), False, axes)
    # A shared array with a free axis (a first state, say) may fit only one sample at a time.
    shared = [spec for spec in specs if axes[spec.name] is NoAxis.SHARED]
    alone = any(fixed(spec, axis) is None for spec in shared for axis in range(len(spec.shape or ())))
    alone = alone or bool(carried) or NoAxis.STACKED in axes.values()
    layout = ArrayLayout(arrays, axes, count, step, free and not alone and (leading or not ready), axes)
    for spec in specs:
        found = layout.shape(spec.name)
        if not fits(found, spec):
            wanted = ", ".join("?" if size is None else str(size) for size in spec.shape or ())
            raise InputError(
                f"{spec.name!r} in {where} has the shape {list(shapes[spec.name])}, and the model takes "
                f"[{wanted}]. Put the samples along axis 0, and match the other dimensions."
            )
        named = batch_axis(signature, spec)
        if axes[spec.name] is NoAxis.SHARED and named is not None and found[named] != 1 and first is None:
            raise InputError(
                f"In {where}, {lead.name!r} has {count:,} samples and {spec.name!r} has {found[named]:,}. "
                "Give each array the same number."
            )
    return layout
