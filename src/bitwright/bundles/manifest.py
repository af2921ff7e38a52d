"""The output folder's list of its own files, by which a later run knows what it may replace."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from bitwright.support.errors import InputError
from bitwright.support.hub import read_config

NAME = ".bitwright.json"
VERSION = 2


def listed_files(folder: Path) -> list[str]:
    """Name the files and links below a folder, apart from the manifest itself."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    names = [path.relative_to(folder).as_posix() for path in paths if path.name != ".DS_Store"]
    return sorted(name for name in names if name != NAME)


def _digest(path: Path) -> str:
    """The SHA-256 of a file's content, in hexadecimal."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Choose another folder.") from error


@dataclass(frozen=True)
class Manifest:
    """What an earlier run wrote. It is empty for a folder that no run wrote."""

    digests: Mapping[str, str | None] = field(default_factory=dict)
    """By file name. Version 1 recorded only the names."""
    backups: Collection[str] = ()
    """Earlier files that were kept for the user. Each run carries them over as they are."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the manifest in a folder, which need not have one.

        Raises:
            InputError: If it is damaged, or of a newer version.
        """
        stored = read_config(folder / NAME)
        if not stored:
            return cls()
        version = stored.get("version")
        files = stored.get("files")
        backups = stored.get("backups", [])
        if version not in (1, VERSION):
            raise InputError(f"{folder} was written by a newer bitwright. Upgrade, or choose another folder.")
        if version == 1 and isinstance(files, list):
            return cls(dict.fromkeys(map(str, files)))
        if version == VERSION and isinstance(files, dict) and isinstance(backups, list):
            digests = {name: str(digest) for name, digest in files.items()}
            return cls(digests, [str(name) for name in backups])
        raise InputError(f"{folder / NAME} is damaged. Choose a new or empty folder.")

    @classmethod
    def of(cls, folder: Path, backups: Collection[str]) -> Self:
        """Make the manifest of a folder that was just written, with these backups in it."""
        written = [name for name in listed_files(folder) if name not in backups]
        return cls({name: _digest(folder / name) for name in written}, backups)

    def write(self, folder: Path) -> None:
        stored = {"version": VERSION, "files": dict(self.digests), "backups": sorted(self.backups)}
        (folder / NAME).write_text(json.dumps(stored, indent=2) + "\n", "utf-8")

    def check(self, folder: Path, editable: Collection[str] = ()) -> None:
        """Fail if replacing the folder would lose a file that the user added or changed.

        Args:
            folder: The one that this manifest was read from.
            editable: Names of listed files that may have changed.

        Raises:
            InputError: It names the first such file.
        """
        for name in listed_files(folder):
            path = folder / name
            if name not in self.digests and name not in self.backups:
                raise InputError(
                    f"{folder} holds {name}, which bitwright did not write, so it will not be replaced. "
                    "Choose a new or empty folder."
                )
            if path.is_symlink() or not path.is_file():
                raise InputError(
                    f"{path} is a link, a pipe or a device. Remove it, or choose another folder."
                )
            recorded = self.digests.get(name)
            if recorded is not None and name not in editable and _digest(path) != recorded:
                replay = " To use this plan, give it to --plan." if name.endswith(".plan.json") else ""
                raise InputError(
                    f"{path} was changed after bitwright wrote it, so it will not be replaced. "
                    f"Move it out of the folder, or choose another folder.{replay}"
                )
