"""A model's first sum and stage: the checks for small counts, and the scale of each column.

Small counts
------------
Each column is crossed with the outcome, and under `min_cell` no cell may be small. For a level, the
cells are its records with the event and without. A number could be a level in disguise, such as 0
and 1, or 40 zeros and one 7. So it is checked as three levels: the records whose number is not 0,
those whose number is not their site's least, and those whose number is not their site's greatest.
A numeric outcome is checked in the same way. Everything else is opened only if all of that passes.

Scale
-----
Newton's steps need columns of about unit size. So the keepers open each column's SD to within a
factor of two, and its mean to within a quarter of the SD. The standard errors show about as much.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr import limits
from fedchi2_flwr.releases.summands.model.design import (
    INTERCEPT,
    LARGEST_NUMBER,
    Design,
    SiteDesign,
    is_indicator,
)
from fedchi2_flwr.releases.summands.model.estimates import (
    DesignColumn,
    ObstructedError,
    Obstruction,
)
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Part, Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate
from fedchi2_flwr.stats.tables import Reals
from fedchi2_flwr.study.question import SiteCounts

Truths = NDArray[np.bool_]

_MOST_RECORDS = limits.MAX_RECORDS_IN_A_MODEL
_MOST_TOTAL = _MOST_RECORDS * LARGEST_NUMBER
_FINEST = 2.0**-96
# A column whose SD is below this, in its unit or as a share of its mean, does not vary.
_LEAST_SD = 2.0**-42
_LEAST_SHARE_OF_MEAN = 2.0**-46
# The ways in which a number is checked as a level.
_WAYS = 3
# The outcome's classes. A numeric one has a class for each of its ways instead of the last two.
_ANY, _EVENT, _NO_EVENT = range(3)
_EXPOSURE_BITS = 5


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
    exposure
        Roughly the total exposure, or else the number of records.
    """

    n: int
    left_out: int | None
    events: int | None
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
        return self.n - len(self.columns) - (self.sites or 0)


def first_look(design: Design, min_cell: int, most_sites: int) -> Program[FirstLook]:
    """Check the model's counts and find its columns, or raise ObstructedError."""
    model = design.model
    totals = Sum(_parts(design, min_cell), partial(_site_terms, design, min_cell))
    yield totals

    stage = Stage()
    counts = _CountChecks(stage, totals, design, min_cell, most_sites)
    passed = counts.all_checks
    n = stage.open(totals["records"], 1, limit=_MOST_RECORDS, only_if=counts.of_outcome)
    left_out = None
    if model.counts_left_out:
        is_large = counts.not_small(totals["left out, capped"], passed)
        most = most_sites * limits.MAX_RECORDS_PER_CLIENT
        left_out = stage.open(totals["left out"], 1, limit=most, only_if=[*passed, *is_large])
    sites = events = is_binary = exposure = None
    if model.by_site:
        sites = stage.open(totals["has records"], 1, limit=most_sites + 1, only_if=passed)
    if model.family != "linear":
        events = stage.open(totals["events"], 1, limit=_MOST_TOTAL, only_if=passed)
        is_binary = stage.check(totals["has counts"], -0.5, 0.5, only_if=passed)
    if model.exposure is not None:
        ends = _LEAST_SD, _MOST_TOTAL
        exposure = routines.open_significant(
            stage, totals["exposure"], _EXPOSURE_BITS, *ends, passed
        )
    # Which levels have no records, and which have no events or nothing else.
    classes = {"logistic": 3, "poisson": 2, "linear": 1}[model.family]
    is_zero = stage.check(totals["cells"][:, 0, :classes], -0.5, 0.5, axes=2, only_if=passed)
    scales = _ScaleOpenings(stage, totals, design, passed)
    yield stage

    counts.refuse_small()
    if not n.is_open:
        raise ObstructedError(Obstruction.TOO_MANY_RECORDS)
    records = int(n.multiples)
    if not records:
        raise ObstructedError(Obstruction.TOO_FEW_RECORDS)
    scale = scales.opened(records)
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
    look = FirstLook(
        n=records,
        left_out=int(left_out.multiples) if left_out and left_out.is_open else None,
        events=int(events.multiples) if events else None,
        sites=int(sites.multiples) if sites else None,
        is_binary=bool(is_binary and is_binary.all_passed),
        references=references,
        without_records=without_records,
        columns=columns,
        scale=RoughScale(centres, spreads),
        outcome_scale=outcome_scale,
        exposure=max(float(exposure.values), _LEAST_SD) if exposure else records,
    )
    if look.residual_dof < 1:
        raise ObstructedError(Obstruction.TOO_FEW_RECORDS)
    return look


class _CountChecks:
    """The checks for small counts: the outcome's alone, and then each term's against it."""

    def __init__(
        self, stage: Stage, totals: Sum, design: Design, min_cell: int, most_sites: int
    ) -> None:
        self._stage = stage
        self._min_cell = min_cell
        self._most = min_cell * most_sites
        cells = totals["cells"]
        outcome = concatenate([cells[-1, 0], totals["outcome, capped"]])
        self.of_outcome = self.not_small(outcome, [])
        self._of_terms = {}
        for term in design.model.terms:
            own = [place for place, column in enumerate(design.candidates) if column.term == term]
            self._of_terms[term] = self.not_small(cells[own], self.of_outcome)
        self.all_checks = [check for checks in self._of_terms.values() for check in checks]

    def not_small(self, counts: Sealed, only_if: Sequence[Check]) -> list[Check]:
        """Return the check that none of the capped counts is small, or none without `min_cell`."""
        if not self._min_cell:
            return []
        k = self._min_cell
        return [routines.check_not_small(self._stage, counts, k, self._most, only_if=only_if)]

    def refuse_small(self) -> None:
        if not all(check.all_passed for check in self.of_outcome):
            raise ObstructedError(Obstruction.SMALL_OUTCOME)
        failed = [
            term
            for term, checks in self._of_terms.items()
            if not all(check.all_passed for check in checks)
        ]
        if failed:
            raise ObstructedError(Obstruction.SMALL_COUNTS, *failed)


class _ScaleOpenings:
    """The rough SD and mean of each candidate column, and last of a linear model's outcome."""

    def __init__(self, stage: Stage, totals: Sum, design: Design, only_if: Sequence[Check]) -> None:
        sums = totals["sums"]
        # This is n² times the variance.
        scatter = totals["records"] * totals["squares"] - sums * sums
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

    def opened(self, records: int) -> RoughScale:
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


def _parts(design: Design, min_cell: int) -> dict[str, Part]:
    # The last row stands for all records in `cells`, and for the outcome in the moments.
    rows = len(design.candidates) + 1
    classes = _NO_EVENT + 1 if design.event is not None else _WAYS + 1
    cap = max(min_cell, 1)
    most_records = limits.MAX_RECORDS_PER_CLIENT
    most_sum = most_records * LARGEST_NUMBER
    return {
        "records": Part((), most_records),
        "left out": Part((), most_records),
        "left out, capped": Part((), cap),
        "has records": Part((), 1),
        "has counts": Part((), 1),
        "events": Part((), most_sum),
        "exposure": Part((), most_sum, _FINEST),
        "outcome, capped": Part((classes,), cap),
        "cells": Part((rows, _WAYS, classes), cap),
        "sums": Part((rows,), most_sum, _FINEST),
        "squares": Part((rows,), most_sum * LARGEST_NUMBER, _FINEST),
    }


def _site_terms(design: Design, min_cell: int, site: SiteCounts) -> dict[str, ArrayLike]:
    own = SiteDesign(design, site)
    own.refuse_unfit_values()
    cap = max(min_cell, 1)
    classes = _outcome_classes(own, min_cell)
    rows = len(design.candidates) + 1
    cells = np.zeros((rows, _WAYS, len(classes)))
    moments = np.zeros((rows, 2), object)
    if own.bears_on_fit:
        cells = _cells(own, classes, min_cell)
        moments[:-1] = [_moments(own, own.column(column)) for column in design.candidates]
        moments[-1] = _moments(own, own.outcome)
    is_linear = design.model.family == "linear"
    return {
        "records": int(own.records.weights.sum()),
        "left out": own.records.left_out,
        "left out, capped": min(own.records.left_out, cap),
        "has records": int(own.weights.any()),
        "has counts": int((own.outcome > 1).any()),
        "events": 0.0 if is_linear else own.weights @ own.outcome,
        "exposure": own.weights @ own.exposure,
        "outcome, capped": np.minimum(classes @ own.weights, cap),
        "cells": np.minimum(cells, cap),
        "sums": moments[:, 0],
        "squares": moments[:, 1],
    }


def _outcome_classes(own: SiteDesign, min_cell: int) -> Truths:
    """Say of each class, and each row, whether the row is in it."""
    everyone = np.ones(len(own.outcome), bool)
    if own.design.event is not None:
        return np.array([everyone, own.outcome == 1, own.outcome == 0])
    return np.array([everyone, *_as_levels(own.outcome, own.weights, min_cell)])


def _as_levels(numbers: Reals, weights: Reals, min_cell: int) -> Truths:
    """Return the rows whose number is not 0, not the site's least, and not its greatest."""
    least = numbers.min(initial=math.inf)
    greatest = numbers.max(initial=-math.inf)
    if least == greatest or weights.sum() < 2 * min_cell:
        # Such a site cannot tell what the column's two values would be. Most often they are these.
        least = 0
        greatest = 1
    return np.array([numbers != 0, numbers != least, numbers != greatest])


def _cells(own: SiteDesign, classes: Truths, min_cell: int) -> Reals:
    variables = own.design.question.variables
    values = own.records.values
    as_levels = {
        place: _as_levels(values[place], own.weights, min_cell)
        for place in own.design.model.places
        if variables[place].numeric
    }
    weighted = (classes * own.weights).T
    cells = []
    for column in (*own.design.candidates, INTERCEPT):
        is_in = np.ones((1, len(own.weights)), bool)
        for place, level in zip(column.term, column.levels, strict=True):
            is_in = is_in & (as_levels[place] if level is None else values[place] == level)
        cells.append(np.broadcast_to(is_in @ weighted, (_WAYS, len(classes))))
    return np.array(cells)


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
