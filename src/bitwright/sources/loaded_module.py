"""What a torch module that the user loaded tells of itself. Nothing here imports torch."""

import os
from pathlib import Path

from bitwright.data.libraries import quietly
from bitwright.records.data_options import Config
from bitwright.sources.export.torch_types import TorchObject
from bitwright.support.errors import InputError


def is_torch_module(model: object) -> bool:
    return any(base.__module__ == "torch.nn.modules.module" for base in type(model).__mro__)


def is_sentence_transformer(model: TorchObject) -> bool:
    return type(model).__module__.startswith("sentence_transformers.") and hasattr(model, "save_pretrained")


def _is_from_transformers(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")


def save_sentence_transformer(model: TorchObject, folder: Path) -> None:
    """Save one of sentence-transformers' models, so that it can be read like any other folder.

    Raises:
        InputError: If it cannot be saved, or holds a subclass, which would load again as its base class.
    """
    name = type(model).__name__
    for module in model.modules():
        kind = type(module)
        is_pretrained_model = any(base.__name__ == "PreTrainedModel" for base in kind.__mro__)
        if is_pretrained_model and not _is_from_transformers(kind):
            raise InputError(
                f"The {name} holds a {kind.__name__}, which is not one of transformers' "
                "classes. Pass that module itself with `pooling`, or export the whole model to ONNX."
            )
    with quietly(f"Cannot save the {name}", "Give the folder that it came from."):
        model.save_pretrained(os.fspath(folder), create_model_card=False)


def config_of(model: TorchObject) -> Config:
    """Return what the config.json of one of transformers' or timm's models would hold. Others have none."""
    config: dict[str, object] = {}
    if hasattr(getattr(model, "config", None), "to_dict"):
        config = model.config.to_dict()
    if config:
        # A config keeps the class of the checkpoint that the model started from, which may be another.
        nearest_class = next(filter(_is_from_transformers, type(model).__mro__), type(model))
        config["architectures"] = [nearest_class.__name__]
        return config
    if isinstance(getattr(model, "pretrained_cfg", None), dict):
        return {"pretrained_cfg": model.pretrained_cfg}
    return {}


def folder_of(model: TorchObject) -> Path | None:
    """Return the folder that the model was loaded from, if it remembers one."""
    name_or_path = getattr(model, "name_or_path", None)
    if name_or_path and Path(name_or_path).is_dir():
        return Path(name_or_path)
    return None
