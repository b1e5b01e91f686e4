"""Codes for a missing value among a column's numbers, such as -99 or 999.

Edges would put -99 into the lowest class, and a mean would take it in, where nobody else can see
it. So the site looks for numbers that have the form of a code and stand apart from the rest:

=========================================  =======================================================
Column                                     Outcome
=========================================  =======================================================
Ages from 20 to 60, and one -99            Sure: no age is near it.
Ages from 20 to 60, and 99 twice           Likely: it may be an age.
Ages from 20 to 60, and 99 once            Nothing: one person may well be that old.
Pain from 0 to 10, and 99 once             Likely: it is over twice any other number.
Nearly all 999, or nearly all -1           Likely: the site may never have measured it.
Nearly all 75, or nearly all 98            Nothing: it may be a dose, or an oxygen saturation.
Ages from 20 to 99                         Nothing: 99 does not stand apart.
Packs from 0 to 7, and many of -1          Likely: the numbers stop short at -1.
Changes from -1 to 7, mostly near 3        Nothing: the numbers thin out towards -1.
Cholesterol from 180 to 260, and 0 twice   Likely: it may mean "not measured".
Visits from 0 to 40                        Nothing: 0 does not stand apart.
=========================================  =======================================================

A column that is only ranked can have a long tail, in which a code does not stand apart:

=========================================  =======================================================
Days from 5 to 1,800, and 999 six times    Likely: no day near it is nearly as common.
Days from 5 to 1,800, and 999 once         Nothing: it is a day like any other.
Days of 12, 150 and 999                    Likely, and not sure: so few days show no tail.
Eight costs, and -9 twice                  Likely: no other number is negative.
Times from 900 to 1,100, and 0 twice       Nothing: an event can come on the first day.
=========================================  =======================================================
"""

import math
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.site.distribution import Distribution
from fedchi2_flwr.study import lookalikes

# In fewer records, or among fewer different numbers, any value may stand apart.
_FEWEST_RECORDS = 20
_FEWEST_NUMBERS = 10
# A code that stands apart is sure if it is this low, or this high and far above all other numbers.
_SURE_NEGATIVE_CODE = -66
_SURE_POSITIVE_CODE = 666
_TIMES_THE_LARGEST = 5
# A spike has this many records, and this many times those of any other outlier.
_SPIKE_RECORDS = 3
# A spike this many spans from the bulk of the numbers is sure.
_SURE_SPANS = 3
_FEW_STEPS = 7
_FEWEST_IN_A_PILE = 4
_SMALL_NEGATIVE_CODES = np.arange(-9, 0)
# A count that goes no higher than this could as well be a short scale from -1.
_TOP_OF_A_SHORT_SCALE = 4
_FEWEST_AT_A_FLOOR = 10
_NEARLY_AS_MANY = 0.8
_STANDARD_ERRORS = 2.5
_SHARE_THAT_FILLS_A_COLUMN = 0.8
# Other forms can pile up honestly, as visits after 11 weeks do at 77 days.
_NINES = (99, 999, 9999, 99999)
_NEIGHBOURS_ON_EACH_SIDE = 10
_HIGHEST_CODE_IN_A_TAIL = 999
_USUAL_NEGATIVE_CODE = -9


class SuspectedCodes(NamedTuple):
    """The numbers that are surely codes, and those that may well be."""

    sure: list[float]
    likely: list[float]


def suspected_codes(column: Distribution) -> SuspectedCodes:
    """Find the numbers of a column that look like codes for a missing value."""
    spikes = _spikes(column)
    at_the_ends = [
        code for code in lookalikes.codes_at_the_ends(column.numbers) if code not in spikes
    ]
    rest = column.without([*at_the_ends, *spikes])
    sure = [code for code in at_the_ends if _is_extreme(code, rest)]
    sure += [code for code, is_sure in spikes.items() if is_sure]
    if column.records < _FEWEST_RECORDS:
        return SuspectedCodes(sure, [])
    likely = [code for code in at_the_ends if _is_likely(code, column.count(code), rest)]
    likely += spikes
    likely += _filling_the_column(column)
    likely += _below_a_count(rest)
    if column.count(0) > 1 and _zero_stands_apart(rest):
        likely.append(0)
    return SuspectedCodes(sure, sorted(set(likely) - set(sure)))


def suspected_in_ranks(column: Distribution, *, are_times: bool) -> SuspectedCodes:
    """Do as `suspected_codes` does, for a column that is only ranked and may have a long tail."""
    sure, likely = suspected_codes(column)
    doubtful = {*likely, *(code for code in _NINES if _piles_up(code, column))}
    if column.records < _FEWEST_RECORDS:
        in_a_tail = {code for code in sure if 0 < code <= _HIGHEST_CODE_IN_A_TAIL}
        sure = [code for code in sure if code not in in_a_tail]
        doubtful |= in_a_tail
        negative = column.part(column.numbers < 0)
        if negative.records > 1 and negative.numbers.tolist() == [_USUAL_NEGATIVE_CODE]:
            doubtful.add(_USUAL_NEGATIVE_CODE)
    if are_times:
        doubtful.discard(0)
    return SuspectedCodes(sure, sorted(doubtful - set(sure)))


def beyond_a_scale(column: Distribution) -> list[float]:
    """Return the numbers at the ends that have the form of a code, and do not continue the others.

    That is too little to go by, unless the file has more to say about them.

    >>> beyond_a_scale(Distribution.of(np.array([-1.0, 0, 1, 2, 5, 8, 9]), np.ones(7, int)))
    [-1.0, 8.0, 9.0]
    """
    numbers = column.numbers
    has_the_form = np.isin(numbers, list(lookalikes.CODES))
    ordinary = numbers[~has_the_form]
    if not len(ordinary):
        return []
    is_low = (numbers < 0) & (ordinary[0] >= 0) & (-numbers[0] != ordinary[-1])
    from_the_top = numbers >= ordinary[-1]
    is_high = np.cumsum(from_the_top & (np.diff(numbers, prepend=np.nan) > 1) & has_the_form) > 0
    codes: list[float] = numbers[is_low | is_high].tolist()
    return codes


def _is_extreme(code: float, rest: Distribution) -> bool:
    if code <= _SURE_NEGATIVE_CODE:
        return True
    return bool(code >= max(_TIMES_THE_LARGEST * rest.numbers[-1], _SURE_POSITIVE_CODE))


def _is_likely(code: float, records: int, rest: Distribution) -> bool:
    """Judge a code at one end. A single record of it is suspect only if it is far out."""
    if code > 0:
        is_far = code > 2 * rest.numbers[-1] and code in lookalikes.TELLING_CODES
        return records > 1 or bool(is_far)
    lower_quartile, upper_quartile = rest.quantiles([0.25, 0.75])
    if rest.numbers[0] - code > max((upper_quartile - lower_quartile) / 2, _FEW_STEPS):
        return True
    # Where whole numbers thin out, some are skipped by chance: -2, -2, 0, 1, 1, 2, 2, 2.
    are_whole = not (rest.numbers % 1).any()
    thins_out = are_whole and records < _FEWEST_IN_A_PILE and rest.counts[0] < rest.counts.max() / 2
    return records > 1 and not thins_out


def _spikes(column: Distribution) -> dict[float, bool]:
    """Find codes that many records have, far from most others. Say of each whether it is sure.

    This finds a 999 that a few real outliers hide from a search for a gap. The bulk of the other
    numbers lies between their 5th and 95th percentiles, and its width is one span.
    """
    frequent = column.part(column.counts >= _SPIKE_RECORDS)
    suspects = np.intersect1d(frequent.numbers, lookalikes.TELLING_CODES).tolist()
    others = column.without(suspects)
    if not suspects or len(others.numbers) < _FEWEST_NUMBERS:
        return {}
    low, high = others.quantiles([0.05, 0.95]).tolist()
    # Where the bulk is a single number, there is no scale on which anything is far.
    span = (high - low) or math.inf
    outliers = others.part((others.numbers < low - span) | (others.numbers > high + span))
    commonest_outlier = outliers.counts.max(initial=0)
    spikes = {}
    for code in suspects:
        spans_away = max(low - code, code - high) / span
        if spans_away > 1 and column.count(code) >= _SPIKE_RECORDS * commonest_outlier:
            has_the_wrong_sign = code < 0 <= low
            spikes[code] = spans_away > _SURE_SPANS or has_the_wrong_sign
    return spikes


def _piles_up(code: float, column: Distribution) -> bool:
    """Say whether several times as many records have a code as have any number near it."""
    others = column.without([code])
    place = int(np.searchsorted(others.numbers, code))
    start = max(place - _NEIGHBOURS_ON_EACH_SIDE, 0)
    commonest = others.counts[start : place + _NEIGHBOURS_ON_EACH_SIDE].max(initial=0)
    return bool(column.count(code) >= max(_FEWEST_IN_A_PILE, _SPIKE_RECORDS * commonest))


def _filling_the_column(column: Distribution) -> list[float]:
    """Find codes that nearly all records have, so that there is no rest to stand apart from."""
    numbers = column.numbers
    # Other forms, such as 88 and 98, are too often a fixed dose or the usual reading.
    is_plain = (
        (numbers < 0) | (numbers == 99) | (numbers == 99.9) | (numbers >= _SURE_POSITIVE_CODE)
    )
    is_code = is_plain & np.isin(numbers, lookalikes.TELLING_CODES)
    # Beside another negative number, or beside 1, a -1 is a point on a scale.
    if np.count_nonzero(numbers < 0) == 1 and numbers[-1] != -numbers[0]:
        is_code |= np.isin(numbers, _SMALL_NEGATIVE_CODES)
    codes = column.part(is_code)
    if codes.records < _SHARE_THAT_FILLS_A_COLUMN * column.records:
        return []
    found: list[float] = codes.numbers.tolist()
    return found


def _below_a_count(column: Distribution) -> list[float]:
    """Find codes such as -1 below a count from 0, where no gap gives them away.

    A quantity that can be negative thins out towards its lowest number. Codes do not: they pile up,
    or else the count above them begins at full height.
    """
    codes = column.part(column.numbers < 0)
    count = column.part(column.numbers >= 0)
    if not (codes.records and np.isin(codes.numbers, _SMALL_NEGATIVE_CODES).all()):
        return []
    # A scale from -5 to 5, or in steps of 5, has no codes.
    is_count = np.isin([1, 2], count.numbers).all() and count.numbers[-1] > _TOP_OF_A_SHORT_SCALE
    if not is_count or count.numbers[-1] == -codes.numbers[0]:
        return []
    found: list[float] = codes.numbers.tolist()
    piles_up = any(_is_more(column.count(code), column.count(code + 1)) for code in found)
    # A tail would not skip -2, nor consist of so few numbers.
    is_no_tail = -2 not in found and len(found) <= 2
    return found if piles_up or (is_no_tail and _stops_short(count, codes.records)) else []


def _is_more(records: int, other_records: int) -> bool:
    """Say whether one number of records exceeds another by more than chance."""
    return records - other_records > _STANDARD_ERRORS * math.sqrt(records + other_records)


def _stops_short(count: Distribution, negative_records: int) -> bool:
    """Say whether the numbers are about as common at their lower end as from 1 to 3."""
    at_the_floor = negative_records + count.count(0)
    height = at_the_floor / 2
    # A narrow quantity can fall from its full height to nothing in two steps. A wide one cannot.
    if count.quantiles([0.75])[0] >= _TOP_OF_A_SHORT_SCALE:
        height = max(height, count.count(0))
    usual_height = sum(map(count.count, (1, 2, 3))) / 3
    return at_the_floor >= _FEWEST_AT_A_FLOOR and height >= _NEARLY_AS_MANY * usual_height


def _zero_stands_apart(column: Distribution) -> bool:
    """Say whether even the low numbers are over two interquartile ranges above zero."""
    numbers = column.numbers
    if len(numbers) < _FEWEST_NUMBERS or numbers[0] < 0:
        return False
    positive = numbers[numbers > 0]
    first_decile, first_quartile, third_quartile = np.percentile(positive, [10, 25, 75])
    return bool(first_decile > 2 * (third_quartile - first_quartile))
