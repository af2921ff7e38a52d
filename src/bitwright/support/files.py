"""Atomic writes: a reader sees the old file or the whole new one, never a part.

A symbolic link is written through, a file keeps its mode and owner, and a pipe or a device is refused.
"""

import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bitwright.support.errors import InputError, OutputError

PathLike = str | os.PathLike[str]


def _failure(path: Path, error: OSError) -> OutputError:
    return OutputError(
        f"Cannot write {path}: {error.strerror or error}. Free some space or choose another place."
    )


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}.partial")


def _status(path: PathLike | int) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 - it may be a descriptor
    except (OSError, ValueError):
        return None


def _destination(path: Path) -> Path:
    """The file that a write to `path` replaces, or makes."""
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return Path(os.path.realpath(path))
    except OSError as error:
        raise _failure(path, error) from error
    if stat.S_ISDIR(found.st_mode):
        raise InputError(f"{path} is a folder. Name a file to write.")
    streams = filter(None, map(_status, (1, 2) if path.is_symlink() else ()))  # as /dev/stdout is
    if not stat.S_ISREG(found.st_mode) or any(os.path.samestat(found, stream) for stream in streams):
        raise InputError(f"{path} is a pipe or a device, which cannot be written atomically. Name a file.")
    return path.resolve()


def check_apart(outputs: Iterable[PathLike], inputs: Iterable[PathLike] = ()) -> None:
    """Fail if two outputs are one file, or one is an input, under any name."""
    places: dict[str, PathLike] = {}
    for path in outputs:
        if (place := os.path.realpath(path)) in places:
            raise InputError(f"Two outputs are both {place}. Give each a file of its own.")
        places[place] = path
    there = {(found.st_dev, found.st_ino): path for path in places.values() if (found := _status(path))}
    for source in inputs if there else ():
        if (found := _status(source)) and (path := there.get((found.st_dev, found.st_ino), "")):
            raise InputError(f"The output {path} is the input {source}. Choose another output name.")


def check_outside(outputs: Iterable[PathLike], used: Iterable[PathLike]) -> None:
    """Fail if a path that the job uses lies below an output, and so would be replaced with it."""
    places = {Path(os.path.realpath(output)): output for output in outputs}
    for path in used:
        for parent in Path(os.path.realpath(path)).parents:
            if parent in places:
                raise InputError(
                    f"The job uses {path}, which lies inside the output {places[parent]}. The output is "
                    "replaced whole, so keep --cache and every input outside it."
                )


def check_parent(path: PathLike, needs_bytes: int = 0) -> None:
    """Fail now if the folder that is to hold `path` is missing, read-only or too full."""
    path = Path(path)
    target = Path(os.path.realpath(path))
    try:
        if not target.parent.is_dir():
            raise OutputError(f"Cannot write {path}: there is no folder {target.parent}. Create it first.")
        probe = _sibling(target.parent / "probe")
        probe.touch(exist_ok=False)
        probe.unlink()
        free = shutil.disk_usage(target.parent).free
    except OutputError:
        raise
    except OSError as error:
        raise _failure(path, error) from error
    if free < needs_bytes:
        raise OutputError(
            f"Cannot write {path}: it needs about {needs_bytes:,} bytes and the disk has {free:,} free. "
            "Free some space or choose another place."
        )


def check_writable(path: PathLike, inputs: Iterable[PathLike] = (), needs_bytes: int = 0) -> None:
    """Fail now, before any long work, if `path` cannot be written or is one of `inputs`."""
    _destination(Path(path))
    check_apart([path], inputs)
    check_parent(path, needs_bytes)


def check_can_be_folder(path: PathLike) -> None:
    """Fail now if `make_folder` would, because a file stands in the way. Nothing is made."""
    for place in (Path(path), *Path(path).parents):
        found = _status(place)
        if found is not None and not stat.S_ISDIR(found.st_mode):
            raise InputError(f"{path} cannot be a folder, since {place} is a file. Name another.")


def make_folder(path: PathLike) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be a folder: {error.strerror}. Name another.") from error
    return Path(path)


def keep_access(path: Path, before: os.stat_result) -> None:
    """Give `path` the owner and mode that it had, as far as the user and the file system allow."""
    for owner in (before.st_uid, -1) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(path, owner, before.st_gid)
            break
    with suppress(OSError):
        path.chmod(stat.S_IMODE(before.st_mode))


@contextmanager
def atomic_paths(*paths: PathLike) -> Iterator[tuple[Path, ...]]:
    """Yield a temporary sibling for each path, and move them into place, in order, once all are whole."""
    targets = [_destination(Path(path)) for path in paths]
    earlier = [_status(target) for target in targets]
    temporary = tuple(_sibling(target) for target in targets)
    try:
        for written, before in zip(temporary, earlier, strict=True):
            if before:  # it may be private
                written.touch(0o600, exist_ok=False)
        yield temporary
        for written, before in zip(temporary, earlier, strict=True):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
            if before:
                keep_access(written, before)
        for written, target in zip(temporary, targets, strict=True):
            written.replace(target)
    except OutputError:
        raise
    except OSError as error:
        raise _failure(Path(paths[-1]), error) from error
    finally:
        for written in temporary:
            if os.path.lexists(written):
                written.unlink()


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only if the block ends without an error."""
    with atomic_paths(path) as (temporary,), temporary.open("wb") as file:
        yield file
