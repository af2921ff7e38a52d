"""How to export an encoder-decoder model as three graphs, named as Optimum and transformers.js expect."""

from dataclasses import replace

import numpy as np

from bitwright.records import Array, DataOptions
from bitwright.records.generation import MASK, STATES
from bitwright.sources.export import examples
from bitwright.sources.export.outputs import CACHE_SIDES, cache_layers
from bitwright.sources.export.spec import (
    BATCH,
    ENCODER_LENGTH,
    PAST_LENGTH,
    TOKEN_AXES,
    ExportSpec,
    TorchTensors,
    tensors_for,
)
from bitwright.sources.export.torch_types import TorchObject
from bitwright.support.errors import InputError

_CLIP_SECONDS = (1, 1.5)  # of the example, and of the other one
_SMALLEST_VOCABULARY = 8  # the decoder's made-up tokens are below this


def writes_text(model: TorchObject) -> bool:
    """Tell whether this is an encoder with a decoder that generates, and not one that classifies."""
    config = getattr(model, "config", None)
    return bool(getattr(config, "is_encoder_decoder", False) and model.can_generate())


def with_loaded_generation_config(data_options: DataOptions, model: TorchObject) -> DataOptions:
    """Fill in the generation config that a loaded model holds, if it writes text."""
    if not writes_text(model):
        return data_options
    return data_options.filled(generation_config=model.generation_config.to_diff_dict())


def with_default_counts(data_options: DataOptions, model: TorchObject) -> DataOptions:
    """Add the counts that a config may leave to its class, if the model writes text.

    transformers.js needs them, such as the decoder's number of layers, to make the cache.
    """
    if not writes_text(model):
        return data_options
    counts = {key: value for key, value in model.config.to_diff_dict().items() if type(value) is int}
    return replace(data_options, model_config={**counts, **(data_options.model_config or {})})


def encoder_decoder_specs(model: TorchObject, data_options: DataOptions) -> list[ExportSpec]:
    """Describe the encoder, the decoder's first step and its cached step.

    Raises:
        InputError: If nothing shows the shape of the encoder's input.
    """
    encoder = _encoder_spec(model, data_options)
    (states,) = _encode(model, tensors_for(model, encoder.other_examples[0])).values()
    takes_mask = "attention_mask" in encoder.example
    return [encoder, *_decoder_specs(model, states.shape[-1], takes_mask)]


def _encode(model: TorchObject, inputs: TorchTensors) -> TorchTensors:
    return {"last_hidden_state": model.get_encoder()(**inputs)[0]}


def _encoder_spec(model: TorchObject, data_options: DataOptions) -> ExportSpec:
    main_input = model.main_input_name
    if main_input == "input_ids":
        example = examples.some_tokens(model, samples=2, length=7)
        other_example = examples.some_tokens(model, samples=1, length=11)
        return ExportSpec(example, dict.fromkeys(example, TOKEN_AXES), _encode, [other_example])

    if main_input == "pixel_values":
        first, second = examples.image_shapes(data_options, getattr(model.config, "encoder", model.config))
    elif data_options.audio_processor:
        first, second = examples.feature_shapes(data_options, *_CLIP_SECONDS)
    else:
        raise InputError(
            f"Nothing shows the shape of {main_input!r}. Name a folder with a preprocessor_config.json."
        )
    axes = {0: BATCH}
    for position in examples.varying_axes(first, second):
        axes[position] = f"{main_input}_{position}"
    example = {main_input: examples.noise(2, *first)}
    other_example = {main_input: examples.noise(1, *second)}
    return ExportSpec(example, {main_input: axes}, _encode, [other_example])


def _decoder_specs(model: TorchObject, width: int, takes_mask: bool) -> list[ExportSpec]:
    """`width` is that of the encoder's vectors."""

    def first_step(samples: int, length: int, encoded: int) -> dict[str, Array]:
        ids = np.random.default_rng(0).integers(examples.FIRST_WORD, _SMALLEST_VOCABULARY, (samples, length))
        inputs = {"input_ids": ids, STATES: examples.noise(samples, encoded, width)}
        if takes_mask:
            inputs[MASK] = examples.padded_mask(samples, encoded)
        return inputs

    def cached_step(samples: int, past: int, encoded: int) -> dict[str, Array]:
        earlier = decoder_step(model, tensors_for(model, first_step(samples, past, encoded)))
        del earlier["logits"]
        inputs = first_step(samples, 1, encoded)
        for name, tensor in earlier.items():
            inputs[name.replace("present", "past_key_values")] = tensor.cpu().numpy()
        return inputs

    encoder_axes = {name: {0: BATCH, 1: ENCODER_LENGTH} for name in (STATES, MASK)}
    first = ExportSpec(
        first_step(samples=2, length=5, encoded=7),
        {"input_ids": {0: BATCH, 1: "decoder_sequence_length"}} | encoder_axes,
        decoder_step,
        [first_step(samples=1, length=1, encoded=11), first_step(samples=3, length=9, encoded=4)],
    )

    example = cached_step(samples=2, past=3, encoded=7)
    axes = {"input_ids": {0: BATCH}} | encoder_axes
    for name in example:
        if name not in axes:
            axes[name] = {0: BATCH, 2: ENCODER_LENGTH if ".encoder." in name else PAST_LENGTH}
    other_examples = [cached_step(samples=1, past=1, encoded=11), cached_step(samples=3, past=9, encoded=4)]
    return [first, ExportSpec(example, axes, decoder_step, other_examples)]


def decoder_step(model: TorchObject, inputs: TorchTensors) -> TorchTensors:
    """Run the decoder as its graphs do.

    Args:
        model: The whole model.
        inputs: The new tokens and the encoder's vectors; and for a cached step, the earlier keys and values.

    Returns:
        The logits, [samples, tokens, vocabulary], and then each layer's keys and values. A cached step does
        not give the encoder's again.
    """
    from transformers.modeling_outputs import BaseModelOutput

    mask = {"attention_mask": inputs[MASK]} if MASK in inputs else {}
    results = model(
        encoder_outputs=BaseModelOutput(last_hidden_state=inputs[STATES]),
        **mask,
        decoder_input_ids=inputs["input_ids"],
        past_key_values=_cache_from(inputs),
        use_cache=True,
        return_dict=True,
    )

    layers_by_part = {"decoder": cache_layers(results.past_key_values.self_attention_cache)}
    is_first_step = not any(name.endswith(".decoder.key") for name in inputs)
    if is_first_step:
        layers_by_part["encoder"] = cache_layers(results.past_key_values.cross_attention_cache)
    outputs = {"logits": results.logits}
    for number, layer in enumerate(zip(*layers_by_part.values(), strict=True)):
        for part, keys_and_values in zip(layers_by_part, layer, strict=True):
            for side, tensor in zip(CACHE_SIDES, keys_and_values, strict=True):
                outputs[f"present.{number}.{part}.{side}"] = tensor
    return outputs


def _cache_from(inputs: TorchTensors) -> TorchObject:
    """Gather the inputs named `past_key_values.LAYER.PART.SIDE` into transformers' own cache."""
    import torch
    from transformers import DynamicCache, EncoderDecoderCache

    states = inputs[STATES]
    caches = {"decoder": DynamicCache(), "encoder": DynamicCache()}
    lengths = {"encoder": states.shape[1]}
    for name, keys in inputs.items():
        if not name.endswith(".key"):
            continue
        _, number, part, _ = name.split(".")
        values = inputs[f"past_key_values.{number}.{part}.value"]
        length = lengths.setdefault(part, keys.shape[2])
        for tensor in (keys, values):  # saying which axes are equal spares the exporter a symbol for each
            torch._check(tensor.shape[0] == states.shape[0])
            torch._check(tensor.shape[2] == length)
        caches[part].update(keys, values, int(number))
    return EncoderDecoderCache(caches["decoder"], caches["encoder"])
