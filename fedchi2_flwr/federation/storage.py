"""Reading and writing a federation's small files, so that a crash never leaves half of one."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import tomli_w

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.journal import sync_folder
from fedchi2_flwr.study.toml_files import read_versioned

FORMAT = 1
T = TypeVar("T")

_PRIVATE_FILE = 0o600
_PUBLIC_FILE = 0o644
_PRIVATE_FOLDER = 0o700
_ACCESS_BY_OTHERS = 0o077


class Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A value that is kept as TOML."""


def read_stored(path: Path, kind: type[T], what: str) -> T:
    """Read a TOML file as a `kind`. An error calls it `what`, such as "a card"."""
    _, settings = read_versioned(path, (FORMAT,))
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not {what}: {error}".replace("`", "")) from None


def write_stored(path: Path, value: Stored | Mapping[str, Any]) -> None:
    """Write a value as a public TOML file that names its format."""
    write(path, tomli_w.dumps({"format": FORMAT, **msgspec.to_builtins(value)}).encode())


def write(path: Path, data: bytes, private: bool = False) -> None:
    """Replace a file in one step, and for good. Only its owner can read a `private` one."""
    name = None
    try:
        # The temporary file is readable by its owner alone from the start.
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.chmod(name, _PRIVATE_FILE if private else _PUBLIC_FILE)
            os.fsync(descriptor)
        os.replace(name, path)
    except OSError as error:
        if name:
            with suppress(OSError):
                os.unlink(name)
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    sync_folder(path.parent)


def read_private(path: Path) -> bytes:
    """Read a secret, and refuse if others can read it too. Only POSIX systems can tell."""
    try:
        if os.name == "posix" and path.stat().st_mode & _ACCESS_BY_OTHERS:
            raise InputError(f"others can read {path}; run chmod 600 on it, or renew the key")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def make_folder(folder: Path, *names: str) -> None:
    """Create the folder if need be, and refuse if any of these files would be overwritten."""
    for name in names:
        if (folder / name).exists():
            raise InputError(f"{folder / name} already exists; choose another folder")
    try:
        folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    sync_folder(folder.parent)


def stamp(*paths: Path) -> list[int]:
    """Return a value that changes when any of the files does."""
    return [path.stat().st_mtime_ns if path.exists() else 0 for path in paths]
