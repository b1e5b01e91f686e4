"""Numbers that lie too far from the rest of their column to be measurements of the same thing.

A wrong unit, a lost decimal mark or a shifted age multiplies a number, so distances are taken
between the logarithms of the numbers' sizes. Skewed data such as costs have far-out numbers too,
but they thin out by degrees. What gives an error away is a gap that the numbers beside it do not
lead up to:

==============================================  ==================================================
Column                                          Outcome
==============================================  ==================================================
Ages from 40 to 89, and some near 300           Implausible
Glucose from 70 to 130, and some from 4 to 7    Implausible
Weights from 50 to 110, and one of -80          Implausible
Costs from 20 to 90,000, and one of 400,000     Nothing: the costs below it lead up to it.
Viral loads from 900 up, and many of 20         Nothing: one low number is a limit of detection.
Stays from 1 to 9, and one of 36,500            Implausible
Doses of 5, 10 and 100                          Nothing: among so few numbers, 10 times is no gap.
Weights in kilograms and in pounds              Nothing, wrongly: they overlap.
==============================================  ==================================================

Beyond a gap lie either a few *strays*, or a second group. The gap counts if it passes three tests:

1. It spans more than a factor of 2, or of 3 before strays.
2. It is wide beside each group's *reach*: the distance from the group's middle to the gap.
3. Even a power law, the heaviest tail that honest data commonly have, would hardly ever leave it.

Beside fewer than 10 different numbers, there is no tail to go by. Then the gap counts if it spans a
factor of 30, and more than those numbers do.

A negative number among positive ones has no logarithm. For it, the last two tests are applied to
the numbers as they are.

A column that is only ranked, such as a time to an event, is expected to have low numbers. Early
deaths lie far below a follow-up of years, and are few or else scattered. So there the numbers below
a gap count only if they are a narrow group, as those in another unit are.
"""

from collections.abc import Iterator

import numpy as np

from fedchi2_flwr.site.distribution import Distribution

# With fewer different numbers beside it, a gap is judged by its factor alone.
_FEWEST_NUMBERS = 10
_FACTOR_AMONG_FEW_NUMBERS = 30
_FEWEST_RECORDS = 8
_FEWEST_NUMBERS_OVER_A_FLOOR = 3
_MOST_STRAYS = 2
_SHARE_OF_STRAYS = 0.05
_FACTOR_BETWEEN_GROUPS = 2
_FACTOR_BEFORE_STRAYS = 3
_REACHES_BETWEEN_SIZES = 1.5
_REACHES_BETWEEN_SIGNS = 2.25
_LARGEST_CHANCE = 1e-3
_SHARE_AT_A_FLOOR = 0.9
_WIDEST_GAPS_TRIED = 5
_FEWEST_IN_A_GROUP = 10
_QUARTILE_RATIO_OF_A_NARROW_GROUP = 2
_PERCENTILES = (np.arange(100) + 0.5) / 100


def outlying(
    column: Distribution, *, is_ranked: bool = False
) -> Iterator[tuple[Distribution, Distribution]]:
    """Yield the numbers beyond each implausible gap, with those on the side of most records.

    >>> ages = np.array([*range(40, 90), 300.0, 302.0])
    >>> [far.numbers.tolist() for far, _ in outlying(Distribution.of(ages, np.ones(52, int)))]
    [[300.0, 302.0]]
    """
    if len(column.numbers) < 2:
        return
    sizes = np.abs(column.numbers)
    for low, high in _gaps_in_size(column):
        small = column.part((sizes > 0) & (sizes <= low))
        large = column.part(sizes >= high)
        may_be_honest = small.numbers[0] > 0 and not _is_a_narrow_group(small)
        if is_ranked and may_be_honest and not _are_strays(large, column):
            continue
        yield (small, large) if small.records < large.records else (large, small)
    negative = column.part(column.numbers < 0)
    others = column.part(column.numbers >= 0)
    if 0 < negative.records < others.records:
        gap = _Gap(column, len(negative.numbers))
        if gap.is_unlikely() and gap.width > _REACHES_BETWEEN_SIGNS * gap.reach():
            yield negative, others


class _Gap:
    """The stretch between a column's first `place` different numbers and the others.

    Each side is seen from the gap: its numbers become distances from its own end of the gap.
    """

    def __init__(self, column: Distribution, place: int) -> None:
        numbers = column.numbers
        counts = column.counts
        below = Distribution(numbers[place - 1] - numbers[:place][::-1], counts[:place][::-1])
        above = Distribution(numbers[place:] - numbers[place], counts[place:])
        self.width = float(numbers[place] - numbers[place - 1])
        self.has_most_above = below.records < above.records
        self._few, self._most = (below, above) if self.has_most_above else (above, below)
        self.has_strays = _are_strays(self._few, column)
        self.has_a_tail = len(self._most.numbers) >= _FEWEST_NUMBERS

    def is_wide_among_few_numbers(self) -> bool:
        """Judge a gap between logarithms by its width, where most records have few numbers."""
        below, above = (self._few, self._most) if self.has_most_above else (self._most, self._few)
        # One low number under varied ones is a limit of detection.
        if len(below.numbers) == 1 and len(above.numbers) >= _FEWEST_NUMBERS_OVER_A_FLOOR:
            return False
        least_width = max(np.log(_FACTOR_AMONG_FEW_NUMBERS), self._most.numbers[-1])
        return self._most.records >= _FEWEST_RECORDS and bool(self.width > least_width)

    def has_a_floor(self) -> bool:
        """Say whether the fewer records lie below the gap, and nearly all have the same number."""
        commonest = self._few.counts.max()
        return self.has_most_above and bool(commonest > _SHARE_AT_A_FLOOR * self._few.records)

    def reach(self) -> float:
        """Return the longer distance from a group's middle to the gap. Strays are no group."""
        groups = [self._most] if self.has_strays else [self._most, self._few]
        return max(float(np.median(group.numbers)) for group in groups)

    def is_unlikely(self) -> bool:
        """Say whether an exponential tail would hardly ever leave so wide a gap.

        The logarithms of a power law have such a tail. In it, the spacing below the i-th largest
        record, times i, has one exponential law for every i, and these products are independent. So
        the gap's product, over the sum of the next m, exceeds t with probability (1 + t)^-m.
        """
        if not self.has_a_tail:
            return False
        distances = self._most.numbers
        nearest = max(len(distances) // 4, _FEWEST_NUMBERS - 1)
        tail = self._most.part(slice(nearest))
        depth = distances[nearest]
        beyond = self._few.records
        # Summed by parts, the next products are the heights of all records above that depth.
        next_products = beyond * depth + (tail.counts * (depth - tail.numbers)).sum()
        chance = (next_products / (next_products + beyond * self.width)) ** tail.records
        return bool(chance < _LARGEST_CHANCE)


def _are_strays(part: Distribution, column: Distribution) -> bool:
    return part.records <= max(_MOST_STRAYS, _SHARE_OF_STRAYS * column.records)


def _is_a_narrow_group(part: Distribution) -> bool:
    if part.records < _FEWEST_IN_A_GROUP:
        return False
    lower, upper = part.quantiles([0.25, 0.75])
    return bool(upper / _QUARTILE_RATIO_OF_A_NARROW_GROUP < lower)


def _gaps_in_size(column: Distribution) -> list[tuple[float, float]]:
    """Return the sizes at the two ends of each implausible gap. Zero has no size."""
    sizes = column.part(column.numbers != 0)
    if column.numbers[0] < 0:
        sizes = Distribution.of(np.abs(sizes.numbers), sizes.counts)
    gaps = _implausible_gaps(sizes)
    if gaps or sizes.records <= len(_PERCENTILES):
        return gaps
    # In a large file, the tails of two groups reach far into the gap between them.
    percentiles = sizes.quantiles(_PERCENTILES)
    return _implausible_gaps(Distribution.of(percentiles, np.ones(len(percentiles), np.int64)))


def _implausible_gaps(sizes: Distribution) -> list[tuple[float, float]]:
    logarithms = Distribution(np.log(sizes.numbers), sizes.counts)
    (wide,) = np.nonzero(sizes.numbers[1:] / _FACTOR_BETWEEN_GROUPS > sizes.numbers[:-1])
    widths = logarithms.numbers[wide + 1] - logarithms.numbers[wide]
    widest = wide[np.argsort(-widths)][:_WIDEST_GAPS_TRIED]
    return [
        (sizes.numbers[place], sizes.numbers[place + 1])
        for place in widest
        if _is_implausible(_Gap(logarithms, place + 1), _Gap(sizes, place + 1))
    ]


def _is_implausible(in_logarithms: _Gap, in_sizes: _Gap) -> bool:
    if not in_logarithms.has_a_tail:
        return in_logarithms.is_wide_among_few_numbers()
    reach = in_logarithms.reach()
    if in_logarithms.has_strays:
        least_width = max(np.log(_FACTOR_BEFORE_STRAYS), _REACHES_BETWEEN_SIZES * reach)
        # Near zero, a small step is a large factor: an infant among patients of all ages.
        if in_sizes.has_most_above and in_sizes.width < in_sizes.reach():
            return False
    elif in_sizes.has_a_floor():
        return False
    else:
        # Broad groups need more room, since they are more often honest: the costs of outpatients
        # and of inpatients.
        least_width = _REACHES_BETWEEN_SIZES * reach * max(1, reach)
    return in_logarithms.width > least_width and in_logarithms.is_unlikely()
