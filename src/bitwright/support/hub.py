"""Files of a model on the Hugging Face hub, or in a folder laid out like one."""

import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.files import atomic_write

MAX_CONFIG_BYTES = 256 << 20  # by hand: several times the largest tokenizers
_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_FILE_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?)/(?P<file>[^@]+\.onnx)(?P<revision>@[\w./-]+)?",
    re.ASCII | re.IGNORECASE,
)
_LISTING_VERSION = 1
_FILE_SUFFIXES = (".onnx", ".json", ".ort", ".pt", ".pth", ".bin", ".safetensors", ".txt")

Choose = Callable[[Sequence[str], Path | None], Sequence[str]]


def is_hub_id(name: str) -> bool:
    """Whether this reads as OWNER/NAME or OWNER/NAME@REVISION, rather than as a mistyped path."""
    return _ID.fullmatch(name) is not None and not name.lower().endswith(_FILE_SUFFIXES)


def hub_file(name: str) -> tuple[str, str] | None:
    """Split OWNER/NAME/path/to/file.onnx into a hub id and a path, either of which may end in @REVISION.

    Returns None for any other name, and for one that starts with a folder here, which is a mistyped path.
    """
    found = _FILE_ID.fullmatch(name)
    if found is None or os.path.isdir(name.partition("/")[0]):  # noqa: PTH112 - it may be too long for a path
        return None
    return found["repo"] + (found["revision"] or ""), found["file"]


def download(name: str, *rounds: Choose) -> Path:
    """Bring the files that each round picks to the cache, and give their folder.

    A round gets the repository's list, and the folder with what the rounds before it have brought.

    Raises:
        InputError: The hub does not give one of those files, and the cache does not hold it.
    """
    from huggingface_hub import hf_hub_download, list_repo_files

    repo, _, revision = name.partition("@")
    try:
        files = list_repo_files(repo, revision=revision or None)
    except Exception as error:  # which errors the client raises depends on its HTTP library
        logging.getLogger(__name__).info("The hub did not list %s, so the cache is tried: %s", name, error)
        return _from_cache(name, rounds, error)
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
    _keep_listing(folder, files)
    return folder


def _from_cache(name: str, rounds: Sequence[Choose], error: Exception) -> Path:
    """A cache holds only the files that somebody asked for, and a missing config can change the model."""
    from huggingface_hub import snapshot_download

    repo, _, revision = name.partition("@")
    try:  # without patterns, the client wants every file of the repository to be in the cache
        only: dict[str, Any] = {"local_files_only": True, "allow_patterns": []}
        folder = Path(snapshot_download(repo, revision=revision or None, **only))
    except Exception:
        raise _unreachable(name, error) from error
    failure = f"The Hugging Face hub did not list {name} ({_reason(error)}), and its cache"
    way_out = (
        f"Run this once with a network. To use the cached files as they are, name their folder: {folder}"
    )
    files = _kept_listing(repo, folder)
    if files is None:
        raise InputError(f"{failure} may hold only some of the model's files. {way_out}") from error
    for choose in rounds:
        for file in choose(files, folder):
            if not (folder / file).is_file():
                raise InputError(f"{failure} lacks {file}. {way_out}") from error
    assume(
        "files", f"those of {name} at commit {folder.name[:7]}, from the cache, since the hub did not answer"
    )
    return folder


def _listing_path(snapshot: Path) -> Path:
    """In the repository's own part of the cache, so that it is copied and deleted with that."""
    return snapshot.parent.parent / ".bitwright" / f"{snapshot.name}.json"


def _keep_listing(snapshot: Path, files: Sequence[str]) -> None:
    path = _listing_path(snapshot)
    if repository_of(snapshot) is None or path.exists():
        return
    try:
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps({"version": _LISTING_VERSION, "files": list(files)}).encode())
    except OSError as error:
        logging.getLogger(__name__).info("The list of the repository's files is not kept: %s", error)


def _kept_listing(repo: str, snapshot: Path) -> list[str] | None:
    """The files of a snapshot's commit, as kept here or by the hub's client, whose newer releases do so."""
    import huggingface_hub

    with suppress(InputError):
        kept = read_config(_listing_path(snapshot))
        if kept.get("version") == _LISTING_VERSION and isinstance(kept.get("files"), list):
            return [str(file) for file in kept["files"]]
    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(repo, revision=snapshot.name)]
    except Exception as error:
        logging.getLogger(__name__).info("The cache has no list of the files of %s: %s", repo, error)
        return None


def repository_of(folder: Path) -> str | None:
    """OWNER/NAME, if this is a snapshot in the hub's cache."""
    kind, *parts = folder.parent.parent.name.split("--")
    return "/".join(parts) if (kind, folder.parent.name, len(parts)) == ("models", "snapshots", 2) else None


def _reason(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def _unreachable(name: str, error: Exception) -> InputError:
    return InputError(
        f"There is no file or folder {name}, and the Hugging Face hub did not give it ({_reason(error)}). "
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
