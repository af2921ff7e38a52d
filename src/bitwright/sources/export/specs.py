"""What to feed a PyTorch model as it is exported, and which of its results to keep."""

import inspect
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bitwright.data.arrays.named import from_value, is_whole, whole
from bitwright.data.audio.features import extractor
from bitwright.data.images.own_processor import own_processor
from bitwright.data.images.preprocessing import IMAGE_SUFFIXES, both_sides
from bitwright.data.sources import having, list_files
from bitwright.records import Array, DataOptions
from bitwright.support.errors import InputError
from bitwright.support.npz import open_arrays

BATCH, PAST = "batch_size", "past_sequence_length"
SEQUENCES = {0: BATCH, 1: "sequence_length"}
# What transformers' models return of their workings. Any other tensor is taken for a head's.
_WORKINGS = re.compile(
    r".*hidden_state.*|pooler_output|extract_features|(.*_)?(loss|attentions?)|mems|mask|ids_restore"
    r"|(enc|encoder|decoder|intermediate|init|initial|auxiliary|denoising|router|past)_.*"
)
_PROBES = ((480, 640), (600, 400))  # images of two aspects, to see whether a processor's size follows them


@dataclass(frozen=True, eq=False)
class ExportSpec:
    example: dict[str, Array]
    axes: dict[str, dict[int, str]]  # for each input, the axes to leave free if the model allows it
    call: Callable[[Any, dict[str, Any]], dict[str, Any]]
    trials: Sequence[dict[str, Array]]  # inputs of other shapes, to check the export on


def _run(model: Any, inputs: dict[str, Any], cache: bool = False) -> Any:
    parameters = inspect.signature(model.forward).parameters
    open_ended = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    options = (
        {"return_dict": True} if "return_dict" in parameters or (open_ended and _is_stock(model)) else {}
    )
    return model(**inputs, **options, **({"use_cache": cache} if "use_cache" in parameters else {}))


def _is_stock(model: Any) -> bool:
    """Whether `forward` is transformers' own, and not a subclass's."""
    return bool(type(model).forward.__module__.startswith("transformers."))


def _heads(results: Any) -> list[str]:
    """Of one of transformers' records of outputs."""
    return [
        name for name, value in results.items() if hasattr(value, "detach") and not _WORKINGS.fullmatch(name)
    ]


def _wanted(model: Any, results: Any) -> list[str]:
    """The outputs of the model's heads; if it has none, its vectors."""
    tensors = _flatten(results, "output")
    if not hasattr(results, "to_tuple"):  # a subclass's own tensor, tuple or dict
        return [name for name in tensors if name != "loss"]
    if heads := _heads(results):
        return heads
    hidden, pooled = results.get("last_hidden_state"), results.get("pooler_output")
    if hidden is None:
        return list(tensors) if pooled is None else ["pooler_output"]
    # A `pooler` is an average or a leftover of pretraining, and a row of the vectors is no news.
    news = pooled is not None and not hasattr(model, "pooler") and hidden.shape[::2] == pooled.shape
    news = news and not (hidden == pooled.unsqueeze(1)).all(-1).any()
    return ["last_hidden_state", *["pooler_output"] * news]


def tensors_for(model: Any, arrays: Mapping[str, Any]) -> dict[str, Any]:
    import torch

    device = next((weight.device for weight in model.parameters()), "cpu")
    return {name: torch.from_numpy(np.array(array)).to(device) for name, array in arrays.items()}


def _heads_spec(
    model: Any, example: dict[str, Array], axes: dict[int, str], trial: dict[str, Array]
) -> ExportSpec:
    names = _wanted(model, _run(model, tensors_for(model, example)))

    def call(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        results = _flatten(_run(model, inputs), "output")
        return {name: results[name] for name in names}

    return ExportSpec(example, dict.fromkeys(example, axes), call, [trial])


def some_tokens(model: Any, samples: int, length: int, past: int = 0) -> dict[str, Array]:
    ids = np.random.default_rng(0).integers(3, min(model.config.vocab_size, 1000), (samples, length))
    mask = np.ones((samples, past + length), np.int64)
    mask[1:, -1] = 0  # with no padding in the example, a model may drop its mask
    return {"input_ids": ids, "attention_mask": mask}


def cache_layers(cache: Any) -> list[tuple[Any, Any]]:
    if hasattr(cache, "layers"):
        return [(layer.keys, layer.values) for layer in cache.layers]
    return [(layer[0], layer[1]) for layer in cache]


def _decoder_spec(model: Any) -> ExportSpec:
    """With the names that ONNX Runtime's, Optimum's and transformers.js's generation loops expect."""
    import torch
    from transformers import DynamicCache

    probe = torch.ones((1, 2), dtype=torch.int64, device=model.device)
    layers = cache_layers(model(input_ids=probe, use_cache=True).past_key_values)
    caches = {
        f"{number}.{side}": tensor.cpu().numpy()
        for number, layer in enumerate(layers)
        for side, tensor in zip(("key", "value"), layer, strict=True)
    }

    def inputs(samples: int, length: int, past: int) -> dict[str, Array]:
        made, rng = some_tokens(model, samples, length, past), np.random.default_rng(0)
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
        present = chain.from_iterable(cache_layers(results.past_key_values))
        return {"logits": results.logits} | {f"present.{n}": x for n, x in zip(caches, present, strict=True)}

    axes = dict.fromkeys(("input_ids", "position_ids"), SEQUENCES)
    axes["attention_mask"] = {0: BATCH, 1: "total_sequence_length"}
    axes |= {f"past_key_values.{name}": {0: BATCH, 2: PAST} for name in caches}
    return ExportSpec(inputs(2, 5, 3), axes, call, [inputs(3, 7, 0), inputs(1, 1, 9)])


def _generates(model: Any) -> bool:
    """Whether all that it gives is each next token's logits, and a cache."""
    if not model.can_generate() or any("MaskedLM" in kind.__name__ for kind in type(model).__mro__):
        return False
    results = _run(model, tensors_for(model, some_tokens(model, 1, 2)), cache=True)
    return _wanted(model, results) == ["logits"] and getattr(results, "past_key_values", None) is not None


def _encoder_spec(model: Any) -> ExportSpec:
    parameters, config = inspect.signature(model.forward).parameters, model.config
    segmented = "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 1
    masked = "attention_mask" in parameters or (not _is_stock(model) and "kwargs" in parameters)

    def inputs(samples: int, length: int) -> dict[str, Array]:
        made = some_tokens(model, samples, length)
        if getattr(config, "is_encoder_decoder", False):  # its classifier reads the last end-of-text token
            made["input_ids"][:, [1, -2]] = config.eos_token_id
        if not masked:
            del made["attention_mask"]
        return made | ({"token_type_ids": made["input_ids"] % 2} if segmented else {})

    try:
        return _heads_spec(model, inputs(2, 7), SEQUENCES, inputs(1, 11))
    except ValueError:
        if getattr(config, "pad_token_id", None) is not None:
            raise
    # Without a pad id, a decoder's classifier takes one text at a time.
    return _heads_spec(model, inputs(1, 7), {1: SEQUENCES[1]}, inputs(1, 11))


def _frame(data_options: DataOptions) -> tuple[int, int] | None:
    """The size of every image, if the options fix one."""
    exact = data_options.letterbox or isinstance(data_options.resize, tuple)
    return both_sides(size) if (size := data_options.crop or (exact and data_options.resize)) else None


def noise(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def image_sizes(data_options: DataOptions, config: Any) -> list[tuple[int, ...]]:
    """Two sizes that the images may come in. They are equal if all images have one size."""
    try:
        if own := own_processor(data_options.image_processor):
            return [own(Image.new("RGB", size))["pixel_values"].shape[1:] for size in _PROBES]
    except InputError as error:  # raised again if the data turns out to be images
        logging.getLogger(__name__).info("The image processor does not show the size: %s", error)
    side = getattr(config, "image_size", None)
    usual = both_sides(side) if isinstance(side, int) else tuple(side or (224, 224))
    frame = _frame(data_options) or (None if data_options.resize else usual)
    return [frame, frame] if frame else [(256, 320), (352, 288)]


def _audio_spec(model: Any, lead: str, data_options: DataOptions) -> ExportSpec | None:
    """For the features that the model's own extractor makes; without one, for a waveform if it takes that."""
    if data_options.audio_processor:
        own = extractor(data_options)
        first, second = (own(noise(int(seconds * own.rate))).shape for seconds in (0.5, 0.75))
    elif hasattr(model.config, "conv_kernel"):  # the convolutions that read a waveform, as in wav2vec2
        first, second = (8000,), (9999,)
    else:
        return None
    axes = {0: BATCH}
    for position, (one, other) in enumerate(zip(first, second, strict=True), 1):
        if one != other:
            axes[position] = SEQUENCES.get(position, f"{lead}_{position}")
    return _heads_spec(model, {lead: noise(2, *first)}, axes, {lead: noise(1, *second)})


def transformers_spec(model: Any, data_options: DataOptions) -> ExportSpec | None:
    """None for a model that is not from transformers, or whose inputs only the data can show."""
    config, lead = getattr(model, "config", None), getattr(model, "main_input_name", None)
    parameters = inspect.signature(model.forward).parameters.values()
    required = {x.name for x in parameters if x.default is x.empty and x.kind == x.POSITIONAL_OR_KEYWORD}
    if not required <= {lead, "attention_mask", "token_type_ids"}:
        return None
    if lead == "input_ids" and not hasattr(config, "vision_config"):
        return _decoder_spec(model) if _generates(model) else _encoder_spec(model)
    if lead == "pixel_values" and not hasattr(config, "num_frames"):  # only the data shows a video's shape
        (first, second), channels = image_sizes(data_options, config), getattr(config, "num_channels", 3)
        axes = {0: BATCH} if first == second else {0: BATCH, 2: "height", 3: "width"}
        return _heads_spec(
            model, {lead: noise(2, channels, *first)}, axes, {lead: noise(1, channels, *second)}
        )
    if lead in ("input_values", "input_features"):
        return _audio_spec(model, lead, data_options)
    return None


def _stored_example(path: Path, data_options: DataOptions) -> Mapping[str, Array]:
    files = list_files(path) if path.is_dir() else [path]
    if archives := having(files, ".npz", ".npy"):
        with open_arrays(archives[0]) as arrays:
            return {name: rows[:3] if rows.ndim else whole(rows) for name, rows in arrays.items()}
    if (frame := _frame(data_options)) and having(files, *IMAGE_SUFFIXES):
        return {"arr_0": noise(2, 3, *frame)}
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


def module_spec(model: Any, data: Any, data_options: DataOptions) -> tuple[ExportSpec, Any]:
    """Inputs named after the parameters of `forward`, shaped like the data's first batch."""
    parameters = list(inspect.signature(model.forward).parameters.values())
    names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in parameters if each.name in names and each.default is each.empty]
    if data is None:
        raise InputError(f"Only data can show the inputs of {type(model).__name__}. Give some samples.")
    if isinstance(data, str | os.PathLike):
        first: Any = _stored_example(Path(data), data_options)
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
        returned = model(**tensors) if names else model(*tensors.values())
        results = _flatten(returned, "output")
        if hasattr(model, "main_input_name") and _is_stock(model):
            results = {name: results[name] for name in _heads(returned) or results}
        return {f"{name}_out" if name in tensors else name: tensor for name, tensor in results.items()}

    # The exporter fixes again each axis that the module's weights or code depend on.
    axes: dict[str, dict[int, str]] = {name: {} for name in given}
    for name in batched:
        others = range(1, given[name].ndim) if given[name].ndim <= 3 else ()
        axes[name] = {0: BATCH} | {axis: f"{name}_{axis}" for axis in others}
    return ExportSpec(inputs(2), axes, call, [inputs(1), inputs(3)]), data
