"""Reads sentence-transformers' files: the prompt, and the modules that follow the transformer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bitwright.data.roles import quoted
from bitwright.records.data_options import Config
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.hub import read_config, read_json

MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each pooling mode's key in older configs, in the order that several modes are joined in."""
MODE_BY_POOLING = {
    "cls": "cls",
    "max": "max",
    "mean": "mean",
    "weighted": "weightedmean",
    "last": "lasttoken",
}
"""sentence-transformers' name for each value of `DataOptions.pooling`."""

_KINDS_WITH_CONFIG = ("Pooling", "Dense", "SpladePooling", "LogitScore")
_SETTINGS_FILE = "config_sentence_transformers.json"
_OWN_FOLDER_OR_CHILD = re.compile(r"(\w[\w.-]*)?")


@dataclass(frozen=True)
class Module:
    """One entry of a modules.json."""

    kind: str
    """Such as `Dense`. For a class that is not sentence-transformers' own, its whole dotted path."""
    path: str
    """The sub-folder with its files. It is empty for a module in the model's own folder."""
    config: Config

    @property
    def modes(self) -> list[str]:
        """The modes of a Pooling module, whose vectors are joined end to end."""
        named = self.config.get("pooling_mode")
        if not named:
            flagged = [mode for mode, flag in MODE_FLAGS.items() if self.config.get(flag)]
            return flagged or ["mean"]
        if isinstance(named, list):
            return [str(mode) for mode in named]
        return [str(named)]


def _kinds_and_paths(folder: Path) -> Iterator[tuple[str, str]]:
    file = folder / "modules.json"
    malformed = f"{file} is not a list of modules. Fetch or save it again."
    entries = read_json(file) or []
    if not isinstance(entries, list):
        raise InputError(malformed)
    for entry in entries:
        match entry:
            case {"type": str(kind), "path": str(path)} if _OWN_FOLDER_OR_CHILD.fullmatch(path):
                if kind.startswith("sentence_transformers."):
                    kind = kind.rpartition(".")[2]
                yield kind, path
            case _:
                raise InputError(malformed)


def read_modules(folder: Path) -> list[Module]:
    """Read the modules that a folder lists, in the order that they run. There are none without a list.

    Raises:
        InputError: If the list is malformed, or a module lacks its config.
    """
    modules = []
    for kind, path in _kinds_and_paths(folder):
        config_file = folder / path / "config.json"
        if kind in _KINDS_WITH_CONFIG and not config_file.is_file():
            raise InputError(f"{folder} lacks {path}/config.json, for its {kind}. Fetch or save it again.")
        config = read_config(config_file) if path else {}
        modules.append(Module(kind, path, config))
    return modules


def module_files(folder: Path) -> list[str]:
    """Name the files that the modules after the transformer may have. Only the list itself is read.

    Raises:
        InputError: If the list is malformed.
    """
    files = []
    for kind, path in _kinds_and_paths(folder):
        if path and "Transformer" not in kind:
            files += [f"{path}/config.json", f"{path}/model.safetensors"]
    return files


def pooling_module(folder: Path) -> Module | None:
    """Return the folder's first Pooling module, if it has one."""
    return next((module for module in read_modules(folder) if module.kind == "Pooling"), None)


def pooling(folder: Path) -> str | None:
    """Return how the folder pools as a value of `DataOptions.pooling`, or None if no one value says it."""
    module = pooling_module(folder)
    if module is None or len(module.modes) != 1:
        return None
    (mode,) = module.modes
    if mode == "mean_sqrt_len_tokens":
        return "mean"  # a sum over the root of the length points as the mean does
    pooling_by_mode = {mode: option for option, mode in MODE_BY_POOLING.items()}
    return pooling_by_mode.get(mode)


def truncated_width(folder: Path) -> object:
    """Return the setting for how many of an embedding's values are kept, unchecked. None keeps all."""
    return read_config(folder / _SETTINGS_FILE).get("truncate_dim")


def prompt(folder: Path, asked: str | None) -> str | None:
    """Choose the text to put before each sample.

    Args:
        folder: The model's.
        asked: The user's own text, or the name of one of the model's prompts. None takes the one that
            sentence-transformers' `encode` uses.
    """
    settings = read_config(folder / _SETTINGS_FILE)
    prompts = settings.get("prompts") or {}
    if asked is not None:
        return str(prompts[asked] or "") if asked in prompts else asked

    default_name = settings.get("default_prompt_name")
    default: str | None = prompts[default_name] if default_name else None
    if default:
        assume("prompt", f"{default!r}, the model's default")
        return default
    offered = [name for name in prompts if prompts[name]]
    if offered:
        assume("prompt", f"none; --prompt takes one of the model's {quoted(offered)}")
    return None
