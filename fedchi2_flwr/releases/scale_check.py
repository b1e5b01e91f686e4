"""Whether the sites' numbers are on one scale, from one sum of flags.

If one hospital records creatinine in µmol/L and the others in mg/dL, every file looks sound on its
own, and the pooled mean is meaningless. So the sites ask whether some magnitude is ordinary for all
of them.

A site's reach
--------------
A site takes the quartiles of a column over its whole file, and widens them to its *reach*. A unit
multiplies, so the widening is by a power of the quartiles' own ratio: a narrow column, such as
height, has a narrow reach. A small site is less sure of its quartiles, and widens them more.

====================  =========  =====================
Column                Quartiles  Reach, of 300 records
====================  =========  =====================
Height in cm          163, 177   131 to 221
Height in inches      64, 70     51 to 87
Bilirubin in mg/dL    0.5, 1.3   0.39 to 2.7
Bilirubin in µmol/L   8.5, 22    6.7 to 45
Age, in maternity     27, 35     24 to 43
Age, in general care  45, 75     40 to 110
====================  =========  =====================

Two units share no magnitude, and the two wards do. Ratios mislead in a few cases:

- Equal quartiles, as of a fixed dose, show no spread. They reach from half to twice their number.
- Quartiles on both sides of zero reach from zero to three interquartile ranges above the larger.
- A small count, such as 2 to 5, is taken to go one higher, and also reaches zero itself.

A time to an event reaches from a third of its upper quartile to three times that. Its lower
quartile tells of the early events, and little of the unit. So sites may follow their patients for
1 year and for 5, and months beside days are found however skewed the times are.

A site whose numbers are nearly all 0 reaches only zero. So it agrees with small counts elsewhere,
and not with a cholesterol of 236.

The words: 128 for each column
------------------------------
The 127 edges 2^(j/2), for j from -47 to 79, cut the magnitudes into 128 *bands*. Each band includes
its lower edge. A site raises the flag of every band that its reach does not touch. A flag of the
total is then down exactly if every site's reach touches that band.

A site abstains, and raises no flag, if it reports no quartiles: see `number_checks.bulk`.

What the total shows
--------------------
It shows the bands that all reaches touch. That is the highest start and the lowest end of a reach,
each to within a factor of √2, and not whose they are, and whether all reach zero. If there is no
such band, the total is uniform, and shows only that. If all sites abstain, it is zero.

Only real columns are checked, and on the whole file. So an analyst cannot aim the check at a few
records with a subgroup, or shift a column by a formula to read its quartiles more finely.
"""

import math

import numpy as np

from fedchi2_flwr.secagg.range_check import Bits
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.study.data_issues import Bulk, BulkOfTimes
from fedchi2_flwr.study.formulas import ValueType
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

_EDGES = 2.0 ** (np.arange(-47, 80) / 2)
BANDS = len(_EDGES) + 1
# The powers of the quartiles' ratio by which a reach passes them. Most columns are skewed to the
# right, and a reach that went as far down would meet the next smaller unit.
_POWER_BELOW = 0.2
_POWER_ABOVE = 0.7
# Both powers grow by this, divided by the site's number of records.
_ALLOWANCE_FOR_CHANCE = 15
_MOST_WIDENING = 5
# A reach passes its middle by this factor at least, so that mean ages of 45 and 75 always meet.
_LEAST_WIDENING = 1.3
_WIDENING_OF_A_CONSTANT = 2
_WIDENING_OF_A_TIME = 3
_SPREADS_AROUND_ZERO = 3
_LOWER_QUARTILE_OF_A_SMALL_COUNT = 5


def columns(question: Question) -> tuple[str, ...]:
    """Return the columns whose scale is checked, as `Question.names` spells and orders them.

    They are the real columns that are read as numbers. A column needs no check if its `range` or
    its levels would show another unit, or if a table shows its values as levels.
    """
    numbers = [
        column for column in question.columns if ValueType.NUMBER in question.read_as(column)
    ]
    exempt = [column for column in question.columns if _range_shows_units(column) or column.levels]
    exempt += [variable for variable in question.variables if not variable.holds_numbers]
    checked = _canonical_names(numbers) - _canonical_names(exempt)
    return tuple(name for name in question.names if canonical(name) in checked)


def bands_out_of_reach(bulk: Bulk | None) -> Bits:
    """Return which flags a site raises for a column. Without a bulk, it abstains."""
    if bulk is None:
        return np.zeros(BANDS, bool)
    first, last = np.searchsorted(_EDGES, reach(bulk), side="right")
    bands = np.arange(BANDS)
    is_out_of_reach: Bits = (bands < first) | (bands > last)
    # Two sites of small times would otherwise meet at zero, in any units.
    if _is_a_small_count(bulk) and not isinstance(bulk, BulkOfTimes):
        is_out_of_reach[0] = False
    return is_out_of_reach


def reach(bulk: Bulk) -> tuple[float, float]:
    """Return the least and the greatest magnitude that a site takes to be ordinary.

    >>> [round(end) for end in reach(Bulk(45, 75, records=300))]
    [40, 110]
    """
    nearer, farther = sorted((abs(bulk.lower), abs(bulk.upper)))
    if farther == 0:
        return 0, 0
    if isinstance(bulk, BulkOfTimes):
        return farther / _WIDENING_OF_A_TIME, farther * _WIDENING_OF_A_TIME
    if bulk.lower < 0 < bulk.upper:
        return 0, farther + _SPREADS_AROUND_ZERO * (bulk.upper - bulk.lower)
    if _is_a_small_count(bulk):
        # Ties can hide the spread of so few whole numbers.
        farther += 1
    return _widened(nearer, farther, bulk.records)


def are_apart(total: Words) -> bool:
    """Say, from the sum of the sites' flags for a column, whether no band suits them all."""
    return bool(total.all())


def _range_shows_units(column: Variable) -> bool:
    """A range from 0 that is meant for days lets in months and years too."""
    return column.range is not None and column.range[0] != 0


def _canonical_names(variables: list[Variable]) -> set[str]:
    return {canonical(variable.name) for variable in variables}


def _is_a_small_count(bulk: Bulk) -> bool:
    are_whole = bulk.lower % 1 == 0 and bulk.upper % 1 == 0
    return are_whole and 0 <= bulk.lower <= _LOWER_QUARTILE_OF_A_SMALL_COUNT


def _widened(nearer: float, farther: float, records: int) -> tuple[float, float]:
    """Widen two magnitudes by powers of their ratio."""
    if nearer == farther:
        return nearer / _WIDENING_OF_A_CONSTANT, farther * _WIDENING_OF_A_CONSTANT
    if nearer == 0:
        return 0, farther * _MOST_WIDENING
    # In logarithms, no ratio overflows.
    spread = math.log(farther) - math.log(nearer)
    allowance = _ALLOWANCE_FOR_CHANCE / records
    below, above = (
        math.exp(min((power + allowance) * spread, math.log(_MOST_WIDENING)))
        for power in (_POWER_BELOW, _POWER_ABOVE)
    )
    middle = math.sqrt(nearer) * math.sqrt(farther)
    start = min(nearer / below, middle / _LEAST_WIDENING)
    end = max(farther * above, middle * _LEAST_WIDENING)
    return start, end
