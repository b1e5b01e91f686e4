"""What a site's log says of its data releases: which there have been, and what each answered.

A release is named by a day in UTC. A later one of the same day has a number too:

    2026-03-01    2026-03-01.2    2026-04-15

A name says nothing of the records, so it can go into a result.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

import msgspec

from fedchi2_flwr.wire.messages import DataReleaseName

# The events of a release that was made, and of values that were counted from one.
FROZEN: Final = "frozen"
COUNTED: Final = "counted"
# The code of the notice that a site's folder has taken the place of a lost one.
REBUILT: Final = "folder-rebuilt"
# Why a site refuses a round whose release is not that of the round before.
RENEWED = "the site has made a new data release during this study; run the study again"


class _Entry(msgspec.Struct):
    data_release: DataReleaseName
    plan: str = ""
    columns: tuple[str, ...] = ()
    records: int = 0


class _Asked(msgspec.Struct):
    time: datetime | None = None
    plan: str = ""


class LiveAnswer(NamedTuple):
    """A run that was answered straight from the file: when it began, and on which columns."""

    began: datetime
    columns: frozenset[str]


class DataLog:
    """The entries of a log that name a data release, boiled down.

    Attributes
    ----------
    promised
        The first name that a request was logged under. The site's first release takes it.
    sizes
        For each release that was made, its number of records.
    answered
        For each release from which values were sent, each set of columns that they were of.
    plans
        For each plan's digest, the releases from which values were sent.
    fully_logged
        The releases that were made since the log was last repaired, or begun anew.
    has_live_answers
        Whether the site has answered straight from its file, as it did before an upgrade.
    live_answers
        For each plan's digest, the last such answer.
    is_rebuilt
        Whether the site may have answered from an earlier folder, with a log and releases now lost.
    """

    def __init__(self) -> None:
        self.has_live_answers = False
        self.live_answers: dict[str, LiveAnswer] = {}
        self.is_rebuilt = False
        self._was_asked_live = True
        self._setups: dict[str, _Asked] = {}
        self.promised: str | None = None
        self.fully_logged: set[str] = set()
        self.sizes: dict[str, int] = {}
        self.answered: dict[str, set[frozenset[str]]] = {}
        self.plans: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, entry: dict[str, Any]) -> None:
        """Take in the log's next entry, or raise ValueError if it is damaged."""
        event = entry["event"]
        # A study's entry at setup names no release, and that of each of its rounds does.
        if event == "asked" and entry.get("round") != "Plan":
            self._was_asked_live = "data_release" not in entry
        elif event == "asked" and not self.sizes:
            self._setups[str(entry.get("run"))] = msgspec.convert(entry, _Asked)
        elif event == "answered" and self._was_asked_live:
            self._add_live_answer(entry)
        elif event == "noticed" and entry.get("code") == REBUILT:
            self.is_rebuilt = True
        elif event == "lost":
            self.fully_logged.clear()
        if "data_release" not in entry and event not in (FROZEN, COUNTED):
            return
        own = msgspec.convert(entry, _Entry)
        name = own.data_release
        self.promised = self.promised or name
        if event == FROZEN:
            self.sizes[name] = own.records
            self.fully_logged.add(name)
        elif event == COUNTED:
            self.answered.setdefault(name, set()).add(frozenset(own.columns))
            self.plans[own.plan].add(name)

    def _add_live_answer(self, entry: dict[str, Any]) -> None:
        self.has_live_answers = True
        # The answer's own digest has the levels that were discovered, and an approval's has not.
        asked = self._setups.get(str(entry.get("run"))) or msgspec.convert(entry, _Asked)
        if asked.time:
            self.live_answers[asked.plan] = LiveAnswer(asked.time, frozenset(entry["columns"]))


def today() -> str:
    """Return the name of a day's first release."""
    return datetime.now(UTC).date().isoformat()


def in_order(names: Iterable[str]) -> list[str]:
    """Sort the names of releases from the oldest to the newest."""
    return sorted(names, key=_day_and_number)


def name_after(name: str) -> str:
    """Return the name for the next release, which is a later one even if the clock was put back."""
    day, number = _day_and_number(name)
    present = today()
    return present if present > day else f"{day}.{number + 1}"


def _day_and_number(name: str) -> tuple[str, int]:
    day, _, number = name.partition(".")
    return day, int(number or 1)
