"""Finds the axis along which each array holds its samples, and cuts the arrays into units."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from bitwright.data.arrays.named import Rows, size_in_bytes, whole
from bitwright.data.roles import fits, fixed
from bitwright.records import Array, Signature, TensorSpec
from bitwright.support.errors import InputError

Shape = tuple[int, ...]
_TIME_AXIS = re.compile(r"^t$|seq|time|frame|len|step", re.IGNORECASE)


class NoAxis(Enum):
    """How an array holds its samples, where that is not along one of the input's own axes."""

    SHARED = "one value serves every run"
    STACKED = "an extra first axis holds one value for each run"
    SINGLE = "one sample, without its batch axis"


SampleAxis = int | NoAxis


def _is_time(symbol: int | str | None) -> bool:
    return isinstance(symbol, str) and _TIME_AXIS.search(symbol) is not None


def _batch_symbols(signature: Signature) -> list[str]:
    """The names that the model may give its batch axis: a telling one, a usual one, or else the first."""
    symbols: list[str] = []
    for spec in signature.inputs:
        symbols += [size for size in spec.shape or () if isinstance(size, str)]
    first_axes = [spec.shape[0] for spec in signature.inputs if spec.shape]
    telling = [symbol for symbol in symbols if "batch" in symbol.lower()]
    usual = [symbol for symbol in symbols if symbol.upper() in ("N", "B")]
    if first_axes and isinstance(first_axes[0], int):
        # The first input's batch is fixed, so an axis called N is the batch only if it leads elsewhere.
        usual = [symbol for symbol in usual if symbol in first_axes]
    leading = [symbol for symbol in first_axes[:1] if isinstance(symbol, str) and not _is_time(symbol)]
    return telling or usual or leading


def batch_axis(signature: Signature, spec: TensorSpec) -> int | None:
    """Find the axis of an input or output that the model names as its batch, or None if it names none."""
    for symbol in _batch_symbols(signature):
        if spec.shape and symbol in spec.shape:
            return spec.shape.index(symbol)
    return None


@dataclass(frozen=True, eq=False)
class ArrayLayout:
    """How one file or dict of arrays falls into units."""

    arrays: Mapping[str, Rows]
    axes: Mapping[str, SampleAxis]
    """Where each array is cut into units."""
    count: int
    """The number of samples."""
    unit_size: int
    """The samples in a unit."""
    joinable: bool
    """Whether several units can be run as one batch."""
    sample_axes: Mapping[str, SampleAxis]
    """Where each array holds its samples. It differs from `axes` for a ready batch, which is not cut."""

    @property
    def units(self) -> int:
        return self.count // self.unit_size if self.count else 0

    @property
    def unit_bytes(self) -> int:
        return size_in_bytes(self.arrays) // max(self.units, 1)

    def read(self, name: str, start: int, stop: int) -> Array:
        """Read one array's part of the units from `start` up to `stop`, with its axes in place."""
        rows = self.arrays[name]
        axis = self.axes[name]
        if axis is NoAxis.STACKED:
            return rows[start:stop]
        if axis is NoAxis.SINGLE:
            return whole(rows)[np.newaxis]
        if axis is NoAxis.SHARED:
            return whole(rows)
        samples = slice(start * self.unit_size, stop * self.unit_size)
        if axis == 0:
            return rows[samples]
        earlier_axes = (slice(None),) * axis
        return whole(rows)[(*earlier_axes, samples)]

    def unit(self, name: str, number: int) -> Array:
        """Read one array's part of one unit, in the shape `unit_shape(name)`."""
        array = self.read(name, number, number + 1)
        if self.axes[name] is NoAxis.STACKED:
            return array[0, ...]
        return array

    def unit_shape(self, name: str) -> Shape:
        """Return the shape in which a unit gives this array to the model."""
        shape = self.arrays[name].shape
        axis = self.axes[name]
        if axis is NoAxis.STACKED:
            return shape[1:]
        if axis is NoAxis.SINGLE:
            return (1, *shape)
        if axis is NoAxis.SHARED:
            return shape
        return (*shape[:axis], self.unit_size, *shape[axis + 1 :])

    def by_sample(self, parts: Mapping[str, Array], count: int) -> dict[str, Array]:
        """Rearrange what `read` gave for `count` samples as [samples, ...].

        Arrays that all samples share are left out, unless there are no others.
        """
        rearranged = {}
        for name, array in parts.items():
            axis = self.sample_axes[name]
            if axis is NoAxis.SHARED:
                continue
            if isinstance(axis, int):
                array = np.moveaxis(array, axis, 0)
            elif self.unit_size > 1:
                array = np.repeat(array, self.unit_size, 0)
            if array.shape[:1] == (count,):
                rearranged[name] = array
        if rearranged:
            return rearranged
        return {name: np.broadcast_to(array, (count, *array.shape)) for name, array in parts.items()}


@dataclass(frozen=True)
class _Lead:
    """What the array that best tells the number of samples says of them."""

    name: str
    axis: SampleAxis
    count: int
    unit_size: int
    is_batch_free: bool
    """Whether the model takes any number of its samples at once."""


def _confidence(signature: Signature, spec: TensorSpec, shape: Shape) -> tuple[bool, bool, bool]:
    """How surely this input's array tells the number of samples, as a key to sort by."""
    named_axis = batch_axis(signature, spec)
    axis = named_axis or 0
    is_stacked = spec.shape is not None and len(shape) > len(spec.shape)
    has_several = is_stacked or (axis < len(shape) and shape[axis] > 1)
    has_several_on_named_axis = named_axis is not None and has_several
    must_be_cut = is_stacked or (has_several and fixed(spec, 0) == 1)
    return has_several_on_named_axis, must_be_cut, len(shape) > 1


def _read_lead(signature: Signature, spec: TensorSpec, shape: Shape, is_batch: bool) -> _Lead:
    axis = batch_axis(signature, spec) or 0
    extra_axes = 0 if spec.shape is None else len(shape) - len(spec.shape)
    is_time = bool(spec.shape and _is_time(spec.shape[axis]))
    is_one_sequence = is_time and is_batch
    if not shape and not extra_axes:
        return _Lead(spec.name, NoAxis.SHARED, count=1, unit_size=1, is_batch_free=False)
    if not shape or (extra_axes == -1 and is_batch):
        is_batch_free = fixed(spec, axis) is None and not is_one_sequence
        return _Lead(spec.name, NoAxis.SINGLE, count=1, unit_size=1, is_batch_free=is_batch_free)
    if extra_axes == 1:
        return _Lead(spec.name, NoAxis.STACKED, count=shape[0], unit_size=1, is_batch_free=False)
    if extra_axes:
        axis = 0
    elif is_time and fixed(spec, 1) == 1 and (is_batch or shape[1] > 1):
        axis = 1  # time first, and a fixed batch of one
    fixed_batch = fixed(spec, axis)
    is_batch_free = fixed_batch is None and not is_one_sequence
    return _Lead(spec.name, axis, shape[axis], fixed_batch or 1, is_batch_free)


def _sample_axis(signature: Signature, spec: TensorSpec, shape: Shape, count: int) -> SampleAxis:
    """Where an array holds its samples, given that there are `count` of them."""
    if spec.shape is not None and len(shape) == len(spec.shape) + 1 and shape[0] == count:
        return NoAxis.STACKED
    if spec.shape is not None and len(shape) != len(spec.shape):
        return NoAxis.SINGLE if count == 1 else NoAxis.SHARED
    candidates = [axis for axis, size in enumerate(shape) if size == count]
    named_axis = batch_axis(signature, spec)
    if named_axis is not None:
        return named_axis if named_axis in candidates else NoAxis.SHARED
    for axis in candidates:
        if fixed(spec, axis) not in (None, count):  # the array fits the model only if it is cut here
            return axis
    return next((axis for axis in candidates if fixed(spec, axis) is None), NoAxis.SHARED)


def _must_run_alone(specs: Sequence[TensorSpec], axes: Mapping[str, SampleAxis]) -> bool:
    if NoAxis.STACKED in axes.values():
        return True
    for spec in specs:
        # A shared array with a free axis (a first state, say) may fit only one sample at a time.
        has_free_axis = any(fixed(spec, axis) is None for axis in range(len(spec.shape or ())))
        if axes[spec.name] is NoAxis.SHARED and has_free_axis:
            return True
    return False


def _check_fit(layout: ArrayLayout, signature: Signature, spec: TensorSpec, lead: _Lead, where: str) -> None:
    unit_shape = layout.unit_shape(spec.name)
    if not fits(unit_shape, spec):
        wanted = ", ".join("?" if size is None else str(size) for size in spec.shape or ())
        raise InputError(
            f"{spec.name!r} in {where} has the shape {list(layout.arrays[spec.name].shape)}, and the model "
            f"takes [{wanted}]. Put the samples along axis 0, and match the other dimensions."
        )
    named_axis = batch_axis(signature, spec)
    is_left_uncut = layout.axes[spec.name] is NoAxis.SHARED and isinstance(lead.axis, int)
    if is_left_uncut and named_axis is not None and unit_shape[named_axis] != 1:
        raise InputError(
            f"In {where}, {lead.name!r} has {lead.count:,} samples and {spec.name!r} has "
            f"{unit_shape[named_axis]:,}. Give each array the same number."
        )


def find_layout(
    arrays: Mapping[str, Rows], signature: Signature, where: str, is_batch: bool, carried: Collection[str]
) -> ArrayLayout:
    """Work out how arrays hold their samples.

    Args:
        arrays: The user's, by the names of the inputs.
        signature: The model's.
        where: What messages call the arrays.
        is_batch: Whether they are one of many batches, and so may be meant to run as they are.
        carried: The inputs that hold a stream's state.

    Raises:
        InputError: If the units would not fit the model, or the arrays differ in their number of samples.
    """
    specs = [spec for spec in signature.inputs if spec.name in arrays]
    shapes = {name: rows.shape for name, rows in arrays.items()}
    data_specs = [spec for spec in specs if spec.name not in carried]
    lead_spec = max(data_specs, key=lambda spec: _confidence(signature, spec, shapes[spec.name]))
    lead = _read_lead(signature, lead_spec, shapes[lead_spec.name], is_batch)
    axes = {spec.name: _sample_axis(signature, spec, shapes[spec.name], lead.count) for spec in specs}
    axes[lead.name] = lead.axis

    samples_come_first = all(axis in (0, NoAxis.SINGLE) for axis in axes.values())
    has_empty_array = any(0 in shapes[name] for name in axes)
    is_plain = samples_come_first and not has_empty_array
    if is_batch and all(fits(shapes[spec.name], spec) for spec in specs):
        has_recorded_state = any(name in arrays for name in carried)
        if has_recorded_state or not (lead.is_batch_free and is_plain):
            uncut = dict.fromkeys(arrays, NoAxis.SHARED)
            unit_size = max(lead.count, 1)
            return ArrayLayout(arrays, uncut, lead.count, unit_size, joinable=False, sample_axes=axes)

    runs_alone = bool(carried) or _must_run_alone(specs, axes)
    joinable = lead.is_batch_free and not runs_alone and (is_plain or not is_batch)
    layout = ArrayLayout(arrays, axes, lead.count, lead.unit_size, joinable, sample_axes=axes)
    for spec in specs:
        _check_fit(layout, signature, spec, lead, where)
    return layout
