"""A site's log and approvals: journals that are consulted for every message, for years.

Theory of operation
-------------------
*Reading only what is new.* A process keeps a summary of each file, with the hash of the bytes that
went into it. Before each use it looks at the file's size, inode and times:

    they are as it left them              the summary holds
    not so, but the old bytes hash alike  another process has appended, and only that is added
    neither                               the file was edited or replaced, and is read anew

A file's clock ticks coarsely, so an edit just after an append could leave all its times the same.
Each append therefore sets the time of modification back by a hair, which any later write undoes.
The times of a file that was written in another way count only once they are two seconds old.

*Telling a power cut from damage.* Both can leave NUL bytes or half a line at the end. But a power
cut can only tear an entry that nobody has acted on, and damage may hide a revocation. So before an
append or a reading returns, its entries are on disk, and their length is noted in `NAME.end`:

    a broken last line after that length    was torn by a crash, and is skipped
    anything broken or missing before it    is damage

Earlier releases wrote no note. Their file gets one when it is first used, and until then any NUL
byte in it is damage. What they append to a file that has one is covered from its next use on.
"""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar, cast

import msgspec
from typing_extensions import override

from fedchi2_flwr import journal
from fedchi2_flwr.errors import InputError

# The coarsest clock of a file system in common use, which is FAT's.
_TICK_NANOSECONDS = 2 * 10**9
_MOST_FILES_REMEMBERED = 256
_CHUNK_BYTES = 2**20
_DIGITS_OF_A_LENGTH = 20


class Tally(Protocol):
    """What a reader wants to know of a journal, built up one entry at a time."""

    def add(self, entry: dict[str, Any]) -> None:
        """Take in the next entry. If it is damaged, raise ValueError and change nothing."""


T = TypeVar("T", bound=Tally)


class _Progress:
    """How far a file has been read, and what it said. `stamp` is None if it proves nothing."""

    def __init__(self, summary: Tally) -> None:
        self.summary = summary
        self.hash = hashlib.sha256()
        self.size = 0
        self.lines = 0
        self.stamp: tuple[int, ...] | None = None


class _Memory:
    """What this process knows of one file."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.progress: _Progress | None = None


@lru_cache(_MOST_FILES_REMEMBERED)
def _memory_of(_real_path: str) -> _Memory:
    return _Memory()


class SiteJournal(journal.Journal):
    """A journal that recovers from a power cut, and whose length does not slow its reader."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._memory = _memory_of(self.real_path)
        self._end_path = f"{self.real_path}.end"

    def summary(self, kind: type[T]) -> T:
        """Return a `kind` that has taken in every entry. The caller must not change it."""
        # The lock keeps out an entry whose append may yet fail.
        with self.lock if self._is_writable() else nullcontext(), self._memory.lock:
            progress = self._memory.progress
            if progress is None or type(progress.summary) is not kind:
                progress = _Progress(kind())
            return cast(T, self._caught_up(progress).summary)

    @override
    def append(self, **entry: Any) -> None:
        """Add an entry, and return only when it is on disk."""
        with self.lock, self._memory.lock:
            # New entries would fill the place of the missing ones, and so hide the loss.
            self._refuse_if_shortened()
            super().append(**entry)
            with suppress(OSError):
                self.note_length(self._size())

    def note_length(self, length: int) -> None:
        """Note that so much of the file is on disk, and must be found there from now on."""
        is_new = not os.path.exists(self._end_path)
        # Overwritten in place, so that it is never empty in between.
        with open(journal.open_privately(self._end_path, os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(b"%0*d\n" % (_DIGITS_OF_A_LENGTH, length))
            file.flush()
            os.fsync(file.fileno())
        if is_new:
            journal.sync_folder(os.path.dirname(self._end_path))

    def salvage(self, summary: Tally) -> list[bytes | None]:
        """Add each sound entry to `summary`. Return their lines, with None for each damaged one.

        A missing end counts as one damaged line.
        """
        noted_length = self._noted_length()
        data = self.path.read_bytes() if self.path.exists() else b""
        whole = data[: self._start_of_torn_line(data, 0, noted_length)]
        lines = [line for _, line in _added(whole, summary)]
        if len(data) < (noted_length or 0) and lines[-1:] != [None]:
            lines.append(None)
        return lines

    @override
    def _write(self, file: IO[bytes], line: bytes) -> None:
        # Without a note before it, a tear of this entry could not be told from damage.
        self._settle(self._size())
        if self._memory.progress:
            # A damaged file still takes entries, such as the refusals that it causes.
            with suppress(InputError):
                self._caught_up(self._memory.progress)
        progress = self._memory.progress
        self._memory.progress = None
        super()._write(file, line)
        stamp = self._set_time_back()
        if progress and os.fstat(file.fileno()).st_size == progress.size + len(line):
            with suppress(InputError):
                self._take_in(line, progress)
                progress.stamp = stamp
                self._memory.progress = progress

    @override
    def _end_last_line(self, file: IO[bytes]) -> None:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        last_byte = file.read(1)
        if not last_byte or (last_byte == b"\n" and file.tell() == self._noted_length()):
            return
        file.seek(0)
        data = file.read()
        if self._start_of_torn_line(data, 0, self._noted_length()) < len(data):
            file.truncate(len(data.removesuffix(b"\n")))
            file.write(journal.TORN + b"\n")
        elif last_byte != b"\n":
            file.write(b"\n")
        file.flush()

    def _caught_up(self, progress: _Progress) -> _Progress:
        """Return the progress after all of the file, and remember it if it can be continued."""
        # Forgotten first, so that no failure leaves half a summary behind.
        self._memory.progress = None
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return _Progress(type(progress.summary)())
        if _stamp(status) == progress.stamp:
            self._memory.progress = progress
            return progress

        self._refuse_if_shortened()
        stamp = _stamp(status) if _shows_any_later_write(status) else None
        noted_length = self._noted_length()
        with open(self.path, "rb") as file:
            if not _begins_as_before(file, progress):
                progress = _Progress(type(progress.summary)())
                file.seek(0)
            new = file.read()
        whole = new[: self._start_of_torn_line(new, progress.size, noted_length)]
        self._take_in(whole, progress)
        self._settle(progress.size)
        if whole == new and new[-1:] in (b"", b"\n"):
            progress.stamp = stamp
            self._memory.progress = progress
        return progress

    def _settle(self, length: int) -> None:
        """Put so much of the file on disk, and note it. Its writer may have been killed."""
        noted_length = self._noted_length()
        if (noted_length is not None and length <= noted_length) or not self._is_writable():
            return
        # Windows flushes only a file that is open for writing.
        with open(self.path, "rb" if os.name == "posix" else "r+b") as file:
            os.fsync(file.fileno())
        # A full disk must not stop a reader, and the entries count without the note.
        with suppress(OSError):
            self.note_length(length)

    def _refuse_if_shortened(self) -> None:
        if self._size() >= (self._noted_length() or 0):
            return
        raise InputError(
            f"{self.path} has lost its last entries. If you shortened it on purpose, delete "
            f"{self._end_path} too: the site then forgets what those entries held, such as spent "
            "budget or a revocation. Otherwise put the whole file back, or in a federation run "
            f"`fedchi2 site repair {self.path.parent}`"
        )

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _is_writable(self) -> bool:
        """Whether a lock and a note can be made. A backup may be open for reading only.

        Root may read a site's files, but the site could not open a lock or a note of root's.
        """
        is_anothers = (
            os.name == "posix" and self._size() and self.path.stat().st_uid != os.geteuid()
        )
        if is_anothers:
            return False
        return os.access(os.path.dirname(self.real_path), os.W_OK)

    def _take_in(self, data: bytes, progress: _Progress) -> None:
        for number, line in _added(data, progress.summary):
            if line is None:
                raise InputError(
                    f"line {progress.lines + number} of {self.path} is damaged, or is not an entry "
                    f"in format {journal.JOURNAL_FORMAT}. Do not delete it or put back an older "
                    f"copy. In a federation, run `fedchi2 site repair {self.path.parent}`. "
                    "Elsewhere, mend the line from a copy that has it, or start anew, with all "
                    f"history and spent budget forgotten: move the file away"
                )
        progress.hash.update(data)
        progress.size += len(data)
        progress.lines += len(data.splitlines())

    def _start_of_torn_line(self, data: bytes, offset: int, noted_length: int | None) -> int:
        """Return where an entry that a crash tore begins, or else the length of `data`.

        `data` is the end of the file, from `offset` on.
        """
        start = data.rfind(b"\n", 0, len(data) - 1) + 1
        line = data[start:]
        if noted_length is None:
            # A file from before there were notes. NUL bytes may hide any number of entries.
            is_torn = b"\0" not in line and journal.is_unfinished(line) and not journal.parsed(line)
        elif offset + start < noted_length:
            is_torn = False
        else:
            # A disk can write the end of a long line before its start.
            is_torn = b"\0" in line or (journal.is_unfinished(line) and not journal.parsed(line))
        return start if is_torn and not journal.is_void(line) else len(data)

    def _noted_length(self) -> int | None:
        if not self._size():
            # An operator who removes or empties the file starts a new one. No crash does that.
            return None
        try:
            with open(self._end_path, "rb") as file:
                return int(file.read(_DIGITS_OF_A_LENGTH))
        except PermissionError:
            # Without the note, a lost revocation would go unseen.
            raise InputError(
                f"{self._end_path} cannot be read; give it the owner and permissions of {self.path}"
            ) from None
        except (OSError, ValueError):
            return None

    def _set_time_back(self) -> tuple[int, ...] | None:
        """Return a stamp that any later write will change, if the file system allows that."""
        with suppress(OSError):
            written = self.path.stat()
            # Windows counts in steps of 100 ns.
            os.utime(self.path, ns=(written.st_atime_ns, written.st_mtime_ns - 100))
            status = self.path.stat()
            if status.st_mtime_ns < written.st_mtime_ns:
                return _stamp(status)
        return None


def _added(data: bytes, summary: Tally) -> Iterator[tuple[int, bytes | None]]:
    """Add each entry to the summary, and yield its number and its line, or None if damaged."""
    for number, line in enumerate(data.splitlines(), 1):
        entry = journal.parsed(line)
        if entry is None and journal.is_void(line):
            continue
        is_sound = entry is not None and entry.get("format") == journal.JOURNAL_FORMAT
        if entry is not None and is_sound:
            try:
                summary.add(entry)
            except (ValueError, msgspec.ValidationError):
                is_sound = False
        yield number, line if is_sound else None


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _shows_any_later_write(status: os.stat_result) -> bool:
    """Whether the time of modification is already behind the file system's clock."""
    was_set_back = status.st_mtime_ns < status.st_ctime_ns
    return was_set_back or time.time_ns() - status.st_mtime_ns > _TICK_NANOSECONDS


def _begins_as_before(file: IO[bytes], progress: _Progress) -> bool:
    """Read as many bytes as went into the summary, and say whether they are the same."""
    found = hashlib.sha256()
    left = progress.size
    while chunk := file.read(min(left, _CHUNK_BYTES)):
        found.update(chunk)
        left -= len(chunk)
    return found.digest() == progress.hash.digest()
