"""Flower's SuperLink, as a process that ends when the one that started it does.

After `kill -9` of `federation serve`, a SuperLink left behind would hold the port. Finding it by a
stored process id could hit another process that has that id by then. So nobody looks for it: it
watches its parent, and ends itself.

Usage: python tether.py PARENT_ID [the options of flower-superlink]
"""

import os
import sys
import threading
import time
from contextlib import suppress
from importlib.metadata import distribution
from typing import NoReturn

import psutil

_PROGRAM = "flower-superlink"
_WATCH_SECONDS = 0.2


def main() -> None:
    """Run this interpreter's own `flower-superlink`, whatever is on the PATH."""
    parent = psutil.Process(int(sys.argv[1]))
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    sys.argv = [_PROGRAM, *sys.argv[2:]]
    distribution("flwr").entry_points[_PROGRAM].load()()


def _end_with(parent: psutil.Process) -> NoReturn:
    with suppress(psutil.NoSuchProcess):
        # `is_running` also compares the time of starting, so a reused id does not deceive it.
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_WATCH_SECONDS)
    # The SuperLink keeps nothing on disk, so there is nothing to finish.
    os._exit(1)


if __name__ == "__main__":
    main()
