"""What sentence-transformers does around a model: its prompt, and the modules that follow the transformer."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitwright.data.roles import quoted
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.hub import read_config, read_json

# Each mode's key in older configs, in the order that several modes are joined in.
MODE_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
MODES = {"cls": "cls", "max": "max", "mean": "mean", "weighted": "weightedmean", "last": "lasttoken"}
"""By `Reading.pooling`."""
_CONFIGURED = ("Pooling", "Dense", "SpladePooling", "LogitScore")
_SETTINGS = "config_sentence_transformers.json"


@dataclass(frozen=True)
class Module:
    kind: str  # such as `Dense`; the whole path of a class that is not sentence-transformers' own
    path: str
    config: Mapping[str, Any]

    @property
    def modes(self) -> list[str]:
        """Of a Pooling module."""
        named = self.config.get("pooling_mode") or [x for x, key in MODE_KEYS.items() if self.config.get(key)]
        return [str(mode) for mode in named] or ["mean"] if isinstance(named, list) else [str(named)]


def _listed(folder: Path) -> Iterator[tuple[str, str]]:
    """Each module's kind and path."""
    listed = read_json(folder / "modules.json") or []
    for entry in listed if isinstance(listed, list) else [None]:
        kind, path = map(entry.get, ("type", "path")) if isinstance(entry, dict) else (None, None)
        if not isinstance(kind, str) or not isinstance(path, str) or not re.fullmatch(r"(\w[\w.-]*)?", path):
            raise InputError(f"{folder / 'modules.json'} is not a list of modules. Fetch or save it again.")
        yield kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path


def read_modules(folder: Path) -> list[Module]:
    modules = []
    for kind, path in _listed(folder):
        config = folder / path / "config.json"
        if kind in _CONFIGURED and not config.is_file():
            raise InputError(f"{folder} lacks {path}/config.json, for its {kind}. Fetch or save it again.")
        modules.append(Module(kind, path, read_config(config) if path else {}))
    return modules


def module_files(folder: Path) -> list[str]:
    """The files that the modules after the transformer may have."""
    paths = [path for kind, path in _listed(folder) if path and "Transformer" not in kind]
    return [f"{path}/{name}" for path in paths for name in ("config.json", "model.safetensors")]


def pooling_module(folder: Path) -> Module | None:
    return next((module for module in read_modules(folder) if module.kind == "Pooling"), None)


def pooling(folder: Path) -> str | None:
    """As a `Reading.pooling`, if there is one mode. A sum over the length's root points as the mean does."""
    names = {mode: how for how, mode in MODES.items()} | {"mean_sqrt_len_tokens": "mean"}
    module = pooling_module(folder)
    return names.get(module.modes[0]) if module and len(module.modes) == 1 else None


def kept_width(folder: Path) -> Any:
    return read_config(folder / _SETTINGS).get("truncate_dim")


def prompt(folder: Path, asked: str | None) -> str | None:
    """The text to put first: the user's, the one that they named, or the one that `encode` uses."""
    settings = read_config(folder / _SETTINGS)
    prompts, name = settings.get("prompts") or {}, settings.get("default_prompt_name")
    if asked is not None:
        return str(prompts[asked] or "") if asked in prompts else asked
    if text := prompts[name] if name else None:
        assume("prompt", f"{text!r}, the model's default")
    elif others := [name for name in prompts if prompts[name]]:
        assume("prompt", f"none; --prompt takes one of the model's {quoted(others)}")
    return text or None
