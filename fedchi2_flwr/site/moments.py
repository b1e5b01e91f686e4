"""The count, the sum and the sum of squares of a numeric column in each group.

A secure sum adds integers, so each number is rounded and then taken in units of 10^-DECIMALS. It is
rounded to KEPT_DIGITS decimals, or as many significant digits if it is below 1, since with all its
digits a sum of few values would show which ones are in it.

The sums are exact however large they grow. A number in units has up to 34 digits, so it is cut into
limbs of three digits, whose products NumPy can add without overflow::

    12.5 = 12 · 10¹⁸ + 500 · 10¹⁵        12.5² = 12² · 10³⁶ + 2 · 12 · 500 · 10³³ + 500² · 10³⁰
"""

from typing import NamedTuple

import numpy as np

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.site.typed_values import MISSING
from fedchi2_flwr.stats.means import DECIMALS, KEPT_DIGITS, LARGEST, GuardedSums, Sums
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.variables import Variable

# The square of a limb, times the most records that a site can have, fits into 64 bits.
_LIMB = 1000
# From here on, a float has too few digits to tell how a number is to be rounded.
_LONG = 1e8
# 10^-12, 10^-11, ... 10^-1: a number gets one more decimal for each of these that it is below.
_TENTHS = np.array([float(f"1e-{place}") for place in range(DECIMALS - KEPT_DIGITS, 0, -1)])


class _Rounded(NamedTuple):
    """Numbers as their whole parts and the rest in units, both with the number's sign."""

    wholes: Counts
    rests: Counts

    def take(self, rows: Counts) -> "_Rounded":
        return _Rounded(self.wholes[rows], self.rests[rows])


def sums_by_group(
    frame: TypedFrame, variable: Variable, grouping: Variable, min_cell: int
) -> list[GuardedSums]:
    """Return the sums of each level of `grouping`, and under `min_cell` their guards."""
    # A stock SuperNode loads this module for every upload, and few studies have a mean.
    from fedchi2_flwr.site import mean_guards

    refuse_too_large(frame, variable)
    groups = frame.counted_levels(grouping)
    has_number = frame.counted_levels(variable) != MISSING
    rows = np.flatnonzero(has_number & (groups != MISSING) & (frame.weights > 0))
    rows = rows[np.argsort(groups[rows])]
    rounded = _rounded(frame, variable, rows)
    weights = frame.weights[rows]

    starts = np.searchsorted(groups[rows], np.arange(1, grouping.size))
    members = np.split(np.arange(len(rows)), starts)
    parts = [(rounded.take(own), weights[own]) for own in members]
    sums = [_sums(*part) for part in parts]
    if not min_cell:
        return [GuardedSums(own, np.zeros(0, np.int64)) for own in sums]

    counted = [mean_guards.CountedNumbers.of(*numbers, records) for numbers, records in parts]
    middle = mean_guards.middle_of(counted)
    results = []
    for own, numbers in zip(sums, counted, strict=True):
        guards = mean_guards.guards(numbers, middle, min_cell)
        gaps = numbers.least_gap, numbers.usual_gap, numbers.wide_gap
        results.append(GuardedSums(own, guards, *gaps))
    return results


def refuse_too_large(frame: TypedFrame, variable: Variable) -> None:
    """Refuse a number of the subgroup that the secure sum has no room for."""
    is_too_large = np.abs(frame.measured(variable).exact) > LARGEST
    if frame.weights[is_too_large].any():
        raise RecordsError(
            Fault.BOUND,
            f"{frame.records.origin}: column {variable.name!r} has a number beyond ±{LARGEST:.0e}, "
            "the most that a mean can take. Correct it, or give the column a `range` with "
            '`outside = "missing"` in a study file; if all its numbers are so large, use a larger '
            "unit at every site, with a `formula` that divides it",
            variable.name,
        )


def _rounded(frame: TypedFrame, variable: Variable, rows: Counts) -> _Rounded:
    """Round the numbers of these rows as decimals, with a tie going to the even digit."""
    numbers = frame.measured(variable).exact[rows]
    sizes = np.abs(numbers)
    is_long = sizes >= _LONG
    places = DECIMALS - np.searchsorted(_TENTHS, sizes, side="right")
    scale = 10**places
    short = np.where(is_long, 0, sizes)
    below = np.floor(short * scale)
    # A float is just off the decimal that it stands for, so 2.0000005 × 10⁶ need not be a tie. But
    # the quotient is the very float that the tie is read as.
    tie = (below + 0.5) / scale
    rounds_up = (short > tie) | ((short == tie) & (below % 2 == 1))
    wholes, digits = np.divmod(below.astype(np.int64) + rounds_up, scale)
    rests = digits * 10 ** (DECIMALS - places)
    if is_long.any():
        wholes[is_long], rests[is_long] = _rounded_as_text(frame, variable, rows[is_long])
    signs = np.sign(numbers).astype(np.int64)
    return _Rounded(signs * wholes, signs * rests)


def _rounded_as_text(frame: TypedFrame, variable: Variable, rows: Counts) -> _Rounded:
    """Round the sizes of large numbers from their digits, of which a float may have lost some."""
    import polars as pl

    decimals = frame.digits(variable, rows).cast(pl.Decimal(scale=DECIMALS)).abs()
    units = decimals.round(KEPT_DIGITS, mode="half_to_even").to_physical()
    one = pl.Series([10**DECIMALS], dtype=pl.Int128)
    wholes, rests = (part.cast(pl.Int64).to_numpy() for part in (units // one, units % one))
    return _Rounded(wholes, rests)


def _sums(numbers: _Rounded, weights: Counts) -> Sums:
    limbs_by_value = _limbs(numbers.rests, 1) | _limbs(numbers.wholes, 10**DECIMALS)
    limbs = np.array(list(limbs_by_value.values()), np.int64)
    limbs = limbs.reshape(len(limbs_by_value), len(weights))
    weighted = limbs * weights
    # An array of objects holds Python integers, which do not overflow.
    values = np.array(list(limbs_by_value), object)
    total = weighted.sum(axis=1).astype(object) @ values
    squares = values @ (weighted @ limbs.T).astype(object) @ values
    return Sums(int(weights.sum()), int(total), int(squares))


def _limbs(integers: Counts, place_value: int) -> dict[int, Counts]:
    """Cut integers into limbs, each under its place value. Those that are all 0 are left out."""
    limbs = {}
    signs = np.sign(integers)
    rest = np.abs(integers)
    while rest.any():
        rest, limb = np.divmod(rest, _LIMB)
        if limb.any():
            limbs[place_value] = signs * limb
        place_value *= _LIMB
    return limbs
