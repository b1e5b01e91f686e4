"""A plan: everything that a study will ask of a site, fixed before any record is read."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import product

import msgspec
from msgspec import structs

from fedchi2_flwr import limits
from fedchi2_flwr.errors import Fault, InputError
from fedchi2_flwr.notices import Notice
from fedchi2_flwr.releases.catalog import (
    BlurredStrata,
    CmhOrCheckedStrata,
    CustomSum,
    Discovery,
    KnownRelease,
    SumSeries,
    SuppressedCells,
    SuppressedStrata,
)
from fedchi2_flwr.releases.protections.calculated_sum import ProgramSummand
from fedchi2_flwr.releases.protections.suppressed.suppressed_sum import Suppressed
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.whole_tables import CmhByColumns, CmhBySite
from fedchi2_flwr.study.data_issues import RankedColumns
from fedchi2_flwr.study.derivations import inputs_of
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import listing


class Plan(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, dict=True):
    """The variables of a study and the releases made from them, which a site approves as a whole.

    Variables without levels are those that `discovery` will fill in. The rounds are discovery if
    there is any, then the preludes, then the releases themselves. All releases share the last
    round, so that they cover the same sites. A release that is a program can ask those same sites
    for further sums.

    A plan checks itself whenever it is built or decoded, so a site never holds an invalid one.
    """

    question: Question = Question()
    discovery: Discovery | None = None
    releases: tuple[KnownRelease, ...]

    def __post_init__(self) -> None:
        if not self.releases or bool(self.discovery) != bool(self.question.undeclared):
            raise InputError("a plan needs a release, and discovery for exactly its open levels")
        for release in self.releases:
            self._check_tables(release)
        self._check_repeats()
        self._check_corrections()
        self._check_protections()
        self._check_keepers_work()
        cells = sum(self.question.block(table).cells for table in self._tables)
        if cells > limits.MAX_CELLS:
            raise InputError(f"{cells:,} cells are more than the limit of {limits.MAX_CELLS:,}")

    @property
    def digest(self) -> str:
        """A hash that changes with anything that the plan asks. Approvals and logs store it."""
        return hashlib.sha256(msgspec.msgpack.encode(self, order="deterministic")).hexdigest()

    @property
    def is_custom(self) -> bool:
        """Whether another app supplies the values, so that no records are counted."""
        return _is_custom(self.releases[0])

    @property
    def series(self) -> int:
        """How many sums a training run has keys for, or 0 for any other plan."""
        first = self.releases[0]
        return first.count if isinstance(first, SumSeries) else 0

    @property
    def min_cell(self) -> int:
        """The least count above zero that passes suppression, or 0 without suppression."""
        return _min_cell(self.releases[0])

    @property
    def needs_keepers(self) -> bool:
        """Whether some sum may be sealed, for keepers to check it or to open its statistic."""
        protections = [release.compose() for release in self.possible_releases]
        opens_squares = any(protection.opens_squares for protection in protections)
        return bool(self.min_cell or self.programs) or opens_squares

    @property
    def programs(self) -> list[Release]:
        """The releases that the keepers calculate, which can take further sums."""
        return [release for release in self.releases if _program(release)]

    @property
    def ranked_columns(self) -> RankedColumns:
        """The columns that are only ever put in order, with what their formulas read."""
        variables = self.question.variables
        ranked = []
        times = []
        other_numbers = []
        for use in (use for release in self.releases for use in release.uses()):
            others = (variables[place] for place in use.places if place != use.ranked)
            other_numbers += [variable for variable in others if variable.holds_numbers]
            if use.ranked is not None:
                ranked.append(variables[use.ranked])
                if use.kind in ("curves", "model"):
                    times.append(variables[use.ranked])
        names = self._names_behind(ranked) - self._names_behind(other_numbers)
        return RankedColumns(names, names & self._names_behind(times))

    def _names_behind(self, variables: Sequence[Variable]) -> frozenset[str]:
        inputs = inputs_of(variables, self.question.definition)
        return frozenset(canonical(variable.name) for variable in (*variables, *inputs))

    @property
    def most_rounds(self) -> int:
        """How many secure sums the plan can take, so that their keys are set up together."""
        if self.series:
            return self.series
        rounds = 1
        if self.discovery:
            rounds += 1
        if any(option.prelude for option in self._options):
            rounds += 1
        programs = filter(None, map(_program, self.releases))
        return rounds + max((program.most_sums - 1 for program in programs), default=0)

    @property
    def possible_releases(self) -> list[Release]:
        """Every release that can come of the plan, in the order of the rounds."""
        options = self._options
        earlier = [self.discovery, *(option.prelude for option in options)]
        return [*filter(None, earlier), *options]

    def settled(self, levels: Sequence[Iterable[str]] = ()) -> "Plan":
        """Return the rest of the plan, once discovery has found these levels."""
        found = tuple(map(tuple, levels))
        rest = self._last_settled.get(found)
        if rest is None:
            question = self.question.with_levels(found)
            releases = tuple(settled_together(self.releases, question))
            rest = structs.replace(self, question=question, discovery=None, releases=releases)
            self._last_settled.clear()
            self._last_settled[found] = rest
        return rest

    def reveals(self) -> list[Notice]:
        """Say what the server can learn."""
        return _each_once(release.reveals(self.question) for release in self.possible_releases)

    def tells_sites(self) -> list[Notice]:
        """Say what the sites learn from the server's requests, besides `overheard_programs`."""
        return _each_once(release.tells_sites(self.question) for release in self.possible_releases)

    @property
    def overheard_programs(self) -> list[Release]:
        """The programs whose whole answer can reach every site.

        A request for a further sum lists all that has been opened. So it holds the answer of any
        analysis that has ended while another one goes on.
        """
        summands = [summand for summand in map(_program, self.releases) if summand]
        going_on = sum(summand.analyses for summand in summands if summand.most_sums > 1)
        return [
            release
            for release, summand in zip(self.programs, summands, strict=True)
            if going_on > (1 if summand.most_sums > 1 else 0)
        ]

    def advice_on(self, faults: Iterable[Fault], columns: Iterable[str]) -> str:
        """Return what the releases advise about such faults, as sentences to end a message with."""
        advice = (
            release.advice_on_fault(self.question, fault, column)
            for release, fault, column in product(self.releases, faults, columns)
        )
        return "".join(f". {sentence}" for sentence in dict.fromkeys(filter(None, advice)))

    @cached_property
    def _last_settled(self) -> "dict[tuple[tuple[str, ...], ...], Plan]":
        """A cache of one entry, since each round and the result ask again with the same levels."""
        return {}

    @property
    def _options(self) -> list[Release]:
        return [option for release in self.releases for option in release.options]

    @property
    def _tables(self) -> set[Table]:
        return {table for release in self.releases for table in release.tables}

    def _check_tables(self, release: Release) -> None:
        if _is_custom(release):
            is_valid = not release.tables and len(self.releases) == 1
        else:
            is_valid = bool(release.tables)
        if not is_valid:
            raise InputError("a plan has either one custom sum, or tables in every release")
        release.check_tables(self.question)

    def _check_repeats(self) -> None:
        """Refuse to ask twice, which would let the server average noise or collect equations."""
        seen = set()
        for option in self._options:
            if _program(option):
                # Its answer is rounded exactly, and has no noise to average.
                continue
            # The stratified sums are the same with the odds and without them.
            kind = BlurredStrata if isinstance(option, BlurredStrata) else type(option)
            for table in option.tables:
                if (kind, table) in seen:
                    names = listing(self.question.variables[axis].name for axis in table)
                    raise InputError(
                        f"the study asks twice for the table of {names or 'the sites'}; give its "
                        "analyses the same method and settings, so that they can share it"
                    )
                seen.add((kind, table))

    def _check_corrections(self) -> None:
        """Refuse a sealed test of strata with the correction and without: both give d and V."""
        chosen: dict[object, bool] = {}
        for option in self._options:
            if not isinstance(option, CmhByColumns | CmhBySite):
                continue
            for table in option.tables:
                # The order of the strata, and that of x and y, does not change the statistic.
                test = type(option), frozenset(table[:-2]), frozenset(table[-2:])
                if chosen.setdefault(test, option.correction) != option.correction:
                    raise InputError(
                        "under min_cell, a study cannot have a stratified test both with and "
                        "without `correction`, since the two would show its sealed sums; give "
                        "both analyses the same setting"
                    )

    def _check_keepers_work(self) -> None:
        """Refuse programs whose exchanges, which they share, would not fit a message."""
        programs = list(filter(None, map(_program, self.releases)))
        size = sum(program.keepers_bytes(self.question) for program in programs)
        if len(programs) > limits.MAX_PROGRAMS or size > limits.MAX_MESSAGE_BYTES // 2:
            raise InputError(
                "the study is too much work for the keepers; split it, use fewer columns or levels "
                "in its models and strata, or a lower min_cell"
            )

    def _check_protections(self) -> None:
        """Refuse a mixture in which one release would open what another hides."""
        for release in self.possible_releases:
            if bool(release.budget) != self.question.is_private:
                raise InputError(
                    "a plan is under differential privacy in every release, or in none"
                )
        if len({_min_cell(release) for release in self.releases}) > 1:
            raise InputError("all releases of a plan must be under the same min_cell")
        withholding = (release for release in self.releases if not _program(release))
        strata = {table[:-2] for release in withholding for table in release.tables}
        if self.min_cell and len(strata) > 1:
            raise InputError(
                "under min_cell, all of a study's analyses need the same strata, since their "
                "difference would show a withheld stratum"
            )
        if self.min_cell and self.programs and any(strata):
            raise InputError(
                "under min_cell, an analysis that opens its strata, as method 'table' does, cannot "
                "share a study with one that is calculated under seal, since their difference "
                "would show a withheld stratum; use the default method, or leave one out"
            )


def settled_together(releases: Sequence[Release], question: Question | None) -> list[Release]:
    """Choose among the options of a study's releases. `question` is None before discovery.

    If one release opens its strata under `min_cell`, every test that can does so too. An answer
    that covered the withheld strata would show them by subtraction.
    """

    def settled(release: Release) -> Release:
        return release if question is None else release.settled(question)

    chosen = list(map(settled, releases))
    if not any(map(_opens_strata, chosen)):
        return chosen
    return [
        settled(release.fallback) if isinstance(release, CmhOrCheckedStrata) else own
        for release, own in zip(releases, chosen, strict=True)
    ]


def _opens_strata(release: Release) -> bool:
    is_checked = isinstance(release, SuppressedCells | SuppressedStrata)
    return is_checked and any(len(table) > 2 for table in release.tables)


def _is_custom(release: Release) -> bool:
    return isinstance(release, CustomSum | SumSeries)


def _program(release: Release) -> ProgramSummand | None:
    summand = release.compose().summand
    return summand if isinstance(summand, ProgramSummand) else None


def _min_cell(release: Release) -> int:
    if program := _program(release):
        return program.min_cell
    protection = release.compose()
    return protection.min_cell if isinstance(protection, Suppressed) else 0


def _each_once(groups: Iterable[Iterable[Notice]]) -> list[Notice]:
    return list(dict.fromkeys(fact for facts in groups for fact in facts))
