"""A site's source file, and how to tell whether it has changed since a release was made of it."""

import hashlib
import os
from dataclasses import dataclass
from typing import Self

import msgspec

from fedchi2_flwr.reading.frozen_copy import FrozenCopy
from fedchi2_flwr.site import file_dates
from fedchi2_flwr.study.origin import Reading


class FileStamp(msgspec.Struct, frozen=True):
    """A file as it once was. The digest never leaves the site: guesses could be tested on it."""

    path: str
    size: int
    modified: int
    digest: str

    @classmethod
    def of(cls, path: str) -> Self:
        """Describe a file. One that cannot be read gets a stamp too, and reading it says why."""
        status = _size_and_time(path)
        return cls(os.path.abspath(path), *status, _digest(path))

    def matches(self, path: str) -> bool:
        """Say whether the file at a path has the same bytes, without reading it if that can be."""
        size, modified = _size_and_time(path)
        if size != self.size:
            return False
        return modified == self.modified or _digest(path) == self.digest


class SourceStamp(msgspec.Struct, frozen=True):
    """All that decided what a release holds, but for the policy's columns.

    `settings` are those for reading, as JSON and without the path of the `mapping`.
    """

    data: FileStamp
    mapping: FileStamp | None
    settings: str


@dataclass(frozen=True)
class DataFile:
    """The file that a site's operator has named, with its settings.

    `site` is the site's name in a federation, under which a mapping can list it. Such a site also
    has a `settings_file` and a `key_file`.
    """

    path: str
    reading: Reading
    site: str | None = None
    settings_file: str | None = None
    key_file: str | None = None

    def date(self, policy_file: str) -> int:
        """Return when the file, its mapping or its settings last changed, by `file_dates`."""
        paths = filter(None, (self.path, self.reading.mapping, self.settings_file))
        # A stock node need not have a key, so its policy stands in for one.
        return file_dates.latest(paths, self.key_file or policy_file)

    def copy(
        self, allowed: tuple[str, ...], needed: tuple[str, ...] = ()
    ) -> tuple[FrozenCopy, SourceStamp]:
        """Read the allowed columns, as `FrozenCopy.read` does, and stamp what they came from."""
        # The stamp comes first, so that a file which is written meanwhile counts as changed.
        stamp = self.stamp()
        return FrozenCopy.read(self.path, self.reading, allowed, needed, self.site), stamp

    def stamp(self) -> SourceStamp:
        """Describe the file, its mapping and its settings as they are now."""
        mapping = FileStamp.of(self.reading.mapping) if self.reading.mapping else None
        return SourceStamp(FileStamp.of(self.path), mapping, self._settings)

    def is_at(self, stamp: SourceStamp) -> bool:
        """Say whether the stamp is of a file at the same path."""
        return stamp.data.path == os.path.abspath(self.path)

    def changed_since(self, stamp: SourceStamp | None) -> list[str]:
        """Name what is not as it was: the file, its mapping, or the settings for reading it."""
        if stamp is None:
            return [self.path]
        changed = []
        if not stamp.data.matches(self.path):
            changed.append(self.path)
        mapping = self.reading.mapping
        if mapping and stamp.mapping and not stamp.mapping.matches(mapping):
            changed.append(mapping)
        if stamp.settings != self._settings or bool(mapping) != bool(stamp.mapping):
            changed.append("the settings for reading the file")
        return changed

    @property
    def _settings(self) -> str:
        # Defaults are left out, so that a setting which a later version adds changes nothing.
        usual = Reading()
        settings = {
            key: value
            for key, value in msgspec.structs.asdict(self.reading).items()
            if key != "mapping" and value != getattr(usual, key)
        }
        return msgspec.json.encode(settings, order="sorted").decode()


def _size_and_time(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return -1, -1
    return status.st_size, status.st_mtime_ns


def _digest(path: str) -> str:
    # Opening a pipe could wait for ever.
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""
