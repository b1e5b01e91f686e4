"""Writing results, so that a file is either whole or as it was."""

import csv
import io
import os
import tempfile
from pathlib import Path
from typing import Any

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.results.fields import OPTIONAL_IN_ROWS, Result
from fedchi2_flwr.results.types import Chi2Result, StudyResult
from fedchi2_flwr.text import printable

_SINGLE_TEST_COLUMNS = ("statistic", "pvalue", "dof", "n", "cramers_v", "pvalue_method", "method")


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


def write_result(result: Result, path: Path) -> None:
    """Write JSON or, if the name ends in .csv, one row per test."""
    if path.suffix.lower() != ".csv":
        write_atomically(path, result.to_json() + "\n")
        return
    rows = _rows(result)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    # The byte order mark makes Excel read the file as UTF-8.
    write_atomically(path, "\ufeff" + text.getvalue())


def _rows(result: Result) -> list[dict[str, Any]]:
    if isinstance(result, StudyResult):
        return [
            {"analysis": part.analysis, "name": finding.name, **row}
            for part in result.results
            for finding, row in zip(part.findings, _rows(part), strict=True)
        ]
    fields = result.to_dict()
    if isinstance(result, Chi2Result):
        signed = {} if result.z is None else {"z": result.z}
        return [
            {key: fields[key] for key in _SINGLE_TEST_COLUMNS}
            | signed
            | {"excluded": result.excluded}
        ]
    ranks = {place: rank for rank, place in enumerate(fields["selected"], 1)}
    return [
        {key: value for key, value in row.items() if key not in (*OPTIONAL_IN_ROWS, "excluded")}
        | ({"rank": ranks.get(place)} if ranks else {})
        | {"excluded": row["excluded"]}
        for place, row in enumerate(fields["tests"])
    ]


def _inert(value: object) -> object:
    """Keep a spreadsheet from running a label as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip()[:1] in tuple("=+-@＝＋－＠") else text
