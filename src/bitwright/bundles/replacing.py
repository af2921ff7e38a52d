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


def check_place(out: PathLike, cache: PathLike | None = None) -> None:
    """Make the checks of an output that need no model, and so can come before it is fetched or exported.

    Args:
        out: The file or folder that the user named.
        cache: The folder of cached results, if there is one.
    """
    check_parent(out)
    if cache is not None:
        check_outside([out], [entry_path(cache, "*")])


def check_replaceable(out: PathLike, exempt: Collection[str] = ()) -> None:
    """Fail now if `out` cannot be written, or holds anything but an earlier result as it was written.

    Args:
        out: The folder, which need not exist.
        exempt: Names of files in it that may have been edited.
    """
    folder = Path(out)
    check_parent(folder)
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{out} is a file, and the result is a folder. Choose another name.")
    Manifest.read(folder).check(folder, exempt)


@contextmanager
def replacing(out: PathLike, origin: Path | None, exempt: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder to fill, which takes the place of `out` if the block ends without an error.

    Args:
        out: The folder to make or replace.
        origin: The model's own folder, which its configs are copied from.
        exempt: Names of files in `out` that may have been edited.

    Raises:
        InputError: `out` holds a file that the user added or changed.
        OutputError: The folder cannot be written.
    """
    target = Path(os.path.realpath(out))
    draft = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.partial")
    try:
        draft.mkdir()
        yield draft
        check_replaceable(out, exempt)
        earlier = Manifest.read(target)
        carried = _carry_backups(earlier, target, draft)
        made = _make_backups(earlier, target, draft, origin, exempt)
        Manifest.of(draft, [*carried, *made]).write(draft)
        _flush(draft)
        _keep_modes(target, draft)
        _swap(draft, target)
    except OutputError:
        raise
    except OSError as error:
        why = error.strerror or error
        raise OutputError(f"Cannot write {out}: {why}. Free some space or choose another place.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if made:
        message = (
            f"{out} was written by an earlier release, which did not record whether a file was edited. "
            f"What differs now is kept there as {', '.join(made)}. Delete what you do not need."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=2)


def _copy(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(file, copy)


def _carry_backups(earlier: Manifest, target: Path, draft: Path) -> list[str]:
    names = [name for name in manifest.contents(target) if name in earlier.backups]
    for name in names:
        _copy(target / name, draft / name)
    return names


def _make_backups(
    earlier: Manifest, target: Path, draft: Path, origin: Path | None, exempt: Collection[str]
) -> list[str]:
    """Keep each file that has no digest and may hold the user's edits as NAME.bak. Returns those names."""
    made = []
    for name in manifest.contents(target):
        has_digest = earlier.digests.get(name) is not None
        if has_digest or name in earlier.backups or name in exempt or not _may_be_edited(target, name):
            continue
        copies = [folder / name for folder in (draft, origin) if folder is not None]
        if any(copy.is_file() and filecmp.cmp(target / name, copy, shallow=False) for copy in copies):
            continue
        _copy(target / name, draft / f"{name}.bak")
        made.append(f"{name}.bak")
    return made


def _may_be_edited(folder: Path, name: str) -> bool:
    """The card and the configs may be; and the plan, if it differs from its copy in the report."""
    if not name.endswith(_PLAN):
        return not name.startswith("onnx/")
    try:
        report = read_config(folder / f"{name.removesuffix(_PLAN)}.report.json")
        return report.get("plan") != read_config(folder / name)
    except InputError:
        return True


def _flush(draft: Path) -> None:
    for name in (*manifest.contents(draft), manifest.NAME):
        descriptor = os.open(draft / name, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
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
    finally:
        if earlier.exists() and not out.exists():
            earlier.rename(out)
    shutil.rmtree(earlier, ignore_errors=True)
