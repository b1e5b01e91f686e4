"""The tables that a site counts for a model under `min_cell`. `count_checks` has their rules."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr.releases.summands.model import sameness
from fedchi2_flwr.releases.summands.model.design import Design, SiteDesign
from fedchi2_flwr.releases.summands.model.specification import Term
from fedchi2_flwr.secagg.calculator.program import Part
from fedchi2_flwr.stats.tables import Counts, Reals

PRIMES = 11, 13
# Numbers that agree in this many bits, about 11 digits, differ by rounding errors alone.
_TELLING_BITS = 36
# One vast number at a site must not make it read the others otherwise than other sites do.
_MOST_ERROR = 1e-9
# A table has up to three numbers, and more tidied columns than that would only take memory.
_COLUMNS_AT_HAND = 3


class Crossing(NamedTuple):
    """One table: a term against the outcome's classes, or else against the outcome's remainders.

    `prime` is the modulus of every numeric variable in it, except of one that is `swapped`.
    """

    term: Term
    prime: int
    by_remainder: bool
    swapped: int | None = None

    @property
    def other_prime(self) -> int:
        """The prime that is not this table's."""
        return sum(PRIMES) - self.prime

    def prime_of(self, place: int) -> int:
        """Return the modulus of one numeric variable."""
        return self.other_prime if place == self.swapped else self.prime

    @property
    def name(self) -> str:
        """The name of the part that holds the table's counts."""
        return f"cells {self.term} {self.prime} {self.by_remainder}"

    def name_of_samples(self, axis: int) -> str:
        """Name the part that shows whether the number along this axis has just one value."""
        return f"{self.name} samples {axis}"

    def name_of_unusual(self, axis: int) -> str:
        """Name the part that counts records which surely differ from their site's usual number."""
        return f"{self.name} unusual {axis}"


class _Tidied(NamedTuple):
    """A numeric column without its rounding errors, and its remainders modulo each prime."""

    values: Reals
    remainders: dict[int, Counts]


class _Columns:
    """One site's columns. Tidying one is most of the work, so the latest few are kept at hand."""

    def __init__(self, own: SiteDesign) -> None:
        self.own = own
        self._variables = own.design.question.variables
        values = own.records.values
        self.in_both_classes = _in_both_classes(own)
        self._tidied = lru_cache(_COLUMNS_AT_HAND)(lambda place: _tidied(values[place]))

    def values(self, place: int) -> Reals:
        if not self._variables[place].numeric:
            return self.own.records.values[place]
        return self._tidied(place).values

    def levels(self, place: int, prime: int) -> Counts:
        if not self._variables[place].numeric:
            return np.asarray(self.own.records.values[place], np.int64)
        return self._tidied(place).remainders[prime]

    def varies(self, term: Term) -> bool:
        if not term:
            return self.own.bears_on_fit
        return any(np.ptp(self.values(place)) > 0 for place in term)


class CountedTables:
    """The tables that a model's first sum has under `min_cell`, with each count capped at that."""

    def __init__(self, design: Design, min_cell: int) -> None:
        self.design = design
        self.min_cell = min_cell
        model = design.model
        variables = design.question.variables
        used = (place for place in model.places if place not in (model.exposure, model.time))
        self.numeric = [place for place in used if variables[place].numeric]
        self.crossings = [own for term in ((), *model.terms) for own in self._crossings(term)]
        # The third version of a table within sites has complements, and no records of its own.
        self.versions_of_records = 2 if model.by_site else 1

    def parts(self) -> dict[str, Part]:
        """Return the parts of the sum."""
        k = self.min_cell
        parts = {own.name: Part(self._shape(own), k) for own in self.crossings}
        for crossing in self.crossings:
            _, *sizes = self.full_shape(crossing)
            for axis in self.sampled_axes(crossing):
                shape = [self.versions_of_records, *sizes]
                shape[axis] = 1
                parts[crossing.name_of_samples(axis)] = sameness.part(shape)
                if len(self.numbers_in(crossing)) > 1:
                    parts[crossing.name_of_unusual(axis)] = Part(tuple(shape), k)
        by_version = self.versions_of_records, len(self.numeric), len(PRIMES), max(PRIMES)
        parts["remainders"] = Part(by_version, 1)
        if self.design.model.by_site:
            parts["records where terms vary"] = Part((len(self.design.model.terms),), k)
        return parts

    def terms(self, own: SiteDesign) -> dict[str, ArrayLike]:
        """Return one site's array for each part."""
        terms = {name: np.zeros(part.shape) for name, part in self.parts().items()}
        site = _Columns(own)
        model = self.design.model
        for crossing in self._crossings(()):
            terms.update(self._terms_of(site, crossing))
        if not own.bears_on_fit:
            return dict(terms)
        self._mark_remainders(terms["remainders"], site, (model.outcome,))
        # All the work on one term is done together, while its columns are at hand.
        for number, term in enumerate(model.terms):
            for crossing in self._crossings(term):
                terms.update(self._terms_of(site, crossing))
            self._mark_remainders(terms["remainders"], site, term)
            if model.by_site:
                records = self._records_that_differ(site, term)
                terms["records where terms vary"][number] = min(records, self.min_cell)
        return dict(terms)

    def numbers_in(self, crossing: Crossing) -> list[int]:
        """Return the table's numeric variables, by their place among all numeric ones."""
        places = (
            (*crossing.term, self.design.model.outcome) if crossing.by_remainder else crossing.term
        )
        return [self.numeric.index(place) for place in places if place in self.numeric]

    def sampled_axes(self, crossing: Crossing) -> dict[int, int]:
        """Return each of `numbers_in` by its axis in the table's `full_shape`.

        A lone number is checked for both primes at once, so its second table has no samples.
        """
        numbers = self.numbers_in(crossing)
        if len(numbers) == 1 and crossing.prime != PRIMES[0]:
            return {}
        is_number = [False, *(place in self.numeric for place in crossing.term)]
        is_number.append(crossing.by_remainder)
        axes = [axis for axis, has_number in enumerate(is_number) if has_number]
        return dict(zip(axes, numbers, strict=True))

    def full_shape(self, crossing: Crossing) -> tuple[int, ...]:
        """Return the table's shape with an axis for its versions, and one for each variable."""
        versions, _, columns = self._shape(crossing)
        return versions, *(self._size(place, crossing) for place in crossing.term), columns

    def _crossings(self, term: Term) -> Iterator[Crossing]:
        has_numbers = any(place in self.numeric for place in term)
        for prime in PRIMES if has_numbers else PRIMES[:1]:
            yield Crossing(term, prime, by_remainder=False)
        if self.design.event is None:
            yield from (Crossing(term, prime, by_remainder=True) for prime in PRIMES)

    def _size(self, place: int, crossing: Crossing) -> int:
        if place in self.numeric:
            return crossing.prime_of(place)
        return self.design.question.variables[place].size

    def _shape(self, crossing: Crossing) -> tuple[int, int, int]:
        """Return how many versions of the table there are, and its rows and columns."""
        rows = math.prod(self._size(place, crossing) for place in crossing.term)
        versions = 3 if self.design.model.by_site else 1
        columns = crossing.prime_of(self.design.model.outcome) if crossing.by_remainder else 2
        return versions, rows, columns

    def _mark_remainders(self, marks: Reals, site: _Columns, term: Term) -> None:
        """Set a 1 for each remainder that the site has, if the term is one numeric variable."""
        place, *others = term
        if others or place not in self.numeric:
            return
        # Within sites, a site with just one value must not make two values look like three.
        versions = slice(None if site.varies(term) else 1)
        for column, prime in enumerate(PRIMES):
            occurs = np.bincount(site.levels(place, prime), minlength=max(PRIMES)) > 0
            marks[versions, self.numeric.index(place), column] = occurs

    def _terms_of(self, site: _Columns, crossing: Crossing) -> Iterator[tuple[str, Reals]]:
        """Yield a site's part of one table, and its samples of each number in that table."""
        cell_of_record = self._cell_of_record(site, crossing)
        counts = self._counts(site, crossing, cell_of_record)
        yield crossing.name, np.minimum(counts, self.min_cell)

        _, height, width = counts.shape
        _, *sizes = self.full_shape(crossing)
        has_records = counts[: self.versions_of_records] > 0
        for axis, number in self.sampled_axes(crossing).items():
            place = self.numeric[number]
            if len(self.numbers_in(crossing)) > 1:
                yield crossing.name_of_unusual(axis), self._unusual(site, crossing, place, axis)
            rows, cells = self._entries(site, crossing, cell_of_record)
            values = site.values(place)[rows]
            extremes = []
            for signed in (values, -values):
                least = np.full(height * width, np.inf)
                np.minimum.at(least, cells, signed)
                least = least.reshape(height, width)
                by_version = np.where(has_records, least, np.inf).reshape(-1, *sizes)
                extremes.append(by_version.min(axis=axis, keepdims=True))
            yield crossing.name_of_samples(axis), sameness.sample(extremes[0], -extremes[1])

    def _unusual(self, site: _Columns, crossing: Crossing, place: int, axis: int) -> Reals:
        """Count each class's records outside its commonest remainder for the other prime."""
        swapped = crossing._replace(swapped=place)
        counts = self._counts(site, swapped, self._cell_of_record(site, swapped))
        table = counts.reshape(self.full_shape(swapped))[: self.versions_of_records]
        unusual = table.sum(axis=axis, keepdims=True) - table.max(axis=axis, keepdims=True)
        return np.asarray(np.minimum(unusual, self.min_cell))

    def _entries(
        self, site: _Columns, crossing: Crossing, cell_of_record: Counts
    ) -> tuple[Counts, Counts]:
        """Return the site's rows with their cells. A row that is in both classes comes twice."""
        rows = np.arange(len(cell_of_record))
        if crossing.by_remainder:
            return rows, cell_of_record
        twice = site.in_both_classes
        return np.append(rows, twice), np.append(cell_of_record, cell_of_record[twice] - 1)

    def _cell_of_record(self, site: _Columns, crossing: Crossing) -> Counts:
        _, _, width = self._shape(crossing)
        rows = np.zeros(len(site.own.weights), np.int64)
        for place in crossing.term:
            rows *= self._size(place, crossing)
            rows += site.levels(place, crossing.prime_of(place))
        if crossing.by_remainder:
            return rows * width + site.levels(self.design.model.outcome, width)
        return np.asarray(rows * width + (site.own.outcome != 0))

    def _counts(self, site: _Columns, crossing: Crossing, cell_of_record: Counts) -> Reals:
        _, height, width = self._shape(crossing)
        rows, cells = self._entries(site, crossing, cell_of_record)
        table = np.bincount(cells, site.own.weights[rows], height * width).reshape(height, width)
        versions = np.array([table], float)
        if self.design.model.by_site:
            others = (table.sum(axis=0) - table) * table.any(axis=1, keepdims=True)
            varies = site.varies(crossing.term)
            versions = np.array([table, table * varies, others * varies], float)
        return versions

    def _records_that_differ(self, site: _Columns, term: Term) -> float:
        """Return the fewest records that differ from the site's usual value, in any variable."""
        own = site.own
        outcome = self.design.model.outcome
        differing = []
        for place in term if self.design.event is not None else (*term, outcome):
            _, ranks = np.unique(site.values(place), return_inverse=True)
            differing.append(own.weights.sum() - np.bincount(ranks, own.weights).max())
        if self.design.event is not None:
            differing.append(own.weights @ own.outcome)
        # Records whose events come at different times differ, even if none is censored.
        if self.design.event is not None and self.design.model.time is None:
            differing.append(own.weights @ (1 - own.outcome))
        return float(min(differing))


def _in_both_classes(own: SiteDesign) -> Counts:
    """Return the rows with the event that also count among the records it is compared with.

    A numeric outcome's classes are "any" and "not 0". In Cox's model, a record that has the event
    later than another was at risk without it then, just like one that is censored.
    """
    rows = np.flatnonzero(own.outcome)
    if own.design.model.time is not None:
        times = own.times[rows]
        return np.asarray(rows[times > times.min(initial=np.inf)])
    return rows if own.design.event is None else rows[:0]


def _tidied(values: Reals) -> _Tidied:
    """Make 0.1 + 0.2 equal 0.3, by its value and its remainders.

    Remainders are those of the thousandths where they can be, since bits alone would not part near
    neighbours, such as 0 and 1.
    """
    whole, thousandths, is_short = _in_thousandths(values)
    signs = np.sign(values)
    in_bits = _in_telling_bits(values)
    modulus = math.prod(PRIMES)
    of_decimals = (signs * (1000 * np.fmod(whole, modulus) + thousandths)).astype(np.int64)
    of_bits = (in_bits.view(np.uint64) % np.uint64(modulus)).astype(np.int64)
    remainders = np.where(is_short, of_decimals, of_bits)
    return _Tidied(
        values=np.where(is_short, signs * (whole + thousandths / 1000), in_bits),
        remainders={prime: remainders % prime for prime in PRIMES},
    )


def _in_telling_bits(values: Reals) -> Reals:
    mantissas, exponents = np.frexp(values)
    whole = np.rint(np.ldexp(mantissas, _TELLING_BITS))
    return np.asarray(np.ldexp(whole, exponents - _TELLING_BITS))


def _in_thousandths(values: Reals) -> tuple[Reals, Reals, NDArray[np.bool_]]:
    """Return the whole part and the thousandths of each magnitude, and whether that is all."""
    fraction, whole = np.modf(np.abs(values))
    thousandths = np.rint(1000 * fraction)
    # A difference such as 64.3 - 64 has the error of its operands, however small it is itself.
    of_operands = min(np.ldexp(np.abs(values).max(initial=0), -_TELLING_BITS), _MOST_ERROR)
    error = np.maximum(of_operands, np.ldexp(np.abs(values), -_TELLING_BITS))
    is_short = np.abs(fraction - thousandths / 1000) <= error
    return whole, thousandths, is_short
