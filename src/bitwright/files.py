"""Atomic writes: a reader sees the old file or the whole new one, never a part."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bitwright.errors import InputError, OutputError

PathLike = str | os.PathLike[str]


def _failure(path: Path, error: OSError) -> OutputError:
    return OutputError(
        f"Cannot write {path}: {error.strerror or error}. Free some space or choose another place."
    )


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}.partial")


def check_writable(path: PathLike, inputs: Iterable[PathLike] = (), needs_bytes: int = 0) -> None:
    """Fail now, before any long work, if `path` cannot be written or is one of `inputs`."""
    path = Path(path)
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
        for source in map(Path, inputs):
            if path.exists() and source.exists() and path.samefile(source):
                raise InputError(f"The output {path} is the input {source}. Choose another output name.")
        if not path.parent.is_dir():
            raise OutputError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")
        probe = _sibling(path)
        probe.touch(exist_ok=False)
        probe.unlink()
        free = shutil.disk_usage(path.parent).free
    except OutputError:
        raise
    except OSError as error:
        raise _failure(path, error) from error
    if free < needs_bytes:
        raise OutputError(
            f"Cannot write {path}: it needs about {needs_bytes:,} bytes and the disk has {free:,} free. "
            "Free some space or choose another place."
        )


@contextmanager
def atomic_paths(*paths: PathLike) -> Iterator[tuple[Path, ...]]:
    """Yield a temporary sibling for each path, and move them into place, in order, once all are whole."""
    targets = [Path(path) for path in paths]
    temporary = tuple(_sibling(target) for target in targets)
    try:
        yield temporary
        for written in temporary:
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        for written, target in zip(temporary, targets, strict=True):
            written.replace(target)
    except OutputError:
        raise
    except OSError as error:
        raise _failure(targets[-1], error) from error
    finally:
        for written in temporary:
            if os.path.lexists(written):
                written.unlink()


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only if the block ends without an error."""
    with atomic_paths(path) as (temporary,), temporary.open("wb") as file:
        yield file
