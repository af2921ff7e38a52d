"""Writes the configs and the tokenizer of a hub's folder, so that its clients run the model as measured."""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from bitwright.data.text import tokenizer_files
from bitwright.graph.save import data_file
from bitwright.records.data_options import Config
from bitwright.sources.folder import companions, folder_files
from bitwright.sources.sentence import modules as sentence_modules
from bitwright.sources.sentence.modules import MODE_BY_POOLING, MODE_FLAGS
from bitwright.sources.source import Source
from bitwright.support.errors import InputError
from bitwright.support.hub import read_config

_HINTS = "transformers.js_config"
_MEASURED_MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
"""The modules.json of a model that had none, and was measured with a pooling."""


def write_companions(source: Source, draft: Path) -> None:
    """Fill the folder `draft` with all that a client needs beside the graphs."""
    data_options = source.data_options
    if source.folder:
        _copy_companions(source.folder, source.driver_files, draft)
        if data_options.pooling:
            _write_pooling(data_options.pooling, draft)
    if data_options.generation_config:  # such a model cannot run without them, and may have had no folder
        _complete_config(draft / "config.json", data_options.model_config)
        _complete_config(draft / "generation_config.json", data_options.generation_config)


def write_loading_hints(draft: Path, graphs: Sequence[Path]) -> None:
    """Renew the hints to transformers.js in a config.json. The old ones name the original's files.

    Args:
        draft: The folder.
        graphs: Its graphs, which have been written.
    """
    config = read_config(draft / "config.json")
    old_hints = config.get(_HINTS)
    hints: dict[str, object] = {}
    if isinstance(old_hints, dict) and "free_dimension_overrides" in old_hints:
        hints["free_dimension_overrides"] = old_hints["free_dimension_overrides"]
    with_data_files = {graph.name: True for graph in graphs if data_file(graph).exists()}
    if with_data_files:
        hints["dtype"] = "fp32"  # which means the name without a suffix, the only one that its data file fits
        hints["use_external_data_format"] = with_data_files if len(graphs) > 1 else True

    needs_change = bool(hints) or _HINTS in config
    if not config or not needs_change:
        return
    config.pop(_HINTS, None)
    if hints:
        config[_HINTS] = hints
    write_json(draft / "config.json", config)


def write_json(path: Path, value: object) -> None:
    """Write a config into a folder that is being drafted."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def _copy_companions(folder: Path, driver_files: Sequence[str], draft: Path) -> None:
    files = folder_files(folder)
    wanted = [*companions(files), *sentence_modules.module_files(folder), *driver_files]
    for name in wanted:
        if name in files:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, draft / name)

    has_tokenizer = any(name in files for name in tokenizer_files.FILES)
    if has_tokenizer and "tokenizer.json" not in files:
        try:
            description = tokenizer_files.describe(folder)
        except InputError as error:
            logging.getLogger(__name__).info("The folder gets no tokenizer.json: %s", error)
        else:
            (draft / "tokenizer.json").write_text(json.dumps(description), "utf-8")


def _write_pooling(pooling: str, draft: Path) -> None:
    """So that sentence-transformers pools as the model was measured."""
    module = sentence_modules.pooling_module(draft)
    width = read_config(draft / "config.json").get("hidden_size")
    chosen = MODE_BY_POOLING[pooling]
    flags = {flag: mode == chosen for mode, flag in MODE_FLAGS.items()}
    if module and module.path and pooling != sentence_modules.pooling(draft):
        changes = {"pooling_mode": chosen} if "pooling_mode" in module.config else flags
        write_json(draft / module.path / "config.json", {**module.config, **changes})
    elif width and not (draft / "modules.json").exists():
        write_json(draft / "modules.json", _MEASURED_MODULES)
        write_json(draft / "1_Pooling" / "config.json", {"word_embedding_dimension": width, **flags})


def _complete_config(path: Path, config: Config | None) -> None:
    """Write a config, unless the file that was copied there has all its keys."""
    if config and not config.keys() <= read_config(path).keys():
        write_json(path, config)
