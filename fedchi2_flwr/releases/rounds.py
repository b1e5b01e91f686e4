"""A round: one secure sum, which carries every release that is due.

A site gets the whole plan at setup, in an `Offer`. Each round then brings only a `Request`, which
names no release. It fills in what the plan left open, such as the discovered levels, and both sides
derive the `Round` from the two. So a server cannot ask for anything that the site did not see.

Every site's upload has the same layout, whatever its records are::

    plain    fault flags | release 1 | release 2 | ... | checks on the data
    sealed                 release 1 | release 2 | ... | vetoes | `SealedTotal` | sequel | programs

The server gets the sum of the plain values. The sum of the sealed ones stays under the keepers'
masks, and they open parts of it in up to two steps: first what passes `Round.suppression`, and then
the sums of squares in `Round.forms`. `Round.split` hands each release its stretch of all that.

What the check leaves sealed can call for `Round.sequel`, a calculation on values of its own.

Releases that are programs share `Round.calculation`, which the keepers take last. While a program
asks for another sum, a *follow-up* round carries only that. Its request lists all that the keepers
have opened, from which each site works out for itself what it is to add.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, MessageError, RecordsError
from fedchi2_flwr.releases import fault_flags
from fedchi2_flwr.releases.composition import Protection
from fedchi2_flwr.releases.data_checks import AllowedChecks, CheckResults, DataChecks
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.protections.calculated_sum import CalculatedSum
from fedchi2_flwr.releases.protections.noisy.budget import Budget
from fedchi2_flwr.releases.protections.suppressed.round_suppression import (
    RoundSuppression,
    SuppressionRule,
)
from fedchi2_flwr.releases.protections.suppressed.suppressed_sum import Suppressed
from fedchi2_flwr.releases.release import Opened, Release
from fedchi2_flwr.releases.scope import RecordSet, Scope
from fedchi2_flwr.releases.summands.discovery import FoundLabels
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.secagg.squaring import Form
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.data_issues import DataReport
from fedchi2_flwr.study.labels import in_natural_order
from fedchi2_flwr.study.question import Question, SiteCounts, Source, Table

if TYPE_CHECKING:
    from fedchi2_flwr.releases.protections.suppressed.site_veto import VetoCount, Vetoes
    from fedchi2_flwr.releases.sealed_total import SealedTotal
    from fedchi2_flwr.secagg.calculator.calculation import Calculation

RoundNumber = Annotated[int, Meta(ge=0)]

# Announced values travel as little-endian signed integers of 64 bits.
_ANNOUNCED = np.dtype("<i8")


class Offer(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a site is asked to take part in. It is sent once, at setup."""

    plan: Plan
    quorum: Quorum
    # A session that repeats a round under fresh keys begins at that round.
    first_round: RoundNumber = 0
    allow_refusals: bool = False
    unsafe_sharing: bool = False


class Request(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What is sent with each round: its number, and what the earlier rounds found."""

    number: RoundNumber = 0
    # For each variable that the plan left without levels, those that discovery found.
    levels: tuple[tuple[str, ...], ...] = ()
    # For each release that has a prelude, the values announced from it.
    announced: tuple[bytes, ...] = ()
    # How many sites those values cover.
    clients: int = 0
    # How often discovery has had to start again with a larger table.
    growth: Annotated[int, Meta(ge=0, le=8)] = 0
    # For a sum in a series, how many values it has.
    length: RoundNumber = 0
    # In a follow-up round, what each stage of the calculation has opened.
    openings: tuple[bytes, ...] = ()


OFFERS = msgspec.msgpack.Decoder(Offer)
REQUESTS = msgspec.msgpack.Decoder(Request)


@dataclass(frozen=True, eq=False)
class Total:
    """All that the server has at the end of a round."""

    # The sum of the plain values.
    plain: Counts = field(repr=False)
    # The sum of the sealed values, under the keepers' masks.
    sealed: Words = field(repr=False)
    # Under `min_cell`, the flags and the values that the keepers opened after their check.
    checked: Counts = field(repr=False)
    # For each of the round's forms, the sums of squares that the keepers opened: Python integers.
    squares: list[NDArray[Any]] = field(repr=False)
    # How many sites are in the sum, and how many of them are keepers.
    clients: int
    keepers: int
    # What each stage of a calculation has opened, in this round and in those before.
    openings: tuple[bytes, ...] = field(default=(), repr=False)
    # The same for the sequel of the check, if there was one.
    sequel: tuple[bytes, ...] = field(default=(), repr=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class _Stretch:
    """One release in a round, and where its values lie among the plain and the sealed ones."""

    release: Release
    protection: Protection
    scope: Scope
    plain: slice
    sealed: slice

    @property
    def is_program(self) -> bool:
        return isinstance(self.protection, CalculatedSum)

    @property
    def may_have_sequel(self) -> bool:
        protection = self.protection
        return isinstance(protection, Suppressed) and protection.summand.may_have_sequel(self.scope)

    @property
    def has_squares(self) -> bool:
        return self.protection.opens_squares and self.sealed.stop > self.sealed.start


class Round:
    """One secure sum of a study: what each site adds to it, and how to read the total.

    The server and the sites each build it from the plan and the request, so they agree on its
    layout. Building it raises MessageError unless the request fills in exactly what the plan left
    open.

    Attributes
    ----------
    plan_ahead
        The plan with all that is known by now: after discovery, with its levels.
    layout
        How many plain and sealed values each site uploads.
    is_last
        Whether the plan has no round after this one, whatever this one opens.
    is_past_preludes, is_follow_up
        Whether the round counts for the answers, and whether it only goes on with a calculation.
    calculation
        What the programs ask in this round, if the plan has any and their turn has come.
    """

    def __init__(self, plan: Plan, quorum: Quorum, request: Request) -> None:
        self.plan = plan
        self.quorum = quorum
        self.request = request
        _require(bool(request.length) == bool(plan.series))
        due: list[Release]
        # How many rounds this one comes after the one that carries all releases.
        lateness = -1
        if plan.discovery and request.number == 0:
            _require(not request.levels)
            self.plan_ahead = plan
            due = [plan.discovery]
        else:
            _require(not request.growth and request.number < plan.most_rounds)
            self.plan_ahead = plan.settled(request.levels)
            schedule = _schedule(self.plan_ahead)
            place = request.number - self._first_count
            lateness = place - (len(schedule) - 1)
            due = self.plan_ahead.programs if lateness > 0 else schedule[place]
        _require(bool(due) and bool(request.openings) == (lateness > 0))
        self.is_past_preludes = lateness >= 0
        self.is_follow_up = lateness > 0
        self._stretches = self._laid_out(due)
        self.calculation = self._calculation(lateness)
        self.is_last = self.is_past_preludes and self.calculation is None
        last = self._stretches[-1]
        self._checks_start: int = last.plain.stop
        check_words = self.checks.size if self.checks else 0
        calculated = self.calculation.length if self.calculation else 0
        totalled = self._sealed_total.size if self._sealed_total else 0
        vetoes = self._veto_count.block.cells if self._veto_count else 0
        self._sequel_start: int = last.sealed.stop + vetoes + totalled
        self._sequel_sum = self._sequel_of(self._stretches)
        self._latest_sequel: tuple[bytes, Calculation | None] | None = None
        sealed = self._sequel_start + calculated
        if self._sequel_sum:
            sealed += self._sequel_sum.length
        self.layout = Layout(self._checks_start + check_words, sealed)
        self._check_size()

    @property
    def question(self) -> Question:
        """The study's variables, with the levels that are known by now."""
        return self.plan_ahead.question

    @property
    def releases(self) -> list[Release]:
        """The releases that this round carries, in the order of the upload."""
        return [stretch.release for stretch in self._stretches]

    @property
    def budgets(self) -> list[Budget]:
        """The privacy budgets that a site spends by answering this round."""
        return [release.budget for release in self.releases if release.budget]

    @property
    def is_first_count(self) -> bool:
        """Whether this is the first round after any discovery, and so the first to count."""
        return self.request.number == self._first_count

    @cached_property
    def checks(self) -> DataChecks | None:
        """The checks on the data, if this round carries them.

        They go with the first counts. So both cover the same sites, and cannot be subtracted.
        """
        asked = self.question.checks
        if asked is None or not self.is_first_count:
            return None
        if self.plan.min_cell:
            asked = msgspec.structs.replace(asked, records=False)
        return DataChecks(self.question, asked)

    @cached_property
    def _sealed_total(self) -> "SealedTotal | None":
        """Under `min_cell`, what takes the place of the checks' number of records."""
        if not (self.plan.min_cell and self.is_first_count):
            return None
        # A stock SuperNode imports this module for every message, so others are loaded on use.
        from fedchi2_flwr.releases.sealed_total import SealedTotal

        return SealedTotal.of(self.plan_ahead)

    @cached_property
    def checked_tables(self) -> list[Table]:
        """The tables that the keepers check for small counts, on which a site can cast a veto."""
        checked = (own for own in self._stretches if isinstance(own.protection, Suppressed))
        return [table for own in checked for table in own.release.tables]

    @cached_property
    def _veto_count(self) -> "VetoCount | None":
        if not self.checked_tables:
            return None
        from fedchi2_flwr.releases.protections.suppressed.site_veto import VetoCount

        return VetoCount(len(self.checked_tables))

    @cached_property
    def suppression(self) -> RoundSuppression | None:
        """What the keepers check before anything is opened, if the round is under `min_cell`."""
        rules: list[SuppressionRule] = []
        for stretch in self._stretches:
            if isinstance(stretch.protection, Suppressed):
                rules += stretch.protection.rules(stretch.scope)
        if not self._veto_count:
            return None
        from fedchi2_flwr.releases import repeated_rows

        rules.append(self._veto_count)
        if self._sealed_total:
            rules.append(self._sealed_total.rule)
        checked = [stretch.release for stretch in self._stretches if not stretch.is_program]
        follows = repeated_rows.repeats(checked)
        follows += repeated_rows.giving_way(checked, self.releases, self.plan_ahead.question)
        return RoundSuppression(rules, self.plan_ahead.min_cell, follows, self._veto_count)

    @property
    def has_squares(self) -> bool:
        """Whether the round ends with the keepers opening sums of squares."""
        return any(stretch.has_squares for stretch in self._stretches)

    @property
    def may_have_sequel(self) -> bool:
        """Whether the check can call for a `sequel`."""
        return self._sequel_sum is not None

    def sequel(self, checked: Counts) -> "Calculation | None":
        """Return the calculation that the flags of the check call for, if they call for any."""
        if not self.may_have_sequel:
            return None
        # A keeper asks again in every exchange.
        if self._latest_sequel is None or self._latest_sequel[0] != checked.tobytes():
            stretches = self._after_suppression(checked)
            is_needed = any(
                isinstance(own.protection, Suppressed)
                and own.protection.summand.needs_sequel(own.scope)
                for own in stretches
            )
            sequel = self._sequel_of(stretches) if is_needed else None
            self._latest_sequel = checked.tobytes(), sequel
        return self._latest_sequel[1]

    def contribute(
        self,
        source: Source,
        secret: bytes | None = None,
        noticed: Callable[[DataReport], None] = lambda _: None,
        tells_sparseness: bool = True,
        vetoes: "Callable[[Source], Vetoes | None]" = lambda _: None,
        *,
        tells_rounded_means: bool = True,
    ) -> Vectors:
        """Count a site's records, and return its whole upload before it is masked.

        `secret` is the site's own, from which it derives its blur. `noticed` is told what the site
        saw in its records, whether or not the study asks for checks on the data.
        `tells_sparseness` and `tells_rounded_means` are those of `SiteCounts`, and `vetoes` gives
        those on the `checked_tables`, if the site casts any.
        """
        report = None
        if self.is_past_preludes or self.is_first_count:
            source = source.for_one_round()
        if self.is_first_count and self.question.variables:
            coded = self.checks.checks.coded if self.checks else ()
            ranked = self.plan.ranked_columns
            report = source.report_issues(self.question, coded, self.plan.min_cell, ranked)
        if report:
            noticed(report)
        tables = (table for release in self.releases for table in release.tables)
        site = SiteCounts(source, self.question, tables, secret, tells_sparseness)
        site.tells_rounded_means = tells_rounded_means
        parts = [stretch.protection.contribute(stretch.scope, site) for stretch in self._stretches]
        if self._veto_count:
            counts = np.zeros(self._veto_count.block.cells, np.int64)
            if cast := vetoes(source):
                counts = cast.counts(self.checked_tables)
            parts.append(Vectors.of(plain=np.zeros(0, np.int64), sealed=counts))
        if self._sealed_total:
            parts.append(self._sealed_total.contribute(report, site))
        for calculation in filter(None, (self._sequel_sum, self.calculation)):
            parts.append(Vectors(np.zeros(0, np.uint64), calculation.upload(site)))
        if self.checks:
            parts.append(Vectors.of(self.checks.contribute(report).view(np.int64)))
        return self.upload_without_fault(*parts)

    def withhold(self, values: Vectors, allowed: AllowedChecks) -> None:
        """Overwrite, in a site's upload, the checks on the data that its policy does not allow."""
        if self.checks:
            self.checks.withhold(values.plain[self._checks_start :], allowed)
        if self._sealed_total and not allowed.records:
            self._sealed_total.withhold(values.sealed[:, : self._sequel_start])

    def upload_without_fault(self, *parts: Vectors) -> Vectors:
        """Return the upload of a site whose records fit, before it is masked.

        Every upload begins with the `fault_flags`, by which a site can say that its records do not
        fit. Here they are all zero, and the `parts` follow. `spoiled` is the other case.
        """
        flags = Vectors.zeros(Layout(fault_flags.flag_count(self.question)))
        return Vectors.joined([flags, *parts])

    def spoiled(self, error: RecordsError) -> Vectors:
        """Return the upload of a site whose records do not fit: its flags, and random numbers."""
        return fault_flags.spoiled(error, self.question, self.layout)

    def raise_if_flagged(self, plain: Counts) -> None:
        """Raise RefusalError if the plain sum shows that some site's records did not fit."""
        fault_flags.raise_if_flagged(plain, self.question, self.plan_ahead)

    def forms(self, plain: Counts, checked: Counts) -> list[Form]:
        """Derive the sums of squares to open, from the plain sum and from the keepers' check."""
        self.raise_if_flagged(plain)
        forms = []
        for stretch in self._after_suppression(checked):
            if stretch.has_squares:
                form = stretch.protection.form(stretch.scope, plain[stretch.plain])
                forms.append(replace(form, offset=stretch.sealed.start))
        return forms

    def split(self, total: Total) -> list[Opened]:
        """Return each release with its stretch of the total, ready to be decoded.

        For programs, the total must have the `openings` of all follow-up rounds too.
        """
        squares = iter(total.squares)
        outcomes = iter(self._outcomes(total) or ())
        sequel = self.sequel(total.checked)
        of_sequel = iter(sequel.outcomes(total.sequel) or () if sequel else ())

        def outcome(stretch: _Stretch) -> Any:
            if stretch.may_have_sequel:
                return next(of_sequel, ())
            return next(outcomes, ()) if stretch.is_program else ()

        return [
            Opened(
                release=stretch.release,
                scope=stretch.scope,
                plain=total.plain[stretch.plain],
                sealed=total.sealed[:, stretch.sealed],
                squares=next(squares) if stretch.has_squares else np.empty(0, object),
                clients=total.clients,
                outcome=outcome(stretch),
            )
            for stretch in self._after_suppression(total.checked)
        ]

    def inspection(self, total: Total) -> CheckResults | None:
        """Return what the checks on the data found, if this round carried them."""
        if self.checks is None:
            return None
        words = total.plain[self._checks_start :].view(np.uint64)
        found = self.checks.opened(words, total.clients)
        if not (self._sealed_total and self.suppression):
            return found
        opened = self._sealed_total.opened(self.suppression.suppressed(total.checked)[-1])
        return replace(found, records=opened.records, few_left_out=opened.is_a_few_above)

    def ends_with(self, total: Total) -> bool:
        """Say whether the study is over, now that this round has its total."""
        return self.is_last or self._outcomes(total) is not None

    def follow_up(self, openings: tuple[bytes, ...]) -> Request:
        """Return the request for the calculation's next sum."""
        return Request(
            number=self.request.number + 1, levels=self.request.levels, openings=openings
        )

    def following(self, total: Total) -> Request:
        """Return the next round's request, which follows from this one's total alone."""
        if self.calculation:
            return self.follow_up(total.openings)
        opened = self.split(total)
        if self.plan_ahead.discovery:
            (found,) = opened[0].values(FoundLabels)
            if found.labels is None:
                return Request(growth=self.request.growth + 1)
            return Request(number=1, levels=tuple(map(in_natural_order, found.labels)))
        waiting = [release for release in self.plan_ahead.releases if release.prelude]
        announced = tuple(
            release.announced(prelude).astype(_ANNOUNCED).tobytes()
            for release, prelude in zip(waiting, opened, strict=True)
        )
        return Request(
            number=self.request.number + 1,
            levels=self.request.levels,
            announced=announced,
            clients=total.clients,
        )

    @property
    def _first_count(self) -> int:
        return 1 if self.plan.discovery else 0

    def _calculation(self, lateness: int) -> "Calculation | None":
        programs = [
            partial(stretch.protection.summand.program, stretch.scope)
            for stretch in self._stretches
            if isinstance(stretch.protection, CalculatedSum)
        ]
        if not programs:
            return None
        # A stock SuperNode imports this module for every message, and few plans have a program.
        from fedchi2_flwr.secagg.calculator.calculation import Calculation

        calculation = Calculation(programs, self.request.openings)
        _require(calculation.number == lateness)
        return calculation

    def _sequel_of(self, stretches: list[_Stretch]) -> "Calculation | None":
        programs = [
            partial(own.protection.summand.sequel, own.scope, own.protection.min_cell)
            for own in stretches
            if own.may_have_sequel and isinstance(own.protection, Suppressed)
        ]
        if not programs:
            return None
        from fedchi2_flwr.secagg.calculator.calculation import Calculation

        return Calculation(programs, (), start=self._sequel_start)

    def _outcomes(self, total: Total) -> list[Any] | None:
        return self.calculation.outcomes(total.openings) if self.calculation else None

    def _laid_out(self, releases: list[Release]) -> list[_Stretch]:
        stretches = []
        plain_start = fault_flags.flag_count(self.question)
        sealed_start = 0
        for release, scope in zip(releases, self._scopes(releases), strict=True):
            protection = release.compose()
            layout = protection.layout(scope)
            plain = slice(plain_start, plain_start + layout.plain)
            sealed = slice(sealed_start, sealed_start + layout.sealed)
            stretches.append(_Stretch(release, protection, scope, plain, sealed))
            plain_start = plain.stop
            sealed_start = sealed.stop
        return stretches

    def _scopes(self, releases: list[Release]) -> list[Scope]:
        """Give each release that had a prelude the values that the request announces for it."""
        request = self.request
        _require(len(request.announced) == sum(bool(release.prelude) for release in releases))
        _require(all(len(values) % _ANNOUNCED.itemsize == 0 for values in request.announced))
        if request.announced:
            _require(self.quorum.fewest <= request.clients <= self.quorum.started)
        announced = iter(request.announced)
        record_sets = self._record_sets()
        rows_totalled_again = self._rows_totalled_again() if record_sets else frozenset()
        return [
            Scope(
                self.question,
                release.tables,
                self.quorum,
                clients=request.clients if release.prelude else self.quorum.started,
                announced=np.frombuffer(next(announced) if release.prelude else b"", _ANNOUNCED),
                growth=request.growth,
                length=request.length,
                record_sets=record_sets,
                rows_totalled_again=rows_totalled_again,
            )
            for release in releases
        ]

    def _record_sets(self) -> tuple[RecordSet, ...]:
        if not (self.plan.min_cell and self.plan_ahead.programs):
            return ()
        from fedchi2_flwr.releases.sealed_total import record_sets

        return record_sets(self.plan_ahead)

    def _rows_totalled_again(self) -> frozenset[Table]:
        from fedchi2_flwr.releases.repeated_rows import rows_totalled_again

        plan = self.plan_ahead
        return frozenset(rows_totalled_again(plan.releases, plan.question))

    def _check_size(self) -> None:
        if self.suppression:
            # The keepers' tags are larger than any site's upload.
            size = max(self.suppression.tag_bytes, self.layout.bytes)
            advice = "use fewer columns or levels"
        elif self.calculation:
            size = self.layout.bytes
            advice = "use fewer columns or levels"
        elif self.plan.is_custom:
            size = self.layout.bytes
            advice = "send fewer values"
        else:
            size = self.layout.bytes
            advice = "use method 'sketch', or fewer columns or levels"
        if size > limits.MAX_MESSAGE_BYTES:
            raise InputError(
                f"a client would upload {size / 2**20:,.0f} MiB, and the limit is "
                f"{limits.MAX_MESSAGE_BYTES // 2**20} MiB; {advice}"
            )

    def _after_suppression(self, checked: Counts) -> list[_Stretch]:
        """Add to each release's scope what the keepers opened of its tables."""
        if self.suppression is None:
            return self._stretches
        blocks = iter(self.suppression.suppressed(checked))
        stretches = []
        for stretch in self._stretches:
            own = () if stretch.is_program else tuple(islice(blocks, len(stretch.release.tables)))
            stretches.append(replace(stretch, scope=replace(stretch.scope, suppressed=own)))
        return stretches


def _schedule(plan: Plan) -> list[list[Release]]:
    """Return the releases of each round, for a plan whose levels are all known."""
    releases = list(plan.releases)
    if plan.series:
        return [releases] * plan.series
    preludes = [release.prelude for release in releases if release.prelude]
    return [preludes, releases] if preludes else [releases]


def _require(holds: bool) -> None:
    if not holds:
        raise MessageError("the request does not match the plan")
