"""An analyst who knows which values a column can have, and solves for their counts."""

import math

import numpy as np
from scipy import optimize

SHORT_LISTS = {
    "children": [0, 1, 2, 3],
    "score": [0, 1, 2, 3, 4, 5],
    "dose": [0, 10, 20, 40],
    "doubled": [10, 20, 40, 80],
    "tablet": [5, 10, 25, 50, 100],
}
# Floats are compared with this much room, in squared steps of the whole numbers.
_ROOM = 1e-6
# The search for rivals gives up before it would try more sets of counts than this at once.
_MOST_TRIED = 10**6


def opened_of(row, place):
    """Return the bounds on a group's n, mean and SD, which are equal where those are exact."""
    mean_bounds = row.mean_bounds[place] if row.mean_bounds else (row.mean[place],) * 2
    sd_bounds = row.sd_bounds[place] if row.sd_bounds else (row.sd[place],) * 2
    return row.n_bounds[place], mean_bounds, sd_bounds


def fitting_counts(values, opened, place=0, least=0, most=np.inf):
    """Return counts of the whole numbers `values` that fit what was `opened`, or None.

    The count at `place` must be from `least` to `most`. Once n and the sum are fixed, the SD is
    linear in the counts. So each pair of them gets an integer programme.
    """
    (fewest, most_records), mean_bounds, sd_bounds = opened
    origin = round(mean_bounds[0])
    values = np.asarray(values) - origin
    step = np.gcd.reduce(np.diff(values))
    powers = np.array([values**0, values, values**2])
    is_asked = np.arange(len(values)) == place
    limits = optimize.Bounds(least * is_asked, np.where(is_asked, most, most_records))
    for n in range(fewest, most_records + 1):
        lowest, highest = (n * (mean - origin) for mean in mean_bounds)
        for total in range(math.ceil(lowest - _ROOM), math.floor(highest + _ROOM) + 1):
            if (total - n * values[0]) % step:
                continue
            low, high = ((n - 1) * sd**2 + total**2 / n for sd in sd_bounds)
            sums = optimize.LinearConstraint(
                powers, [n, total, math.ceil(low - _ROOM)], [n, total, math.floor(high + _ROOM)]
            )
            found = optimize.milp(0 * values, constraints=sums, bounds=limits, integrality=1)
            if found.success:
                return found.x.round().astype(int)
    return None


def with_another_count(values, opened, place, count):
    """Return counts that fit and do not have this `count` at `place`, or None if it is pinned."""
    fewer = fitting_counts(values, opened, place, 0, count - 1)
    return fitting_counts(values, opened, place, count + 1) if fewer is None else fewer


def rivals_of(values, counts, place, opened, k):
    """Yield counts that differ at `place`, but get the same verdict and fit what was `opened`.

    `counts` has the missing records, and then those of each value. Nearer rivals come first.
    """
    free = len(counts) - 1
    for reach in 1, 2, 4, 7, 14:
        if (2 * reach + 1) ** free > _MOST_TRIED:
            return
        moves = np.indices([2 * reach + 1] * free).reshape(free, -1).T - reach
        # The largest count makes up for the others' moves.
        tried = counts + np.insert(moves, counts.argmax(), -moves.sum(axis=1), axis=1)
        tried = tried[(tried >= 0).all(axis=1) & (tried[:, place] != counts[place])]
        tried = tried[_fits(np.array(values), tried[:, 1:], opened)]
        tried = tried[_verdicts(tried, k) == _verdicts(counts[None], k)]
        yield from tried[np.argsort(np.abs(tried - counts).sum(axis=1), kind="stable")]


def _fits(values, counts, opened):
    (fewest, most), mean_bounds, sd_bounds = opened
    n = counts.sum(axis=1)
    fits = (fewest <= n) & (n <= most)
    if mean_bounds is None or mean_bounds[0] is None:
        return fits
    # Counts of fewer than two records fit no n that has a mean.
    n = np.maximum(n, 2)
    means = counts @ values / n
    sds = np.sqrt(((values - means[:, None]) ** 2 * counts).sum(axis=1) / (n - 1))
    for own, (low, high) in (means, mean_bounds), (sds, sd_bounds):
        # A value at the upper end would have been opened as the next step.
        fits &= (low <= own) & (own < high - _ROOM * (high - low))
    return fits


def _verdicts(counts, k):
    """Apply the rule for a short list. Far values are left out, since they depend on the sites."""
    is_small = (counts > 0) & (counts < max(k, 3))
    lacks_a_few, has_rare = is_small[:, 0], is_small[:, 1:].any(axis=1)
    has_few = np.sort(counts[:, 1:])[:, :-2].sum(axis=1) < k
    cases = {
        "withheld, with a hidden n": lacks_a_few & has_few,
        "rounded, with a hidden n": lacks_a_few,
        "withheld": has_rare & has_few,
        "rounded": has_rare,
    }
    return np.select(list(cases.values()), list(cases), "exact")
