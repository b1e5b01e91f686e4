"""An append-only file of JSON lines that survives crashes and concurrent writers.

A crash during an append can leave the last line unfinished. Nothing was done on the strength of
such a line, since `append` had not returned. So readers skip it, and the next append marks it as
cut short. Any other line that cannot be read is damage, and is an error.
"""

import json
import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from fedchi2_flwr.errors import InputError

JOURNAL_FORMAT = 1
_LOCK_SECONDS = 30
# Every entry begins like this.
_START = b'{"format": '
# Ends a line that a crash cut short.
TORN = b" (cut short)"


class Journal:
    """The entries of one file, each a JSON object with its format and time.

    Hold `lock` across a read and the append that depends on it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.real_path = os.path.realpath(path)
        self.lock = FileLock(f"{self.real_path}.lock", timeout=_LOCK_SECONDS)

    def append(self, **entry: Any) -> None:
        """Add an entry, and return only when it is on disk. If that fails, take it back."""
        line = line_of(**entry)
        with self.lock:
            with open(self.path, "a+b", opener=open_privately) as file:
                if file.tell() == 0:
                    sync_folder(os.path.dirname(self.real_path))
                self._end_last_line(file)
                length = file.seek(0, os.SEEK_END)
            try:
                with open(self.path, "ab", opener=open_privately) as file:
                    self._write(file, line)
                    os.fsync(file.fileno())
            except Exception:
                # Only now, since closing the file tries once more to write what is left.
                with suppress(OSError):
                    os.truncate(self.path, length)
                raise

    def entries(self) -> list[dict[str, Any]]:
        """Return every whole entry. Damage anywhere but in an unfinished line is an error."""
        lines = self._lines()
        entries = []
        for number, line in enumerate(lines, 1):
            entry = parsed(line)
            is_last = number == len(lines)
            if entry is None and (is_void(line) or (is_last and is_unfinished(line))):
                continue
            if entry is None or entry.get("format") != JOURNAL_FORMAT:
                raise InputError(
                    f"line {number} of {self.path} is damaged, or is not an entry in format "
                    f"{JOURNAL_FORMAT}"
                )
            entries.append(entry)
        return entries

    def _write(self, file: IO[bytes], line: bytes) -> None:
        file.write(line)
        file.flush()

    def _end_last_line(self, file: IO[bytes]) -> None:
        """Mark a line that a crash cut short. A whole entry keeps counting, and damage stays so."""
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) in (b"", b"\n"):
            return
        last = self._lines()[-1]
        is_torn = parsed(last) is None and is_unfinished(last)
        file.write(TORN + b"\n" if is_torn else b"\n")

    def _lines(self) -> list[bytes]:
        return re.split(rb"\r\n?|\n", self.path.read_bytes()) if self.path.exists() else []


def line_of(**entry: Any) -> bytes:
    """Return the line that stores an entry, with the present time."""
    time = datetime.now(UTC).isoformat(timespec="seconds")
    return json.dumps({"format": JOURNAL_FORMAT, "time": time, **entry}).encode() + b"\n"


def sync_folder(folder: str | os.PathLike[str]) -> None:
    """Make a file's new name outlast a power cut, where the system has a way to ask for that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_void(line: bytes) -> bool:
    """Say whether a line is blank, or has been marked as cut short."""
    return not line.strip() or line.rstrip().endswith(TORN)


def is_unfinished(line: bytes) -> bool:
    """Say whether a line begins as an entry does, and has no end."""
    return _START.startswith(line[: len(_START)]) and not line.endswith((b"\n", b"\r"))


def parsed(line: bytes) -> dict[str, Any] | None:
    """Return the JSON object on a line, if there is one."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def open_privately(path: str, flags: int) -> int:
    """Open a file so that, if it is new, only its owner can read it."""
    return os.open(path, flags, 0o600)
