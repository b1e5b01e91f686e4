"""What a site remembers of the sums that it helped to open, and what it refuses because of them.

Each answer may be safe alone, while two of them give away by subtraction what neither shows. So a
site logs an `Answer` for each sum, and `History` compares a new plan with those. An answer holds
only what the analyst knows already, so a refusal that rests on it tells nothing about the records.

There are five rules, each with an example at its method:

- Two sums cover the same sites, or differ by enough of them (`memberships`).
- A column is always checked for small counts in the same way (`other_checks`).
- A column whose rows can be withheld is in one table only (`_judge_rows`).
- Without an approval, a column keeps its first subgroup and definition (`first_use`).
- A hidden table is sketched or fitted in only a few ways (`_judge_equations`).

All of them see through a derived variable to its real columns, so a new name is no fresh start.

No rule here looks at which records were counted. The approval screen does, for the operator alone,
and for that the first answer to a plan holds the plan.
"""

import hashlib
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Final, Literal, NamedTuple, get_args

import msgspec

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.releases.catalog import SuppressedTable1
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.site import first_use
from fedchi2_flwr.site.data_log import DataLog
from fedchi2_flwr.site.memberships import Memberships, SumOfSites
from fedchi2_flwr.site.policy import Policy, refusal
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import listing

# Every `event` that any release has logged. Another one may be a damaged "spent" or "answered".
LogEvent = Literal[
    "accepted",
    "answered",
    "asked",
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
# The `event` of an answer's entry in the log.
EVENT: Final = "answered"
# That of the entry which a repair leaves for damaged lines.
LOST = "lost"
# These stand for the column of a plan that names none. Logs store them, so they cannot change.
_OWN_ARRAY = "(the site's own array)"
_CUSTOM_SUM = "(another app's sum)"
_EQUATION_HASH_LETTERS = 16


class Answer(msgspec.Struct, frozen=True, kw_only=True):
    """One sum that the site helped to open, as its log keeps it.

    The keys of `every_cell` and `equations` name a table by its sorted columns, such as
    "blood × cough", so that a table and its transpose are the same. A derived variable stands there
    for its real columns, as in "height + weight × sex".
    """

    # The plan's digest.
    plan: str
    # The real columns that were read.
    columns: tuple[str, ...]
    # The site's own id at the time, and those of all sites in the sum, if it was told them.
    node: int
    sites: tuple[int, ...]
    min_cell: int = 0
    # For large tables under min_cell, whether every cell was checked or only the marginals.
    every_cell: dict[str, bool] = {}
    # The variables of each table whose rows could be withheld. The last but one gives the rows.
    checked: tuple[tuple[str, ...], ...] = ()
    # For each table, a hash of each sketch or fit of the analyst's own choosing that was opened.
    equations: dict[str, tuple[str, ...]] = {}
    # The real columns of each variable that is derived.
    sources: dict[str, tuple[str, ...]] = {}
    # The variables that had a mean, and no rows. None in an entry that does not say.
    numeric: tuple[str, ...] | None = None
    # The rest is only in the first answer to a plan, and earlier releases wrote none of it.
    # The plan as JSON text, which is decoded only when it is needed.
    encoded_plan: str | None = None
    # What `first_use` needs, under min_cell.
    subgroup: tuple[first_use.Selector, ...] | None = None
    definitions: dict[str, tuple[str, ...]] = {}
    # Each table of categories under min_cell, with whether it is part of a Table 1.
    in_table1: tuple[tuple[str, bool], ...] = ()

    @classmethod
    def to(cls, plan: Plan, node: int, sites: Iterable[int]) -> "Answer":
        """Describe the answer of site `node` to a plan, in a sum over `sites`."""
        question = plan.question
        return cls(
            plan=plan.digest,
            columns=_columns_used(plan),
            node=node,
            sites=tuple(sorted(sites)),
            min_cell=plan.min_cell,
            every_cell=dict(_checks_of_large_tables(plan)),
            checked=tuple(tuple(_names_of(question, table)) for table in _withholding_tables(plan)),
            equations=_equations_by_table(plan),
            sources={
                canonical(variable.name): _real_columns(question, variable)
                for variable in question.variables
                if variable.formula
            },
            numeric=tuple(
                canonical(variable.name) for variable in question.variables if variable.numeric
            ),
        )

    def in_full(self, plan: Plan) -> "Answer":
        """Add what it takes to tell later which records the answer counted."""
        question = plan.question
        return msgspec.structs.replace(
            self,
            encoded_plan=msgspec.json.encode(plan).decode(),
            subgroup=first_use.selectors(question) if plan.min_cell else None,
            definitions=first_use.definitions(question) if plan.min_cell else {},
            in_table1=tuple(_ways_of_hiding(plan)),
        )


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


class _Use(NamedTuple):
    """What a variable shows: the categories, or else the mean, of some real columns."""

    columns: tuple[str, ...]
    is_mean: bool


class _Axis(NamedTuple):
    """One side of a table. `cut` tells apart two variables that make categories of one use."""

    use: _Use
    cut: str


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
    """

    name: str
    site: int
    serial: str | None
    place: int = 0


# A side of a table as an answer has it: the variable's name, its real columns, and whether it had a
# mean, if the entry says.
_Side = tuple[str, tuple[str, ...], bool | None]


class _Known:
    """All that the rules need of the answers on one column, each fact once."""

    def __init__(self) -> None:
        self.plans: set[str] = set()
        self.sums: dict[SumOfSites, int] = {}
        self.min_cells: set[int] = set()
        self.every_cell: set[tuple[str, bool]] = set()
        self.checked: set[tuple[_Side, ...]] = set()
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
    definitions
        For each use of a column under min_cell, how it was counted.
    first_sums
        For each site, the place of the first sum that it was in.
    acceptances, serials
        The latest acceptance of each site's exposure, and the serials of all.
    data
        Its data releases, and what each has answered.
    """

    def __init__(self) -> None:
        self.nonces: set[str] = set()
        self.epsilon = 0.0
        self.delta = 0.0
        self.has_gap = False
        self.has_uncharged_gap = False
        self.sums: dict[SumOfSites, int] = {}
        self.plans: dict[str, LoggedPlan] = {}
        self.definitions: dict[str, set[str]] = {}
        self.first_sums: dict[int, int] = {}
        self.acceptances: dict[int, Accepted] = {}
        self.serials: set[str | None] = set()
        self._answered: set[tuple[str, SumOfSites]] = set()
        self._place = 0
        self.data = DataLog()
        self.by_column: defaultdict[str, _Known] = defaultdict(_Known)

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
        elif event == "spent":
            spent = msgspec.convert(entry, _Spent)
            self.epsilon += spent.epsilon
            self.delta += spent.delta
            if spent.for_lost:
                self.has_uncharged_gap = False
        elif event == LOST:
            self.has_gap = True
            self.has_uncharged_gap = True
        self.data.add(entry)
        if isinstance(nonce := entry.get("nonce"), str):
            self.nonces.add(nonce)

    def _add_answer(self, answer: Answer, day: str) -> None:
        logged = self.plans.get(answer.plan, LoggedPlan(day, None))
        self.plans[answer.plan] = logged._replace(encoded=logged.encoded or answer.encoded_plan)
        for use, definitions in answer.definitions.items():
            self.definitions.setdefault(use, set()).update(definitions)
        sums = self._new_sums(answer)
        checked = {_sides(answer, table) for table in answer.checked}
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

    def _new_sums(self, answer: Answer) -> dict[SumOfSites, int]:
        """Return the answer's sum with its place, unless it only repeats an earlier one."""
        among = SumOfSites(answer.node, frozenset(answer.sites))
        if not answer.sites or (answer.plan, among) in self._answered:
            return {}
        self._answered.add((answer.plan, among))
        for site in answer.sites:
            self.first_sums.setdefault(site, self._place)
        return {among: self._place}


class History:
    """A site's earlier answers, as they bear on a plan. `me` is its id in the present run."""

    def __init__(self, past: Past, policy: Policy, plan: Plan, me: int) -> None:
        self._past = past
        self._policy = policy
        self._plan = plan
        self._asked = Answer.to(plan, me, ())
        columns = self._asked.columns
        self._related = [past.by_column[name] for name in columns if name in past.by_column]
        # Sums over other columns still differ by a site's number of records. An operator who
        # approves the study is told so, and can accept it.
        self._sums = dict(past.sums)
        if policy.approved:
            places = (pair for known in self._related for pair in known.sums.items())
            # Of several places of one sum, the latest stays.
            self._sums = dict(sorted(places, key=lambda pair: pair[1]))
        self._is_repeat = any(self._asked.plan in known.plans for known in self._related)
        self._newcomers: frozenset[int] = frozenset()
        self._accepted_checks: frozenset[str] = frozenset()

    @property
    def related_plans(self) -> set[str]:
        """The digests of the plans that the site has answered on any of these columns."""
        return set().union(*(known.plans for known in self._related))

    def judge(self) -> None:
        """Refuse the plan if, with earlier answers, it would show counts that the policy hides."""
        policy = self._policy
        if policy.checks_cells:
            self._judge_checks()
            if not policy.subgroups:
                self._judge_rows()
            if not (policy.approved or self._is_repeat):
                self._judge_first_use()
        elif policy.counts_equations and not policy.shows_table:
            self._judge_equations()

    def accept_newcomers(self, sites: Iterable[int]) -> None:
        """Take it that these sites accept their exposure by the sums before their first one."""
        self._newcomers = frozenset(sites)

    def accept_other_checks(self, accepted: frozenset[str] | None) -> None:
        """Take it that the operator accepts these of the `other_checks`, or with None all."""
        self._accepted_checks = self.other_checks if accepted is None else accepted

    def fewest_safe(self, sites: Collection[int], gap: int) -> int:
        """Refuse sites that differ too little from an earlier sum's, and say how many must stay."""
        return self.memberships(sites).fewest_safe(gap)

    def memberships(self, sites: Collection[int]) -> Memberships:
        """Return the earlier sums that count against one over these sites."""
        me = self._asked.node
        # The first sum after a change of sites needs an approval, since it can expose this one too.
        heeds_acceptances = (
            self._policy.approved or SumOfSites(me, frozenset(sites)) in self._past.sums
        )
        earlier = {
            then: self._accepting(place) if heeds_acceptances else frozenset()
            for then, place in self._sums.items()
        }
        return Memberships(earlier, sites, me)

    def _accepting(self, place: int) -> frozenset[int]:
        """Return the sites that accept their exposure by the sum at this place in the log."""
        past = self._past
        signed = {site for site, accepted in past.acceptances.items() if accepted.place > place}
        later = {site for site in self._newcomers if past.first_sums.get(site, math.inf) > place}
        return frozenset(signed | later)

    @property
    def other_checks(self) -> frozenset[str]:
        """The earlier checks for small counts that could withhold other rows than this plan's.

        Take the rows (80, 4), (60, 6) and (70, 25). A min_cell of 5 can withhold the first and the
        last, and open (60, 6). A min_cell of 7 withholds the first two, and opens their sum,
        (140, 10). The difference is (80, 4). Approvals store these words, so they cannot change.
        """
        return frozenset([*self._other_thresholds(), *self._other_checks_of_large_tables()])

    def _other_thresholds(self) -> list[str]:
        asked = self._asked
        if not asked.min_cell or self._is_repeat:
            return []
        thresholds = set().union(*(known.min_cells for known in self._related))
        return [f"min_cell {other}" for other in sorted(thresholds - {asked.min_cell, 0})]

    def _other_checks_of_large_tables(self) -> list[str]:
        """For a large table's statistic only the marginals are checked, so less is withheld."""
        if self._is_repeat:
            return []
        return [
            f"another method on {table}"
            for table, every_cell in self._asked.every_cell.items()
            if any((table, not every_cell) in known.every_cell for known in self._related)
        ]

    def _judge_checks(self) -> None:
        """Refuse unless the operator has accepted all the `other_checks`."""
        advice = ""
        if self._policy.approved:
            advice = ". Its operator can accept that, by approving the study again"
        for other in self._other_thresholds():
            if other not in self._accepted_checks:
                raise refusal(f"has used {other} on these columns, and keeps to it{advice}")
        rule = (
            "opens a large table's statistic or its cells, but not both, since together they would "
            "show the withheld rows"
        )
        own = set(_checks_of_large_tables(self._plan))
        if any((table, not every_cell) in own for table, every_cell in own):
            raise refusal(rule)
        if not self._accepted_checks.issuperset(self._other_checks_of_large_tables()):
            raise refusal(f"{rule}{advice}")

    def _judge_first_use(self) -> None:
        """Refuse another subgroup or definition than before, where the policy has pinned none."""
        policy = self._policy
        question = self._plan.question
        reason = "since two answers could differ by one record"
        subgroup = first_use.unpinned(policy, first_use.selectors(question))
        for earlier in set().union(*(known.subgroups for known in self._related)):
            if first_use.unpinned(policy, earlier) != subgroup:
                raise refusal(
                    f"keeps to the subgroup of an earlier study on these columns, {reason}. Its "
                    "operator can pin the levels or edges of the columns under `where`, in both "
                    "studies, or in a federation approve the study"
                )
        for variable in first_use.redefined(policy, question, self._past.definitions):
            raise refusal(
                f"keeps to an earlier study's definition of the columns of {variable.name!r}, "
                f"{reason}. Its operator can pin the new one, or in a federation approve the study"
            )

    def _judge_rows(self) -> None:
        """Refuse a second table of a column that gives the rows of one.

        Blood group by cough withholds the rows B and AB, and opens only their total, 43. Blood
        group by sex could withhold A and AB, and open B's total, 40. That leaves 3 for AB.

        A second variable of the same columns is such a table too: age cut at 65 and at 66 differ by
        the people of 65. A column's mean is counted apart from its bands, since it opens no row's
        total. So a Table 1 can have age in both ways.
        """
        asked = self._checked_tables(self._asked)
        # The study alone is judged first, since that verdict tells nothing of anyone's earlier one.
        if reused := _reused_rows(asked):
            raise _rows_refusal(min(reused), self._clash_within_study(min(reused)))
        # An operator who approves a study has been told of the earlier ones.
        if self._policy.approved:
            return
        self._judge_ways_of_hiding()
        checked = set().union(*(known.checked for known in self._related))
        earlier = {self._as_remembered(self._axes(sides)) for sides in checked}
        others = earlier - set(map(self._as_remembered, asked))
        at_risk = _reused_rows([*asked, *others]) & set(_uses(asked))
        if at_risk:
            # The earlier table may be another analyst's. So it is not described, not even by
            # saying whether a swap of x and y would help.
            own, *_ = self._tables_with(min(at_risk))
            advice = (
                f"The tables are {self._title(own)} and one of an earlier study. Leave this one "
                "out, or have the site's operator approve the study or set `subgroups = true`"
            )
            raise _rows_refusal(min(at_risk), advice)

    def _judge_ways_of_hiding(self) -> None:
        """Refuse a table in one study's Table 1 and another's test, whose totals undo the first."""
        if self._is_repeat:
            return
        for table, in_table1 in _ways_of_hiding(self._plan):
            if any((table, not in_table1) in known.in_table1 for known in self._related):
                raise refusal(
                    f"answers {table} in a Table 1 or in a test, but not in both, since they hide "
                    "different counts. In a federation, its operator can approve the study"
                )

    def _clash_within_study(self, use: _Use) -> str:
        """Name two of the study's tables that share a column, and say how to have both."""
        first, *others = self._tables_with(use)
        if not others:
            return (
                f"It is on two sides of the table {self._title(first)}. Take one side from "
                "another column, or have the site's operator set `subgroups = true`"
            )
        advice = "put them in separate study files, and have each approved"
        if not self._policy.approved:
            advice = (
                "leave one out, or have the site's operator set `subgroups = true`. In a "
                f"federation you can also {advice}"
            )
        if swaps := self._tests_to_swap():
            which = f"the test of {self._title(swaps[0])}"
            if len(swaps) > 1:
                variables = self._plan.question.variables
                rows = dict.fromkeys(variables[table[-2]].name for table in swaps)
                which = f"each test whose x is {listing(rows, 2)}"
            advice = f"swap x and y in {which}, or else {advice}"
        titles = f"{self._title(first)} and {self._title(others[0])}"
        return f"The tables are {titles}. To go on, {advice}"

    def _tables_with(self, use: _Use) -> list[Table]:
        """Return the study's checked tables that have a use, first those whose rows it gives."""
        tables = dict.fromkeys(_withholding_tables(self._plan))
        having = [table for table in tables if use in _uses([self._axes_asked(table)])]
        return sorted(having, key=lambda table: _axis_of_rows(self._axes_asked(table)).use != use)

    def _tests_to_swap(self) -> list[Table]:
        """Return the tests whose x and y can change places, if the whole study then passes.

        Beside a Table 1 by arm, arm by outcome is refused, and outcome by arm is not.
        """
        reused = _reused_rows(self._checked_tables(self._asked))
        swaps = []
        tables = set()
        for release in self._plan.releases:
            for table in filter(release.withholds_rows, release.tables):
                axes = self._axes_asked(table)
                is_one_test = len(release.tables) == 1 and len(table) > 1
                if is_one_test and _axis_of_rows(axes).use in reused:
                    swaps.append(table)
                    axes = (*axes[:-2], axes[-1], axes[-2])
                tables.add(axes)
        return [] if _reused_rows(tables) else swaps

    def _title(self, table: Table) -> str:
        variables = self._plan.question.variables
        return " by ".join(listing([variables[axis].name]) for axis in table)

    def _axes_asked(self, table: Table) -> tuple[_Axis, ...]:
        return self._axes(_sides(self._asked, _names_of(self._plan.question, table)))

    def _checked_tables(self, answer: Answer) -> set[tuple[_Axis, ...]]:
        """Return an answer's tables whose rows could be withheld, by their real columns."""
        return {self._axes(_sides(answer, table)) for table in answer.checked}

    def _axes(self, sides: Iterable[_Side]) -> tuple[_Axis, ...]:
        axes = []
        for name, columns, is_mean in sides:
            # An entry that does not say is taken to have used a name as the present study does.
            if is_mean is None:
                is_mean = name in (self._asked.numeric or ())
            axes.append(_Axis(_Use(columns, is_mean), cut="" if is_mean else name))
        return tuple(axes)

    def _as_remembered(self, table: tuple[_Axis, ...]) -> tuple[_Axis, ...]:
        """Forget the names that are not pinned.

        From one study to the next, an analyst can cut such a variable anew and keep its name. So a
        new name says nothing either, and only the columns make it the same table or another.
        """
        return tuple(
            axis if self._policy.pinned(axis.cut) else axis._replace(cut="") for axis in table
        )

    def _judge_equations(self) -> None:
        """Refuse one sketch or fit too many of a table whose cells stay hidden.

        Each is an equation in the cells. Given its marginals, a 4 × 5 table has 12 unknowns, so 12
        sketches with different seeds could be solved for them. Its release allows 3. An equation
        that was opened before adds nothing, so it can always be repeated.
        """
        question = self._plan.question
        for release in self._plan.releases:
            for table in release.tables:
                equations, most = _equations(release, question, table)
                if not equations or not self._hides_cells(table):
                    continue
                name = _table_name(question, table)
                opened: set[str] = set()
                for known in self._related:
                    opened.update(known.equations.get(name, ()))
                new = set(self._asked.equations[name]) - opened
                if new and len(opened) + len(new) > most:
                    raise refusal(
                        f"opens at most {most} different sketches or fits of a table, since more "
                        "would show its cells; repeat an earlier one, or use the default test"
                    )

    def _hides_cells(self, table: Table) -> bool:
        """Say whether the site has pinned the table's variables, and so wants its cells hidden."""
        policy = self._policy
        variables = [self._plan.question.variables[axis] for axis in table]
        if not variables or not all(policy.pinned(variable.name) for variable in variables):
            return False
        if len(variables) > 1:
            return True
        # A test against any other column would open this histogram anyway, as its marginal.
        return policy.columns is not None and len(policy.columns) <= 1


def _sides(answer: Answer, names: Iterable[str]) -> tuple[_Side, ...]:
    numeric = answer.numeric
    return tuple(
        (name, answer.sources.get(name, (name,)), None if numeric is None else name in numeric)
        for name in names
    )


def _columns_used(plan: Plan) -> tuple[str, ...]:
    names = [canonical(variable.name) for variable in plan.question.columns]
    if names:
        return tuple(dict.fromkeys(names))
    return (_CUSTOM_SUM if plan.is_custom else _OWN_ARRAY,)


def _checks_of_large_tables(plan: Plan) -> list[tuple[str, bool]]:
    """Return each large table under min_cell, with whether all its cells are checked."""
    checks = []
    for release in plan.releases:
        for table in release.tables:
            every_cell = release.checks_every_cell(plan.question, table)
            if every_cell is not None:
                checks.append((_table_name(plan.question, table), every_cell))
    return checks


def _ways_of_hiding(plan: Plan) -> list[tuple[str, bool]]:
    """Return each two-way table of categories that can hide counts, and if a Table 1 has it."""
    question = plan.question
    return [
        (_table_name(question, table), isinstance(release, SuppressedTable1))
        for release in plan.releases
        for table in filter(release.withholds_rows, release.tables)
        if len(table) > 1 and not question.variables[table[0]].numeric
    ]


def _withholding_tables(plan: Plan) -> list[Table]:
    return [
        table
        for release in plan.releases
        for table in release.tables
        if release.withholds_rows(table)
    ]


def _uses(tables: Iterable[tuple[_Axis, ...]]) -> Counter[_Use]:
    return Counter(axis.use for table in tables for axis in table)


def _reused_rows(tables: Collection[tuple[_Axis, ...]]) -> set[_Use]:
    """Return each use that gives the rows of one of the tables, and appears a second time."""
    uses = _uses(tables)
    return {rows.use for rows in map(_axis_of_rows, tables) if uses[rows.use] > 1}


def _rows_refusal(use: _Use, advice: str) -> SiteError:
    name = listing([" + ".join(use.columns)])
    return refusal(
        f"lets a column that gives the rows of a table, here {name}, be in no other table, since "
        f"the two together could show a withheld count. {advice}"
    )


def _equations_by_table(plan: Plan) -> dict[str, tuple[str, ...]]:
    question = plan.question
    hashes: dict[str, tuple[str, ...]] = {}
    for release in plan.releases:
        for table in release.tables:
            equations, _ = _equations(release, question, table)
            for equation in equations:
                name = _table_name(question, table)
                own = _equation_hash(equation, _names_of(question, table))
                hashes[name] = (*hashes.get(name, ()), own)
    return hashes


def _equations(release: Release, question: Question, table: Table) -> tuple[list[str], int]:
    """Return the release's equations in the table's cells, and how many different ones are safe."""
    if not question.block(table).cells:
        # Discovery opens none, and the plan is judged again once it has found the levels.
        return [], 0
    return release.equations(question, table)


def _equation_hash(equation: str, columns: list[str]) -> str:
    """Name an equation for the log. The same sketch of the transposed table is another one."""
    return hashlib.sha256(f"{equation} {columns}".encode()).hexdigest()[:_EQUATION_HASH_LETTERS]


def _names_of(question: Question, table: Table) -> list[str]:
    return [canonical(question.variables[axis].name) for axis in table]


def _real_columns(question: Question, variable: Variable) -> tuple[str, ...]:
    return tuple(sorted(canonical(source.name) for source in question.sources(variable)))


def _table_name(question: Question, table: Table) -> str:
    sides = (_real_columns(question, question.variables[axis]) for axis in table)
    return " × ".join(sorted(map(" + ".join, sides)))


def _axis_of_rows(table: tuple[_Axis, ...]) -> _Axis:
    """Pick the rows from a table's strata, rows and columns. A histogram has only rows."""
    return table[-2] if len(table) > 1 else table[0]
