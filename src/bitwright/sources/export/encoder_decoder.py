"""Exports an encoder-decoder model as three graphs, named as Optimum and transformers.js expect."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.data.audio.features import extractor
from bitwright.records import Array, DataOptions
from bitwright.records.generation import ENCODER, MASK, STATES
from bitwright.sources.export.module import exporting, write_graph
from bitwright.sources.export.specs import (
    BATCH,
    PAST,
    SEQUENCES,
    ExportSpec,
    cache_layers,
    image_sizes,
    noise,
    some_tokens,
    tensors_for,
)
from bitwright.support.errors import InputError
from bitwright.support.events import assume

_SOURCE = "encoder_sequence_length"
_SIDES = ("key", "value")


def writes(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False) and model.can_generate())


def _encoder_spec(model: Any, data_options: DataOptions) -> ExportSpec:
    def call(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        return {"last_hidden_state": model.get_encoder()(**inputs)[0]}

    lead, config = model.main_input_name, getattr(model.config, "encoder", model.config)
    if lead == "input_ids":
        example, trial = some_tokens(model, 2, 7), some_tokens(model, 1, 11)
        return ExportSpec(example, dict.fromkeys(example, SEQUENCES), call, [trial])
    if lead == "pixel_values":
        shapes = [(getattr(config, "num_channels", 3), *size) for size in image_sizes(data_options, config)]
    elif data_options.audio_processor:
        own = extractor(data_options)
        shapes = [own(noise(int(seconds * own.rate))).shape for seconds in (1, 1.5)]
    else:
        raise InputError(
            f"Nothing shows the shape of {lead!r}. Name a folder with a preprocessor_config.json."
        )
    free = {axis: f"{lead}_{axis}" for axis, (a, b) in enumerate(zip(*shapes, strict=True), 1) if a != b}
    example, trial = ({lead: noise(count, *shape)} for count, shape in zip((2, 1), shapes, strict=True))
    return ExportSpec(example, {lead: {0: BATCH} | free}, call, [trial])


def _step(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The first step, or a cached one, which does not give the encoder's keys and values again."""
    import torch
    from transformers import DynamicCache, EncoderDecoderCache
    from transformers.modeling_outputs import BaseModelOutput

    caches, states = {"decoder": DynamicCache(), "encoder": DynamicCache()}, given[STATES]
    lengths = {"encoder": states.shape[1]}
    for name in (name for name in given if name.endswith(".key")):
        _, number, part, _ = name.split(".")
        pair = [given[name.replace(".key", f".{side}")] for side in _SIDES]
        for tensor in pair:  # saying which axes are equal spares the exporter a symbol for each
            torch._check(tensor.shape[0] == states.shape[0])
            torch._check(tensor.shape[2] == lengths.setdefault(part, tensor.shape[2]))
        caches[part].update(*pair, int(number))
    results = model(
        encoder_outputs=BaseModelOutput(last_hidden_state=states),
        **({"attention_mask": given[MASK]} if MASK in given else {}),
        decoder_input_ids=given["input_ids"],
        past_key_values=EncoderDecoderCache(*caches.values()),
        use_cache=True,
        return_dict=True,
    )
    found, made = results.past_key_values, {"logits": results.logits}
    parts = {"decoder": found.self_attention_cache}
    parts |= {} if "decoder" in lengths else {"encoder": found.cross_attention_cache}
    for place, layer in enumerate(zip(*map(cache_layers, parts.values()), strict=True)):
        for part, pair in zip(parts, layer, strict=True):
            made |= {f"present.{place}.{part}.{side}": x for side, x in zip(_SIDES, pair, strict=True)}
    return made


def _decoder_specs(model: Any, width: int, masked: bool) -> tuple[ExportSpec, ExportSpec]:
    def first(samples: int, length: int, source: int) -> dict[str, Array]:
        mask = np.ones((samples, source), np.int64)
        mask[1:, -1] = 0  # with no padding in the example, a model may drop its mask
        ids = np.random.default_rng(0).integers(3, 8, (samples, length))
        return {"input_ids": ids, STATES: noise(samples, source, width)} | ({MASK: mask} if masked else {})

    def cached(samples: int, past: int, source: int) -> dict[str, Array]:
        _, *present = _step(model, tensors_for(model, first(samples, past, source))).items()
        pasts = {name.replace("present", "past_key_values"): x.cpu().numpy() for name, x in present}
        return first(samples, 1, source) | pasts

    axes = {"input_ids": {0: BATCH, 1: "decoder_sequence_length"}}
    axes |= {name: {0: BATCH, 1: _SOURCE} for name in (STATES, MASK)}
    example = cached(2, 3, 7)
    later = {name: {0: BATCH, 2: _SOURCE if ".encoder." in name else PAST} for name in example}
    return (
        ExportSpec(first(2, 5, 7), axes, _step, [first(1, 1, 11), first(3, 9, 4)]),
        ExportSpec(
            example, later | axes | {"input_ids": {0: BATCH}}, _step, [cached(1, 1, 11), cached(3, 9, 4)]
        ),
    )


def export_pair(
    model: Any, data_options: DataOptions, folder: Path, lacking: Sequence[str] = ()
) -> list[Path]:
    """The encoder, the decoder's first step and its cached one."""
    paths = [folder / f"{name}.onnx" for name in (ENCODER, "decoder_model", "decoder_with_past_model")]
    with exporting(model):
        spec = _encoder_spec(model, data_options)
        (states,) = spec.call(model, tensors_for(model, spec.trials[0])).values()
        specs = spec, *_decoder_specs(model, states.shape[-1], "attention_mask" in spec.example)
        for spec, path in zip(specs, paths, strict=True):
            write_graph(model, spec, path, lacking)
    assume("export", f"{type(model).__name__}, as an encoder and a merged decoder")
    return paths
