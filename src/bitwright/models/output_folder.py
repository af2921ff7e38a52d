"""Writes the drop-in folder: the model under its conventional names, with its configs and tokenizer."""

import json
import logging
import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bitwright.data.tokenizer import folder_tokenizer
from bitwright.errors import InputError, OutputError
from bitwright.files import PathLike, check_writable
from bitwright.hub import read_config
from bitwright.models.folder import POOLING_KEYS, companions, folder_files
from bitwright.models.sources import Source

MODEL = Path("onnx", "model.onnx")  # what sentence-transformers, Optimum and transformers.js under Node load
_BROWSER_MODEL = Path("onnx", "model_quantized.onnx")  # what transformers.js loads in a browser
_MANIFEST, _VERSION = ".bitwright.json", 1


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


def _copy_companions(source: Source, folder: Path, draft: Path) -> None:
    for name in companions(folder_files(folder)):
        (draft / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, draft / name)
    if not (draft / "tokenizer.json").exists():
        with suppress(InputError):  # a model of images has none
            (draft / "tokenizer.json").write_text(folder_tokenizer(folder), "utf-8")
    width = read_config(folder / "config.json").get("hidden_size")
    if source.reading.pooling and width and not (draft / "modules.json").exists():
        modules = [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate((("", "Transformer"), ("1_Pooling", "Pooling")))
        ]
        modes = {f"pooling_mode_{key}": how == source.reading.pooling for key, how in POOLING_KEYS.items()}
        _write_json(draft / "modules.json", modules)
        _write_json(draft / "1_Pooling" / "config.json", {"word_embedding_dimension": width, **modes})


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
    """`write_model` saves the model, and its reports beside it. Returns the model's final path."""
    check_folder(source, out)
    target = Path(out).resolve()
    draft = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.partial")
    try:
        (draft / MODEL).parent.mkdir(parents=True)
        if source.folder:
            _copy_companions(source, source.folder, draft)
        write_model(draft / MODEL)
        try:
            (draft / _BROWSER_MODEL).hardlink_to(draft / MODEL)
        except OSError as error:
            logging.getLogger(__name__).info("Copying the model, since it cannot be linked: %s", error)
            shutil.copyfile(draft / MODEL, draft / _BROWSER_MODEL)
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
    return Path(out) / MODEL
