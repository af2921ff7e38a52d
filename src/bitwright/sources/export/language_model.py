"""How to export a language model with its cache.

The names are those that the generation loops of ONNX Runtime, Optimum and transformers.js expect.
"""

import numpy as np

from bitwright.records import Array
from bitwright.sources.export.examples import position_ids, some_tokens
from bitwright.sources.export.outputs import CACHE_SIDES, cache_layers, outputs_to_keep, run
from bitwright.sources.export.spec import (
    BATCH,
    PAST_LENGTH,
    TOKEN_AXES,
    TOTAL_LENGTH,
    ExportSpec,
    TorchTensors,
    tensors_for,
)
from bitwright.sources.export.torch_types import TorchObject

_PAST = "past_key_values."
_CACHE_DEVIATION = 0.1  # of the made-up keys and values. By hand


def is_language_model(model: TorchObject) -> bool:
    """Tell whether all that the model gives is each next token's logits, and a cache."""
    is_masked = any("MaskedLM" in base.__name__ for base in type(model).__mro__)
    if not model.can_generate() or is_masked:
        return False
    results = run(model, tensors_for(model, some_tokens(model, samples=1, length=2)), use_cache=True)
    has_cache = getattr(results, "past_key_values", None) is not None
    return outputs_to_keep(model, results) == ["logits"] and has_cache


def language_model_spec(model: TorchObject) -> ExportSpec:
    """Describe one graph that reads new tokens after a cache of any length, which may be empty."""
    import torch

    two_tokens = torch.ones((1, 2), dtype=torch.int64, device=model.device)
    cache = model(input_ids=two_tokens, use_cache=True).past_key_values
    templates = {name: tensor.cpu().numpy() for name, tensor in _named_tensors(cache, _PAST).items()}

    def example(samples: int, length: int, past: int) -> dict[str, Array]:
        inputs = some_tokens(model, samples, length, past)
        inputs["position_ids"] = position_ids(samples, length, past)
        rng = np.random.default_rng(0)
        for name, template in templates.items():
            shape = (samples, template.shape[1], past, template.shape[3])
            inputs[name] = rng.normal(0, _CACHE_DEVIATION, shape).astype(template.dtype)
        return inputs

    axes = {
        "input_ids": TOKEN_AXES,
        "position_ids": TOKEN_AXES,
        "attention_mask": {0: BATCH, 1: TOTAL_LENGTH},
    }
    axes |= {name: {0: BATCH, 2: PAST_LENGTH} for name in templates}
    other_examples = [example(samples=3, length=7, past=0), example(samples=1, length=1, past=9)]
    return ExportSpec(example(samples=2, length=5, past=3), axes, _step, other_examples)


def _named_tensors(cache: TorchObject, prefix: str) -> TorchTensors:
    tensors = {}
    for number, layer in enumerate(cache_layers(cache)):
        for side, tensor in zip(CACHE_SIDES, layer, strict=True):
            tensors[f"{prefix}{number}.{side}"] = tensor
    return tensors


def _step(model: TorchObject, inputs: TorchTensors) -> TorchTensors:
    import torch
    from transformers import DynamicCache

    samples, length = inputs["input_ids"].shape
    past = inputs[f"{_PAST}0.key"].shape[2]
    cached = [tensor for name, tensor in inputs.items() if name.startswith(_PAST)]
    # Saying which axes are equal spares the exporter a symbol for each, which is slow in a deep model.
    for tensor in cached:
        torch._check(tensor.shape[0] == samples)
        torch._check(tensor.shape[2] == past)
    torch._check(inputs["position_ids"].shape[1] == length)

    cache = DynamicCache()
    for number in range(len(cached) // len(CACHE_SIDES)):
        cache.update(inputs[f"{_PAST}{number}.key"], inputs[f"{_PAST}{number}.value"], number)
    results = model(
        input_ids=inputs["input_ids"],
        attention_mask=inputs["attention_mask"],
        position_ids=inputs["position_ids"],
        past_key_values=cache,
        use_cache=True,
        return_dict=True,
    )
    return {"logits": results.logits} | _named_tensors(results.past_key_values, "present.")
