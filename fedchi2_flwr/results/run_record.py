"""What every result says about the run that made it, whatever the analysis."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from fedchi2_flwr.notices import Notice, briefs, is_exposure, worded
from fedchi2_flwr.results import legacy
from fedchi2_flwr.results.definitions import Definition
from fedchi2_flwr.results.finding import RecordBounds, Wording
from fedchi2_flwr.results.fleet_report import FleetReport


@dataclass(frozen=True)
class MinCellRule:
    """What `min_cell` promised in one study: by itself, and with what can still show."""

    promise: str
    with_leaks: str


@dataclass(frozen=True, kw_only=True, repr=False)
class RunRecord:
    """The fields that all kinds of result share.

    Attributes
    ----------
    analysis, method
        Which analysis it was, and how its statistic was computed.
    warnings
        Reasons to be careful with the answer, or about what the run revealed.
    notes
        Facts about the run that call for no action.
    notices
        The warnings and notes for programs, each with a `code` and its `values`.
    excluded
        The pooled records that were left out, as missing or undeclared. None if ε or a site's
        policy forbids the number, or if the tests of a batch differ in it; each has its own.
    excluded_bounds
        Under `min_cell`, the least and the most that were left out, if `excluded` is None because
        some table of the study left out a small number. The most is None if it is not known.
    disclosure
        What the server, the keepers and the other clients learned, in plain words.
    summary
        What the server learned, in one line.
    epsilon, delta, min_cell
        The protection in force: differential privacy, or the least count that is not withheld.
    clients_started, clients_finished
        How many clients the run began with, and how many the answer covers.
    where, stratified_by
        The conditions of the subgroup, and the columns that make the strata, with "site" last.
    definitions
        The derived variables and the ranges behind the answer, each with its `name`, `formula`,
        `columns`, `range` and `outside`.
    date, version, study
        The day of the run in UTC, the package's version, and every setting, as in a study file.
    exchanges, bytes_up, bytes_down
        The round trips, and the payload from and to all clients, without Flower's framing.
    sites
        The names of the sites, if they have any.
    data_releases
        For each site that answers from a frozen copy of its data, the name of that release: a day,
        and from its second release on a number. Under stock Flower a site is called "node ID".
    keepers
        Everyone who kept a seal: node ids, or in a federation the sites' names. It is empty if
        nothing was sealed, and in a result that was stored without it.
    willing_keepers
        From how many willing nodes they were drawn, or the fewest if there were several draws.
        None if they were not drawn at random.
    fleet
        For a simulation on modelled devices: the time to the answer, who finished, and what each
        kind of device used. Otherwise None.
    min_cell_rule
        What `min_cell` did, if the study had an answer that is calculated under seal, such as a
        model. Otherwise None, since it does the same to every table.
    """

    analysis: str
    method: str
    warnings: tuple[str, ...] = ()
    disclosure: str = ""
    epsilon: float | None = None
    delta: float | None = None
    clients_started: int = 0
    clients_finished: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    exchanges: int = 0
    notices: tuple[Notice, ...] = ()
    wording: Wording | None = None
    min_cell: int | None = None
    sites: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    excluded: int | None = None
    summary: str = ""
    where: tuple[str, ...] = ()
    stratified_by: tuple[str, ...] = ()
    date: str | None = None
    version: str | None = None
    study: dict[str, Any] | None = field(default=None, hash=False)
    definitions: tuple[Definition, ...] = ()
    keepers: tuple[int | str, ...] = ()
    willing_keepers: int | None = None
    fleet: FleetReport | None = None
    min_cell_rule: MinCellRule | None = None
    data_releases: dict[str, str] = field(default_factory=dict, hash=False)
    excluded_bounds: RecordBounds | None = None

    @property
    def words(self) -> Wording:
        """The analysis's own words, also for a result that was stored without them."""
        return self.wording or legacy.wording_for(self.analysis)

    def with_notices(self, after: Sequence[Notice] = (), before: Sequence[Notice] = ()) -> Self:
        """Return a copy with further warnings. Those about exposure join the disclosure too."""
        before = self._not_yet_said(before)
        after = self._not_yet_said(after)
        added = [*before, *after]
        exposures = [worded(notice) for notice in added if is_exposure(notice)]
        summary = self.summary
        # A result of version 0.1 has no summary, and half of one would understate the disclosure.
        if summary:
            summarised = briefs(self.notices)
            summary = " ".join([summary, *(b for b in briefs(added) if b not in summarised)])
        return replace(
            self,
            summary=summary,
            notices=(*before, *self.notices, *after),
            warnings=(*_warnings(before), *self.warnings, *_warnings(after)),
            notes=(*_notes(before), *self.notes, *_notes(after)),
            disclosure="\n".join(filter(None, [self.disclosure, *exposures])),
        )

    def without_notices(self, notices: Iterable[Notice]) -> Self:
        """Return a copy without these warnings and notes. The disclosure stays whole."""
        texts = set(map(worded, notices))
        return replace(
            self,
            notices=tuple(notice for notice in self.notices if worded(notice) not in texts),
            warnings=tuple(text for text in self.warnings if text not in texts),
            notes=tuple(text for text in self.notes if text not in texts),
        )

    def _not_yet_said(self, notices: Sequence[Notice]) -> list[Notice]:
        said = {*self.warnings, *self.notes}
        return [notice for notice in dict.fromkeys(notices) if worded(notice) not in said]


def run_fields(record: RunRecord) -> dict[str, Any]:
    """Return the shared fields by name, to build another result of the same run."""
    return {shared.name: getattr(record, shared.name) for shared in fields(RunRecord)}


def _warnings(notices: Sequence[Notice]) -> list[str]:
    return [worded(notice) for notice in notices if not notice.is_note]


def _notes(notices: Sequence[Notice]) -> list[str]:
    return [worded(notice) for notice in notices if notice.is_note]
