"""Atomic writes, and checks that a write will succeed, to be made before any long work.

A reader sees the old file or the whole new one, never a part. A symbolic link is written through, a file
keeps its mode and owner, and a pipe or a device is refused.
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

_STDOUT_AND_STDERR = (1, 2)
_KEEP_OWNER = -1  # for os.chown
_PRIVATE_MODE = 0o600
# How much of a file's name its temporary sibling repeats, so that the sibling's name is not too long.
_NAME_CHARACTERS = 64


def _cannot_write(path: Path, error: OSError) -> OutputError:
    return OutputError(
        f"Cannot write {path}: {error.strerror or error}. Free some space or choose another place."
    )


def _temporary_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name[:_NAME_CHARACTERS]}.{secrets.token_hex(4)}.partial")


def _status(path: PathLike | int) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 - it may be a descriptor
    except (OSError, ValueError):
        return None


def _identity(path: PathLike) -> tuple[int, int] | None:
    """Return what all the names of one file share, or None if there is no such file."""
    status = _status(path)
    if status is None:
        return None
    return status.st_dev, status.st_ino


def _is_standard_stream(status: os.stat_result) -> bool:
    streams = map(_status, _STDOUT_AND_STDERR)
    return any(stream is not None and os.path.samestat(status, stream) for stream in streams)


def _destination(path: Path) -> Path:
    """Return the file that a write to `path` replaces, or makes."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return Path(os.path.realpath(path))
    except OSError as error:
        raise _cannot_write(path, error) from error
    if stat.S_ISDIR(status.st_mode):
        raise InputError(f"{path} is a folder. Name a file to write.")
    links_to_stream = path.is_symlink() and _is_standard_stream(status)  # as /dev/stdout does
    if not stat.S_ISREG(status.st_mode) or links_to_stream:
        raise InputError(f"{path} is a pipe or a device, which cannot be written atomically. Name a file.")
    return path.resolve()


def check_apart(outputs: Iterable[PathLike], inputs: Iterable[PathLike] = ()) -> None:
    """Check that no output would overwrite another output or an input, under any name.

    Args:
        outputs: The files that a job writes.
        inputs: The files that it reads. They are iterated only if an output exists.

    Raises:
        InputError: Two outputs are one file, or an output is an input.
    """
    real_paths = set()
    existing_outputs = {}
    for output in outputs:
        real_path = os.path.realpath(output)
        if real_path in real_paths:
            raise InputError(f"Two outputs are both {real_path}. Give each a file of its own.")
        real_paths.add(real_path)
        identity = _identity(output)
        if identity is not None:
            existing_outputs[identity] = output
    if not existing_outputs:
        return
    for source in inputs:
        identity = _identity(source)
        if identity is not None and identity in existing_outputs:
            output = existing_outputs[identity]
            raise InputError(f"The output {output} is the input {source}. Choose another output name.")


def check_outside(outputs: Iterable[PathLike], used: Iterable[PathLike]) -> None:
    """Check that replacing the output folders would remove nothing that the job uses.

    Args:
        outputs: The paths that a job replaces whole.
        used: Its inputs and its cache.

    Raises:
        InputError: One of `used` lies below an output.
    """
    outputs_by_real_path = {Path(os.path.realpath(output)): output for output in outputs}
    for path in used:
        for parent in Path(os.path.realpath(path)).parents:
            if parent in outputs_by_real_path:
                raise InputError(
                    f"The job uses {path}, which lies inside the output {outputs_by_real_path[parent]}. "
                    "The output is replaced whole, so keep --cache and every input outside it."
                )


def check_parent(path: PathLike, needs_bytes: int = 0) -> None:
    """Check the folder that is to hold `path`, by making and removing a file in it.

    Args:
        path: A file or folder to be written.
        needs_bytes: The free space that it needs.

    Raises:
        OutputError: The folder is missing, read-only or too full.
    """
    path = Path(path)
    folder = Path(os.path.realpath(path)).parent
    try:
        if not folder.is_dir():
            raise OutputError(f"Cannot write {path}: there is no folder {folder}. Create it first.")
        probe = _temporary_sibling(folder / "probe")
        probe.touch(exist_ok=False)
        probe.unlink()
        free_bytes = shutil.disk_usage(folder).free
    except OutputError:
        raise
    except OSError as error:
        raise _cannot_write(path, error) from error
    if free_bytes < needs_bytes:
        raise OutputError(
            f"Cannot write {path}: it needs about {needs_bytes:,} bytes and the disk has {free_bytes:,} "
            "free. Free some space or choose another place."
        )


def check_writable(path: PathLike, inputs: Iterable[PathLike] = (), needs_bytes: int = 0) -> None:
    """Check that `atomic_write` will be able to write a file.

    Args:
        path: The file to be written.
        inputs: The files that it must not replace.
        needs_bytes: The free space that it needs.

    Raises:
        InputError: The path is a folder, a pipe, a device or one of `inputs`.
        OutputError: Its folder is missing, read-only or too full.
    """
    _destination(Path(path))
    check_apart([path], inputs)
    check_parent(path, needs_bytes)


def check_can_be_folder(path: PathLike) -> None:
    """Check that no file stands in the way of `make_folder`. Nothing is made.

    Raises:
        InputError: The path, or one of its parents, is a file.
    """
    for place in (Path(path), *Path(path).parents):
        status = _status(place)
        if status is not None and not stat.S_ISDIR(status.st_mode):
            raise InputError(f"{path} cannot be a folder, since {place} is a file. Name another.")


def make_folder(path: PathLike) -> Path:
    """Make a folder and its parents, unless they exist, and return its path.

    Raises:
        InputError: It cannot be made.
    """
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be a folder: {error.strerror}. Name another.") from error
    return Path(path)


def keep_access(path: Path, before: os.stat_result) -> None:
    """Give `path` the owner, group and mode of `before`, as far as the user and the file system allow."""
    if hasattr(os, "chown"):
        try:
            os.chown(path, before.st_uid, before.st_gid)
        except OSError:
            with suppress(OSError):
                os.chown(path, _KEEP_OWNER, before.st_gid)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(before.st_mode))


@contextmanager
def atomic_paths(*paths: PathLike) -> Iterator[tuple[Path, ...]]:
    """Write several files, none of which is replaced until all are whole.

    Args:
        paths: The files, in the order in which they are moved into place.

    Yields:
        A temporary sibling of each path, for the block to write. They are removed if the block fails.

    Raises:
        InputError: A path is a folder, a pipe or a device.
        OutputError: The block or a move raised an `OSError`.
    """
    targets = [_destination(Path(path)) for path in paths]
    old_statuses = [_status(target) for target in targets]
    temporaries = tuple(_temporary_sibling(target) for target in targets)
    try:
        for temporary, old_status in zip(temporaries, old_statuses, strict=True):
            if old_status is not None:  # the old file may be private
                temporary.touch(_PRIVATE_MODE, exist_ok=False)
        yield temporaries
        for temporary, old_status in zip(temporaries, old_statuses, strict=True):
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if old_status is not None:
                keep_access(temporary, old_status)
        for temporary, target in zip(temporaries, targets, strict=True):
            temporary.replace(target)
    except OutputError:
        raise
    except OSError as error:
        raise _cannot_write(Path(paths[-1]), error) from error
    finally:
        for temporary in temporaries:
            if os.path.lexists(temporary):
                temporary.unlink()


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only if the block ends without an error.

    Raises:
        InputError: The path is a folder, a pipe or a device.
        OutputError: The file cannot be written.
    """
    with atomic_paths(path) as (temporary,), temporary.open("wb") as file:
        yield file
