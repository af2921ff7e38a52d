"""Loads a folder's weights into the class that its config names."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitwright.data.libraries import quietly
from bitwright.data.roles import quoted
from bitwright.support.errors import InputError
from bitwright.support.hub import read_config

_YOURSELF = "Load the model yourself and pass it to bitwright.quantize, or export it to ONNX."


def _names_own_code(config: Mapping[str, Any]) -> bool:
    """Whether this config, or that of one of the model's parts, maps the model to code in a repository."""
    mapped = config.get("auto_map") or {}
    keys = mapped if isinstance(mapped, Mapping) else ["AutoModel"]
    if any(key == "AutoConfig" or key.startswith("AutoModel") for key in keys):
        return True
    return any(_names_own_code(part) for part in config.values() if isinstance(part, Mapping))


def refuse_own_code(folder: Path, name: str) -> None:
    """Fail if the model is defined by its own code. One of transformers' classes of that name is not it."""
    if _names_own_code(read_config(folder / "config.json")):
        raise InputError(
            f"{name} needs its own code (`auto_map` in its config.json), which is never run. {_YOURSELF}"
        )


def _model_class(name: str, config: dict[str, Any], settings: Any, pooled: bool) -> Any:
    import transformers

    if "pretrained_cfg" in config and not config.get("architectures"):
        (getattr(settings, "model_args", None) or {}).pop("num_classes", None)  # transformers passes it too
        return transformers.AutoModelForImageClassification if settings.num_labels else transformers.AutoModel
    named = str((config.get("architectures") or [""])[0])
    kind = getattr(transformers, named, None)
    known = inspect.isclass(kind) and issubclass(kind, transformers.PreTrainedModel)
    if known and not (pooled and ("For" in named or "Head" in named)):
        return kind
    if pooled:  # as sentence-transformers loads it, whatever head it was pretrained with
        return (
            transformers.AutoModelForTextEncoding if settings.is_encoder_decoder else transformers.AutoModel
        )
    if named:
        raise InputError(f"{name} is a {named}, which is not one of transformers' classes. {_YOURSELF}")
    return transformers.AutoModel


def load_pretrained(folder: Path, name: str, pooled: bool) -> tuple[Any, list[str]]:
    """The model, and the weights that the checkpoint lacks, which are NaN so that any use of them shows.

    Only transformers' own classes and safetensors weights are loaded, so that nothing in the folder is run.
    `refuse_own_code` says whether that is the model. `pooled` says that its token vectors are what is used.
    """
    config = read_config(folder / "config.json")
    import torch
    import transformers

    with quietly(f"Cannot load {name}", _YOURSELF) as restore:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            restore.callback(transformers.logging.enable_progress_bar)
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind = _model_class(name, config, settings, pooled)
        # Given as arguments, these overrule a config that asks for a kernel from the hub.
        options = {"use_safetensors": True, "trust_remote_code": False, "attn_implementation": "eager"}
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, found = kind.from_pretrained(os.fspath(folder), config=settings, **options)
    if found["unexpected_keys"] and kind is transformers.AutoModel and not pooled:
        raise InputError(
            f"The config of {name} names no class, and its weights hold a head "
            f"({quoted(sorted(found['unexpected_keys']), 3)}). Name the class under `architectures` in "
            "config.json, or give --pooling if you use only its token vectors."
        )
    misshapen = [key if isinstance(key, str) else key[0] for key in found["mismatched_keys"]]
    lacking, tensors = sorted([*found["missing_keys"], *misshapen]), model.to(torch.float32).state_dict()
    for key in lacking:
        if key in tensors and tensors[key].is_floating_point():
            tensors[key].fill_(torch.nan)
    return model, lacking
