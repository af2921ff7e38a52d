"""How to export any torch module, from the first batch of the user's data."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from bitwright.data.arrays.named import from_value, is_whole, positional_name, whole
from bitwright.data.images.files import IMAGE_SUFFIXES
from bitwright.data.images.preprocessing import fixed_size
from bitwright.data.sources import having, list_files
from bitwright.records import Array, DataOptions
from bitwright.sources.export.examples import noise
from bitwright.sources.export.outputs import flatten, has_stock_forward, head_outputs
from bitwright.sources.export.spec import BATCH, Axes, ExportSpec, TorchTensors
from bitwright.sources.export.torch_types import TorchObject
from bitwright.support.errors import InputError
from bitwright.support.npz import open_arrays

_MOST_SAMPLES = 3  # in any example
_MOST_FREE_AXES = 3  # an input of more axes, such as images, is left free only along the batch


def module_spec(model: TorchObject, data: object, data_options: DataOptions) -> tuple[ExportSpec, object]:
    """Describe a graph whose inputs are named after the parameters of `forward`, and shaped like the data.

    Returns:
        The description, and the data, which is whole again if a batch was drawn from an iterator.

    Raises:
        InputError: If there is no data, or it does not show every input that the module needs.
    """
    if data is None:
        raise InputError(f"Only data can show the inputs of {type(model).__name__}. Give some samples.")
    parameters, required = _parameter_names(model)
    first_batch, data = _first_batch(data, len(required), data_options)
    arrays = _arrays_by_parameter(first_batch, parameters, required)
    batch_size = next((len(array) for array in arrays.values() if array.ndim), 0)
    batched = [name for name, array in arrays.items() if array.shape[:1] == (batch_size,)]
    float_type = _float_type(model)

    def example(samples: int) -> dict[str, Array]:
        inputs = {}
        for name, array in arrays.items():
            if name in batched:
                array = array[np.arange(samples) % batch_size]
            inputs[name] = array.astype(float_type) if array.dtype.kind == "f" else array
        return inputs

    def call(model: TorchObject, inputs: TorchTensors) -> TorchTensors:
        results = model(**inputs) if parameters else model(*inputs.values())
        return _named_outputs(model, results, inputs)

    axes: dict[str, Axes] = {name: {} for name in arrays}
    for name in batched:
        axes[name] = _free_axes(name, arrays[name])
    return ExportSpec(example(2), axes, call, [example(1), example(_MOST_SAMPLES)]), data


def _parameter_names(model: TorchObject) -> tuple[list[str], list[str]]:
    """Those of `forward`'s named parameters, and of the ones among them that have no default."""
    named = [
        parameter
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required = [parameter.name for parameter in named if parameter.default is parameter.empty]
    return [parameter.name for parameter in named], required


def _first_batch(data: TorchObject, input_count: int, data_options: DataOptions) -> tuple[object, object]:
    """The batch, and the data to read in place of the caller's. `data` may be one of torch's loaders."""
    if isinstance(data, str | os.PathLike):
        return _stored_batch(Path(data), data_options), data
    if is_whole(data, input_count):
        return data, data
    first = next(iter(data), None)
    if first is None:
        raise InputError("The data is empty: it has no samples. Give a few hundred typical inputs.")
    if isinstance(data, Iterator):
        return first, chain([first], data)
    return first, data


def _stored_batch(path: Path, data_options: DataOptions) -> Mapping[str, Array]:
    files = list_files(path) if path.is_dir() else [path]
    archives = having(files, ".npz", ".npy")
    if archives:
        with open_arrays(archives[0]) as arrays:
            return {name: rows[:_MOST_SAMPLES] if rows.ndim else whole(rows) for name, rows in arrays.items()}
    size = fixed_size(data_options)
    if size and having(files, *IMAGE_SUFFIXES):
        return {positional_name(0): noise(2, 3, *size)}
    raise InputError(
        f"{path} does not show the shapes of the module's inputs. Give arrays, or images with "
        "crop=N or resize=(H, W); or export the module to ONNX yourself."
    )


def _arrays_by_parameter(
    batch: object, parameters: Sequence[str], required: Sequence[str]
) -> dict[str, Array]:
    """Match the batch's arrays with `forward`'s parameters by name, or failing that by position."""
    arrays = from_value(batch, parameters).arrays
    input_names = [name for name in parameters if name not in ("label", "labels")]
    matched = {name: arrays[name] for name in input_names if name in arrays}
    needed = required
    if not matched:
        needed = required or parameters[:1] or ["input"]
        for position, name in enumerate(needed):
            if positional_name(position) in arrays:
                matched[name] = arrays[positional_name(position)]
    for name in needed:
        if name not in matched:
            raise InputError(f"The data has no array {name!r}. Name the arrays after forward's parameters.")
    return {name: whole(rows) for name, rows in matched.items()}


def _float_type(model: TorchObject) -> np.dtype[np.generic]:
    for weight in model.parameters():
        if weight.is_floating_point():
            values: Array = weight.detach().cpu().numpy()
            return values.dtype
    return np.dtype(np.float32)


def _free_axes(name: str, array: Array) -> Axes:
    """The exporter fixes again each of these that the module's weights or code depend on."""
    axes = {0: BATCH}
    if array.ndim <= _MOST_FREE_AXES:
        axes |= {position: f"{name}_{position}" for position in range(1, array.ndim)}
    return axes


def _named_outputs(model: TorchObject, results: TorchObject, inputs: TorchTensors) -> TorchTensors:
    tensors = flatten(results)
    names = list(tensors)
    if hasattr(model, "main_input_name") and has_stock_forward(model):
        names = head_outputs(results) or names
    outputs = {}
    for name in names:
        unique_name = f"{name}_out" if name in inputs else name
        outputs[unique_name] = tensors[name]
    return outputs
