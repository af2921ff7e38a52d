"""Loads a folder's weights into the class that its config names."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path

from bitwright.data.libraries import quietly
from bitwright.data.roles import quoted
from bitwright.records.data_options import Config
from bitwright.sources.export.torch_types import TorchObject
from bitwright.support.errors import InputError
from bitwright.support.hub import read_config

_WAY_OUT = "Load the model yourself and pass it to bitwright.quantize, or export it to ONNX."
_MOST_NAMED = 3  # weights, in a message


def _names_own_code(config: Config) -> bool:
    """Whether this config, or that of one of the model's parts, maps the model to code in a repository."""
    auto_map = config.get("auto_map") or {}
    if not isinstance(auto_map, Mapping):
        return True
    if any(key == "AutoConfig" or key.startswith("AutoModel") for key in auto_map):
        return True
    return any(_names_own_code(part) for part in config.values() if isinstance(part, Mapping))


def refuse_own_code(folder: Path, name: str) -> None:
    """Check that the model is one of transformers' own.

    Args:
        folder: Holds its config.json.
        name: What messages call it.

    Raises:
        InputError: If its own code defines it, even where transformers has a class of the same name.
    """
    if _names_own_code(read_config(folder / "config.json")):
        raise InputError(
            f"{name} needs its own code (`auto_map` in its config.json), which is never run. {_WAY_OUT}"
        )


def _model_class(name: str, config: Config, loaded_config: TorchObject, is_pooled: bool) -> TorchObject:
    import transformers

    architectures = config.get("architectures")
    if "pretrained_cfg" in config and not architectures:  # one of timm's
        model_args = getattr(loaded_config, "model_args", None) or {}
        model_args.pop("num_classes", None)  # transformers passes it too
        if loaded_config.num_labels:
            return transformers.AutoModelForImageClassification
        return transformers.AutoModel

    class_name = str(architectures[0]) if architectures else ""
    named_class = getattr(transformers, class_name, None)
    is_known = inspect.isclass(named_class) and issubclass(named_class, transformers.PreTrainedModel)
    has_head = "For" in class_name or "Head" in class_name
    if is_known and not (is_pooled and has_head):
        return named_class
    if is_pooled:  # as sentence-transformers loads it, whatever head it was pretrained with
        if loaded_config.is_encoder_decoder:
            return transformers.AutoModelForTextEncoding
        return transformers.AutoModel
    if class_name:
        raise InputError(f"{name} is a {class_name}, which is not one of transformers' classes. {_WAY_OUT}")
    return transformers.AutoModel


def load_pretrained(folder: Path, name: str, is_pooled: bool) -> tuple[TorchObject, list[str]]:
    """Like `load_as_stored`, but widen the weights to float32."""
    import torch

    model, missing_weights = load_as_stored(folder, name, is_pooled)
    return model.to(torch.float32), missing_weights


def load_as_stored(folder: Path, name: str, is_pooled: bool) -> tuple[TorchObject, list[str]]:
    """Load a checkpoint in the precision that transformers picks for it.

    Only transformers' own classes and safetensors weights are loaded, so that nothing in the folder is run.
    Call `refuse_own_code` first, to learn whether that gives the real model.

    Args:
        folder: Holds the config and the weights.
        name: What messages call the model.
        is_pooled: Whether only its token vectors are used, so that any head is left out.

    Returns:
        The model, and the names of the weights that the checkpoint lacks or has in another shape. Those are
        filled with NaN, so that any use of them shows.

    Raises:
        InputError: If the model cannot be loaded, or its class is not known.
    """
    config = read_config(folder / "config.json")
    import torch
    import transformers

    with quietly(f"Cannot load {name}", _WAY_OUT) as restore:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            restore.callback(transformers.logging.enable_progress_bar)
        loaded_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model_class = _model_class(name, config, loaded_config, is_pooled)
        model, loading_info = model_class.from_pretrained(
            os.fspath(folder),
            config=loaded_config,
            # Given as arguments, these three overrule a config that asks for a kernel from the hub.
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )

    unused_weights = sorted(loading_info["unexpected_keys"])
    if unused_weights and model_class is transformers.AutoModel and not is_pooled:
        raise InputError(
            f"The config of {name} names no class, and its weights hold a head "
            f"({quoted(unused_weights, _MOST_NAMED)}). Name the class under `architectures` in "
            "config.json, or give --pooling if you use only its token vectors."
        )

    missing_weights = _missing_weights(loading_info)
    weights = model.state_dict()
    for key in missing_weights:
        if key in weights and weights[key].is_floating_point():
            weights[key].fill_(torch.nan)
    return model, missing_weights


def _missing_weights(loading_info: TorchObject) -> list[str]:
    names = list(loading_info["missing_keys"])
    for entry in loading_info["mismatched_keys"]:
        # Some releases of transformers give the two shapes after the name.
        names.append(entry if isinstance(entry, str) else entry[0])
    return sorted(names)
