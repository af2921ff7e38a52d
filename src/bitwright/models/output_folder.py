"""Writes the drop-in folder: the model under its conventional names, with its configs and tokenizer."""

import json
import logging
import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from bitwright.data.tokenizer_files import FILES as TOKENIZER_FILES
from bitwright.data.tokenizer_files import describe
from bitwright.errors import InputError, OutputError
from bitwright.files import PathLike, check_writable
from bitwright.hub import read_config, repository_of
from bitwright.models import sentence_modules
from bitwright.models.card import model_card
from bitwright.models.folder import companions, folder_files
from bitwright.models.sentence_modules import MODE_KEYS, MODES
from bitwright.models.sources import Source
from bitwright.records import Reading
from bitwright.records.generation import DECODER, ENCODER

MODEL = Path("onnx", "model.onnx")  # what sentence-transformers, Optimum and transformers.js under Node load
_MANIFEST, _VERSION = ".bitwright.json", 1
_HINTS = "transformers.js_config"


def graph_files(source: Source) -> list[Path]:
    """Within the folder. The reports lie beside the last."""
    return [MODEL.with_stem(name) for name in (ENCODER, DECODER)] if source.decoders else [MODEL]


def in_browser(graph: Path) -> Path:
    """The name that transformers.js asks for there."""
    return graph.with_stem(f"{graph.stem}_quantized")


def _contents(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.name != ".DS_Store")


def check_folder(source: Source, out: PathLike) -> None:
    """Fail now if `out` cannot be written, or holds anything but an earlier result."""
    out = Path(out).resolve()
    for given in filter(None, (source.folder, source.onnx.parent)):
        if given.resolve().is_relative_to(out):
            raise InputError(f"The output {out} holds the model itself. Choose another folder.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, and the result is a folder. Choose another name.")
    check_writable(out.with_name(f"{out.name[:64]}.{secrets.token_hex(4)}"))
    if not out.exists():
        return
    manifest = read_config(out / _MANIFEST)
    if manifest and manifest.get("version") != _VERSION:
        raise InputError(f"{out} was written by a newer bitwright. Upgrade, or choose another folder.")
    ours = manifest.get("files")
    known = {_MANIFEST, *map(str, ours)} if isinstance(ours, list) else set()
    if foreign := [name for name in _contents(out) if name not in known]:
        raise InputError(
            f"{out} holds {foreign[0]}, which bitwright did not write, so it will not be replaced. "
            "Choose a new or empty folder."
        )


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
    if source.reading.pooling:
        _write_pooling(source.reading.pooling, draft)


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


def _write_configs(reading: Reading, draft: Path) -> None:
    """An encoder and a decoder cannot be run without them, and may have come from no folder."""
    configs = {"config.json": reading.model_config, "generation_config.json": reading.generation_config}
    for name, config in configs.items():
        if config and reading.generation_config and not config.keys() <= read_config(draft / name).keys():
            _write_json(draft / name, config)


def _link(graph: Path, twin: Path) -> None:
    try:
        twin.hardlink_to(graph)
    except OSError as error:
        logging.getLogger(__name__).info("Copying the model, since it cannot be linked: %s", error)
        shutil.copyfile(graph, twin)


def _swap(draft: Path, out: Path) -> None:
    earlier = draft.with_suffix(".earlier")
    try:
        if out.exists():
            out.rename(earlier)
        draft.rename(out)
    finally:
        if earlier.exists() and not out.exists():
            earlier.rename(out)
    shutil.rmtree(earlier, ignore_errors=True)


def write_folder(source: Source, out: PathLike, write_model: Callable[[Path], object]) -> Path:
    """`write_model` saves the model, and what lies beside it. Returns the model's final path."""
    check_folder(source, out)
    target, graphs = Path(out).resolve(), graph_files(source)
    draft = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.partial")
    try:
        (draft / MODEL).parent.mkdir(parents=True)
        if source.folder:
            _copy_companions(source, source.folder, draft)
        _write_configs(source.reading, draft)
        write_model(draft / graphs[-1])
        _write_loading_hints(draft, graphs)
        _write_card(source, draft)
        for graph in graphs:
            _link(draft / graph, draft / in_browser(graph))
        _write_json(draft / _MANIFEST, {"version": _VERSION, "files": _contents(draft)})
        for name in _contents(draft):
            with (draft / name).open("rb+") as file:
                os.fsync(file.fileno())
        _swap(draft, target)
    except OutputError:
        raise
    except OSError as error:
        why = error.strerror or error
        raise OutputError(f"Cannot write {out}: {why}. Free some space or choose another place.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Path(out) / graphs[-1]
