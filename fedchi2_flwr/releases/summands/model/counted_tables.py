"""The tables that a site counts for a model under `min_cell`. `count_checks` has their rules."""

import math
from collections.abc import Iterator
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
        for crossing in self.crossings:
            if own.bears_on_fit or not crossing.term:
                terms.update(self._terms_of(own, crossing))
        if not own.bears_on_fit:
            return dict(terms)
        for row, place in enumerate(self.numeric):
            # Within sites, a site with just one value must not make two values look like three.
            versions = slice(None if self._varies(own, (place,)) else 1)
            for column, prime in enumerate(PRIMES):
                terms["remainders"][versions, row, column, self._levels(own, place, prime)] = 1
        if self.design.model.by_site:
            records = [self._records_that_differ(own, term) for term in self.design.model.terms]
            terms["records where terms vary"] = np.minimum(records, self.min_cell)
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

    def _values(self, own: SiteDesign, place: int) -> Reals:
        values = own.records.values[place]
        return _without_rounding_errors(values) if place in self.numeric else values

    def _levels(self, own: SiteDesign, place: int, prime: int) -> Counts:
        values = own.records.values[place]
        if place not in self.numeric:
            return np.asarray(values, np.int64)
        return _remainders(values, prime)

    def _terms_of(self, own: SiteDesign, crossing: Crossing) -> Iterator[tuple[str, Reals]]:
        """Yield a site's part of one table, and its samples of each number in that table."""
        cell_of_record = self._cell_of_record(own, crossing)
        counts = self._counts(own, crossing, cell_of_record)
        yield crossing.name, np.minimum(counts, self.min_cell)

        _, height, width = counts.shape
        _, *sizes = self.full_shape(crossing)
        has_records = counts[: self.versions_of_records] > 0
        for axis, number in self.sampled_axes(crossing).items():
            place = self.numeric[number]
            if len(self.numbers_in(crossing)) > 1:
                yield crossing.name_of_unusual(axis), self._unusual(own, crossing, place, axis)
            values = self._values(own, place)
            extremes = []
            for signed in (values, -values):
                least = np.full(height * width, np.inf)
                np.minimum.at(least, cell_of_record, signed)
                least = least.reshape(height, width)
                if self._counts_any(crossing):
                    least[:, 0] = least.min(axis=1)
                by_version = np.where(has_records, least, np.inf).reshape(-1, *sizes)
                extremes.append(by_version.min(axis=axis, keepdims=True))
            yield crossing.name_of_samples(axis), sameness.sample(extremes[0], -extremes[1])

    def _unusual(self, own: SiteDesign, crossing: Crossing, place: int, axis: int) -> Reals:
        """Count each class's records outside its commonest remainder for the other prime."""
        swapped = crossing._replace(swapped=place)
        counts = self._counts(own, swapped, self._cell_of_record(own, swapped))
        table = counts.reshape(self.full_shape(swapped))[: self.versions_of_records]
        unusual = table.sum(axis=axis, keepdims=True) - table.max(axis=axis, keepdims=True)
        return np.asarray(np.minimum(unusual, self.min_cell))

    def _counts_any(self, crossing: Crossing) -> bool:
        """Whether the table's columns are "any" and "not 0", so that the first holds the second."""
        return self.design.event is None and not crossing.by_remainder

    def _cell_of_record(self, own: SiteDesign, crossing: Crossing) -> Counts:
        _, _, width = self._shape(crossing)
        rows = np.zeros(len(own.weights), np.int64)
        for place in crossing.term:
            rows *= self._size(place, crossing)
            rows += self._levels(own, place, crossing.prime_of(place))
        if crossing.by_remainder:
            return rows * width + self._levels(own, self.design.model.outcome, width)
        return np.asarray(rows * width + (own.outcome != 0))

    def _counts(self, own: SiteDesign, crossing: Crossing, cell_of_record: Counts) -> Reals:
        _, height, width = self._shape(crossing)
        table = np.bincount(cell_of_record, own.weights, height * width).reshape(height, width)
        versions = np.array([table], float)
        if self.design.model.by_site:
            others = (table.sum(axis=0) - table) * table.any(axis=1, keepdims=True)
            varies = self._varies(own, crossing.term)
            versions = np.array([table, table * varies, others * varies], float)
        if self._counts_any(crossing):
            versions[..., 0] += versions[..., 1]
        return versions

    def _varies(self, own: SiteDesign, term: Term) -> bool:
        if not term:
            return own.bears_on_fit
        return any(np.ptp(self._values(own, place)) > 0 for place in term)

    def _records_that_differ(self, own: SiteDesign, term: Term) -> float:
        """Return the fewest records that differ from the site's usual value, in any variable."""
        outcome = self.design.model.outcome
        differing = []
        for place in term if self.design.event is not None else (*term, outcome):
            _, ranks = np.unique(self._values(own, place), return_inverse=True)
            differing.append(own.weights.sum() - np.bincount(ranks, own.weights).max())
        if self.design.event is not None:
            differing += [own.weights @ own.outcome, own.weights @ (1 - own.outcome)]
        return float(min(differing))


def _remainders(values: Reals, prime: int) -> Counts:
    """Return each value's remainder. Bits alone would not part near neighbours, such as 0 and 1."""
    whole, thousandths, is_short = _in_thousandths(values)
    of_decimals = np.sign(values) * (1000 * (whole % prime) + thousandths) % prime
    of_bits = _in_telling_bits(values).view(np.uint64) % np.uint64(prime)
    return np.where(is_short, of_decimals, of_bits).astype(np.int64)


def _without_rounding_errors(values: Reals) -> Reals:
    """Return the values so that 0.1 + 0.2 equals 0.3, as it does by its remainders."""
    whole, thousandths, is_short = _in_thousandths(values)
    return np.where(
        is_short, np.sign(values) * (whole + thousandths / 1000), _in_telling_bits(values)
    )


def _in_telling_bits(values: Reals) -> Reals:
    mantissas, exponents = np.frexp(values)
    whole = np.rint(np.ldexp(mantissas, _TELLING_BITS))
    return np.asarray(np.ldexp(whole, exponents - _TELLING_BITS))


def _in_thousandths(values: Reals) -> tuple[Reals, Reals, NDArray[np.bool_]]:
    """Return the whole part and the thousandths of each magnitude, and whether that is all."""
    whole, fraction = np.divmod(np.abs(values), 1)
    thousandths = np.rint(1000 * fraction)
    # A difference such as 64.3 - 64 has the error of its operands, however small it is itself.
    of_operands = min(np.ldexp(np.abs(values).max(initial=0), -_TELLING_BITS), _MOST_ERROR)
    error = np.maximum(of_operands, np.ldexp(np.abs(values), -_TELLING_BITS))
    is_short = np.abs(fraction - thousandths / 1000) <= error
    return whole, thousandths, is_short
