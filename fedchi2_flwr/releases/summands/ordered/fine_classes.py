"""The program that chooses the classes of a sealed histogram, from a few rough facts.

Each site counts its values that lie off each lattice, beyond each power of two from the centre,
and within it. The keepers open, for each count, only whether the total reaches k. That gives the
lattice, and to a factor of two the k-th least and the k-th greatest distance from the centre.
The cuts play no part in what is opened.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr.notices import Template
from fedchi2_flwr.releases.summands.ordered.class_edges import (
    ClassPrecision,
    FineClasses,
    Lattice,
    RoughFacts,
    classes_for,
    noise_at,
)
from fedchi2_flwr.secagg.calculator.program import Part, Program, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Public

__all__ = ["ROUGH_FACTS_OPENED", "ClassPrecision", "FineClasses", "fine_classes"]

ROUGH_FACTS_OPENED = Template(
    "rough_facts_opened",
    "To order the values of {columns:list}, the server and the sites learned the step in which "
    "they are recorded, and to a factor of two how near and how far they lie.",
    exposure=True,
    informs=True,
    quiet=True,
)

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
_DISTANCES = np.ldexp(1.0, np.arange(-64, 65))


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
    origin = centre or 0.0
    part = f"{name}:rough"
    length = len(_LATTICES) + 2 * len(_DISTANCES) + 1

    def terms(site: object) -> dict[str, ArrayLike]:
        values, weights = numbers(site)
        counts = _counts(np.asarray(values, float), np.asarray(weights, float), origin)
        return {part: np.minimum(counts, k)}

    totals = Sum({part: Part((length,), limit=k)}, terms)
    yield totals
    stage = Stage()
    are_few = stage.check(totals[part], -0.5, k - 0.5, axes=1, tolerance=0.25)
    yield stage
    return classes_for(_facts(are_few.passed, origin, k - 1), cuts)


def _counts(values: Public, weights: Public, centre: float) -> Public:
    """Count the records off each lattice, beyond each distance, within each, and below 0."""
    off_lattice = [weights[~lattice.holds(values)].sum() for lattice in _LATTICES]
    distances = np.abs(values - centre)
    is_apart = distances > noise_at(centre, 0)
    places = np.searchsorted(_DISTANCES, distances[is_apart])
    by_distance = np.bincount(places, weights[is_apart], len(_DISTANCES) + 1)
    within = np.cumsum(by_distance)[:-1]
    beyond = by_distance.sum() - within
    return np.concatenate([off_lattice, beyond, within, [weights[values < 0].sum()]])


def _facts(are_few: NDArray[np.bool_], centre: float, few: int) -> RoughFacts:
    few_off, few_beyond, few_within, (few_negative,) = np.split(
        are_few, np.cumsum([len(_LATTICES), len(_DISTANCES), len(_DISTANCES)])
    )
    if few_beyond.all():
        return RoughFacts(centre, 2.0**-8, 2.0**8, None, not few_negative, few)
    far = float(_DISTANCES[few_beyond].min(initial=_DISTANCES[-1]))
    near = min(float(_DISTANCES[few_within].max(initial=_DISTANCES[0])), far / 2)
    fitting = (own for own, fits in zip(_LATTICES, few_off, strict=True) if fits)
    lattice = next((own for own in fitting if own.step <= 2 * far), None)
    return RoughFacts(centre, near, far, lattice, not few_negative, few)
