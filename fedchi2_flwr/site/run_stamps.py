"""What a site's log says of the stamps of runs, by which `federation.restoring` finds a lost one.

A *stamp* is the time at which a site received a run, in microseconds by its own clock. The site
takes it before it reads any record, and no other site compares it with a clock of its own.
"""

import secrets
import time
from datetime import datetime
from typing import Any

import msgspec

_MICROSECONDS = 10**6
# Less than a run takes, so that a clock which is behind the stamps catches up.
_LONGEST_STEP = 20_000


class _Entry(msgspec.Struct):
    stamp: int | None = None
    recalled: dict[int, tuple[int, ...]] = {}
    forgotten: tuple[int, ...] = ()


class RunStamps:
    """A site's own stamps, and those that it keeps for the other sites.

    Attributes
    ----------
    last_upload
        Its stamp of the latest run in which it uploaded, or 0.
    last_upload_with
        The same for each other site that was in such a run, by that site's id.
    recalled
        For each other site, the stamps of which it is to be reminded.
    """

    def __init__(self) -> None:
        self.last_upload = 0
        self.last_upload_with: dict[int, int] = {}
        self.recalled: dict[int, tuple[int, ...]] = {}
        self._own: set[int] = set()
        self._latest = 0
        self._excused_until = 0

    def fresh(self) -> int:
        """Return the stamp for a new run, which is a later one even if the clock was put back."""
        stamp = now()
        latest = max(self._latest, self._excused_until)
        if stamp > latest:
            return stamp
        # With a fixed step, a restored folder would give a new run the stamp of a forgotten one.
        return latest + 1 + secrets.randbelow(_LONGEST_STEP)

    def accounts_for(self, stamp: int) -> bool:
        """Say whether the log has this run, or says already that runs of that time are missing."""
        return stamp in self._own or stamp <= self._excused_until

    def excuse_runs_before(self, entry: dict[str, Any]) -> None:
        """Take in an entry which says that the log may lack earlier ones."""
        if "time" in entry:
            written = msgspec.convert(entry["time"], datetime)
            # An entry's time is cut off at the second.
            until = (int(written.timestamp()) + 1) * _MICROSECONDS
            self._excused_until = max(self._excused_until, until)

    def add(self, entry: dict[str, Any]) -> None:
        """Take in the log's next entry, or raise ValueError if it is damaged."""
        if "stamp" not in entry and "forgotten" not in entry:
            return
        logged = msgspec.convert(entry, _Entry, strict=False)
        self._own.update(logged.forgotten)
        if logged.stamp is None:
            return
        self._own.add(logged.stamp)
        self._latest = max(self._latest, logged.stamp)
        if logged.recalled:
            self.last_upload = max(self.last_upload, logged.stamp)
            self.last_upload_with |= dict.fromkeys(logged.recalled, logged.stamp)
            self.recalled |= logged.recalled


def now() -> int:
    """Return the site's time, as a stamp has it."""
    return int(time.time() * _MICROSECONDS)
