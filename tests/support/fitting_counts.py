"""An analyst who knows which values a column can have, and solves for their counts."""

import math

import numpy as np
from scipy import optimize

# Floats are compared with this much room, in squared steps of the whole numbers.
_ROOM = 1e-6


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
