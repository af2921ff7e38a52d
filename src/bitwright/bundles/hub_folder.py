"""Writes the drop-in folder: the model under its conventional names, with its configs and tokenizer."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

import onnx

from bitwright.bundles.card import model_card
from bitwright.bundles.replacing import check_replaceable, replacing
from bitwright.data.text.tokenizer_files import FILES as TOKENIZER_FILES
from bitwright.data.text.tokenizer_files import describe
from bitwright.graph.save import data_file, pointing_at
from bitwright.records import DataOptions
from bitwright.sources import sentence_modules
from bitwright.sources.folder import companions, folder_files
from bitwright.sources.resolve import Source
from bitwright.sources.sentence_modules import MODE_KEYS, MODES
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike
from bitwright.support.hub import read_config, repository_of

MODEL = Path("onnx", "model.onnx")  # what sentence-transformers, Optimum and transformers.js under Node load
_HINTS = "transformers.js_config"


def graph_files(source: Source) -> list[Path]:
    """Within the folder. The reports lie beside the last."""
    return [MODEL.with_stem(role.stem) for role in source.driver.roles]


def in_browser(graph: Path) -> Path:
    """The name that transformers.js asks for there."""
    return graph.with_stem(f"{graph.stem}_quantized")


def check_folder(source: Source, out: PathLike, exempt: Collection[str] = ()) -> None:
    """Fail now if `out` cannot be written, or holds anything but an earlier result as it was written.

    Args:
        source: The model, which must not lie in `out`.
        out: The folder, which need not exist.
        exempt: Names of files in it that may have been edited.
    """
    for given in filter(None, (source.folder, source.graphs[0].parent)):
        if given.resolve().is_relative_to(os.path.realpath(out)):
            raise InputError(f"The output {out} holds the model itself. Choose another folder.")
    check_replaceable(out, exempt)


def _write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def _write_pooling(how: str, draft: Path) -> None:
    """So that sentence-transformers pools as the model was measured."""
    module, width = (
        sentence_modules.pooling_module(draft),
        read_config(draft / "config.json").get("hidden_size"),
    )
    modes = {key: mode == MODES[how] for mode, key in MODE_KEYS.items()}
    if module and module.path and how != sentence_modules.pooling(draft):
        chosen = {"pooling_mode": MODES[how]} if "pooling_mode" in module.config else modes
        _write_json(draft / module.path / "config.json", {**module.config, **chosen})
    elif width and not (draft / "modules.json").exists():
        modules = [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate((("", "Transformer"), ("1_Pooling", "Pooling")))
        ]
        _write_json(draft / "modules.json", modules)
        _write_json(draft / "1_Pooling" / "config.json", {"word_embedding_dimension": width, **modes})


def _copy_companions(source: Source, folder: Path, draft: Path) -> None:
    files = folder_files(folder)
    for name in [*companions(files), *filter(files.__contains__, sentence_modules.module_files(folder))]:
        (draft / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, draft / name)
    if "tokenizer.json" not in files and not set(TOKENIZER_FILES).isdisjoint(files):
        try:
            (draft / "tokenizer.json").write_text(json.dumps(describe(folder)), "utf-8")
        except InputError as error:
            logging.getLogger(__name__).info("The folder gets no tokenizer.json: %s", error)
    if source.data_options.pooling:
        _write_pooling(source.data_options.pooling, draft)


def _write_loading_hints(draft: Path, graphs: list[Path]) -> None:
    """transformers.js's, which name the files of the original and their types."""
    config = read_config(draft / "config.json")
    old = config.get(_HINTS)
    hints = (
        {key: old[key] for key in old if key == "free_dimension_overrides"} if isinstance(old, dict) else {}
    )
    # `fp32` means model.onnx, the only name that its data file fits.
    if large := {graph.name: True for graph in graphs if (draft / f"{graph}_data").exists()}:
        hints |= {"dtype": "fp32", "use_external_data_format": large if graphs[1:] else True}
    if config and (hints or _HINTS in config):
        others = {key: value for key, value in config.items() if key != _HINTS}
        _write_json(draft / "config.json", others | ({_HINTS: hints} if hints else {}))


def _write_card(source: Source, draft: Path) -> None:
    main = graph_files(source)[-1].as_posix()
    card, report = draft / "README.md", read_config(draft / f"{main}.report.json")
    original = card.read_text("utf-8-sig", errors="replace") if card.exists() else ""
    if original or report:
        repository = repository_of(source.folder) if source.folder else None
        card.write_text(
            model_card(source.name, repository, original, report, main), "utf-8", errors="replace"
        )


def _write_configs(data_options: DataOptions, draft: Path) -> None:
    """An encoder and a decoder cannot be run without them, and may have come from no folder."""
    configs = {
        "config.json": data_options.model_config,
        "generation_config.json": data_options.generation_config,
    }
    for name, config in configs.items():
        if (
            config
            and data_options.generation_config
            and not config.keys() <= read_config(draft / name).keys()
        ):
            _write_json(draft / name, config)


def _add_browser_name(graph: Path) -> None:
    """A loader asks for the data file that is named after the graph, so each name gets its own."""
    second = in_browser(graph)
    if data_file(graph).exists():
        shutil.copyfile(data_file(graph), data_file(second))
        without_weights = onnx.load(graph, load_external_data=False)
        second.write_bytes(pointing_at(without_weights, data_file(second)))
        return
    try:
        second.hardlink_to(graph)
    except OSError as error:
        logging.getLogger(__name__).info("Copying the model, since it cannot be linked: %s", error)
        shutil.copyfile(graph, second)


def _write_companions(source: Source, draft: Path) -> None:
    (draft / MODEL).parent.mkdir()
    if source.folder:
        _copy_companions(source, source.folder, draft)
    _write_configs(source.data_options, draft)


def write_folder(
    source: Source, out: PathLike, write_model: Callable[[Path], object], exempt: Collection[str] = ()
) -> Path:
    """Write the folder of a quantized model.

    Args:
        source: The float model, whose configs and tokenizer are copied.
        out: The folder to make or replace.
        write_model: Saves the model at the path that it is given, with what lies beside it.
        exempt: Names of files in `out` that may have been edited.

    Returns:
        The model's final path.
    """
    check_folder(source, out, exempt)
    graphs = graph_files(source)
    with replacing(out, source.folder, exempt) as draft:
        _write_companions(source, draft)
        write_model(draft / graphs[-1])
        _write_loading_hints(draft, graphs)
        _write_card(source, draft)
        for graph in graphs:
            _add_browser_name(draft / graph)
    return Path(out) / graphs[-1]


def write_float_folder(
    source: Source, out: PathLike, copy_graph: Callable[[Path, Path], object]
) -> list[Path]:
    """Write the folder of the float model itself, which keeps its own card.

    Args:
        source: The model.
        out: The folder to make or replace.
        copy_graph: Saves the graph at its first argument under its second.

    Returns:
        The graphs' final paths.
    """
    check_folder(source, out)
    names = {source.graphs[0]: MODEL}
    if source.has_several_graphs:
        names = {graph: MODEL.with_name(graph.name) for graph in source.graphs}
    with replacing(out, source.folder) as draft:
        _write_companions(source, draft)
        for graph, name in names.items():
            copy_graph(graph, draft / name)
        _write_loading_hints(draft, list(names.values()))
    return [Path(out) / name for name in names.values()]
