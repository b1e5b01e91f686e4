"""A Table 1's numeric columns: what a site adds for each group, and what is read from the total.

A column's rows are n, the limbs of the sum, and those of the sum of squares. Under `min_cell`, the
guards that `mean_suppression` describes come first, and `rounded_means` takes over where the sums
must stay sealed.

The sums are exact whole numbers, too long for one word of the secure sum. So each is written in
base 2^32, and its digits, the *limbs*, are added apart. The pooled limbs would show their carries,
which depend on how the sum splits among the sites. Each site therefore puts random carries on its
limbs, and makes up for them in the limbs above. In base 10, 47 might be sent as 2 tens and 27 ones.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.protections.suppressed.mean_suppression import (
    GUARD_ROWS,
    MeanFlags,
    MeanSuppression,
)
from fedchi2_flwr.releases.scope import Scope, Subtotal, SuppressedBlock
from fedchi2_flwr.secagg.range_check import Bits
from fedchi2_flwr.stats.mean_bounds import BoundedMoments
from fedchi2_flwr.stats.means import GuardedSums, Sums
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.made_up_numbers import is_made_up
from fedchi2_flwr.study.question import Block, Question, SiteCounts, Table

if TYPE_CHECKING:
    from fedchi2_flwr.secagg.calculator.program import Program

# Squares below 2^220, of under 2^60 records, fit into nine limbs.
_LIMBS = 9
_LIMB_BITS = 32
_CARRY_BITS = 10
ROWS_OF_SUMS = 1 + 2 * _LIMBS


class NumbersByGroup(Decoded, frozen=True):
    """What was opened of a numeric column."""

    # For each group its exact sums, or bounds where they were rounded, or None if it is withheld.
    groups: Sequence[Sums | BoundedMoments | None]
    # Whether some group is withheld only because a site's approval does not cover rounding it.
    lacks_approval: bool = False
    # By their places, the n of the withheld groups that may show it.
    n_of_withheld: Mapping[int, int] = {}

    @classmethod
    def of(cls, rows: Counts) -> "NumbersByGroup":
        """Read a total of `rows_of_sums`."""
        return cls([_pooled_sums(group) for group in rows.T.tolist()])


def rows_of_sums(site: SiteCounts, table: Table, min_cell: int = 0) -> Counts:
    """Return a site's n and limbs, with a column for each group."""
    groups = [
        [sums.n, *_limbs(sums.total), *_limbs(sums.squares)]
        for sums, *_ in site.sums(table, min_cell)
    ]
    return np.array(groups).T


def rule_for(question: Question, table: Table) -> MeanSuppression:
    """Return what the keepers check of one column."""
    block = Block(1, GUARD_ROWS + ROWS_OF_SUMS, question.block(table).columns)
    return MeanSuppression(block, is_made_up(question, question.variables[table[0]]))


def rows_to_check(site: SiteCounts, table: Table, min_cell: int) -> Counts:
    """Return a site's values for the block of a column's rule."""
    objects = not site.tells_rounded_means
    guards = [[missing, objects, *own.guards] for own, missing in _groups(site, table, min_cell)]
    return np.vstack([np.transpose(guards), rows_of_sums(site, table, min_cell)])


def groups_to_round(scope: Scope) -> Bits:
    """Say of each group, column after column, whether the check has left it to be rounded."""
    return np.concatenate([flags.is_rounded for _, flags in _checked(scope)])


def rounding(scope: Scope, min_cell: int) -> "Program[Sequence[BoundedMoments | None]]":
    """Round the `groups_to_round`. Before the check, this only says what the sites upload."""
    # Imported on use, since a Table 1 of categories alone needs no calculator.
    from fedchi2_flwr.releases.summands import rounded_means

    question = scope.question
    tables = [table for table in scope.tables if question.variables[table[0]].numeric]

    def at_site(site: SiteCounts) -> Iterator[rounded_means.GroupAtSite]:
        for table in tables:
            # A study could narrow the least gap of its own numbers at will, by adding some jitter.
            may_be_jittered = rule_for(question, table).rounds_all
            for own, missing in _groups(site, table, min_cell):
                spacing = own.spacing_if_made_up if may_be_jittered else own.spacing
                yield rounded_means.GroupAtSite(own.sums, missing, spacing, own.spacing_if_short)

    group_count = sum(question.block(table).columns for table in tables)
    totals = rounded_means.moments_to_round(group_count, at_site)
    yield totals
    places = np.flatnonzero(groups_to_round(scope))
    if not len(places):
        return []
    has_hidden_n = np.concatenate([flags.has_hidden_n for _, flags in _checked(scope)])
    is_short = np.concatenate([flags.is_short for _, flags in _checked(scope)])
    most_missing = least_open_count(min_cell) - 1
    return (
        yield from rounded_means.rounded_moments(
            totals, places, has_hidden_n[places], is_short[places], most_missing
        )
    )


def decoded(total: Subtotal) -> Iterator[NumbersByGroup]:
    """Join what the check opened of each column with what the `rounding` ended with."""
    rounded = iter(total.outcome)
    for opened, flags in _checked(total.scope):
        groups: list[Sums | BoundedMoments | None] = []
        n_of_withheld = {}
        for place, rows in enumerate(opened.values.reshape(ROWS_OF_SUMS, -1).T.tolist()):
            if flags.has_only_n[place]:
                n_of_withheld[place] = rows[0]
            if flags.is_withheld[place]:
                groups.append(None)
            elif flags.is_rounded[place]:
                groups.append(cast("BoundedMoments | None", next(rounded)))
            else:
                groups.append(_pooled_sums(rows))
        yield NumbersByGroup(groups, bool(flags.lacks_approval.any()), n_of_withheld)


def _checked(scope: Scope) -> Iterator[tuple[SuppressedBlock, MeanFlags]]:
    """Yield what the check opened of each numeric column."""
    for table, opened in zip(scope.tables, scope.suppressed, strict=True):
        if scope.question.variables[table[0]].numeric:
            yield opened, rule_for(scope.question, table).flags_in(opened)


def _groups(site: SiteCounts, table: Table, min_cell: int) -> list[tuple[GuardedSums, int]]:
    """Return each group's numbers at a site, and how many of its records have none."""
    (sizes,) = site.stacks([table[-1:]])
    pairs = zip(site.sums(table, min_cell), sizes.ravel().tolist(), strict=True)
    return [(own, size - own.sums.n) for own, size in pairs]


def _pooled_sums(group: list[int]) -> Sums:
    limbs = group[1:]
    sums = Sums(group[0], _from_limbs(limbs[:_LIMBS]), _from_limbs(limbs[_LIMBS:]))
    if sums.n < 0 or sums.n * sums.squares < sums.total**2:
        raise MessageError("the sums are ones that no numbers can have")
    return sums


def _limbs(value: int) -> list[int]:
    """Return limbs with random carries, from the lowest up, for which `_from_limbs` is `value`."""
    carries = [secrets.randbits(_CARRY_BITS) << _LIMB_BITS for _ in range(_LIMBS)]
    rest = value - _from_limbs(carries)
    digits = [(rest >> (_LIMB_BITS * place)) % 2**_LIMB_BITS for place in range(_LIMBS)]
    return [carry + digit for carry, digit in zip(carries, digits, strict=True)]


def _from_limbs(limbs: Sequence[int]) -> int:
    """Return the number that the limbs stand for, in two's complement."""
    value = sum(limb << (_LIMB_BITS * place) for place, limb in enumerate(limbs))
    half = 1 << (_LIMB_BITS * _LIMBS - 1)
    return (value + half) % (2 * half) - half
