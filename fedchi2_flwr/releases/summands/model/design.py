"""A model's columns, and how a site builds them from its records."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr import limits
from fedchi2_flwr.errors import Fault, InputError, RecordsError
from fedchi2_flwr.releases.summands.model.estimates import DesignColumn
from fedchi2_flwr.releases.summands.model.specification import Model, Term
from fedchi2_flwr.secagg.calculator.sealed_array import power_of_two_below
from fedchi2_flwr.stats.tables import Counts, Reals
from fedchi2_flwr.study.question import CompleteRecords, Question, SiteCounts

INTERCEPT = DesignColumn((), ())
# The greatest number in a column, in its unit. Sums of squares of such numbers fit the calculator.
LARGEST_NUMBER = 2.0**46
# So many rows are worked on at a time, so that a site's memory does not grow with the columns.
_BLOCK_ROWS = 2**14


@dataclass(frozen=True)
class Design:
    """A model, with the question that defines its variables. All of it is public."""

    model: Model
    question: Question

    @cached_property
    def candidates(self) -> list[DesignColumn]:
        """Every column of every term, with those of reference levels and of empty ones."""
        columns = []
        for term in self.model.terms:
            choices = [self._levels(place) for place in term]
            columns += [DesignColumn(term, levels) for levels in product(*choices)]
        return columns

    @cached_property
    def event(self) -> int | None:
        """The outcome's level that is the event, or None for a numeric outcome."""
        return self.model.event_level(self.question)

    @property
    def most_coefficients(self) -> int:
        """How many coefficients the terms have if no level is empty."""
        variables = self.question.variables
        return sum(
            math.prod(max(variables[place].size - 1, 1) for place in term)
            for term in self.model.terms
        )

    def check_size(self) -> None:
        """Refuse a model that can have too many coefficients."""
        coefficients = self.most_coefficients
        if coefficients > limits.MAX_COEFFICIENTS:
            raise InputError(
                f"the model has {coefficients:,} coefficients, and the limit is "
                f"{limits.MAX_COEFFICIENTS}; merge levels, list a column of numbers under "
                "`numeric`, or adjust for the sites with stratify_by_site"
            )

    def unit(self, term: Term) -> float:
        """Return what a term's numbers are divided by. A `range` brings them to about 1."""
        ranges = filter(None, (self.question.variables[place].range for place in term))
        return math.prod(float(power_of_two_below(max(map(abs, ends)))) for ends in ranges)

    def _levels(self, place: int) -> Sequence[int | None]:
        variable = self.question.variables[place]
        return [None] if variable.numeric else range(variable.size)


def is_indicator(column: DesignColumn) -> bool:
    """Say whether the column holds only 0 and 1, because none of its factors is a number."""
    return None not in column.levels


class SiteDesign:
    """One site's complete records, as the columns of a design.

    Attributes
    ----------
    outcome
        Each row's 0 or 1, its count, or in a linear model its number in the outcome's unit.
    exposure
        Each row's exposure in its unit, or 1.
    times
        In Cox's model, each row's time in its unit.
    weights
        How many records each row stands for.
    secret
        The site's lasting secret, if it has one.
    """

    def __init__(self, design: Design, site: SiteCounts) -> None:
        self.design = design
        self.secret = site.secret
        model = design.model
        self.records: CompleteRecords = site.complete(model.places)
        self.weights = self.records.weights.astype(float)
        self.outcome: Reals = self.records.values[model.outcome]
        if design.event is not None:
            self.outcome = (self.outcome == design.event).astype(float)
        elif model.family == "linear":
            self.outcome = self.numbers(model.outcome)
        self.exposure = np.ones(len(self.weights))
        if model.exposure is not None:
            self.exposure = self.numbers(model.exposure)
        self.times = np.zeros(0) if model.time is None else self.numbers(model.time)

    @cached_property
    def bears_on_fit(self) -> bool:
        """Whether the site adds anything. With its own intercept, one without events does not."""
        model = self.design.model
        if not len(self.weights):
            return False
        if not model.by_site or model.family == "linear":
            return True
        return bool(self.outcome.any() and not (model.needs_non_events and self.outcome.all()))

    def numbers(self, place: int, rows: slice | Counts = slice(None)) -> Reals:
        """Return a numeric variable's values, in its unit."""
        return np.asarray(self.records.values[place][rows] / self.design.unit((place,)))

    def column(self, column: DesignColumn, rows: slice | Counts = slice(None)) -> Reals:
        """Return the values of one column."""
        values = np.ones(len(self.weights[rows]))
        for place, level in zip(column.term, column.levels, strict=True):
            if level is None:
                values *= self.numbers(place, rows)
            else:
                values *= self.records.values[place][rows] == level
        return values

    def has_levels(self, column: DesignColumn) -> NDArray[np.bool_]:
        """Say of each row whether it has the column's levels, whatever its numbers are."""
        has_levels = np.ones(len(self.weights), bool)
        for place, level in zip(column.term, column.levels, strict=True):
            if level is not None:
                has_levels &= self.records.values[place] == level
        return has_levels

    def blocks(self) -> Iterator[slice]:
        """Yield the rows, a block at a time."""
        for start in range(0, len(self.weights), _BLOCK_ROWS):
            yield slice(start, start + _BLOCK_ROWS)

    def refuse_unfit_values(self) -> None:
        """Refuse counts that are none, exposures of 0 or less, negative times and vast numbers."""
        model = self.design.model
        if model.family == "poisson" and ((self.outcome < 0) | (self.outcome % 1 != 0)).any():
            raise self._fault(Fault.NOT_COUNTS, model.outcome, "a negative number or a fraction")
        if model.exposure is not None and (self.exposure <= 0).any():
            raise self._fault(Fault.NOT_COUNTS, model.exposure, "an exposure of 0 or less")
        values = {(model.outcome,): self.outcome}
        if model.exposure is not None:
            values[(model.exposure,)] = self.exposure
        if model.time is not None:
            if (self.times < 0).any():
                raise self._fault(Fault.NOT_COUNTS, model.time, "a negative time")
            values[(model.time,)] = self.times
        for term, numbers in values.items():
            self._refuse_vast(term, numbers)
        for column in self.design.candidates:
            if not is_indicator(column):
                self._refuse_vast(column.term, self.column(column))

    def _refuse_vast(self, term: Term, numbers: Reals) -> None:
        if not (np.abs(numbers) <= LARGEST_NUMBER).all():
            problem = (
                f"a number, or a product in an interaction, beyond ±{LARGEST_NUMBER:.0e}. If that "
                "is right, give the column a `range` in a study file"
            )
            raise self._fault(Fault.BOUND, term[0], problem)

    def _fault(self, fault: Fault, place: int, problem: str) -> RecordsError:
        name = self.design.question.variables[place].name
        return RecordsError(fault, f"column {name!r} has {problem}", name)
