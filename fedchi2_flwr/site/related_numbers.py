"""Where the sums of two numeric rows of a Table 1 can be subtracted.

Nearly the same numbers
    If `total_days` equals `ward_days` for all of a group but one patient, the two sums and the two
    sums of squares give both of that patient's numbers.
The same numbers in other groups
    Troponin is known of 100 deaths and one survivor, whose mean is withheld. The sums by sex, less
    those of the deaths, give it back.
"""

import numpy as np

from fedchi2_flwr.site.counted_records import CountedTable
from fedchi2_flwr.site.typed_values import Truths
from fedchi2_flwr.stats.tables import Counts, Reals

# How many records must agree for each one that does not.
AGREEING_PER_EXCEPTION = 4
# Fewer numbers than this can agree by chance, unless one column is made from the other.
_LEAST_AGREEING = 10
_SAMPLED_ROWS_OF_A_GROUP = 200
# The keepers pass a far record if the nearer ones' squares add up to this share of its own.
_FULL_COVER = 1 / 4


class NumberComparer:
    """Compares numeric rows record by record, where they have the same subgroup."""

    def __init__(self, few: int) -> None:
        self._few = few
        self._samples: dict[object, Counts] = {}

    def are_nearly_equal(self, first: CountedTable, second: CountedTable) -> bool:
        """Say whether the two mostly agree, and a sum of each differs by 1 to `few` - 1 records."""
        has_same_groups = first.has_groups_of(second)
        # Without groups in common, only the sums over all groups can be compared.
        parts = first.groups.levels if has_same_groups else np.broadcast_to(0, len(first.subgroup))
        sample = self._sample(first)
        differing = np.bincount(parts[sample], _differ(first, second, sample))
        if (differing[np.bincount(parts[sample]) > 0] >= self._few).all():
            return False
        # Subgroups that differ are for `close_records` to report.
        if not np.array_equal(first.subgroup, second.subgroup):
            return False

        rows = np.flatnonzero(first.is_in_a_group | second.is_in_a_group)
        differs = _differ(first, second, rows)
        differing = np.bincount(parts[rows], first.subgroup[rows] * differs)
        close_parts = np.flatnonzero((differing > 0) & (differing < self._few))
        if not len(close_parts):
            return False
        return _mostly_agree(first, second, rows) or any(
            _mostly_agree(first, second, rows[parts[rows] == part]) for part in close_parts
        )

    def _sample(self, table: CountedTable) -> Counts:
        """Return the first rows of each group, which tell nearly all pairs of columns apart."""
        if table.groups not in self._samples:
            firsts = [rows[:_SAMPLED_ROWS_OF_A_GROUP] for rows in _by_group(table)]
            self._samples[table.groups] = np.concatenate(firsts)
        return self._samples[table.groups]


def may_be_withheld(table: CountedTable, few: int) -> bool:
    """Say whether a group's own numbers here would fail the tests of `mean_suppression`.

    A pooled group that fails them has a site at which it does, so this errs towards yes.
    """
    # A stock SuperNode loads this module for every Table 1, and few have a second grouping.
    from fedchi2_flwr.site.mean_guards import CountedNumbers, middle_of

    groups = []
    for members in _by_group(table):
        rows = members[table.is_counted[members]]
        numbers, places = np.unique(numbers_of(table)[rows], return_inverse=True)
        records = np.bincount(places, table.subgroup[rows]).astype(np.int64)
        groups.append(CountedNumbers(numbers, records, remainders=np.zeros_like(records)))
    middle = middle_of(groups)
    for group in groups:
        has_few_values = not group.is_varied or np.sort(group.records)[:-2].sum() < few
        if has_few_values and (group.records < few).any():
            return True
        of_each_record = np.repeat(group.numbers, group.records)
        origins = group.median, middle, 0
        if any(has_far_numbers(of_each_record - origin, few) for origin in origins):
            return True
    return False


def has_a_group_of_one_number(table: CountedTable) -> bool:
    """Say whether all records of some group have the same number here."""
    groups = (members[table.is_counted[members]] for members in _by_group(table))
    return any(len(rows) and not np.ptp(numbers_of(table)[rows]) for rows in groups)


def has_far_numbers(deviations: Reals, few: int, cover: float = _FULL_COVER) -> bool:
    """Say whether under `few` numbers lie so far out that the others do not cover them."""
    squares = np.sort(deviations**2)
    nearer = np.append(0, np.cumsum(squares))[:-1]
    return bool((nearer < cover * squares)[::-1][: few - 1].any())


def _mostly_agree(first: CountedTable, second: CountedTable, rows: Counts) -> bool:
    """Say whether the two have the same number in too many of these rows for chance."""
    differs = _differ(first, second, rows)
    equal = rows[~differs & first.is_counted[rows]]
    _, values = np.unique(numbers_of(first)[equal], return_inverse=True)
    records = np.bincount(values, first.subgroup[equal])
    # Any two rare events agree in their zeros, so the commonest number is no evidence.
    agreeing = records.sum() - records.max(initial=0)
    least = _LEAST_AGREEING if first.rows.columns.isdisjoint(second.rows.columns) else 1
    exceptions = first.subgroup[rows] @ differs
    return bool(agreeing >= max(least, AGREEING_PER_EXCEPTION * exceptions))


def _differ(first: CountedTable, second: CountedTable, rows: Counts) -> Truths:
    """Say of each of these rows whether it adds to the two sums differently."""
    one = numbers_of(first)[rows]
    # A formula can change the last bits of a number that it leaves alone.
    is_unequal = np.abs(one - numbers_of(second)[rows]) > 1e-9 * np.abs(one)
    is_in_first = first.is_counted[rows]
    differs: Truths = (is_in_first != second.is_counted[rows]) | (is_in_first & is_unequal)
    return differs


def numbers_of(table: CountedTable) -> Reals:
    """Return each row's number in a numeric row of a Table 1."""
    if table.rows.numbers is None:
        raise ValueError("the row is not numeric")
    return table.rows.numbers


def _by_group(table: CountedTable) -> list[Counts]:
    levels = table.groups.levels
    groups = range(levels.max(initial=0) + 1)
    return [np.flatnonzero(table.is_in_a_group & (levels == group)) for group in groups]
