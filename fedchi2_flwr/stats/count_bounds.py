"""What follows for a table of which some cells are known only to lie between two bounds.

An array of bounds has a last axis of (least, most). A table *fits* if each cell is within its
bounds, and each column has its known total. Where few tables fit, they can be listed. The other
functions take each cell on its own, so their bounds hold for every table that fits, but may be
reached by none.
"""

import math
from itertools import combinations

import numpy as np

from fedchi2_flwr.stats.tables import Counts, Reals

# The least and the most that a count can be. They are equal if it is known.
Bounds = tuple[int, int]


def tables_that_fit(bounds: Counts, totals: Counts, most: int) -> Counts | None:
    """Return a stack of all tables that fit, or None if there may be over `most`.

    >>> tables_that_fit(np.array([[[8, 9]], [[1, 2]]]), np.array([10]), most=2).tolist()
    [[[9], [1]], [[8], [2]]]
    """
    widths = bounds[..., 1] - bounds[..., 0] + 1
    # A column's widest cell follows from the others.
    free_widths = np.sort(widths, axis=0)[:-1]
    if math.prod(free_widths[free_widths > 1].tolist()) > most:
        return None
    stack = bounds[None, :, :, 0]
    for column in np.flatnonzero(widths.max(axis=0) > 1):
        choices = _columns_that_fit(bounds[:, column], totals[column])
        earlier = len(stack)
        stack = np.repeat(stack, len(choices), axis=0)
        stack[:, :, column] = np.tile(choices, (earlier, 1))
    return stack


def _columns_that_fit(bounds: Counts, total: int) -> Counts:
    least, most = bounds.T
    widest = int((most - least).argmax())
    free = [row for row in np.flatnonzero(most > least) if row != widest]
    widths = (most - least + 1)[free].tolist()
    columns = np.tile(least, (math.prod(widths), 1))
    columns[:, free] += np.indices(widths).reshape(len(free), len(columns)).T
    columns[:, widest] += total - columns.sum(axis=1)
    fits = (least[widest] <= columns[:, widest]) & (columns[:, widest] <= most[widest])
    return np.asarray(columns[fits])


def shares(parts: Counts, whole: Counts) -> Reals:
    """Bound each part's share, given bounds on the parts (along the first axis) and on their sum.

    A share of nothing counts as zero.

    >>> shares(np.array([[6, 9], [1, 4]]), np.array([10, 10])).tolist()
    [[0.6, 0.9], [0.1, 0.4]]
    """
    least, most = parts[..., 0], parts[..., 1]
    others = parts.sum(axis=0) - parts
    largest_whole = np.minimum(least + others[..., 1], whole[..., 1])
    smallest_whole = np.maximum(most + others[..., 0], whole[..., 0])
    wholes = np.stack([largest_whole, smallest_whole], axis=-1)
    return np.asarray(parts / np.maximum(wholes, 1))


def expected_counts(bounds: Counts, columns: Counts) -> Reals:
    """Bound the counts that independence predicts. `columns` bounds the columns' totals."""
    return np.asarray(bounds.sum(axis=1, keepdims=True) * shares(columns, columns.sum(axis=0)))


def pearson(bounds: Counts, columns: Counts, continuity: float) -> tuple[float, float]:
    """Bound Pearson's statistic, with each |v - E| lessened by `continuity`.

    If a cell's column has the share q of all records, and the rest of its row has r records, then
    v - E = v (1 - q) - r q. That rises with v, and falls with r and with q.
    """
    q = shares(columns, columns.sum(axis=0))[:, ::-1]
    rest_of_row = (bounds.sum(axis=1, keepdims=True) - bounds)[..., ::-1]
    deviations = bounds * (1 - q) - rest_of_row * q
    distances = np.maximum(_magnitudes(deviations) - continuity, 0)
    terms = distances**2 / expected_counts(bounds, columns)[..., ::-1]
    least, most = terms.sum(axis=(0, 1))
    return float(least), float(most)


def tail_bound(rows: Counts, columns: Counts, statistic: float) -> float:
    """Return a number that `tables.tail_bound` exceeds for no marginals within these bounds.

    In that function's variance, each ν - τ is at most the number of levels less one.
    """
    least_n, most_n = columns.sum(axis=0).tolist()
    dof = (len(rows) - 1) * (len(columns) - 1)
    if least_n <= 3:
        return 1.0
    excess = statistic - least_n * dof / (least_n - 1)
    if excess <= 0:
        return 1.0
    tau_r, tau_c = (
        (most_n * float((1 / totals[:, 0]).sum()) - len(totals) ** 2) / (least_n - 2)
        for totals in (rows, columns)
    )
    variance = 2 * least_n / (least_n - 3) * dof + most_n**2 / (most_n - 1) * tau_r * tau_c
    return float(variance / (variance + excess**2))


def differences_of_shares(stack: Counts) -> Reals:
    """Return `means.difference_of_shares` for each table of a stack, with infinity for None."""
    by_group = np.moveaxis(stack / stack.sum(axis=1, keepdims=True), 2, 0)
    pairs = [_distance(_gaps(p, q).sum(axis=1)) for p, q in combinations(by_group, 2)]
    return np.asarray(np.mean(pairs, axis=0))


def difference_of_shares(bounds: Counts, columns: Counts) -> tuple[float, float]:
    """Bound `means.difference_of_shares`. The upper bound can be infinite.

    A level's term (p - q)² / (p + q) grows as either share moves away from the other. So it is
    largest at a corner of their bounds, and least at a corner too unless they overlap.
    """
    pairs = []
    for p, q in combinations(shares(bounds, columns).swapaxes(0, 1), 2):
        corners = _gaps(p, q[:, ::-1])
        are_apart = (p[:, 0] > q[:, 1]) | (q[:, 0] > p[:, 1])
        sums = [corners.min(axis=1) @ are_apart, corners.max(axis=1).sum()]
        pairs.append(_distance(np.array(sums)))
    least, most = np.mean(pairs, axis=0)
    return float(least), float(most)


def _gaps(p: Reals, q: Reals) -> Reals:
    return np.asarray(np.square(p - q) / np.where(p + q > 0, p + q, 1))


def _distance(d: Reals) -> Reals:
    # D is 2 if the groups share no level, but rounding can leave it just short of that.
    overlap = 1 - d / 2
    squared = np.divide(2 * d, overlap, out=np.full(d.shape, np.inf), where=overlap > 1e-14)
    return np.asarray(np.sqrt(squared))


def _magnitudes(bounds: Reals) -> Reals:
    """Bound the absolute value of a number that has these bounds."""
    least, most = bounds[..., 0], bounds[..., 1]
    nearest = np.maximum(np.maximum(least, -most), 0)
    return np.stack([nearest, np.maximum(-least, most)], axis=-1)
