"""Replaces an output folder whole or not at all, and loses nothing of the user's."""

import filecmp
import os
import secrets
import shutil
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from bitwright.bundles import manifest
from bitwright.bundles.manifest import Manifest
from bitwright.support.cache import entry_path
from bitwright.support.errors import BitwrightWarning, InputError, OutputError
from bitwright.support.files import PathLike, check_outside, check_parent, keep_access
from bitwright.support.hub import read_config

_PLAN = ".plan.json"
_NAME_CHARACTERS = 64  # of the folder's name that its draft repeats, so that the draft's is not too long


def check_place(out: PathLike, cache: PathLike | None = None) -> None:
    """Make the checks of an output that need no model, and so can come before it is fetched or exported.

    Args:
        out: The file or folder that the user named.
        cache: The folder of cached results, if there is one.

    Raises:
        InputError: If the cache lies inside the output.
        OutputError: If the folder that is to hold the output is missing or read-only.
    """
    check_parent(out)
    if cache is not None:
        check_outside([out], [entry_path(cache, "*")])


def check_replaceable(out: PathLike, editable: Collection[str] = ()) -> None:
    """Check that `replacing` will be able to replace a folder.

    Args:
        out: The folder, which need not exist.
        editable: Names of files in it that may have been edited.

    Raises:
        InputError: If it holds anything but an earlier result as it was written.
        OutputError: If it cannot be written.
    """
    folder = Path(out)
    check_parent(folder)
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{out} is a file, and the result is a folder. Choose another name.")
    Manifest.read(folder).check(folder, editable)


@contextmanager
def replacing(out: PathLike, origin: Path | None, editable: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder to fill, which takes the place of `out` if the block ends without an error.

    Args:
        out: The folder to make or replace.
        origin: The model's own folder, which its configs are copied from.
        editable: Names of files in `out` that may have been edited.

    Raises:
        InputError: If `out` holds a file that the user added or changed.
        OutputError: If the folder cannot be written.
    """
    target = Path(os.path.realpath(out))
    draft = target.with_name(f".{target.name[:_NAME_CHARACTERS]}.{secrets.token_hex(4)}.partial")
    try:
        draft.mkdir()
        yield draft
        check_replaceable(out, editable)
        earlier = Manifest.read(target)
        old_backups = _carry_backups(earlier, target, draft)
        new_backups = _make_backups(earlier, target, draft, origin, editable)
        Manifest.of(draft, [*old_backups, *new_backups]).write(draft)
        _flush(draft)
        _keep_modes(target, draft)
        _swap(draft, target)
    except OutputError:
        raise
    except OSError as error:
        reason = error.strerror or error
        raise OutputError(
            f"Cannot write {out}: {reason}. Free some space or choose another place."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if new_backups:
        message = (
            f"{out} was written by an earlier release, which did not record whether a file was edited. "
            f"What differs now is kept there as {', '.join(new_backups)}. Delete what you do not need."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=2)


def _copy(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(file, copy)


def _carry_backups(earlier: Manifest, target: Path, draft: Path) -> list[str]:
    names = [name for name in manifest.listed_files(target) if name in earlier.backups]
    for name in names:
        _copy(target / name, draft / name)
    return names


def _make_backups(
    earlier: Manifest, target: Path, draft: Path, origin: Path | None, editable: Collection[str]
) -> list[str]:
    """Keep each file that has no digest and may hold the user's edits as NAME.bak. Returns those names."""
    backups = []
    for name in manifest.listed_files(target):
        has_digest = earlier.digests.get(name) is not None
        is_accounted_for = has_digest or name in earlier.backups or name in editable
        if is_accounted_for or not _may_hold_edits(target, name):
            continue
        copies = [folder / name for folder in (draft, origin) if folder is not None]
        if any(copy.is_file() and filecmp.cmp(target / name, copy, shallow=False) for copy in copies):
            continue
        _copy(target / name, draft / f"{name}.bak")
        backups.append(f"{name}.bak")
    return backups


def _may_hold_edits(folder: Path, name: str) -> bool:
    """The card and the configs may; and the plan, if it differs from its copy in the report."""
    if not name.endswith(_PLAN):
        return not name.startswith("onnx/")
    try:
        report = read_config(folder / f"{name.removesuffix(_PLAN)}.report.json")
        return report.get("plan") != read_config(folder / name)
    except InputError:
        return True


def _flush(draft: Path) -> None:
    flags = os.O_RDWR if os.name == "nt" else os.O_RDONLY  # Windows flushes only what is open for writing
    for name in (*manifest.listed_files(draft), manifest.NAME):
        descriptor = os.open(draft / name, flags)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _keep_modes(target: Path, draft: Path) -> None:
    for path in (*target.rglob("*"), target):
        successor = draft / path.relative_to(target)
        if path.exists() and successor.exists():
            keep_access(successor, path.stat())


def _swap(draft: Path, out: Path) -> None:
    earlier = draft.with_suffix(".earlier")
    try:
        if out.exists():
            out.rename(earlier)
        draft.rename(out)
    finally:  # if the second move failed, the earlier folder goes back
        if earlier.exists() and not out.exists():
            earlier.rename(out)
    shutil.rmtree(earlier, ignore_errors=True)
