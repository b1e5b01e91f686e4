"""A model's first sum and stage: its numbers of records, its columns, and the scale of each.

Newton's steps need columns of about unit size. So the keepers open each column's SD to within a
factor of two, and its mean to within a quarter of the SD. The standard errors show about as much.
Under `min_cell`, all of it is opened only if `count_checks` pass.

Beside other analyses, the exact numbers of records and events need `close_counts` to pass too. The
scales must do without them, so each site then weighs its records as `hidden_size` explains. Cox's
model hides them in the same way if they differ by just a few censored records.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr import limits
from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.scope import Scope, SetKind
from fedchi2_flwr.releases.summands.coins import Tossed
from fedchi2_flwr.releases.summands.model import hidden_size
from fedchi2_flwr.releases.summands.model.close_counts import CloseCounts, ModelGates
from fedchi2_flwr.releases.summands.model.count_checks import CountChecks
from fedchi2_flwr.releases.summands.model.counted_tables import CountedTables
from fedchi2_flwr.releases.summands.model.design import (
    INTERCEPT,
    LARGEST_NUMBER,
    Design,
    SiteDesign,
    is_indicator,
)
from fedchi2_flwr.releases.summands.model.estimates import (
    CountBounds,
    DesignColumn,
    ObstructedError,
    Obstruction,
)
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Part, Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.question import DIGEST_LIMIT, SiteCounts, Table

Truths = NDArray[np.bool_]

_MOST_RECORDS = limits.MAX_RECORDS_IN_A_MODEL
_MOST_TOTAL = _MOST_RECORDS * LARGEST_NUMBER
_FINEST = 2.0**-96
# A column whose SD is below this, in its unit or as a share of its mean, does not vary.
_LEAST_SD = 2.0**-42
_LEAST_SHARE_OF_MEAN = 2.0**-46
# The classes of records that a level may lack. The second are those whose outcome is not 0.
_ANY, _EVENT, _NO_EVENT = range(3)
_TOTAL_BITS = 5


class RoughScale(NamedTuple):
    """Roughly the mean and the SD of some columns."""

    centres: Reals
    spreads: Reals


@dataclass(frozen=True, kw_only=True)
class FirstLook:
    """What the first stage opened. `FittedModel` explains the fields that it has too.

    Attributes
    ----------
    columns, scale
        The columns that get a coefficient, and their scale.
    outcome_scale
        The scale of a linear model's outcome.
    records, exact_events
        The exact numbers of records and events, which the keepers have kept.
    digest
        The total of the sites' digests of their records, which each later sum must repeat.
    exposure
        Roughly the total exposure, or else the number of records.
    """

    n: int
    left_out: int | None
    events: int | None
    bounds: CountBounds | None
    records: Sealed
    exact_events: Sealed
    digest: Sealed
    sites: int | None
    is_binary: bool
    references: dict[int, int]
    without_records: tuple[DesignColumn, ...]
    columns: list[DesignColumn]
    scale: RoughScale
    outcome_scale: RoughScale
    exposure: float

    @property
    def residual_dof(self) -> int:
        """The records, less all coefficients and intercepts."""
        return self.n - self.parameters

    @property
    def parameters(self) -> int:
        """How many coefficients and intercepts there are."""
        return len(self.columns) + (self.sites or 0)


def first_look(design: Design, min_cell: int, scope: Scope) -> Program[FirstLook]:
    """Check the model's counts and find its columns, or raise ObstructedError.

    The number left out gives that of all records. So under `min_cell` it stays sealed if this
    model, or any other of the study's `record_sets`, leaves out a small number.
    """
    model = design.model
    most_sites = scope.quorum.started
    tables = CountedTables(design, min_cell) if min_cell else None
    close = CloseCounts.of(model, min_cell, scope)
    # A row of a Table 1 guards what it leaves out of its groups.
    others = [
        other.places
        for other in scope.record_sets
        if other.kind is not SetKind.ROW and set(other.places) != set(model.places)
    ]
    parts = _parts(design, min_cell, len(others)) | (tables.parts() if tables else {})
    if close:
        parts |= close.parts()
    # At k = 2, to call a count small would be to open it. So 2 is hidden too.
    least_censored = least_open_count(min_cell) if min_cell and model.family == "cox" else 0
    if least_censored:
        parts["censored, capped"] = Part((), least_censored)
    if can_hide := bool(close or least_censored):
        parts |= dict.fromkeys(_coins_of(design), hidden_size.COINS_PART)
    totals = Sum(parts, partial(_site_terms, design, tables, close, least_censored, others))
    yield totals

    stage = Stage()
    counts = CountChecks(stage, totals, tables, most_sites) if tables else None
    passed = counts.checks if counts else []
    verdicts = ModelGates(passed, passed)
    if close and counts:
        verdicts = close.check(stage, totals, counts.variety_of_predictors(), passed)
    if least_censored:
        censored = totals["censored, capped"]
        most = least_censored * most_sites
        exact_if = routines.check_not_small(
            stage, censored, least_censored, most, only_if=verdicts.exact_if
        )
        verdicts = verdicts._replace(exact_if=[exact_if])
    size = _SizeOpenings(stage, totals, design, verdicts, can_hide)
    passed = list(verdicts.fitted_if)
    kept_events = stage.keep("events", totals["events"])
    kept_records = stage.keep("records", totals["records"])
    digest = stage.keep("first digest", totals["digest"])
    left_out = None
    if model.counts_left_out:
        gates = verdicts.exact_if
        if min_cell:
            capped = totals["left out, capped"]
            most = min_cell * most_sites
            gates = [routines.check_not_small(stage, capped, min_cell, most, only_if=gates)]
        most = most_sites * limits.MAX_RECORDS_PER_CLIENT
        left_out = stage.open(totals["left out"], 1, limit=most, only_if=gates)
    sites = is_binary = exposure = None
    if model.by_site:
        sites = stage.open(totals["has records"], 1, limit=most_sites + 1, only_if=passed)
    if model.family != "linear":
        is_binary = stage.check(totals["has counts"], -0.5, 0.5, only_if=passed)
    if model.exposure is not None:
        ends = _LEAST_SD, _MOST_TOTAL
        exposure = routines.open_significant(stage, totals["exposure"], _TOTAL_BITS, *ends, passed)
    # Which levels have no records, and which have no events or nothing else.
    classes = {"logistic": 3, "poisson": 2, "cox": 2, "linear": 1}[model.family]
    is_zero = stage.check(totals["has class"][:, :classes], -0.5, 0.5, axes=2, only_if=passed)
    scales = _ScaleOpenings(stage, totals, design, passed)
    yield stage

    if counts:
        counts.refuse_small()
    records, events, bounds = size.opened(min_cell)
    scale = scales.opened(size.weight)
    outcome_scale = RoughScale(scale.centres[-1], scale.spreads[-1])
    if is_zero.passed[-1].any() or (model.family == "linear" and not outcome_scale.spreads):
        raise ObstructedError(Obstruction.CONSTANT_OUTCOME)
    references, chosen, without_records = _chosen_columns(design, is_zero.passed[:-1], scale)
    columns = [design.candidates[place] for place in chosen]
    centres = scale.centres[chosen]
    spreads = scale.spreads[chosen]
    if not model.by_site:
        columns = [INTERCEPT, *columns]
        centres = np.append(0, centres)
        spreads = np.append(1, spreads)
    total_exposure = float(records)
    if exposure:
        total_exposure = max(float(exposure.values) * (records / size.weight), _LEAST_SD)
    look = FirstLook(
        n=records,
        left_out=int(left_out.multiples) if left_out and left_out.is_open else None,
        events=events,
        bounds=bounds,
        records=kept_records,
        exact_events=kept_events,
        digest=digest,
        sites=int(sites.multiples) if sites else None,
        is_binary=bool(is_binary and is_binary.all_passed),
        references=references,
        without_records=without_records,
        columns=columns,
        scale=RoughScale(centres, spreads),
        outcome_scale=outcome_scale,
        exposure=total_exposure,
    )
    if look.residual_dof < 1:
        raise ObstructedError(Obstruction.TOO_FEW_RECORDS)
    return look


def _coins_of(design: Design) -> dict[str, str]:
    """Name each part with coins, and the count that they hide.

    Coins cannot hide a sum of counts. One record moves it by the mean, which a Table 1 can give.
    """
    coins = {"coins of records": "records"}
    if design.event is not None:
        coins["coins of events"] = "events"
    return coins


class _SizeOpenings:
    """The numbers of records and events: exactly, and as `hidden_size` hides them."""

    def __init__(
        self, stage: Stage, totals: Sum, design: Design, verdicts: ModelGates, can_hide: bool
    ) -> None:
        self._family = design.model.family
        self._verdicts = verdicts
        exact_if, fitted_if = verdicts
        self._records = stage.open(totals["records"], 1, limit=_MOST_RECORDS, only_if=exact_if)
        self._events = None
        if self._family != "linear":
            self._events = stage.open(totals["events"], 1, limit=_MOST_TOTAL, only_if=exact_if)
        self._weight = self._records
        self._with_heads = {}
        self._weighted_events = None
        if not can_hide:
            return
        step = hidden_size.WEIGHT_STEP
        self._weight = stage.open(totals["weight"], step, limit=None, only_if=fitted_if)
        for coins, count in _coins_of(design).items():
            opening = hidden_size.CountWithHeads(stage, totals[count], totals[coins], fitted_if)
            self._with_heads[count] = opening
        if self._events and design.event is None:
            self._weighted_events = routines.open_significant(
                stage, totals["weighted events"], _TOTAL_BITS, 0.1, _MOST_TOTAL, fitted_if
            )

    @property
    def weight(self) -> float:
        """The total weight of the records in the scales."""
        return float(self._weight.values)

    def opened(self, min_cell: int) -> tuple[int, int | None, CountBounds | None]:
        """Return the records, the events and any bounds on them, or raise ObstructedError."""
        if not all(check.all_passed for check in self._verdicts.fitted_if):
            raise ObstructedError(Obstruction.CLOSE_ANALYSIS)
        if not self.weight:
            raise ObstructedError(Obstruction.TOO_FEW_RECORDS)
        if self._records.is_open:
            events = int(self._events.multiples) if self._events else None
            return int(self._records.multiples), events, None
        if not self._with_heads or self._with_heads["records"].value > _MOST_RECORDS:
            raise ObstructedError(Obstruction.TOO_MANY_RECORDS)
        return self._near(min_cell)

    def _near(self, k: int) -> tuple[int, int | None, CountBounds]:
        """Return the likeliest records and events, and their bounds."""
        coins = hidden_size.COINS
        # The checks on the counts have passed, so each outcome has k records.
        most_records = self._with_heads["records"].value
        records = max(most_records - coins // 2, 2 * k)
        n_bounds = max(most_records - coins, k), most_records
        if self._weighted_events:
            mean = float(self._weighted_events.values) / self.weight
            return records, round(mean * records) or 1, CountBounds(n_bounds, None)
        if self._family == "linear":
            return records, None, CountBounds(n_bounds, None)
        most_events = self._with_heads["events"].value
        events = max(most_events - coins // 2, k)
        if self._family == "logistic":
            events = min(events, records - k)
        return records, events, CountBounds(n_bounds, (max(most_events - coins, k), most_events))


class _ScaleOpenings:
    """The rough SD and mean of each candidate column, and last of a linear model's outcome."""

    def __init__(self, stage: Stage, totals: Sum, design: Design, only_if: Sequence[Check]) -> None:
        sums = totals["sums"]
        # This is n² times the variance.
        scatter = totals["weight"] * totals["squares"] - sums * sums
        self._count = sums.size
        indicators = np.flatnonzero(list(map(is_indicator, design.candidates)))
        numbers = np.setdiff1d(np.arange(self._count), indicators)
        if design.model.family != "linear":
            numbers = numbers[:-1]
        self._groups = []
        for places, least, most in (
            (indicators, 0.1, _MOST_RECORDS),
            (numbers, _LEAST_SD, _MOST_TOTAL),
        ):
            if len(places):
                sizes = routines.powers_of_four(least * least, most * most)
                fits = routines.check_sizes(stage, scatter[places], sizes, only_if)
                repeated = sums[places, None].broadcast_to(fits.passed.shape)
                rounded = stage.open(repeated, np.sqrt(sizes) / 4, limit=None, where=fits)
                self._groups.append((places, sizes, fits, rounded))

    def opened(self, records: float) -> RoughScale:
        """Return the scale, with a spread of 0 for a column that does not vary."""
        centres = np.zeros(self._count)
        spreads = np.zeros(self._count)
        for places, sizes, fits, rounded in self._groups:
            finest = fits.passed.argmax(axis=-1)
            spreads[places] = np.where(finest, np.sqrt(sizes[finest] / 2) / records, 0)
            midpoints = rounded.values + rounded.step / 2
            centres[places] = routines.at_finest(midpoints, fits.passed) / records
        least = np.maximum(_LEAST_SD, _LEAST_SHARE_OF_MEAN * np.abs(centres))
        return RoughScale(centres, np.where(spreads > least, spreads, 0))


def _chosen_columns(
    design: Design, is_zero: Truths, scale: RoughScale
) -> tuple[dict[int, int], list[int], tuple[DesignColumn, ...]]:
    """Return the reference levels, the candidates that get a coefficient, and the empty ones."""
    is_empty = dict(zip(design.candidates, is_zero[:, _ANY], strict=True))
    references = _references(design, is_empty)
    chosen = []
    without_records = []
    for place, column in enumerate(design.candidates):
        factors = zip(column.term, column.levels, strict=True)
        if any(level is not None and level == references[own] for own, level in factors):
            continue
        if is_empty[column]:
            without_records.append(column)
        else:
            chosen.append(place)

    estimated = {design.candidates[place].term for place in chosen}
    constant = [term for term in design.model.terms if term not in estimated]
    constant += [design.candidates[place].term for place in chosen if not scale.spreads[place]]
    if constant:
        raise ObstructedError(Obstruction.CONSTANT_COLUMN, *constant)
    # A level whose records all have one outcome is the commonest kind of separation.
    separating = [
        column.term
        for column, zeros in zip(design.candidates, is_zero, strict=True)
        if is_indicator(column) and zeros.any() and not zeros[_ANY]
    ]
    if separating:
        raise ObstructedError(Obstruction.SEPARATION, *separating)
    return references, chosen, tuple(without_records)


def _references(design: Design, is_empty: dict[DesignColumn, bool]) -> dict[int, int]:
    references = design.model.reference_levels(design.question)
    for place, level in references.items():
        if is_empty[DesignColumn((place,), (level,))]:
            raise ObstructedError(Obstruction.EMPTY_REFERENCE, (place,))
    for column in design.candidates:
        place, *others = column.term
        first = column.levels[0]
        if not others and first is not None and not is_empty[column]:
            references.setdefault(place, first)
    return references


def _parts(design: Design, min_cell: int, other_sets: int) -> dict[str, Part]:
    # The last row stands for all records in `has class`, and for the outcome in the moments.
    rows = len(design.candidates) + 1
    most_records = limits.MAX_RECORDS_PER_CLIENT
    most_sum = most_records * LARGEST_NUMBER
    return {
        "records": Part((), most_records),
        "digest": Part((), DIGEST_LIMIT),
        "weight": Part((), 2 * most_records, hidden_size.WEIGHT_STEP),
        "left out": Part((), most_records),
        "left out, capped": Part((1 + other_sets,), max(min_cell, 1)),
        "has records": Part((), 1),
        "has counts": Part((), 1),
        "events": Part((), most_sum),
        "weighted events": Part((), most_sum, _FINEST),
        "exposure": Part((), most_sum, _FINEST),
        "has class": Part((rows, _NO_EVENT + 1), 1),
        "sums": Part((rows,), most_sum, _FINEST),
        "squares": Part((rows,), most_sum * LARGEST_NUMBER, _FINEST),
    }


def _site_terms(
    design: Design,
    tables: CountedTables | None,
    close: CloseCounts | None,
    least_censored: int,
    others: Sequence[Table],
    site: SiteCounts,
) -> dict[str, ArrayLike]:
    own = SiteDesign(design, site)
    own.refuse_unfit_values()
    rows = len(design.candidates) + 1
    has_class = np.zeros((rows, _NO_EVENT + 1))
    moments = np.zeros((rows, 2), object)
    if own.bears_on_fit:
        is_event = own.outcome != 0
        for row, column in enumerate((*design.candidates, INTERCEPT)):
            values = own.column(column)
            outcomes = is_event[own.has_levels(column)]
            has_class[row] = len(outcomes) > 0, outcomes.any(), not outcomes.all()
            moments[row] = _moments(own, own.outcome if column == INTERCEPT else values)
    records = int(own.records.weights.sum())
    events = 0.0 if design.model.family == "linear" else own.weights @ own.outcome
    can_hide = close or least_censored
    weight = hidden_size.weight_of_a_record(own) if can_hide else Fraction(1)
    left_out = [own.records.left_out, *(site.complete(places).left_out for places in others)]
    terms: dict[str, ArrayLike] = {
        "records": records,
        "digest": own.records.digest(),
        "weight": float(records * weight),
        "left out": own.records.left_out,
        "left out, capped": np.minimum(left_out, tables.min_cell if tables else 0),
        "has records": int(own.weights.any()),
        "has counts": int((own.outcome > 1).any()),
        "events": events,
        "weighted events": events * float(weight),
        "exposure": own.weights @ own.exposure * float(weight),
        "has class": has_class,
        "sums": moments[:, 0] * weight,
        "squares": moments[:, 1] * weight,
    }
    if close:
        terms |= close.terms(site)
    if least_censored:
        terms["censored, capped"] = min(records - int(events), least_censored)
    if can_hide:
        terms["coins of records"] = hidden_size.masked_bits(own, Tossed.MODEL_RECORDS, records)
    if can_hide and "coins of events" in _coins_of(design):
        counts = records, int(events)
        terms["coins of events"] = hidden_size.masked_bits(own, Tossed.MODEL_EVENTS, *counts)
    return terms | (tables.terms(own) if tables else {})


def _moments(own: SiteDesign, values: Reals) -> tuple[Fraction, Fraction]:
    """Return the sum and the sum of squares as exact numbers, so a large mean costs no digits.

    A site with its own intercept takes its own mean off first.
    """
    count = int(own.records.weights.sum())
    origin = Fraction(values[0])
    deviations = values - values[0]
    total = Fraction(own.weights @ deviations)
    squares = Fraction(own.weights @ np.square(deviations))
    if own.design.model.by_site:
        return Fraction(0), squares - total * total / count
    return count * origin + total, squares + 2 * origin * total + count * origin * origin
