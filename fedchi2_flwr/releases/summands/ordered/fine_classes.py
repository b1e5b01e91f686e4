"""The program that chooses the classes of a sealed histogram, from a few rough facts.

Each site counts its values that lie on and off each lattice, and within and beyond each distance
from the centre. The keepers open only whether such totals reach k. That gives:

=================  ==========================================================================
The lattice        Which ones hold all but under k values, and at least k beside the centre.
`far`              To a factor of two, the k-th greatest distance from the centre.
`near`             Likewise the k-th least distance above 0, unless that is beyond `far`.
The sign           Whether at least k values are negative.
=================  ==========================================================================

So nothing tells how far the k - 1 farthest values lie. The cuts play no part in what is opened.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr.limits import MAX_CLIENTS
from fedchi2_flwr.releases.summands.ordered.class_edges import (
    ClassPrecision,
    FineClasses,
    Lattice,
    RoughFacts,
    classes_for,
    noise_at,
)
from fedchi2_flwr.secagg.calculator.program import Check, Part, Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Public, Sealed, stack

__all__ = ["ClassPrecision", "FineClasses", "fine_classes"]

# Gives a site's values, and how many records each stands for.
SiteNumbers = Callable[[Any], tuple[ArrayLike, ArrayLike]]

_DECIMAL = [Lattice(float(digit * 10**power)) for digit in (1, 5) for power in range(13)]
_DECIMAL += [Lattice(digit, float(10**power)) for digit in (1, 5) for power in range(1, 13)]
# Quarters, and days or months that were divided to give weeks, months or years.
_DIVISORS = (4, 7, 12, 24, 30, 30.4, 365 / 12, 30.4375, 30.44, 60, 365, 365.2425, 365.25)
# From the coarsest to the finest.
_LATTICES = sorted(
    _DECIMAL + [Lattice(1, divisor) for divisor in _DIVISORS], key=lambda own: -own.step
)
# Every power of two in the usual range, and fewer towards the ends of the floats.
_EXPONENTS = np.array([*range(1, 40), *range(40, 128, 8), *range(128, 961, 64)])
_DISTANCES = np.ldexp(1.0, np.concatenate([-_EXPONENTS[::-1], [0], _EXPONENTS]))
# Beyond about 10^288 all values are one, so that no arithmetic on them overflows.
_LARGEST = _DISTANCES[-1] / 2
# If under k values differ from the centre, nothing is known of them, and any distances serve.
_WITHOUT_SPREAD = (2.0**-8, 2.0**8)


def fine_classes(
    numbers: SiteNumbers,
    *,
    name: str,
    min_cell: int,
    centre: float | None = None,
    cuts: Sequence[float] = (),
) -> Program[FineClasses]:
    """Choose classes for the sites' finite `numbers`, in one sum and one stage.

    Classes spread both ways from the `centre`, or upwards from 0 if the numbers are times and have
    none. `name` keeps the sum apart from those of programs beside it.
    """
    k = max(min_cell, 1)
    origin = float(np.clip(centre or 0.0, -_LARGEST, _LARGEST))
    lengths = dict.fromkeys(["on", "off"], len(_LATTICES))
    lengths |= dict.fromkeys(["within", "beyond"], len(_DISTANCES))
    lengths["negative"] = 1

    def terms(site: object) -> dict[str, ArrayLike]:
        values, weights = numbers(site)
        counts = _counts(np.asarray(values, float), np.asarray(weights, float), origin)
        # Capping changes no verdict, and bounds the totals.
        return {f"{name}:{kind}": np.minimum(own, k) for kind, own in counts.items()}

    totals = Sum({f"{name}:{kind}": Part((own,), k) for kind, own in lengths.items()}, terms)
    yield totals

    total = {kind: totals[f"{name}:{kind}"] for kind in lengths}
    stage = Stage()
    fits = _check_few_beside_many(stage, total["off"], total["on"], k)
    is_near = _check_few_beside_many(stage, total["within"], total["beyond"], k)
    is_far = stage.check(total["beyond"], -0.5, k - 0.5, axes=1)
    has_few_negative = stage.check(total["negative"], -0.5, k - 0.5)
    yield stage

    near, far = _near_and_far(is_near.passed, is_far.passed)
    lattice = _coarsest(fits.passed, abs(origin) + near)
    facts = RoughFacts(origin, near, far, lattice, not has_few_negative.all_passed, few=k - 1)
    return classes_for(facts, cuts)


def _counts(values: Public, weights: Public, centre: float) -> dict[str, ArrayLike]:
    """Count a site's records. Those at the centre count as neither near nor on a lattice."""
    values, rows = np.unique(np.clip(values, -_LARGEST, _LARGEST), return_inverse=True)
    weights = np.bincount(rows, weights, len(values)).astype(float)
    distances = np.abs(values - centre)

    on = []
    off = []
    for lattice in _LATTICES:
        is_on = lattice.holds(values)
        is_apart = distances > noise_at(centre, lattice.step)
        on.append(weights[is_on & is_apart].sum())
        off.append(weights[~is_on].sum())

    is_apart = distances > noise_at(centre, 0)
    places = np.searchsorted(_DISTANCES, distances[is_apart])
    within = np.cumsum(np.bincount(places, weights[is_apart], len(_DISTANCES)))
    negative = [weights[values < 0].sum()]
    beyond = within[-1] - within
    return {"on": on, "off": off, "within": within, "beyond": beyond, "negative": negative}


def _check_few_beside_many(stage: Stage, few: Sealed, many: Sealed, k: int) -> Check:
    """Open for each pair of counts only whether the first is below k and the second is not."""
    low = [-0.5, k - 0.5]
    high = [k - 0.5, k * MAX_CLIENTS + 0.5]
    return stage.check(stack([few, many], axis=-1), low, high, axes=1, tolerance=0.25)


def _near_and_far(is_near: NDArray[np.bool_], is_far: NDArray[np.bool_]) -> tuple[float, float]:
    if is_far.all():
        return _WITHOUT_SPREAD
    near = _DISTANCES[is_near].max(initial=_DISTANCES[0])
    far = _DISTANCES[is_far].min(initial=_DISTANCES[-1])
    return float(near), float(far)


def _coarsest(fits: NDArray[np.bool_], magnitude: float) -> Lattice | None:
    lattice = next(compress(_LATTICES, fits), None)
    # Any values fit a lattice that is about as fine as their noise.
    if lattice is None or lattice.step < 100 * noise_at(magnitude, 0):
        return None
    return lattice
