"""Study and policy files."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedchi2_flwr.errors import InputError

STUDY_FORMAT = 1


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it again as UTF-8") from None


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    return read_versioned(path, (STUDY_FORMAT,))[1]


def read_versioned(
    path: str | os.PathLike[str], formats: tuple[int, ...]
) -> tuple[int, dict[str, Any]]:
    """Read a TOML file of settings. Dashes and underscores in its top-level keys are alike."""
    try:
        settings = tomllib.loads(read_text(path))
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except ValueError as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path} is not valid TOML: {error}") from None
    if (version := settings.pop("format", 1)) not in formats:
        known = " or ".join(map(str, formats))
        raise InputError(f"{path}: this version reads only format = {known}")
    return int(version), {key.replace("-", "_"): value for key, value in settings.items()}


def with_listed_variables(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn variables by name into a list. A variable's levels may stand for the variable."""
    variables = settings.get("variables")
    if not isinstance(variables, Mapping):
        return settings
    listed = [
        {"name": name, **(value if isinstance(value, Mapping) else {"levels": value})}
        for name, value in variables.items()
    ]
    return settings | {"variables": listed}
