"""Study and policy files in, results out."""

import os
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from fedchi2_flwr.errors import InputError

SETTINGS_FORMAT = 1


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a TOML file of settings. Dashes and underscores in its top-level keys are alike."""
    try:
        data = Path(path).read_bytes()
        utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
        settings = tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it again as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    if settings.pop("format", SETTINGS_FORMAT) != SETTINGS_FORMAT:
        raise InputError(f"{path}: this version reads only format = {SETTINGS_FORMAT}")
    return {key.replace("-", "_"): value for key, value in settings.items()}


def check_writable(path: Path) -> None:
    """Fail before a run, whose result could otherwise be lost."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: it must be a file in a writable folder")


def write_atomically(path: Path, text: str) -> None:
    """Leave either the old file or the whole new one, whenever the process stops."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".fedchi2-") as folder:
            draft = Path(folder, "draft")
            with draft.open("w", encoding="utf-8", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
