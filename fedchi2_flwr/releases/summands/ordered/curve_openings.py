"""What is opened of the curves and of their medians, and how finely."""

from collections.abc import Sequence

import numpy as np

from fedchi2_flwr.releases.summands.ordered.class_edges import FineClasses
from fedchi2_flwr.releases.summands.ordered.curve_values import CurvePoint, allowed_lift
from fedchi2_flwr.releases.summands.ordered.product_limit import ProductLimit, SealedRiskSets
from fedchi2_flwr.releases.summands.ordered.shown_times import shown_times
from fedchi2_flwr.releases.summands.whole_table.crude_table import step_for, step_of_totals
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import concatenate
from fedchi2_flwr.stats.tables import Counts

# The bits of S, and the significant bits of Greenwood's sum.
_BITS = 26
_BITS_UNDER_MIN_CELL = 14
# A large group's S gets more bits, so that one event still spans this many steps.
_STEPS_OF_AN_EVENT = 16
_MEDIAN_BITS = 20
# Margins are often exactly 0, which a check must not have at its end.
_NUDGE = 1e-3


class PointOpenings:
    """Adds each group's curve at the `times` to a stage. `records` are the groups' sizes.

    Attributes
    ----------
    step
        What S is rounded to.
    """

    def __init__(
        self,
        stage: Stage,
        sets: SealedRiskSets,
        curves: ProductLimit,
        classes: FineClasses,
        times: Sequence[float],
        records: Counts,
        min_cell: int,
        gate: Check,
    ) -> None:
        self._times = times
        self._records = records
        self._min_cell = min_cell
        most = int(records.max())
        # Each time is a class by itself.
        places = classes.of(times)
        at_risk = sets.at_risk[:, places]
        survivors = at_risk - sets.events[:, places]
        if min_cell:
            by_then = sets.events.rearranged(lambda x: np.cumsum(x, axis=1)[:, places])
            events = sets.events.sum(axis=1)
            is_shown = shown_times(times, by_then, events, survivors, min_cell, most)
        else:
            is_shown = routines.at_least(survivors, 0.5, most, tolerance=0.25)
        self._is_shown = stage.check(is_shown, 0.5, 1.5, axes=2, only_if=[gate])

        bits = _BITS_UNDER_MIN_CELL if min_cell else _BITS
        self.step = min(2.0**-bits, 1 / step_for(_STEPS_OF_AN_EVENT * most))
        survival = curves.survival(places)
        nearest = survival + self.step / 2
        self._survival = stage.open(nearest, self.step, limit=None, where=self._is_shown)
        greenwood = is_shown * curves.greenwood(places, max(min_cell, 1), 2.0 ** -(bits + 4))
        self._greenwood = routines.open_significant(stage, greenwood, bits, 1 / most**2, 1, [gate])

        self._is_unmoved = gate
        if classes.precision.relative:
            # A skipped time does not count, so the verdict tells only of values that are opened.
            lift = is_shown * survival * curves.lift_by_ties(places, classes.is_wide)
            allowed = np.array([[allowed_lift(n)] for n in records.tolist()])
            self._is_unmoved = stage.check(lift / allowed, -1, 1, only_if=[gate])

        self._is_zero = None
        if min_cell:
            # The lowest step is joined to the next. Since k are left, it could hold a single count.
            step = step_of_totals(min_cell)
            is_above = routines.at_least(at_risk, step - 0.5, most + step, tolerance=0.25)
            lifted = at_risk + step * (1 - is_above)
            self._at_risk = stage.open(lifted, step, limit=None, where=self._is_shown)
        else:
            self._at_risk = stage.open(at_risk, 1, limit=None, only_if=[gate])
            # A curve that is above 0 is at least 1 / n.
            self._is_zero = stage.check(survival, -0.5 / most, 0.5 / most, axes=2, only_if=[gate])

    @property
    def ties_matter(self) -> bool:
        """Whether different times that share a class may have moved an opened value by much."""
        return not self._is_unmoved.all_passed

    def opened(self, group: int) -> tuple[CurvePoint | None, ...]:
        """Return one group's points, once the stage is over."""
        survival = self._survival.values[group].tolist()
        greenwood = self._greenwood.values[group].tolist()
        points: list[CurvePoint | None] = []
        for time, is_shown in enumerate(self._is_shown.passed[group]):
            at_risk = self._bounds_at_risk(group, time)
            if is_shown:
                points.append(CurvePoint(survival[time], greenwood[time], at_risk))
            elif self._is_zero is None:
                points.append(None)
            else:
                points.append(
                    CurvePoint(0.0 if self._is_zero.passed[group, time] else None, None, at_risk)
                )
        return tuple(points)

    def _bounds_at_risk(self, group: int, time: int) -> tuple[int, int]:
        n = int(self._records[group])
        if not self._times[time]:
            return n, n
        step = int(self._at_risk.step[group, time])
        least = step * int(self._at_risk.multiples[group, time])
        most = min(least + step - 1, n)
        if self._min_cell and least == step:
            least = self._min_cell
        return least, most


class MedianOpenings:
    """Adds each group's median to a stage."""

    def __init__(
        self,
        stage: Stage,
        curves: ProductLimit,
        classes: FineClasses,
        records: Counts,
        min_cell: int,
        gate: Check,
    ) -> None:
        self._lattice = classes.facts.lattice
        # In a smaller group, whether the curve reaches one half would tell of a few events.
        self._may_have_one = records >= 2 * min_cell
        median = curves.median(classes.values, min_cell)
        is_reached = median.is_reached * self._may_have_one
        self._is_reached = stage.check(is_reached, 0.5, 1.5, axes=1, only_if=[gate])
        self._is_given = self._is_reached
        if min_cell:
            margins = concatenate([median.margins, is_reached[:, None] - 0.5], axis=1)
            self._is_given = stage.check(
                margins, -_NUDGE, records.max() + 1, axes=1, tolerance=_NUDGE / 2, only_if=[gate]
            )
        facts = classes.facts
        # The second bound keeps the opened number within the calculator's bits.
        self._step = max(facts.near, facts.far * 2.0**-60) * 2.0**-_MEDIAN_BITS
        nearest = median.time + self._step / 2
        self._time = stage.open(nearest, self._step, limit=None, where=self._is_given)

    def opened(self, group: int) -> tuple[float | None, bool]:
        """Return one group's median and whether it is withheld, once the stage is over."""
        if not self._is_given.passed[group]:
            return None, bool(self._is_reached.passed[group] or not self._may_have_one[group])
        time = float(self._time.values[group])
        if self._lattice:
            on_lattice = float(self._lattice.at(round(2 * time / self._lattice.step) / 2))
            if abs(on_lattice - time) <= self._step:
                time = on_lattice
        return time, False
