"""Files of a model on the Hugging Face hub, or in a folder laid out like one."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bitwright.errors import InputError

MAX_CONFIG_BYTES = 256 << 20  # by hand: several times the largest tokenizers
_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_FILE_SUFFIXES = (".onnx", ".json", ".ort", ".pt", ".pth", ".bin", ".safetensors", ".txt")


def is_hub_id(name: str) -> bool:
    """Whether this reads as OWNER/NAME or OWNER/NAME@REVISION, rather than as a mistyped path."""
    return _ID.fullmatch(name) is not None and not name.lower().endswith(_FILE_SUFFIXES)


def download(name: str, choose: Callable[[Sequence[str]], Sequence[str]]) -> Path:
    """Bring the files that `choose` picks from the repository's list to the cache, and give their folder."""
    from huggingface_hub import list_repo_files, snapshot_download

    repo, _, revision = name.partition("@")
    try:
        files = list_repo_files(repo, revision=revision or None)
    except Exception as error:  # which errors the client raises depends on its HTTP library
        logging.getLogger(__name__).info("The hub did not list %s, so the cache is tried: %s", name, error)
        try:
            return Path(snapshot_download(repo, revision=revision or None, local_files_only=True))
        except Exception:
            raise _unreachable(name, error) from error
    wanted = [re.sub(r"[*?[]", r"[\g<0>]", file) for file in choose(files)]
    if not wanted:
        raise InputError(f"{name} has none of the files that are needed. Check the name.")
    try:
        return Path(snapshot_download(repo, revision=revision or None, allow_patterns=wanted))
    except Exception as error:
        raise _unreachable(name, error) from error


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


def length_limit(folder: Path) -> int | None:
    """The most tokens that the model takes, by the strictest of its files."""
    config = read_config(folder / "config.json")
    limits = (
        read_config(folder / "sentence_bert_config.json").get("max_seq_length"),
        read_config(folder / "tokenizer_config.json").get("model_max_length"),
        config.get("max_position_embeddings"),
        config.get("n_positions"),
    )
    return min((limit for limit in limits if isinstance(limit, int) and 2 <= limit < 1 << 30), default=None)
