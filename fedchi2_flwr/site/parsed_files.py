"""Small files that a site reads for every message, and parses only when they have changed."""

import os
import stat
from collections.abc import Callable
from typing import Generic, TypeVar

from fedchi2_flwr.limits import MAX_SETTINGS_BYTES

T = TypeVar("T")


class Parsed(Generic[T]):
    """What was last made of some files. Their bytes and permissions are compared, not times."""

    def __init__(self, *paths: str | os.PathLike[str]) -> None:
        self._paths = paths
        self._last: tuple[object, T] | None = None

    def get(self, parse: Callable[[], T], given: object = None) -> T:
        """Return `parse()`, which may depend only on the files and on `given`."""
        before = self._contents()
        last = self._last
        if last and last[0] == (before, given):
            return last[1]
        self._last = None
        value = parse()
        # `parse` reads the files itself, and may have met other bytes.
        if before is not None and before == self._contents():
            self._last = (before, given), value
        return value

    def _contents(self) -> list[tuple[int, bytes] | None] | None:
        """Return each file's mode and bytes, or None if they cannot all be compared."""
        contents: list[tuple[int, bytes] | None] = []
        for path in self._paths:
            try:
                status = os.stat(path)
                if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_SETTINGS_BYTES:
                    return None
                with open(path, "rb") as file:
                    contents.append((status.st_mode, file.read()))
            except FileNotFoundError:
                contents.append(None)
            except OSError:
                return None
        return contents
