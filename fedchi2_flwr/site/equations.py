"""The exact linear equations among some columns of a site's records.

Each opened number is a sum over the records, and so a vector with one entry for each record. A
count is a vector of zeros and ones, and a mean and an SD come from the numbers and their squares::

    record   preop  postop  icu  total
       1       3      10     0    13
       2       1       7    17    25        total - preop - postop - icu = 0
       3       5       4     0     9

If some vectors add up to zero, so do their sums, and any one of those follows from the others.
Gauss-Jordan elimination takes the vectors in turn, and gives one equation for each that the ones
before it span. It runs on a sample of the records, which rules out nearly everything. An equation
that holds there is tried on all records, and those that break it join the sample.

Few records, or rare categories, have equations by chance: two rare conditions may meet in one
patient. So an equation counts only if `Equation.is_beyond_chance`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site.counted_records import Side
from fedchi2_flwr.site.typed_values import Truths
from fedchi2_flwr.stats.tables import Counts, Reals

# Some of the site's rows. All of them are a slice, which spares a copy of each column.
Rows = Counts | slice

_SPARE_SAMPLED_ROWS = 300
_ROWS_ADDED_FOR_AN_EQUATION = 20
_MOST_SAMPLES = 8
# A vector is spanned if under this share of its squares is left over.
_SPANNED = 1e-11
# The vectors' entries are scaled to about 1, so less than this is an error of rounding.
_ZERO = 1e-6
_MOST_VECTORS_IN_AN_EQUATION = 50
# How seldom unrelated columns may have an equation of a given length.
_MOST_CHANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Term:
    """A variable whose counts or sums are opened, over the rows that `is_counted` marks."""

    side: Side
    is_counted: Truths = field(repr=False)

    @cached_property
    def leaves_some_out(self) -> bool:
        """Whether some row is not counted."""
        return not self.is_counted.all()

    @cached_property
    def vector_count(self) -> int:
        """How many vectors it adds to the constant: of its values, and of the rows left out."""
        of_values = 2 if self.side.numbers is not None else int(self.side.levels.max(initial=0))
        return of_values + self.leaves_some_out


class _Vector(NamedTuple):
    """A sum of a term's values, or else the count of the rows that it leaves out."""

    term: Term
    of_values: bool
    entries: Callable[[Rows], Reals | Truths]


class Equation:
    """Vectors that add up to zero in these `rows`, each times its coefficient."""

    def __init__(self, multiples: Sequence[tuple[float, _Vector]], rows: Rows) -> None:
        self._multiples = multiples
        self._rows = rows

    @property
    def terms_with_values(self) -> list[Term]:
        """The terms whose categories or numbers it has."""
        return list(dict.fromkeys(each.term for _, each in self._multiples if each.of_values))

    @property
    def terms(self) -> list[Term]:
        """Those, and the terms of which it needs only the number of records that they count."""
        terms = self.terms_with_values
        for _, vector in self._multiples:
            is_counted = vector.term.is_counted[self._rows]
            # Of columns that are missing together, any one may stand for the others.
            is_named = (np.array_equal(is_counted, each.is_counted[self._rows]) for each in terms)
            if not (is_counted.all() or any(is_named)):
                terms.append(vector.term)
        return terms

    def broken_at(self) -> Counts:
        """Return the places, among its rows, of those for which it does not hold."""
        if len(self._multiples) == 1:
            # Most are vectors that the sample has only zeros of, and that need no arithmetic.
            return np.flatnonzero(self._multiples[0][1].entries(self._rows))
        return np.flatnonzero(np.abs(_sum(self._multiples, self._rows)) > _ZERO)

    def is_beyond_chance(self, weights: Counts, among: int) -> bool:
        """Say whether some column's part in it would hardly fit the others if it were shuffled.

        With d coefficients, a column can be made to fit at d records. Each other record then fits
        with the chance of its value. And the d vectors could have been any d `among` all.
        """
        free = len(self._multiples)
        choices = math.log(math.comb(among + 1, free))
        needed = choices - math.log(_MOST_CHANCE)
        # Most of a small site's equations fail here, even if every record had a value of its own.
        records = weights[self._rows].sum()
        if (records - free) * math.log(records) <= needed:
            return False
        parts = defaultdict(list)
        for coefficient, vector in self._multiples:
            # One column in two tables is one part, since it agrees with itself.
            if vector.of_values:
                parts[vector.term.side.columns].append((coefficient, vector))
        return any(self._surprise(part, weights, free) > needed for part in parts.values())

    def _surprise(self, part: Sequence[tuple[float, _Vector]], weights: Counts, free: int) -> float:
        """Return minus the log of the chance of the part's values, but for the `free` rarest."""
        values = np.round(_sum(part, self._rows) / (100 * _ZERO))
        # Which records a table counts is no evidence about the column's values.
        strata = np.zeros(len(values), np.int64)
        for term in {vector.term for _, vector in part}:
            strata = 2 * strata + term.is_counted[self._rows]
        counts, surprises = [], []
        for stratum in np.unique(strata):
            is_in = strata == stratum
            _, places = np.unique(values[is_in], return_inverse=True)
            records = np.bincount(places, weights[self._rows][is_in])
            counts.append(records)
            surprises.append(np.log(records.sum() / records))
        surprise = np.concatenate(surprises)
        rarest_first = np.argsort(-surprise)
        left = np.maximum(np.concatenate(counts)[rarest_first].cumsum() - free, 0)
        return float(np.diff(left, prepend=0) @ surprise[rarest_first])


def equations(leading: Sequence[Term], others: Sequence[Term], is_in: Truths) -> list[Equation]:
    """Return the equations that hold in all rows that `is_in` marks, some perhaps by chance.

    Where two vectors are the same, a longer equation has the one of a `leading` term.
    """
    places = np.flatnonzero(is_in)
    rows = slice(None) if len(places) == len(is_in) else places
    size = 2 * sum(term.vector_count for term in (*leading, *others)) + _SPARE_SAMPLED_ROWS
    sample = places[:: max(1, len(places) // size)]
    holding: list[Equation] = []
    for _ in range(_MOST_SAMPLES):
        found = _in_sample(leading, others, sample, rows)
        if len(sample) == len(places):
            return found
        holding, breaking = [], []
        for equation in found:
            if len(broken := equation.broken_at()):
                stride = max(1, len(broken) // _ROWS_ADDED_FOR_AN_EQUATION)
                breaking.append(places[broken[::stride]])
            else:
                holding.append(equation)
        larger = np.unique(np.concatenate([sample, *breaking]))
        if len(larger) == len(sample):
            break
        sample = larger
    return holding


def sets_that_add_up(sets: Sequence[Truths]) -> list[list[int]]:
    """Return the places of each few sets of rows whose sums give one another, whatever is summed.

    All patients, the women and the men are three such. Each list has one set, and some before it.
    """
    # Rows that are in just the same sets add nothing, so one stands for them all.
    kinds = np.zeros(len(sets[0]), np.int64)
    for is_in in sets:
        codes = 2 * kinds + is_in
        kinds = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
    rows = np.zeros(kinds.max() + 1, np.int64)
    rows[kinds] = np.arange(len(kinds))
    found = _null_vectors(np.array([is_in[rows] for is_in in sets], float))
    return [np.flatnonzero(np.abs(coefficients) > _ZERO).tolist() for coefficients in found]


def _in_sample(
    leading: Sequence[Term], others: Sequence[Term], sample: Counts, rows: Rows
) -> list[Equation]:
    # The sides of one table leave out the same rows, so one vector does for them all.
    leaving_out = {id(term.is_counted): term for term in reversed([*leading, *others])}

    def vectors_of(terms: Sequence[Term]) -> list[_Vector]:
        return [
            vector
            for term in terms
            for vector in _vectors(term, sample)
            if vector.of_values or leaving_out[id(term.is_counted)] is term
        ]

    first = vectors_of(leading)
    # The constant counts all records. It belongs to no term, and leaves none out.
    everyone = np.broadcast_to(True, len(others[0].is_counted))
    constant = _Vector(Term(others[0].side, everyone), False, everyone.__getitem__)
    vectors = [constant, *first, *vectors_of(others)]
    matrix = np.array([vector.entries(sample) for vector in vectors], float)

    # Rare vectors come last, so that one that equals another by chance stands in for none.
    rarity = -np.count_nonzero(matrix, axis=1)
    rarity[: 1 + len(first)] = -len(sample) - 1
    order = np.argsort(rarity, kind="stable")
    found = []
    for coefficients in _null_vectors(matrix[order]):
        used = np.flatnonzero(np.abs(coefficients) > _ZERO / 100)
        if len(used) <= _MOST_VECTORS_IN_AN_EQUATION:
            multiples = [(coefficients[place], vectors[order[place]]) for place in used]
            found.append(Equation(multiples, rows))
    return found


def _null_vectors(matrix: Reals) -> list[Reals]:
    """For each row that those above it span, return coefficients that make them add up to zero."""
    reduced = matrix @ matrix.T
    squares = reduced.diagonal().copy()
    if _are_independent(reduced[squares > 0][:, squares > 0]):
        return list(np.eye(len(matrix))[squares == 0])
    is_independent = np.zeros(len(matrix), bool)
    found = []
    for place in range(len(matrix)):
        column = reduced[:, place]
        if column[place] > _SPANNED * squares[place] and is_independent.sum() < matrix.shape[1]:
            is_independent[place] = True
            pivot = reduced[place, place + 1 :] / column[place]
            reduced[:, place + 1 :] -= np.outer(column, pivot)
            reduced[place, place + 1 :] = pivot
        else:
            coefficients = -column * is_independent
            coefficients[place] = 1
            found.append(coefficients / np.abs(coefficients).max())
    return found


def _are_independent(products: Reals) -> bool:
    """Say so by Cholesky's method, which is many times quicker than the elimination."""
    try:
        left_over = np.linalg.cholesky(products).diagonal() ** 2
    except np.linalg.LinAlgError:
        return False
    return bool((left_over > _ZERO * products.diagonal()).all())


def _vectors(term: Term, sample: Counts) -> list[_Vector]:
    """Return vectors that, with the constant, span the term's sums."""
    is_counted = term.is_counted
    levels, numbers = term.side.levels, term.side.numbers
    counted = sample[is_counted[sample]]

    def of_level(level: int) -> _Vector:
        return _Vector(term, True, lambda rows: is_counted[rows] & (levels[rows] == level))

    left_out = []
    if term.leaves_some_out:
        left_out.append(_Vector(term, False, lambda rows: ~is_counted[rows]))
    if numbers is None:
        sizes = np.bincount(levels[counted], minlength=term.vector_count - len(left_out) + 1)
        # The commonest level is what the others leave.
        return [*map(of_level, np.argsort(-sizes, kind="stable")[1:]), *left_out]

    sampled = np.sort(numbers[counted]) if len(counted) else np.zeros(1)
    middle = sampled[len(sampled) // 2]
    scale = np.abs(sampled - middle).max() or 1

    def deviations(rows: Rows) -> Reals:
        return np.where(is_counted[rows], (numbers[rows] - middle) / scale, 0)

    squares = _Vector(term, True, lambda rows: deviations(rows) ** 2)
    return [_Vector(term, True, deviations), squares, *left_out]


def _sum(multiples: Sequence[tuple[float, _Vector]], rows: Rows) -> Reals:
    return np.asarray(sum(factor * vector.entries(rows) for factor, vector in multiples))
