"""What to feed a PyTorch model as it is exported, and which of its results to keep."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.data.named_arrays import from_value, is_whole, whole
from bitwright.data.preprocessing import IMAGE_SUFFIXES, both_sides
from bitwright.data.sources import having, list_files
from bitwright.errors import InputError
from bitwright.npz import open_arrays
from bitwright.records import Array, Reading

_BATCH, _PAST = "batch_size", "past_sequence_length"
_SEQUENCES = {0: _BATCH, 1: "sequence_length"}
_RESULTS = ("logits", "start_logits", "end_logits", "pred_boxes", "predicted_depth", "reconstruction")
_VECTORS = ("last_hidden_state", "text_embeds", "image_embeds")


@dataclass(frozen=True, eq=False)
class ExportSpec:
    example: dict[str, Array]
    axes: dict[str, dict[int, str]]  # for each input, the axes to leave free if the model allows it
    call: Callable[[Any, dict[str, Any]], dict[str, Any]]
    trials: Sequence[dict[str, Array]]  # inputs of other shapes, to check the export on


def _main_results(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    cacheless = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    results = model(**inputs, **cacheless, return_dict=True)
    names = [name for name in _RESULTS if name in results] or [name for name in _VECTORS if name in results]
    return {name: results[name] for name in (names if names and names[0] in _RESULTS else names[:1])}


def _tokens(model: Any, samples: int, length: int, past: int = 0) -> dict[str, Array]:
    ids = np.random.default_rng(0).integers(3, min(model.config.vocab_size, 1000), (samples, length))
    mask = np.ones((samples, past + length), np.int64)
    mask[1:, -1] = 0  # with no padding in the example, a model may drop its mask
    return {"input_ids": ids, "attention_mask": mask}


def _layers(cache: Any) -> list[tuple[Any, Any]]:
    if hasattr(cache, "layers"):
        return [(layer.keys, layer.values) for layer in cache.layers]
    return [(layer[0], layer[1]) for layer in cache]


def _decoder_spec(model: Any) -> ExportSpec:
    """With the names that ONNX Runtime's, Optimum's and transformers.js's generation loops expect."""
    import torch
    from transformers import DynamicCache

    probe = torch.ones((1, 2), dtype=torch.int64, device=model.device)
    layers = _layers(model(input_ids=probe, use_cache=True).past_key_values)
    caches = {
        f"{number}.{side}": tensor.cpu().numpy()
        for number, layer in enumerate(layers)
        for side, tensor in zip(("key", "value"), layer, strict=True)
    }

    def inputs(samples: int, length: int, past: int) -> dict[str, Array]:
        made, rng = _tokens(model, samples, length, past), np.random.default_rng(0)
        made["position_ids"] = np.tile(np.arange(past, past + length), (samples, 1))
        for name, like in caches.items():
            shape = (samples, like.shape[1], past, like.shape[3])
            made[f"past_key_values.{name}"] = rng.normal(0, 0.1, shape).astype(like.dtype)
        return made

    def call(model: Any, given: dict[str, Any]) -> dict[str, Any]:
        cache, (samples, length) = DynamicCache(), given["input_ids"].shape
        past = given["past_key_values.0.key"].shape[2]
        # Saying which axes are equal spares the exporter a symbol for each, which is slow in a deep model.
        for name in caches:
            torch._check(given[f"past_key_values.{name}"].shape[0] == samples)
            torch._check(given[f"past_key_values.{name}"].shape[2] == past)
        torch._check(given["position_ids"].shape[1] == length)
        for number in range(len(layers)):
            cache.update(*(given[f"past_key_values.{number}.{side}"] for side in ("key", "value")), number)
        tokens = {name: given[name] for name in ("input_ids", "attention_mask", "position_ids")}
        results = model(**tokens, past_key_values=cache, use_cache=True, return_dict=True)
        present = chain.from_iterable(_layers(results.past_key_values))
        return {"logits": results.logits} | {f"present.{n}": x for n, x in zip(caches, present, strict=True)}

    axes = dict.fromkeys(("input_ids", "position_ids"), _SEQUENCES)
    axes["attention_mask"] = {0: _BATCH, 1: "total_sequence_length"}
    axes |= {f"past_key_values.{name}": {0: _BATCH, 2: _PAST} for name in caches}
    return ExportSpec(inputs(2, 5, 3), axes, call, [inputs(3, 7, 0), inputs(1, 1, 9)])


def _encoder_spec(model: Any) -> ExportSpec:
    segmented = "token_type_ids" in inspect.signature(model.forward).parameters
    segmented = segmented and getattr(model.config, "type_vocab_size", 0) > 1

    def inputs(samples: int, length: int) -> dict[str, Array]:
        made = _tokens(model, samples, length)
        return made | ({"token_type_ids": made["input_ids"] % 2} if segmented else {})

    example = inputs(2, 7)
    return ExportSpec(example, dict.fromkeys(example, _SEQUENCES), _main_results, [inputs(1, 11)])


def _frame(reading: Reading) -> tuple[int, int] | None:
    """The size of every image, if the options fix one."""
    exact = reading.letterbox or isinstance(reading.resize, tuple)
    return both_sides(size) if (size := reading.crop or (exact and reading.resize)) else None


def _noise(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def transformers_spec(model: Any, reading: Reading) -> ExportSpec | None:
    """None for a model that is not from transformers, or whose inputs only the data can show."""
    config, lead = getattr(model, "config", None), getattr(model, "main_input_name", None)
    if lead and getattr(config, "is_encoder_decoder", False) and model.can_generate():
        raise InputError(
            f"{type(model).__name__} is an encoder and a decoder, which run as separate ONNX files. "
            "Export them (optimum-cli export onnx), and quantize each by its own path."
        )
    if lead == "input_ids":
        causal = model.can_generate() and "MaskedLM" not in type(model).__name__
        return _decoder_spec(model) if causal else _encoder_spec(model)
    if lead == "pixel_values":
        side, channels = getattr(config, "image_size", None), getattr(config, "num_channels", 3)
        usual = (side, side) if isinstance(side, int) else (224, 224)
        frame = _frame(reading) or (None if reading.resize else usual)
        axes = {0: _BATCH} if frame else {0: _BATCH, 2: "height", 3: "width"}
        example, trial = _noise(2, channels, *frame or (256, 320)), _noise(1, channels, *frame or (352, 288))
        return ExportSpec({lead: example}, {lead: axes}, _main_results, [{lead: trial}])
    if lead == "input_values":
        example, trial = _noise(2, 8000), _noise(1, 9999)
        return ExportSpec({lead: example}, {lead: _SEQUENCES}, _main_results, [{lead: trial}])
    return None


def _stored_example(path: Path, reading: Reading) -> Mapping[str, Array]:
    files = list_files(path) if path.is_dir() else [path]
    if archives := having(files, ".npz", ".npy"):
        with open_arrays(archives[0]) as arrays:
            return {name: rows[:3] if rows.ndim else whole(rows) for name, rows in arrays.items()}
    if (frame := _frame(reading)) and having(files, *IMAGE_SUFFIXES):
        return {"arr_0": _noise(2, 3, *frame)}
    raise InputError(
        f"{path} does not show the shapes of the module's inputs. Give arrays, or images with "
        "crop=N or resize=(H, W); or export the module to ONNX yourself."
    )


def _flatten(result: Any, name: str) -> dict[str, Any]:
    if isinstance(result, Mapping):
        return {k: v for key, item in result.items() for k, v in _flatten(item, str(key)).items()}
    if isinstance(result, tuple | list):
        return {k: v for at, item in enumerate(result) for k, v in _flatten(item, f"{name}_{at}").items()}
    return {name: result} if hasattr(result, "detach") else {}


def module_spec(model: Any, data: Any, reading: Reading) -> tuple[ExportSpec, Any]:
    """Inputs named after the parameters of `forward`, shaped like the data's first batch."""
    parameters = list(inspect.signature(model.forward).parameters.values())
    names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in parameters if each.name in names and each.default is each.empty]
    if isinstance(data, str | os.PathLike):
        first: Any = _stored_example(Path(data), reading)
    elif is_whole(data, len(required)):
        first = data
    else:
        first = next(iter(data), None)
        if first is None:
            raise InputError("The data is empty: it has no samples. Give a few hundred typical inputs.")
        data = chain([first], data) if isinstance(data, Iterator) else data
    arrays = from_value(first, names).arrays
    found = {name: arrays[name] for name in names if name in arrays and name not in ("label", "labels")}
    order = required or names[:1] or ["input"]
    found = found or {name: arrays[key] for at, name in enumerate(order) if (key := f"arr_{at}") in arrays}
    if missing := [name for name in required or order[: not found] if name not in found]:
        raise InputError(f"The data has no array {missing[0]!r}. Name the arrays after forward's parameters.")
    weight = next((each for each in model.parameters() if each.is_floating_point()), None)
    real = np.float32 if weight is None else weight.detach().cpu().numpy().dtype
    given = {name: whole(rows) for name, rows in found.items()}
    count = next((len(array) for array in given.values() if array.ndim), 0)
    batched = [name for name, array in given.items() if array.shape[:1] == (count,)]

    def inputs(samples: int) -> dict[str, Array]:
        cut = {name: x[np.arange(samples) % count] if name in batched else x for name, x in given.items()}
        return {name: x.astype(real) if x.dtype.kind == "f" else x for name, x in cut.items()}

    def call(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        results = _flatten(model(**tensors) if names else model(*tensors.values()), "output")
        return {f"{name}_out" if name in tensors else name: tensor for name, tensor in results.items()}

    # The exporter fixes again each axis that the module's weights or code depend on.
    axes: dict[str, dict[int, str]] = {name: {} for name in given}
    for name in batched:
        others = range(1, given[name].ndim) if given[name].ndim <= 3 else ()
        axes[name] = {0: _BATCH} | {axis: f"{name}_{axis}" for axis in others}
    return ExportSpec(inputs(2), axes, call, [inputs(1), inputs(3)]), data
