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
# Entries name a data set only if it is a later one: see `data_sets`.
FIRST_DATA_SET = 1
# Why a site refuses a round whose release is not that of the round before.
RENEWED = "the site has made a new data release during this study; run the study again"


class _Entry(msgspec.Struct):
    data_release: DataReleaseName
    plan: str = ""
    columns: tuple[str, ...] = ()
    records: int = 0
    data_set: int = FIRST_DATA_SET
    source: str = ""
    holder: str = ""


class _Asked(msgspec.Struct):
    time: datetime | None = None
    plan: str = ""


class _Setup(msgspec.Struct):
    node: int
    holder: str


class LiveAnswer(NamedTuple):
    """A run that was answered straight from the file: when it began, and on which columns."""

    began: datetime
    columns: frozenset[str]
    hides_counts: bool


class LoggedReleases:
    """What the log says of one data set's releases.

    Attributes
    ----------
    promised
        The first name that a request was logged under. The first release takes it.
    sizes
        For each release that was made, its number of records.
    answered
        For each release from which values were sent, each set of columns that they were of.
    plans
        For each plan's digest, the releases from which values were sent.
    fully_logged
        The releases that were made since the log was last repaired, or begun anew.
    source
        The path of the file that the newest release was made of, if it was made of one.
    holders
        For each release, what has stood for the node that has it: its file, or the node's ids.
    """

    def __init__(self) -> None:
        self.promised: str | None = None
        self.fully_logged: set[str] = set()
        self.sizes: dict[str, int] = {}
        self.answered: dict[str, set[frozenset[str]]] = {}
        self.plans: defaultdict[str, set[str]] = defaultdict(set)
        self.source = ""
        self.holders: defaultdict[str, set[str]] = defaultdict(set)


class DataLog(LoggedReleases):
    """The entries of a log that bear on data releases, boiled down. It is the first data set's too.

    Attributes
    ----------
    later_sets
        The releases of each further data set, by its number.
    has_live_answers
        Whether the site has answered straight from its file, as it did before an upgrade.
    live_answers
        For each plan's digest, the last such answer.
    is_rebuilt
        Whether the site may have answered from an earlier folder, with a log and releases now lost.
    """

    def __init__(self) -> None:
        super().__init__()
        self.later_sets: dict[int, LoggedReleases] = {}
        self.has_live_answers = False
        self.live_answers: dict[str, LiveAnswer] = {}
        self.is_rebuilt = False
        self._was_asked_live = True
        self._setups: dict[str, _Asked] = {}
        # For each holder, its latest run and the holder of each node in that run.
        self._latest_runs: dict[str, tuple[str, dict[int, str]]] = {}

    def of(self, data_set: int) -> LoggedReleases:
        """Return what is logged of a data set, which is nothing for a new one."""
        if data_set == FIRST_DATA_SET:
            return self
        return self.later_sets.get(data_set) or LoggedReleases()

    def holders_beside(self, holder: str) -> set[str]:
        """Return the other nodes that shared this log in a node's latest run."""
        _, holders = self._latest_runs.get(holder, ("", {}))
        return set(holders.values()) - {holder} if holder in holders.values() else set()

    def answered_before(self, date: int) -> list[LiveAnswer]:
        """Return the `live_answers` under min_cell that are older than a file of this date."""
        hiding = (answer for answer in self.live_answers.values() if answer.hides_counts)
        return [answer for answer in hiding if answer.began.timestamp() < date]

    def add(self, entry: dict[str, Any]) -> None:
        """Take in the log's next entry, or raise ValueError if it is damaged."""
        event = entry["event"]
        # A study's entry at setup names no release, and that of each of its rounds does.
        if event == "asked" and entry.get("round") != "Plan":
            self._was_asked_live = "data_release" not in entry
        elif event == "asked":
            self._add_setup(entry)
        elif event == "answered" and self._was_asked_live:
            self._add_live_answer(entry)
        elif event == "noticed" and entry.get("code") == REBUILT:
            self.is_rebuilt = True
        elif event == "lost":
            for logged in (self, *self.later_sets.values()):
                logged.fully_logged.clear()
        if "data_release" in entry or event in (FROZEN, COUNTED):
            self._add_to_data_set(event, msgspec.convert(entry, _Entry))

    def _add_setup(self, entry: dict[str, Any]) -> None:
        run = str(entry.get("run"))
        if not self.sizes:
            self._setups[run] = msgspec.convert(entry, _Asked)
        if "holder" in entry:
            setup = msgspec.convert(entry, _Setup)
            same_run = (holders for other, holders in self._latest_runs.values() if other == run)
            holders = next(same_run, {})
            holders[setup.node] = setup.holder
            self._latest_runs[setup.holder] = run, holders

    def _add_to_data_set(self, event: str, entry: _Entry) -> None:
        logged = self.of(entry.data_set)
        if entry.data_set != FIRST_DATA_SET:
            self.later_sets[entry.data_set] = logged
        name = entry.data_release
        logged.promised = logged.promised or name
        if event in (FROZEN, COUNTED):
            logged.holders[name] |= {entry.source, entry.holder} - {""}
        if event == FROZEN:
            if not logged.sizes:
                # The first release is the nearest thing to the records behind the earlier answers.
                for answer in self.live_answers.values():
                    if answer.hides_counts:
                        logged.answered.setdefault(name, set()).add(answer.columns)
            logged.sizes[name] = entry.records
            logged.fully_logged.add(name)
            logged.source = entry.source
        elif event == COUNTED:
            logged.answered.setdefault(name, set()).add(frozenset(entry.columns))
            logged.plans[entry.plan].add(name)

    def _add_live_answer(self, entry: dict[str, Any]) -> None:
        self.has_live_answers = True
        # The answer's own digest has the levels that were discovered, and an approval's has not.
        asked = self._setups.get(str(entry.get("run"))) or msgspec.convert(entry, _Asked)
        if asked.time:
            columns = frozenset(entry["columns"])
            hides_counts = bool(entry.get("min_cell"))
            self.live_answers[asked.plan] = LiveAnswer(asked.time, columns, hides_counts)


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
