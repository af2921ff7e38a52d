"""Calls a PyTorch model, and tells which of its results are its answer."""

import inspect
import re
from collections.abc import Mapping

from bitwright.sources.export.spec import TorchTensors
from bitwright.sources.export.torch_types import TorchObject

# What transformers' models return of their inner workings. Any other tensor is taken for a head's.
_INNER_WORKINGS = re.compile(
    r".*hidden_state.*|pooler_output|extract_features|(.*_)?(loss|attentions?)|mems|mask|ids_restore"
    r"|(enc|encoder|decoder|intermediate|init|initial|auxiliary|denoising|router|past)_.*"
)
CACHE_SIDES = ("key", "value")


def has_stock_forward(model: TorchObject) -> bool:
    """Tell whether `forward` is transformers' own, and not a subclass's."""
    return bool(type(model).forward.__module__.startswith("transformers."))


def run(model: TorchObject, inputs: TorchTensors, use_cache: bool = False) -> TorchObject:
    """Call one of transformers' models or a subclass, asking for named results where it offers them."""
    parameters = inspect.signature(model.forward).parameters
    takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    options = {}
    if "return_dict" in parameters or (takes_any_keyword and has_stock_forward(model)):
        options["return_dict"] = True
    if "use_cache" in parameters:
        options["use_cache"] = use_cache
    return model(**inputs, **options)


def _is_tensor(value: object) -> bool:
    return hasattr(value, "detach")


def flatten(results: object, name: str = "output") -> TorchTensors:
    """Collect the tensors in nested results, each under its key, or under `name` and its position."""
    tensors: TorchTensors = {}
    if isinstance(results, Mapping):
        for key, item in results.items():
            tensors |= flatten(item, str(key))
    elif isinstance(results, tuple | list):
        for position, item in enumerate(results):
            tensors |= flatten(item, f"{name}_{position}")
    elif _is_tensor(results):
        tensors[name] = results
    return tensors


def head_outputs(results: TorchObject) -> list[str]:
    """Name the tensors that come from a head, in one of transformers' records of outputs."""
    tensors = [name for name, value in results.items() if _is_tensor(value)]
    return [name for name in tensors if not _INNER_WORKINGS.fullmatch(name)]


def outputs_to_keep(model: TorchObject, results: TorchObject) -> list[str]:
    """Name the outputs of the model's heads; or if it has none, its vectors."""
    names = list(flatten(results))
    if not hasattr(results, "to_tuple"):  # a subclass's own tensor, tuple or dict
        return [name for name in names if name != "loss"]
    heads = head_outputs(results)
    if heads:
        return heads
    hidden = results.get("last_hidden_state")
    pooled = results.get("pooler_output")
    if hidden is None:
        return names if pooled is None else ["pooler_output"]
    if pooled is not None and _is_an_embedding_of_its_own(model, hidden, pooled):
        return ["last_hidden_state", "pooler_output"]
    return ["last_hidden_state"]


def _is_an_embedding_of_its_own(model: TorchObject, hidden: TorchObject, pooled: TorchObject) -> bool:
    """Whether `pooled`, [samples, width], says more than the token vectors, [samples, tokens, width]."""
    if hasattr(model, "pooler"):  # that is an average, or a leftover of pretraining
        return False
    if hidden.shape[::2] != pooled.shape:
        return False
    is_one_tokens_vector = (hidden == pooled.unsqueeze(1)).all(-1).any()
    return not is_one_tokens_vector


def cache_layers(cache: TorchObject) -> list[tuple[TorchObject, TorchObject]]:
    """Give each layer's keys and values, [samples, heads, tokens, width], in any release of transformers."""
    if hasattr(cache, "layers"):
        return [(layer.keys, layer.values) for layer in cache.layers]
    return [(layer[0], layer[1]) for layer in cache]
