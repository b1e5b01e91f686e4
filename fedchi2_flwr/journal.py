"""An append-only file of JSON lines that survives crashes and concurrent writers."""

import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedchi2_flwr.errors import InputError

JOURNAL_FORMAT = 1
_LOCK_SECONDS = 30
_START = b'{"format": '
# Ends a line that a crash cut short. Nothing was done on the strength of such a line.
_TORN = b" (cut short)"


class Journal:
    """Hold `lock` across a read and the append that depends on it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = FileLock(f"{os.path.realpath(path)}.lock", timeout=_LOCK_SECONDS)

    def append(self, **entry: Any) -> None:
        """Return only when the entry is on disk."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        line = json.dumps({"format": JOURNAL_FORMAT, "time": time, **entry}).encode() + b"\n"
        with self.lock, open(self.path, "a+b", opener=_open_privately) as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                whole = _parsed(self._lines()[-1]) is not None
                line = (b"\n" if whole else _TORN + b"\n") + line
            file.write(line)
            file.flush()
            os.fsync(file.fileno())

    def entries(self) -> list[dict[str, Any]]:
        """Return every whole entry. Damage anywhere but in an unfinished line is an error."""
        lines, entries = self._lines(), []
        for number, line in enumerate(lines, 1):
            entry = _parsed(line)
            unfinished = number == len(lines) and _START.startswith(line[: len(_START)])
            if entry is None and (unfinished or not line.strip() or line.rstrip().endswith(_TORN)):
                continue
            if entry is None or entry.get("format") != JOURNAL_FORMAT:
                raise InputError(
                    f"line {number} of {self.path} is damaged, or is not an entry in format "
                    f"{JOURNAL_FORMAT}"
                )
            entries.append(entry)
        return entries

    def _lines(self) -> list[bytes]:
        return re.split(rb"\r\n?|\n", self.path.read_bytes()) if self.path.exists() else []


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
