"""A numeric column's row of a Table 1: means and SDs, Welch's test, and the SMD.

Where a group's mean was rounded under seal, only bounds on it are known. The row then has their
middle, and bounds on all that follows from them. Nothing here uses more than was opened.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from fedchi2_flwr.results.table1_rows import SummaryRow
from fedchi2_flwr.stats import mean_bounds, means
from fedchi2_flwr.stats.count_bounds import Bounds
from fedchi2_flwr.stats.mean_bounds import BoundedMoments
from fedchi2_flwr.stats.means import Sums

# A group's exact sums, or bounds on what they give, or None if it is withheld.
Group = Sums | BoundedMoments | None

# The tail of F need not be monotone in its second degrees of freedom, so it is tried at so many.
_DOFS_TRIED = 17


def is_too_fine(groups: Sequence[Group]) -> bool:
    """Say whether some group's spread is lost in the rounding of its values."""
    return any(means.is_lost_in_rounding(_middle(group)) for group in groups if group)


def numeric_row(
    name: str,
    groups: Sequence[Group],
    sizes: Sequence[int] | None,
    n_of_withheld: Sequence[int | None],
) -> SummaryRow:
    """Describe a column in groups of these `sizes`, which are None if they are withheld.

    `n_of_withheld` has a number for each withheld group whose n was opened.
    """
    row = _described(name, groups, sizes, n_of_withheld)
    opened = [group for group in groups if group]
    if len(opened) < len(groups):
        return row

    overall = Sums.pooled([_middle(group) for group in opened])
    row = replace(row, overall_mean=overall.mean, overall_sd=overall.sd)
    filled = [group for group in opened if _middle(group).n]
    is_exact = all(isinstance(group, Sums) for group in filled)
    if not is_exact:
        pooled = mean_bounds.pooled([_bounded(group) for group in filled])
        row = replace(
            row, overall_mean_bounds=pooled.mean, overall_sd_bounds=_roots(pooled.variance)
        )
    if is_too_fine(groups):
        return replace(row, overall_sd=None, overall_sd_bounds=None)
    middles = [_middle(group) for group in filled]
    test = means.welch(middles)
    if test is None:
        return row
    row = replace(
        row,
        test="welch-t" if test.dof == 1 else "welch-anova",
        statistic=test.statistic,
        dof=test.dof,
        denominator_dof=test.denominator_dof,
        pvalue=float(scipy.special.fdtrc(test.dof, test.denominator_dof, test.statistic)),
        pvalue_method="asymptotic",
        smd=means.difference_of_means(middles),
    )
    return row if is_exact else _with_bounded_test(row, [_bounded(group) for group in filled])


def with_counts(row: SummaryRow, n_bounds: tuple[Bounds, ...], sizes: Sequence[int]) -> SummaryRow:
    """Return a numeric row with its numbers of values, and of missing ones, in such groups."""
    missing_bounds = tuple(
        (size - most, size - least) for (least, most), size in zip(n_bounds, sizes, strict=True)
    )
    missing = tuple(map(_if_known, missing_bounds))
    return replace(
        row,
        n=tuple(map(_if_known, n_bounds)),
        n_bounds=n_bounds,
        missing=None if None in missing else sum(filter(None, missing)),
        missing_by_group=missing,
        missing_bounds=missing_bounds,
    )


def _described(
    name: str,
    groups: Sequence[Group],
    sizes: Sequence[int] | None,
    n_of_withheld: Sequence[int | None],
) -> SummaryRow:
    """Return the part of a row that describes each group on its own."""
    middles = [group and _middle(group) for group in groups]
    has_sd = not is_too_fine(groups)
    row = SummaryRow(
        name=name,
        n=(None,) * len(groups),
        mean=tuple(sums.mean if sums else None for sums in middles),
        sd=tuple(sums.sd if sums and has_sd else None for sums in middles),
        missing=None,
        missing_by_group=(None,) * len(groups),
    )
    if sizes is None:
        return row

    row = with_counts(row, tuple(map(_n_bounds, groups, sizes, n_of_withheld)), sizes)
    if not any(isinstance(group, BoundedMoments) for group in groups):
        return row
    bounded = [_bounded(group) if group and _middle(group).n else None for group in groups]
    return replace(
        row,
        mean_bounds=tuple(group.mean if group else None for group in bounded),
        sd_bounds=tuple(_roots(group.variance) if group and has_sd else None for group in bounded),
    )


def _n_bounds(group: Group, size: int, n_if_withheld: int | None) -> Bounds:
    if group:
        return _bounded(group).n
    return (0, size) if n_if_withheld is None else (n_if_withheld, n_if_withheld)


def _with_bounded_test(row: SummaryRow, groups: Sequence[BoundedMoments]) -> SummaryRow:
    least, most = mean_bounds.welch_bounds(groups)
    dofs = np.linspace(least.denominator_dof, most.denominator_dof, _DOFS_TRIED)
    largest = scipy.special.fdtrc(least.dof, dofs, least.statistic)
    smallest = scipy.special.fdtrc(most.dof, dofs, most.statistic)
    row = replace(
        row,
        statistic=least.statistic,
        denominator_dof=float(dofs[largest.argmax()]),
        pvalue=float(largest.max()),
        pvalue_low=float(smallest.min()),
    )
    if row.smd is None:
        return row
    smd_low, smd = mean_bounds.difference_bounds(groups)
    return replace(row, smd=smd, smd_low=smd_low)


def _middle(group: Sums | BoundedMoments) -> Sums:
    return group if isinstance(group, Sums) else group.middle


def _bounded(group: Sums | BoundedMoments) -> BoundedMoments:
    return BoundedMoments.exactly(group) if isinstance(group, Sums) else group


def _if_known(bounds: Bounds) -> int | None:
    least, most = bounds
    return least if least == most else None


def _roots(bounds: tuple[float, float]) -> tuple[float, float]:
    least, most = bounds
    return math.sqrt(least), math.sqrt(most)
