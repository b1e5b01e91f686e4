"""The checks on a model's counts under `min_cell`. Nothing is opened unless all of them pass.

Theory of operation
-------------------
Each term is crossed with the outcome, and no cell may be small. So is the outcome alone.

A number can be levels in disguise. No site knows the pooled column's values, so each sorts its
records by the remainder of their number in thousandths, or of its bits if it has more decimals,
modulo each of two primes. The remainders serve as its levels, and its tables have two rules:

- If no more than two remainders occur, the number has two values, and no cell may be small.
- If k or more records of a level or an outcome share one value, the others may not be a few. The
  mean of 40 scores of 15 and one of 7 gives that one away.

In a table of several numbers, the second rule applies to each one if the others have two values.
Which rule applies is decided under seal too. Two values have the same remainders for both primes in
one case of 143. That never befalls those of up to three decimals that differ by less than 143 in
their last place.

A numeric outcome also has the two classes "any" and "not 0", so that a level has enough records,
and enough events.

With an intercept for each site, a level is compared with others only where it varies. Other sites
would pad its table, so the table is checked again without them. And a term must vary in at least k
records outside any one site, or its coefficient would be that site's own.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.releases.summands.model.design import Design, SiteDesign
from fedchi2_flwr.releases.summands.model.estimates import ObstructedError, Obstruction
from fedchi2_flwr.releases.summands.model.specification import Term
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Part, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate
from fedchi2_flwr.stats.tables import Counts, Reals

_PRIMES = 11, 13
# A numeric variable has too many values to check if this is at least 1.
_MOST_VARIETY = sum((prime - 1) * (prime - 2) // 2 for prime in _PRIMES)


class _Crossing(NamedTuple):
    """One table: a term against the outcome's classes, or else against the outcome's remainders.

    `prime` is the modulus of every numeric variable in it.
    """

    term: Term
    prime: int
    by_remainder: bool

    @property
    def name(self) -> str:
        return f"cells {self.term} {self.prime} {self.by_remainder}"


class CountedTables:
    """The tables that a model's first sum has under `min_cell`, with each count capped at that."""

    def __init__(self, design: Design, min_cell: int) -> None:
        self.design = design
        self.min_cell = min_cell
        model = design.model
        variables = design.question.variables
        used = (place for place in model.places if place != model.exposure)
        self.numeric = [place for place in used if variables[place].numeric]
        self.crossings = [own for term in ((), *model.terms) for own in self._crossings(term)]

    def parts(self) -> dict[str, Part]:
        """Return the parts of the sum."""
        k = self.min_cell
        parts = {own.name: Part(self._shape(own), k) for own in self.crossings}
        parts["remainders"] = Part((len(self.numeric), len(_PRIMES), max(_PRIMES)), 1)
        if self.design.model.by_site:
            parts["records where terms vary"] = Part((len(self.design.model.terms),), k)
        return parts

    def terms(self, own: SiteDesign) -> dict[str, ArrayLike]:
        """Return one site's array for each part."""
        terms = {name: np.zeros(part.shape) for name, part in self.parts().items()}
        for crossing in self.crossings:
            if own.bears_on_fit or not crossing.term:
                terms[crossing.name] = np.minimum(self._cells(own, crossing), self.min_cell)
        if not own.bears_on_fit:
            return dict(terms)
        for row, place in enumerate(self.numeric):
            for column, prime in enumerate(_PRIMES):
                terms["remainders"][row, column, self._levels(own, place, prime)] = 1
        if self.design.model.by_site:
            records = [self._records_that_differ(own, term) for term in self.design.model.terms]
            terms["records where terms vary"] = np.minimum(records, self.min_cell)
        return dict(terms)

    def numbers_in(self, crossing: _Crossing) -> list[int]:
        """Return the table's numeric variables, by their place among all numeric ones."""
        places = (
            (*crossing.term, self.design.model.outcome) if crossing.by_remainder else crossing.term
        )
        return [self.numeric.index(place) for place in places if place in self.numeric]

    def number_axes(self, crossing: _Crossing) -> list[int]:
        """Return the axis that each of `numbers_in` has in the table's `full_shape`."""
        is_number = [False, *(place in self.numeric for place in crossing.term)]
        is_number.append(crossing.by_remainder)
        return [axis for axis, has_number in enumerate(is_number) if has_number]

    def full_shape(self, crossing: _Crossing) -> tuple[int, ...]:
        """Return the table's shape with an axis for its versions, and one for each variable."""
        versions, _, columns = self._shape(crossing)
        return versions, *(self._size(place, crossing.prime) for place in crossing.term), columns

    def _crossings(self, term: Term) -> Iterator[_Crossing]:
        has_numbers = any(place in self.numeric for place in term)
        for prime in _PRIMES if has_numbers else _PRIMES[:1]:
            yield _Crossing(term, prime, by_remainder=False)
        if self.design.event is None:
            yield from (_Crossing(term, prime, by_remainder=True) for prime in _PRIMES)

    def _size(self, place: int, prime: int) -> int:
        return prime if place in self.numeric else self.design.question.variables[place].size

    def _shape(self, crossing: _Crossing) -> tuple[int, int, int]:
        """Return how many versions of the table there are, and its rows and columns."""
        rows = math.prod(self._size(place, crossing.prime) for place in crossing.term)
        versions = 3 if self.design.model.by_site else 1
        return versions, rows, crossing.prime if crossing.by_remainder else 2

    def _levels(self, own: SiteDesign, place: int, prime: int) -> Counts:
        values = own.records.values[place]
        if place not in self.numeric:
            return np.asarray(values, np.int64)
        return _remainders(values, prime)

    def _cells(self, own: SiteDesign, crossing: _Crossing) -> Reals:
        _, height, width = self._shape(crossing)
        rows = np.zeros(len(own.weights), np.int64)
        for place in crossing.term:
            rows = rows * self._size(place, crossing.prime) + self._levels(
                own, place, crossing.prime
            )
        if crossing.by_remainder:
            columns = self._levels(own, self.design.model.outcome, crossing.prime)
        else:
            columns = own.outcome != 0
        table = np.bincount(rows * width + columns, own.weights, height * width).reshape(height, -1)
        others = table.sum(axis=0) - table
        varies = (table.any(axis=1) & others.any(axis=1))[:, None]
        if not crossing.term:
            varies = np.array([[own.bears_on_fit]])
        versions = np.array([table, table * varies, others * varies], float)
        if self.design.event is None and not crossing.by_remainder:
            versions[..., 0] += versions[..., 1]
        return versions if self.design.model.by_site else versions[:1]

    def _records_that_differ(self, own: SiteDesign, term: Term) -> float:
        """Return the fewest records that differ from the site's usual value, in any variable."""
        outcome = self.design.model.outcome
        differing = []
        for place in term if self.design.event is not None else (*term, outcome):
            by_level = (np.bincount(self._levels(own, place, p), own.weights) for p in _PRIMES)
            differing.append(own.weights.sum() - min(counts.max() for counts in by_level))
        if self.design.event is not None:
            differing += [own.weights @ own.outcome, own.weights @ (1 - own.outcome)]
        return float(min(differing))


class CountChecks:
    """The checks in a model's first stage: the outcome's alone, and then each term's against it."""

    def __init__(self, stage: Stage, totals: Sum, tables: CountedTables, most_sites: int) -> None:
        self._stage = stage
        self._totals = totals
        self._tables = tables
        self._most_sites = most_sites
        self._most_count = tables.min_cell * most_sites * max(_PRIMES)
        self._variety = _variety(totals["remainders"], most_sites) if tables.numeric else None
        model = tables.design.model
        self._of_outcome = self._check((), [])
        self._of_terms = {term: self._check(term, [self._of_outcome]) for term in model.terms}
        self.checks = list(self._of_terms.values())
        self._has_sites = None
        if model.by_site:
            records = totals["records where terms vary"]
            k = tables.min_cell
            # A term that varies nowhere passes here, so that the analyst is told of just that.
            self._has_sites = routines.check_not_small(
                stage, records, 2 * k, k * most_sites, axes=1, only_if=self.checks
            )
            self.checks = [self._has_sites]

    def refuse_small(self) -> None:
        """Raise ObstructedError if a check has failed."""
        if not self._of_outcome.all_passed:
            raise ObstructedError(Obstruction.SMALL_OUTCOME)
        if failed := [term for term, check in self._of_terms.items() if not check.all_passed]:
            raise ObstructedError(Obstruction.SMALL_COUNTS, *failed)
        if self._has_sites and not self._has_sites.all_passed:
            verdicts = zip(self._of_terms, self._has_sites.passed, strict=True)
            failed = [term for term, has_passed in verdicts if not has_passed]
            raise ObstructedError(Obstruction.FEW_SITES, *failed)

    def _check(self, term: Term, only_if: Sequence[Check]) -> Check:
        k = self._tables.min_cell
        margins = []
        for crossing in self._tables.crossings:
            if crossing.term != term:
                continue
            counts = self._totals[crossing.name].reshape(-1)
            # This is negative for the small counts only, and never below -k² / 4.
            margin = counts * (counts - k)
            numbers = self._tables.numbers_in(crossing)
            margins.append(self._waived_by(numbers, margin))
            if numbers:
                margins += self._margins_beside_a_value(crossing)
        most = max(_PRIMES) * (self._most_count**2 + k * k) + 3 * k * k * _MOST_VARIETY
        return self._stage.check(concatenate(margins), -0.5, most, tolerance=0.5, only_if=only_if)

    def _margins_beside_a_value(self, crossing: _Crossing) -> Iterator[Sealed]:
        """Yield numbers that are negative where k records share a value, and just a few do not."""
        k = self._tables.min_cell
        table = self._table(crossing)
        is_shared = routines.at_least(table, k - 0.5, k * self._most_sites, 0.25)
        numbers = self._tables.numbers_in(crossing)
        for number, axis in zip(numbers, self._tables.number_axes(crossing), strict=True):
            others = _with_another_value(table, axis)
            margin = others * (others - k)
            if len(numbers) == 1:
                margin = margin * self._usual_by_other_prime(crossing, axis)
            margin = margin + max(_PRIMES) * k * k * (1 - is_shared)
            yield self._waived_by([own for own in numbers if own != number], margin.reshape(-1))

    def _usual_by_other_prime(self, crossing: _Crossing, axis: int) -> Sealed:
        """Count the other prime's remainders from which fewer than k of a class's records differ.

        If there is none, the values vary enough, and only seem alike modulo this prime.
        """
        (other,) = set(_PRIMES) - {crossing.prime}
        others = _with_another_value(self._table(crossing._replace(prime=other)), axis)
        are_many = routines.at_least(others, self._tables.min_cell - 0.5, self._most_count, 0.25)
        return (1 - are_many).rearranged(lambda own: own.sum(axis=axis, keepdims=True))

    def _table(self, crossing: _Crossing) -> Sealed:
        # The last version of a table within sites is made of complements already.
        return self._totals[crossing.name].reshape(*self._tables.full_shape(crossing))[:2]

    def _waived_by(self, numbers: list[int], margin: Sealed) -> Sealed:
        """Lift a margin above 0 if any of these numeric variables has more than two values."""
        if not (numbers and self._variety):
            return margin
        return margin + self._tables.min_cell**2 * self._variety[numbers].sum()


def _remainders(values: Reals, prime: int) -> Counts:
    """Return each value's remainder. Bits alone would not part near neighbours, such as 0 and 1."""
    whole, fraction = np.divmod(np.abs(values), 1)
    thousandths = np.rint(1000 * fraction)
    is_short = np.abs(fraction - thousandths / 1000) <= 1e-15 * np.abs(values)
    of_decimals = np.sign(values) * (1000 * (whole % prime) + thousandths) % prime
    of_bits = values.view(np.uint64) % np.uint64(prime)
    return np.where(is_short, of_decimals, of_bits).astype(np.int64)


def _with_another_value(table: Sealed, axis: int) -> Sealed:
    """Return, for each cell, the count of the records that differ from it along that axis only."""
    return table.rearranged(lambda own: own.sum(axis=axis, keepdims=True) - own)


def _variety(sites_by_remainder: Sealed, most_sites: int) -> Sealed:
    """Return, for each numeric variable, 0 if it seems to have one or two values, or else more."""
    remainders = routines.at_least(sites_by_remainder, 0.5, most_sites, 0.25).sum(axis=-1)
    return ((remainders - 1) * (remainders - 2)).sum(axis=-1) / 2
