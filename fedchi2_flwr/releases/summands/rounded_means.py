"""The means and SDs of a Table 1 whose exact sums must stay sealed, divided and rounded there.

That is so in three cases. If a few of a group's values are missing, its n is hidden, and an exact
mean of whole numbers would give it back: 12.307692… is some number over 13, or 26, or 39. If the
study made the numbers up, the sum's last digits can be counts. And if the numbers come from a short
list, the exact sums can be solved for the count of a rare one.

Theory of operation
-------------------
The program is a `secagg.sequel` of three stages, in eight exchanges.

1. Open each group's size. That leaves a few candidates for n, and sealed comparisons mark the true
   one. So dividing by n is one product, with a sealed choice among public reciprocals.
2. Divide. Multiply both the mean and the variance by the least candidate less 1, which makes them
   about the sum and the sum of squared deviations. Open the power of four that the latter is below.
3. Open the first rounded down to a *unit* u, and the second to 2u².

The unit is a power of two. It is from 1/64 to 1/32 of the root of the squared deviations, so the
middle of the mean's bounds is within about 1/64 of a standard error. But it is never finer than the
*spacing* of the values, such as 1 for whole numbers. For each candidate n, the bounds then hold a
sum that such values can have, and a sum of squares too: whole numbers' squares add up to an even
number if their sum is even, hence 2u².

The values of a short list may be known, and a fine unit would tell their counts apart, so its
spacing goes by the widest gap and not by the least. Unless its n is hidden, that it is rounded also
shows that a value is rare, which rules out most other counts. Its steps are then 2u and 16u², since
a record at the far end of a list adds several gaps to the sum, and their square to the squares. A
power of four just above the squared deviations would cut such a step short, so in stage 2 they are
*padded* with the square of 16 spacings.

No verdict depends on n except through the mean and the variance, so none tells candidates apart.
"""

from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.limits import MAX_RECORDS_PER_CLIENT
from fedchi2_flwr.secagg.calculator.program import Check, Part, Program, RoundedOpening, Stage, Sum
from fedchi2_flwr.secagg.calculator.routines import at_finest, at_least
from fedchi2_flwr.secagg.calculator.sealed_array import Public, Sealed
from fedchi2_flwr.secagg.range_check import Bits
from fedchi2_flwr.stats.mean_bounds import BoundedMoments
from fedchi2_flwr.stats.means import DECIMALS, LARGEST, Sums
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import SiteCounts

# Values are magnified, so that the keepers' fixed point has room for the squares of small ones.
_MAGNIFIED = 2**10
_FINEST = 2.0**-96
# The roots of squared deviations that are told apart. Below the first, bounds are merely wider.
_ROOTS = 2.0 ** np.arange(-30, 76)
# Keeps the ends of a range away from the powers of four, which a sum of squares can be.
_JUST_BELOW = 1 - 2.0**-17
# The units to choose from, as shares of that root. A group that has passed its guards has several
# records apart from the others, so its spacing is no wider than the last.
_UNITS = 2.0 ** np.arange(-6, 0)
# The steps of the sum and of the squared deviations, in units and in squared units.
_STEPS = (1, 2)
_COARSE_STEPS = (2, 16)
_SPACINGS_OF_PADDING = 16
# Padding multiplies the squared deviations by less than this. A spacing is at most two gaps, and
# two records a gap apart give half its square.
_MOST_PADDED = 1 + 8 * _SPACINGS_OF_PADDING**2
# An opening's boundaries lie slightly below the multiples of its step.
_SHIFT_OF_BOUNDARIES = 0.001
# The public reciprocals are floats.
_FLOAT_ERROR = 1e-15


class GroupAtSite(NamedTuple):
    """One site's part of a group. Its spacings are 0 unless it has two different numbers."""

    sums: Sums
    missing: int
    spacing: float
    spacing_if_short: float


def moments_to_round(groups: int, at_site: Callable[[SiteCounts], Iterable[GroupAtSite]]) -> Sum:
    """Return the sum that the sites upload for so many groups, whether or not any is rounded."""
    largest = LARGEST * _MAGNIFIED
    records = Part((groups,), MAX_RECORDS_PER_CLIENT)
    spacings = Part((groups,), 8 * MAX_RECORDS_PER_CLIENT * largest, 2.0**-36)
    parts = {
        "n": records,
        "missing": records,
        "total": Part((groups,), 2 * MAX_RECORDS_PER_CLIENT * largest, _FINEST),
        "squares": Part((groups,), 2 * MAX_RECORDS_PER_CLIENT * largest**2, _FINEST),
        # The records at sites that have two different values, and the sum of their sites' spacings.
        "spaced": records,
        "spacings": spacings,
        "spacings_if_short": spacings,
    }

    def terms(site: SiteCounts) -> dict[str, ArrayLike]:
        rows = [_terms_of(group) for group in at_site(site)]
        return dict(zip(parts, np.array(rows, object).T, strict=True))

    return Sum(parts, terms)


def _terms_of(group: GroupAtSite) -> list[int | Fraction]:
    sums, missing, spacing, spacing_if_short = group
    unit = Fraction(_MAGNIFIED, 10**DECIMALS)
    spaced = sums.n if spacing else 0
    spacings = [spaced * Fraction(own) * _MAGNIFIED for own in (spacing, spacing_if_short)]
    return [sums.n, missing, sums.total * unit, sums.squares * unit**2, spaced, *spacings]


def rounded_moments(
    totals: Sum, places: Counts, has_hidden_n: Bits, is_short: Bits, most_missing: int
) -> Program[list[BoundedMoments | None]]:
    """Open bounds on the groups at these `places`. Each is None if the arithmetic overflowed.

    A group with a hidden n has from 1 to `most_missing` missing values.
    """
    n, missing, total, squares, spaced, fine, wide = (totals[name][places] for name in totals.parts)
    spacings = fine * ~is_short + wide * is_short
    # A group with a hidden n is rounded whether or not a value is rare.
    shows_rarity = is_short & ~has_hidden_n

    stage = Stage()
    lacking = missing * has_hidden_n
    opened_sizes = stage.open(n + lacking, 1, limit=None)
    thresholds = np.arange(most_missing) + 0.5
    lacks_more = stage.keep("lacks", at_least(lacking[:, None], thresholds, most_missing + 1, 0.25))
    # This is n (n - 1) times the variance.
    spread = stage.keep("spread", n * squares - total * total)
    yield stage

    stage = Stage()
    sizes = opened_sizes.values
    candidates = sizes[:, None] - np.outer(has_hidden_n, np.arange(most_missing + 1))
    scale = candidates[:, -1:] - 1
    mean = stage.keep("mean", total * _chosen(scale / candidates, lacks_more))
    by_pairs = _chosen(scale / (candidates * (candidates - 1)), lacks_more)
    divided_spread = spread * by_pairs
    variance = stage.keep("variance", divided_spread)
    ends = _JUST_BELOW * _ROOTS * _ROOTS
    padding = wide * (shows_rarity * _SPACINGS_OF_PADDING / sizes)
    padded = divided_spread + padding * padding
    is_below = stage.check(padded[:, None], -ends, ends, axes=2)
    yield stage

    stage = Stage()
    rungs = np.argmax(is_below.passed, axis=1)
    units = np.outer(_ROOTS[rungs], _UNITS)
    is_wide_enough = _check_units(stage, units, spaced, spacings, sizes)
    steps = np.where(shows_rarity[:, None], _COARSE_STEPS, _STEPS)
    mean_steps = _open_in_steps(stage, mean, steps[:, :1] * units, is_wide_enough)
    variance_steps = _open_in_steps(stage, variance, steps[:, 1:] * units**2, is_wide_enough)
    yield stage

    means = _bounds(mean_steps) / (scale * _MAGNIFIED)
    means += _FLOAT_ERROR * np.abs(means) * [-1, 1]
    # With its padding, the variance is also below its root's square, and above the end before.
    least = np.append(0, _JUST_BELOW * ends)[rungs] / np.where(shows_rarity, _MOST_PADDED, 1)
    variances = np.clip(_bounds(variance_steps), least[:, None], _ROOTS[rungs, None] ** 2)
    variances /= scale * _MAGNIFIED**2
    counts = np.column_stack([candidates[:, -1], sizes - has_hidden_n]).astype(np.int64)
    groups = zip(counts.tolist(), means.tolist(), variances.tolist(), strict=True)
    return [
        BoundedMoments(*map(tuple, bounds)) if verdicts.any() else None
        for bounds, verdicts in zip(groups, is_below.passed, strict=True)
    ]


def _chosen(options: Public, lacks_more: Sealed) -> Sealed:
    """Pick from each row the entry whose place is the number of missing values."""
    return options[:, 0] + (lacks_more * np.diff(options, axis=1)).sum(axis=1)


def _check_units(
    stage: Stage, units: Public, spaced: Sealed, spacings: Sealed, sizes: Public
) -> Check:
    """Pass each of a group's units that is no finer than the sites' average spacing.

    If no site has two different values, the spacing is unknown, and only the coarsest unit passes.
    """
    # The odd margins let a spacing pass that equals the unit, and fail a group that has none.
    room = 1.001 * spaced[:, None] - 0.0005 - spacings[:, None] / units
    can_fail = np.arange(len(_UNITS)) < len(_UNITS) - 1
    return stage.check(room * can_fail, 0, 2 * sizes[:, None], axes=2, tolerance=1e-4)


def _open_in_steps(stage: Stage, value: Sealed, steps: Public, where: Check) -> RoundedOpening:
    """Open a group's value in each of its steps that passed. The coarser follow from the finest."""
    repeated = value[:, None].broadcast_to(steps.shape)
    return stage.open(repeated, steps, limit=None, where=where)


def _bounds(opening: RoundedOpening) -> Public:
    """Return the least and the most of each value, from its finest step that was opened."""
    low = at_finest(opening.values, opening.is_open)
    step = at_finest(opening.step, opening.is_open)
    return np.column_stack([low - _SHIFT_OF_BOUNDARIES * step, low + step])
