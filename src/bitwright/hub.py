"""Files of a model on the Hugging Face hub, or in a folder laid out like one."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bitwright.errors import InputError
from bitwright.events import assume

MAX_CONFIG_BYTES = 256 << 20  # by hand: several times the largest tokenizers
_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_FILE_SUFFIXES = (".onnx", ".json", ".ort", ".pt", ".pth", ".bin", ".safetensors", ".txt")

Choose = Callable[[Sequence[str], Path | None], Sequence[str]]


def is_hub_id(name: str) -> bool:
    """Whether this reads as OWNER/NAME or OWNER/NAME@REVISION, rather than as a mistyped path."""
    return _ID.fullmatch(name) is not None and not name.lower().endswith(_FILE_SUFFIXES)


def download(name: str, *rounds: Choose) -> Path:
    """Bring the files that each round picks to the cache, and give their folder.

    A round gets the repository's list, and the folder with what the rounds before it have brought.
    """
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

    repo, _, revision = name.partition("@")
    try:
        files = list_repo_files(repo, revision=revision or None)
    except Exception as error:  # which errors the client raises depends on its HTTP library
        logging.getLogger(__name__).info("The hub did not list %s, so the cache is tried: %s", name, error)
        try:  # without patterns, the client wants every file of the repository to be in the cache
            only: dict[str, Any] = {"local_files_only": True, "allow_patterns": []}
            cached = Path(snapshot_download(repo, revision=revision or None, **only))
        except Exception:
            raise _unreachable(name, error) from error
        assume("files", f"those of {name} that are in the cache, since the hub did not list them")
        return cached
    folder = None
    for choose in rounds:
        for file in choose(files, folder):
            try:  # the folder is named after its commit, so all files are of the same one
                commit = folder.name if folder else revision or None
                folder = Path(hf_hub_download(repo, file, revision=commit)).parents[file.count("/")]
            except Exception as error:
                raise _unreachable(name, error) from error
    if folder is None:
        raise InputError(f"{name} has none of the files that are needed. Check the name.")
    return folder


def repository_of(folder: Path) -> str | None:
    """OWNER/NAME, if this is a snapshot in the hub's cache."""
    kind, *parts = folder.parent.parent.name.split("--")
    return "/".join(parts) if (kind, folder.parent.name, len(parts)) == ("models", "snapshots", 2) else None


def _unreachable(name: str, error: Exception) -> InputError:
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
    return InputError(
        f"There is no file or folder {name}, and the Hugging Face hub did not give it ({reason}). "
        "Check the name and the network; a gated or private model needs `hf auth login`."
    )


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes. Check the file.")
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Fetch or save it again.") from error


def read_json(path: Path) -> Any:
    """The file's value, or None if there is no such file."""
    if not path.is_file():
        return None
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Fetch or save it again.") from error


def read_config(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{path} is not a JSON object. Fetch or save it again.")
    return value or {}
