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

# The largest text file of a model that is read. Set by hand: several times the largest tokenizers.
MAX_CONFIG_BYTES = 256 << 20
# How much of the hub client's error a message quotes.
_REASON_CHARACTERS = 200

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_HUB_FILE = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?)/(?P<file>[^@]+\.onnx)(?P<revision>@[\w./-]+)?",
    re.ASCII | re.IGNORECASE,
)
_FILE_SUFFIXES = (".onnx", ".json", ".ort", ".pt", ".pth", ".bin", ".safetensors", ".txt")
_LISTING_VERSION = 1

Choose = Callable[[Sequence[str], Path | None], Sequence[str]]
"""Picks files to download, given all the repository's files and the folder of those downloaded so far."""


def is_hub_id(name: str) -> bool:
    """Whether a name reads as OWNER/NAME or OWNER/NAME@REVISION, rather than as a mistyped path."""
    return _HUB_ID.fullmatch(name) is not None and not name.lower().endswith(_FILE_SUFFIXES)


def hub_file(name: str) -> tuple[str, str] | None:
    """Split OWNER/NAME/path/to/file.onnx, where @REVISION may follow the name or the file.

    Returns:
        The hub id, with its revision, and the file's path in the repository. None for any other name, and
        for one that starts with a local folder, which is a mistyped path.
    """
    match = _HUB_FILE.fullmatch(name)
    if match is None:
        return None
    owner = name.partition("/")[0]
    if os.path.isdir(owner):  # noqa: PTH112 - it may be too long for a path
        return None
    return match["repo"] + (match["revision"] or ""), match["file"]


def _split_revision(name: str) -> tuple[str, str | None]:
    repo, _, revision = name.partition("@")
    return repo, revision or None


def download(name: str, *rounds: Choose) -> Path:
    """Bring some of a repository's files into the hub's cache. If the hub does not answer, use the cache.

    Args:
        name: OWNER/NAME or OWNER/NAME@REVISION.
        rounds: Each picks files in turn, and may read those that the earlier rounds picked.

    Returns:
        The folder that holds the files.

    Raises:
        InputError: The hub does not give one of those files, and the cache does not hold it.
    """
    from huggingface_hub import hf_hub_download, list_repo_files

    repo, revision = _split_revision(name)
    try:
        files = list_repo_files(repo, revision=revision)
    except Exception as error:  # which errors the client raises depends on its HTTP library
        logging.getLogger(__name__).info("The hub did not list %s, so the cache is tried: %s", name, error)
        return _from_cache(name, rounds, error)
    snapshot = None
    for choose in rounds:
        for file in choose(files, snapshot):
            try:
                local_file = Path(hf_hub_download(repo, file, revision=revision))
                snapshot = local_file.parents[file.count("/")]
            except Exception as error:
                raise _unreachable(name, error) from error
            revision = snapshot.name  # a snapshot is named after its commit, so all files are of the same one
    if snapshot is None:
        raise InputError(f"{name} has none of the files that are needed. Check the name.")
    _save_listing(snapshot, files)
    return snapshot


def _from_cache(name: str, rounds: Sequence[Choose], error: Exception) -> Path:
    """Return the cached snapshot, once it is clear that it has every file that the rounds pick.

    A cache holds only the files that somebody asked for, and a missing config can change the model.
    """
    from huggingface_hub import snapshot_download

    repo, revision = _split_revision(name)
    try:  # without patterns, the client wants every file of the repository to be in the cache
        snapshot = Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
    except Exception:
        raise _unreachable(name, error) from error
    failure = f"The Hugging Face hub did not list {name} ({_reason(error)}), and its cache"
    way_out = (
        f"Run this once with a network. To use the cached files as they are, name their folder: {snapshot}"
    )
    files = _load_listing(repo, snapshot)
    if files is None:
        raise InputError(f"{failure} may hold only some of the model's files. {way_out}") from error
    for choose in rounds:
        for file in choose(files, snapshot):
            if not (snapshot / file).is_file():
                raise InputError(f"{failure} lacks {file}. {way_out}") from error
    commit = snapshot.name[:7]
    assume("files", f"those of {name} at commit {commit}, from the cache, since the hub did not answer")
    return snapshot


def _listing_path(snapshot: Path) -> Path:
    # It lies in the repository's own part of the cache, so that it is copied and deleted with that.
    return snapshot.parent.parent / ".bitwright" / f"{snapshot.name}.json"


def _save_listing(snapshot: Path, files: Sequence[str]) -> None:
    path = _listing_path(snapshot)
    if repository_of(snapshot) is None or path.exists():
        return
    listing = {"version": _LISTING_VERSION, "files": list(files)}
    try:
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(listing).encode())
    except OSError as error:
        logging.getLogger(__name__).info("The list of the repository's files is not kept: %s", error)


def _load_listing(repo: str, snapshot: Path) -> list[str] | None:
    """Return the files of a snapshot's commit, as saved here or by newer releases of the hub's client."""
    import huggingface_hub

    with suppress(InputError):
        listing = read_config(_listing_path(snapshot))
        if listing.get("version") == _LISTING_VERSION and isinstance(listing.get("files"), list):
            return [str(file) for file in listing["files"]]
    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(repo, revision=snapshot.name)]
    except Exception as error:
        logging.getLogger(__name__).info("The cache has no list of the files of %s: %s", repo, error)
        return None


def repository_of(folder: Path) -> str | None:
    """Return OWNER/NAME for a folder `models--OWNER--NAME/snapshots/COMMIT` of the hub's cache, or None."""
    kind, *owner_and_name = folder.parent.parent.name.split("--")
    if kind == "models" and len(owner_and_name) == 2 and folder.parent.name == "snapshots":
        return "/".join(owner_and_name)
    return None


def _reason(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    first_line = lines[0] if lines else type(error).__name__
    return first_line[:_REASON_CHARACTERS]


def _unreachable(name: str, error: Exception) -> InputError:
    return InputError(
        f"There is no file or folder {name}, and the Hugging Face hub did not give it ({_reason(error)}). "
        "Check the name and the network; a gated or private model needs `hf auth login`."
    )


def read_text(path: Path) -> str:
    """Read a model's UTF-8 file whole, without its byte order mark.

    Raises:
        InputError: The file is unreadable, not UTF-8, or over `MAX_CONFIG_BYTES`.
    """
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes. Check the file.")
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Fetch or save it again.") from error


def read_json(path: Path) -> object:
    """Return a JSON file's value, or None if there is no such file.

    Raises:
        InputError: The file cannot be read, or is not valid JSON.
    """
    if not path.is_file():
        return None
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Fetch or save it again.") from error


def read_config(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file.

    Raises:
        InputError: The file cannot be read, or holds something other than a JSON object.
    """
    value = read_json(path)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{path} is not a JSON object. Fetch or save it again.")
    return value
