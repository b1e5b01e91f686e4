"""`superlink.log`: what the SuperLink prints, kept across restarts and within a fixed size."""

import logging
import os
import threading
from collections import deque
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO

LOG = "superlink.log"
_FILE_BYTES = 5 * 2**20
_OLDER_FILES = 3
# A longer line is split, since a request from a stranger can end up in one.
_LINE_BYTES = 4096
_LINES_QUOTED = 8
_DRAIN_SECONDS = 2


class SuperLinkLog:
    """Copies what is written to `inlet` to the log. A full file becomes `superlink.log.1`."""

    def __init__(self, folder: Path) -> None:
        self._file = RotatingFileHandler(
            folder / LOG, maxBytes=_FILE_BYTES, backupCount=_OLDER_FILES, encoding="utf-8"
        )
        self._last_lines: deque[str] = deque(maxlen=_LINES_QUOTED)
        outlet, inlet = os.pipe()
        self.inlet: IO[bytes] = open(inlet, "wb")  # noqa: SIM115
        self._copier = threading.Thread(target=self._copy, args=(outlet,), daemon=True)
        self._copier.start()

    def ending(self) -> str:
        """Close the log, and return the last lines that came through it."""
        self.close()
        return " ".join(self._last_lines.copy())

    def close(self) -> None:
        """Wait for the last words of a SuperLink that has ended."""
        self.inlet.close()
        self._copier.join(_DRAIN_SECONDS)

    def _copy(self, outlet: int) -> None:
        with open(outlet, "rb") as output:
            while data := output.readline(_LINE_BYTES):
                line = data.decode(errors="replace").rstrip()
                self._last_lines.append(line)
                # The handler survives a full disk. An unread pipe would halt the SuperLink.
                self._file.handle(logging.makeLogRecord({"msg": line}))
        self._file.close()
