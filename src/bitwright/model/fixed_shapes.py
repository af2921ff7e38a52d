"""Gives every axis of a model's inputs one length, for a runtime that compiles for nothing else."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from bitwright.data.arrays.layout import batch_axis
from bitwright.graph import serialized
from bitwright.graph.analysis.signature import signature_of
from bitwright.graph.editor import name_of
from bitwright.model.model import Model
from bitwright.records import Batch, Signature, TensorSpec
from bitwright.records.shapes import parse_shape
from bitwright.support.errors import InputError

Shapes = Mapping[str, tuple[int, ...]]
"""By the names of inputs."""


def stated_shapes(signature: Signature, given: Sequence[str], batch_size: int) -> Shapes:
    """Find the inputs whose shapes follow from the model, the user's shapes and the batch size alone.

    Args:
        signature: The model's.
        given: As `parse_shape` reads them. One without a name is for each input that has as many axes.
        batch_size: The length of an axis of samples that none of them gives.

    Raises:
        InputError: If one fits no input, or two give one axis different lengths.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    named: dict[str, int] = {}
    unnamed_first = sorted(given, key=lambda text: parse_shape(text)[0] is not None)
    for text in unnamed_first:
        name, lengths = parse_shape(text)
        fitting = [spec for spec in signature.inputs if name in (None, spec.name) and _fits(spec, lengths)]
        if not fitting:
            known = ", ".join(f"{spec.name} {list(spec.shape or ())}" for spec in signature.inputs)
            raise InputError(f"The shape {text!r} fits no input of the model. It has {known}.")
        shapes |= dict.fromkeys((spec.name for spec in fitting), lengths)

    for spec in signature.inputs:
        for axis, length in zip(spec.shape or (), shapes.get(spec.name, ()), strict=False):
            if isinstance(axis, str) and named.setdefault(axis, length) != length:
                raise InputError(
                    f"The axis {axis!r} is given the lengths {named[axis]} and {length}. Give one."
                )
    for spec in signature.inputs:
        known_lengths = _known_lengths(signature, spec, named, batch_size)
        if spec.name not in shapes and spec.shape is not None and None not in known_lengths:
            shapes[spec.name] = tuple(filter(None, known_lengths))
    return shapes


def shapes_of_data(signature: Signature, batches: Iterable[Batch], stated: Shapes, batch_size: int) -> Shapes:
    """Complete the stated shapes: each other axis gets the greatest length that it has in the data."""
    longest: dict[str, tuple[int, ...]] = {}
    for batch in batches:
        for name, array in batch.inputs.items():
            longest[name] = tuple(map(max, longest.get(name, array.shape), array.shape))

    named: dict[str, int] = {}
    for spec in signature.inputs:
        for axis, length in zip(spec.shape or (), stated.get(spec.name, ()), strict=False):
            if isinstance(axis, str):
                named[axis] = length
    shapes = {}
    for spec in signature.inputs:
        found = longest[spec.name]
        declared = spec if spec.shape is not None else replace(spec, shape=(None,) * len(found))
        known_lengths = _known_lengths(signature, declared, named, batch_size)
        shapes[spec.name] = tuple(known or seen for known, seen in zip(known_lengths, found, strict=True))
    return {**shapes, **stated}


def with_shapes(model: Model, shapes: Shapes) -> Model:
    """Fix the inputs of a model of one graph, and the axes of its outputs that share their names."""
    (loaded,) = model.graphs
    edited = serialized.editable(loaded.proto)
    named: dict[str | None, int] = {}
    for value in edited.graph.inputs:
        if value.name in shapes:
            lengths = shapes[name_of(value)]
            for axis, length in zip(value.shape or (), lengths, strict=False):
                if isinstance(axis, ir.SymbolicDim) and axis.value:
                    named[axis.value] = length
            value.shape = ir.Shape(lengths)
    for value in edited.graph.outputs:
        if value.shape is not None:
            axes = [axis if isinstance(axis, int) else named.get(axis.value, axis) for axis in value.shape]
            value.shape = ir.Shape(axes)

    proto = serialized.serialize(edited)
    graphs = (replace(loaded, proto=proto, signature=signature_of(proto, loaded.files[0])),)
    return Model(graphs, type(model.driver)(graphs, model.driver.options))


def _fits(spec: TensorSpec, lengths: Sequence[int]) -> bool:
    if spec.shape is None:
        return True
    if len(spec.shape) != len(lengths):
        return False
    return all(
        axis == length for axis, length in zip(spec.shape, lengths, strict=True) if isinstance(axis, int)
    )


def _known_lengths(
    signature: Signature, spec: TensorSpec, named: Mapping[str, int], batch_size: int
) -> list[int | None]:
    sample_axis = batch_axis(signature, spec) or 0
    lengths: list[int | None] = []
    for place, axis in enumerate(spec.shape or ()):
        if isinstance(axis, int):
            lengths.append(axis)
        elif axis is not None and axis in named:
            lengths.append(named[axis])
        else:
            lengths.append(batch_size if place == sample_axis else None)
    return lengths
