"""A site's log, boiled down to what its rules need: budgets, answers, sites and acceptances.

`Past` takes in one entry after another, and `history` holds a new plan against it.
"""

import zlib
from collections import defaultdict
from typing import Annotated, Any, Final, Literal, NamedTuple, get_args

import msgspec

from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.site import first_use
from fedchi2_flwr.site.data_log import REBUILT, DataLog, in_order
from fedchi2_flwr.site.logged_answer import EVENT, Answer, LoggedSide, sides_of
from fedchi2_flwr.site.memberships import SumOfSites
from fedchi2_flwr.site.run_stamps import RunStamps
from fedchi2_flwr.study.question import Table
from fedchi2_flwr.wire.messages import DataReleaseName

# Every `event` that any release has logged. Another one may be a damaged "spent" or "answered".
LogEvent = Literal[
    "accepted",
    "answered",
    "asked",
    "changed",
    "closed",
    "counted",
    "foreign",
    "frozen",
    "lost",
    "noticed",
    "received",
    "refused",
    "released",
    "slowed",
    "spent",
    "started",
    "unbound",
]
_LOG_EVENTS = get_args(LogEvent)
# The `event` of the entry which a repair leaves for damaged lines.
LOST = "lost"
# The code of a stock node's notice that it refused a set of sites, and the event of its operator's
# acceptance of them. Both entries have the fields of a `SumOfSites`.
OTHER_SITES: Final = "other-sites"
CHANGED: Final = "changed"
# The `code` of the `noticed` entry that has a plan's `CastVetoes`.
VETOES = "related-columns"


class LoggedPlan(NamedTuple):
    """A plan that was answered: on which day first, and its JSON text if the log has that."""

    day: str
    encoded: str | None

    def plan(self) -> Plan | None:
        """Return the plan, unless the log lacks it or it cannot be read back."""
        try:
            return msgspec.json.decode(self.encoded or "", type=Plan)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None


class CastVetoes(msgspec.Struct, frozen=True):
    """The tables of a plan that the site has had withheld, in every one of its answers to it."""

    withheld: frozenset[Table] = frozenset()
    # These are withheld at least if they would hide something. So none has opened a cover's range.
    guarded: frozenset[Table] = frozenset()


class _Spent(msgspec.Struct):
    epsilon: Annotated[float, msgspec.Meta(ge=0)]
    delta: Annotated[float, msgspec.Meta(ge=0)]
    # Earlier releases wrote none.
    checksum: int | None = None
    # Whether a repair has charged this for the lines that it took out.
    for_lost: bool = False

    def __post_init__(self) -> None:
        if self.checksum not in (None, spending(self.epsilon, self.delta)["checksum"]):
            raise ValueError("the budget is not the one that was written")


def spending(epsilon: float, delta: float) -> dict[str, Any]:
    """Return the details of a `spent` entry, with a checksum that shows a changed digit."""
    checksum = zlib.crc32(f"{float(epsilon).hex()} {float(delta).hex()}".encode())
    return {"epsilon": epsilon, "delta": delta, "checksum": checksum}


class Accepted(msgspec.Struct):
    """An `accepted` entry: a site's exposure was accepted for all sums before `place`.

    `serial` is that of the site's own signed acceptance, and None if this operator stood in for it.
    `up_to` is the latest of the site's data releases that it covers, and None if it freezes none.
    """

    name: str
    site: int
    serial: str | None
    up_to: DataReleaseName | None = None
    place: int = 0

    def covers(self, data_release: str | None) -> bool:
        """Say whether the site's records in this data release, if it has one, may be exposed."""
        if data_release is None or self.up_to is None:
            return True
        return in_order([data_release, self.up_to])[-1] == self.up_to


def _sum_in(entry: dict[str, Any]) -> SumOfSites:
    return msgspec.convert([entry.get("node"), entry.get("sites")], SumOfSites)


class KnownOfColumn:
    """All that the rules need of the answers on one column, each fact once."""

    def __init__(self) -> None:
        self.plans: set[str] = set()
        self.sums: dict[SumOfSites, int] = {}
        self.min_cells: set[int] = set()
        self.every_cell: set[tuple[str, bool]] = set()
        self.checked: set[tuple[LoggedSide, ...]] = set()
        self.equations: dict[str, set[str]] = {}
        self.in_table1: set[tuple[str, bool]] = set()
        self.subgroups: set[tuple[first_use.Selector, ...]] = set()


class Past:
    """A site's log, boiled down so that no look-up grows with the number of questions.

    Attributes
    ----------
    nonces
        Those of the signed requests that it has received.
    epsilon, delta
        The privacy budget that it has spent.
    has_gap
        Whether damaged lines were taken out, so that an answer may be missing.
    has_uncharged_gap
        Whether no budget has been charged for such lines yet, since the policy had no cap.
    sums
        Each set of sites, with the place in the log at which it last answered a new plan.
    plans
        Each plan that it has answered, by its digest, in the order of the first answers.
    vetoes
        Its vetoes on each plan that has had any.
    merged_rows
        The tables that earlier releases answered under min_cell, each with the plans' digests.
    definitions
        For each use of a column under min_cell, how it was counted.
    first_sums
        For each site, the place of the first sum that it was in.
    acceptances, serials
        The latest acceptance of each site's exposure, and the serials of all.
    refused_change, accepted_change
        On stock Flower, the set of sites that it last refused, and the one that its operator has
        accepted. An answer with any other set ends the acceptance.
    refusing_nodes
        The ids under which that set was refused. Nodes that share the log each add their own.
    last_sum
        The sites of its latest answer.
    data_releases
        For each site of a federation, the latest data release that it announced in a sum.
    data
        Its data releases, and what each has answered.
    stamps
        What tells whether the log lacks a run that other sites remember.
    """

    def __init__(self) -> None:
        self.nonces: set[str] = set()
        self.epsilon = 0.0
        self.delta = 0.0
        self.has_gap = False
        self.has_uncharged_gap = False
        self.sums: dict[SumOfSites, int] = {}
        self.plans: dict[str, LoggedPlan] = {}
        self.vetoes: dict[str, CastVetoes] = {}
        self.merged_rows: dict[str, set[str]] = {}
        self.definitions: dict[str, set[str]] = {}
        self.first_sums: dict[int, int] = {}
        self.acceptances: dict[int, Accepted] = {}
        self.serials: set[str | None] = set()
        self.refused_change: SumOfSites | None = None
        self.accepted_change: SumOfSites | None = None
        self.refusing_nodes: set[int] = set()
        self.last_sum: SumOfSites | None = None
        self.data_releases: dict[int, str] = {}
        self._answered: set[tuple[str, SumOfSites]] = set()
        self._place = 0
        self.data = DataLog()
        self.stamps = RunStamps()
        self.by_column: defaultdict[str, KnownOfColumn] = defaultdict(KnownOfColumn)

    def add(self, entry: dict[str, Any]) -> None:
        """Take in the log's next entry, or raise ValueError if it is damaged."""
        event = entry.get("event")
        if event not in _LOG_EVENTS:
            raise ValueError("the event is unknown")
        self._place += 1
        if event == EVENT:
            self._add_answer(msgspec.convert(entry, Answer), day=str(entry.get("time"))[:10])
        elif event == "accepted":
            accepted = msgspec.convert(entry | {"place": self._place}, Accepted)
            self.acceptances[accepted.site] = accepted
            self.serials.add(accepted.serial)
        elif event == "noticed" and entry.get("code") == OTHER_SITES:
            self._add_refusal(_sum_in(entry))
        elif event == CHANGED:
            self.accepted_change = _sum_in(entry)
            self.refused_change = None
        elif event == "spent":
            spent = msgspec.convert(entry, _Spent)
            self.epsilon += spent.epsilon
            self.delta += spent.delta
            if spent.for_lost:
                self.has_uncharged_gap = False
        elif event == "noticed" and entry.get("code") == VETOES:
            self.vetoes[str(entry.get("plan"))] = msgspec.convert(entry, CastVetoes)
        elif event == LOST:
            self.has_gap = True
            self.has_uncharged_gap = True
        if event == LOST or (event == "noticed" and entry.get("code") == REBUILT):
            self.stamps.excuse_runs_before(entry)
        self.stamps.add(entry)
        self.data.add(entry)
        if isinstance(nonce := entry.get("nonce"), str):
            self.nonces.add(nonce)

    def is_accepted_change(self, among: SumOfSites) -> bool:
        """Say whether a stock node's operator has accepted the sites of this sum."""
        accepted = self.accepted_change
        if accepted is None:
            return False
        # An id that the log knows is no sign of a restart: it can be a node's that shares the log.
        if among.node in self.first_sums or among.node in accepted.sites:
            return among.sites == accepted.sites
        return len(among.sites) == len(accepted.sites)

    def _add_refusal(self, refused: SumOfSites) -> None:
        if self.refused_change is None or self.refused_change.sites != refused.sites:
            self.refusing_nodes = set()
        self.refusing_nodes.add(refused.node)
        self.refused_change = refused

    def _add_answer(self, answer: Answer, day: str) -> None:
        logged = self.plans.get(answer.plan, LoggedPlan(day, None))
        self.plans[answer.plan] = logged._replace(encoded=logged.encoded or answer.encoded_plan)
        # Earlier releases wrote no `numeric`.
        if answer.numeric is None:
            for columns in answer.checked:
                self.merged_rows.setdefault(" × ".join(sorted(columns)), set()).add(answer.plan)
        for use, definitions in answer.definitions.items():
            self.definitions.setdefault(use, set()).update(definitions)
        for site, release in answer.data_releases:
            self.data_releases[site] = in_order([release, self.data_releases.get(site, release)])[
                -1
            ]
        self._follow_sites(SumOfSites(answer.node, frozenset(answer.sites)))
        sums = self._new_sums(answer)
        checked = {sides_of(answer, table) for table in answer.checked}
        self.sums |= sums
        for column in answer.columns:
            known = self.by_column[column]
            known.plans.add(answer.plan)
            known.sums |= sums
            known.min_cells.add(answer.min_cell)
            known.every_cell.update(answer.every_cell.items())
            known.checked |= checked
            known.in_table1.update(answer.in_table1)
            if answer.subgroup is not None:
                known.subgroups.add(answer.subgroup)
            for table, equations in answer.equations.items():
                known.equations.setdefault(table, set()).update(equations)

    def _follow_sites(self, among: SumOfSites) -> None:
        if among.sites:
            self.last_sum = among
        # After a restart the acceptance passes to the new ids, and so holds for no others.
        self.accepted_change = among if self.is_accepted_change(among) else None

    def _new_sums(self, answer: Answer) -> dict[SumOfSites, int]:
        """Return the answer's sum with its place, unless it only repeats an earlier one."""
        among = SumOfSites(answer.node, frozenset(answer.sites))
        if not answer.sites or (answer.plan, among) in self._answered:
            return {}
        self._answered.add((answer.plan, among))
        for site in answer.sites:
            self.first_sums.setdefault(site, self._place)
        return {among: self._place}
