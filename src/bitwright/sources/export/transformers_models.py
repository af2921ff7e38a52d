"""How to export one of transformers' models as one graph, where its config shows what it takes."""

import inspect

from bitwright.records import Array, DataOptions
from bitwright.sources.export.examples import feature_shapes, image_shapes, noise, some_tokens, varying_axes
from bitwright.sources.export.language_model import is_language_model, language_model_spec
from bitwright.sources.export.outputs import flatten, has_stock_forward, outputs_to_keep, run
from bitwright.sources.export.spec import (
    BATCH,
    LENGTH,
    TOKEN_AXES,
    Axes,
    ExportSpec,
    TorchTensors,
    tensors_for,
)
from bitwright.sources.export.torch_types import TorchObject

_CLIP_SECONDS = (0.5, 0.75)  # of the example, and of the other one
_WAVEFORM_LENGTHS = (8000, 9999)  # likewise, where no extractor gives the rate


def transformers_spec(model: TorchObject, data_options: DataOptions) -> ExportSpec | None:
    """Describe the export of a model of text, images or sound.

    Returns:
        None for a model that is not from transformers, or whose inputs only the data can show.
    """
    config = getattr(model, "config", None)
    main_input = getattr(model, "main_input_name", None)
    if not _required_parameters(model) <= {main_input, "attention_mask", "token_type_ids"}:
        return None
    if main_input == "input_ids" and not hasattr(config, "vision_config"):
        return language_model_spec(model) if is_language_model(model) else _text_spec(model)
    if main_input == "pixel_values" and not hasattr(config, "num_frames"):  # as a model of video has
        return _image_spec(model, data_options)
    if main_input in ("input_values", "input_features"):
        return _audio_spec(model, main_input, data_options)
    return None


def _required_parameters(model: TorchObject) -> set[str]:
    return {
        parameter.name
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    }


def _one_call_spec(
    model: TorchObject, example: dict[str, Array], axes: Axes, other_example: dict[str, Array]
) -> ExportSpec:
    """All the inputs have the same free `axes`."""
    output_names = outputs_to_keep(model, run(model, tensors_for(model, example)))

    def call(model: TorchObject, inputs: TorchTensors) -> TorchTensors:
        results = flatten(run(model, inputs))
        return {name: results[name] for name in output_names}

    return ExportSpec(example, dict.fromkeys(example, axes), call, [other_example])


def _text_spec(model: TorchObject) -> ExportSpec:
    config = model.config
    parameters = inspect.signature(model.forward).parameters
    takes_segments = "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 1
    takes_mask = "attention_mask" in parameters or (not has_stock_forward(model) and "kwargs" in parameters)

    def example(samples: int, length: int) -> dict[str, Array]:
        inputs = some_tokens(model, samples, length)
        if getattr(config, "is_encoder_decoder", False):  # its classifier reads the last end-of-text token
            inputs["input_ids"][:, [1, -2]] = config.eos_token_id
        if not takes_mask:
            del inputs["attention_mask"]
        if takes_segments:
            inputs["token_type_ids"] = inputs["input_ids"] % 2
        return inputs

    try:
        return _one_call_spec(model, example(samples=2, length=7), TOKEN_AXES, example(samples=1, length=11))
    except ValueError:
        if getattr(config, "pad_token_id", None) is not None:
            raise
    # Without a pad id, a decoder's classifier takes one text at a time.
    return _one_call_spec(model, example(samples=1, length=7), {1: LENGTH}, example(samples=1, length=11))


def _image_spec(model: TorchObject, data_options: DataOptions) -> ExportSpec:
    first, second = image_shapes(data_options, getattr(model, "config", None))
    axes = {0: BATCH}
    if first != second:
        axes |= {2: "height", 3: "width"}
    return _one_call_spec(
        model, {"pixel_values": noise(2, *first)}, axes, {"pixel_values": noise(1, *second)}
    )


def _audio_spec(model: TorchObject, main_input: str, data_options: DataOptions) -> ExportSpec | None:
    """For the features that the model's own extractor makes; without one, for a waveform if it takes that."""
    if data_options.audio_processor:
        first, second = feature_shapes(data_options, *_CLIP_SECONDS)
    elif hasattr(model.config, "conv_kernel"):  # the convolutions that read a waveform, as in wav2vec2
        first, second = [(length,) for length in _WAVEFORM_LENGTHS]
    else:
        return None
    axes = {0: BATCH}
    for position in varying_axes(first, second):
        axes[position] = LENGTH if position == 1 else f"{main_input}_{position}"
    return _one_call_spec(model, {main_input: noise(2, *first)}, axes, {main_input: noise(1, *second)})
