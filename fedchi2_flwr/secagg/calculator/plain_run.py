"""A program on plain numbers, with nothing sealed.

On floats it is the reference for the keepers' work. On decimals it has as many digits as they have.
"""

import decimal
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.calculator import ring
from fedchi2_flwr.secagg.calculator.calculation import (
    Calculation,
    Openings,
    encoded_results,
    outcomes,
)
from fedchi2_flwr.secagg.calculator.program import Program, Stage
from fedchi2_flwr.secagg.calculator.schedule import Schedule
from fedchi2_flwr.secagg.calculator.sealed_array import Array, ArrayKind, Sealed

T = TypeVar("T")

# As in the keepers' ring, a series that diverges is no error. It only fails its check.
_ARITHMETIC = decimal.Context(prec=116, traps=[])
_as_decimals = np.frompyfunc(Decimal, 1, 1)
_rounded_down = np.frompyfunc(math.floor, 1, 1)
_whole_units = np.frompyfunc(lambda x: math.floor(x) if math.isfinite(x) else x, 1, 1)


class PlainCalculator:
    """Does the keepers' work on totals that are known. It holds the registers of one study."""

    def __init__(self, on_floats: bool = False) -> None:
        self._on_floats = on_floats
        self._registers: dict[str, Array] = {}

    def calculate(self, calculation: Calculation, limbs: Array) -> Openings:
        """Take every stage that follows a sum, and return all that has been opened by then."""
        openings = calculation.earlier
        with decimal.localcontext(_ARITHMETIC), np.errstate(all="ignore"):
            unit = self._numbers(2.0**-ring.FRACTION_BITS)
            for register, total in calculation.totals(limbs).items():
                self._registers[register] = np.asarray(self._numbers(total) * unit)
            while schedule := calculation.schedule(openings):
                openings += (self._take(schedule),)
        return openings

    def _take(self, schedule: Schedule) -> bytes:
        values: dict[Sealed, Array] = {}
        for array in schedule.arrays:
            if array.kind is ArrayKind.REGISTER:
                values[array] = self._registers[schedule.registers[array]]
            else:
                values[array] = self._value(array, [values[operand] for operand in array.operands])
        self._registers |= {register: values[kept] for register, kept in schedule.kept.items()}
        for stage in schedule.stages:
            self._fill_in(stage, values)
        return encoded_results(schedule.stages)

    def _value(self, array: Sealed, operands: list[Array]) -> Array:
        if array.public is None:
            return self._numbers(array.function(*operands))
        public = self._numbers(array.public)
        if array.kind is ArrayKind.FLOOR:
            return self._numbers(_whole_units(operands[0] / public))
        return self._numbers(array.function(*operands, public))

    def _fill_in(self, stage: Stage, values: dict[Sealed, Array]) -> None:
        for check in stage.checks:
            shares = np.asarray(values[check.value] / self._numbers(check.width), float)
            is_inside = (shares >= 0) & (shares < 1)
            verdicts = is_inside.reshape(*check.passed.shape, -1).all(axis=-1)
            check.passed = np.asarray(verdicts & all(gate.all_passed for gate in check.only_if))
        for opening in stage.openings:
            steps = np.asarray(values[opening.value] / self._numbers(opening.step))
            opening.multiples = np.zeros(steps.shape, object)
            opening.multiples[opening.is_open] = _rounded_down(steps[opening.is_open])

    def _numbers(self, values: ArrayLike) -> Array:
        if self._on_floats:
            return np.asarray(values, float)
        return np.asarray(_as_decimals(np.asarray(values, object)), object)


def run_in_clear(
    start: Callable[[], Program[T]], sites: Sequence[Any], on_floats: bool = True
) -> T:
    """Return what a program ends with, for sites whose data its sums' `terms` take."""
    calculator = PlainCalculator(on_floats)
    openings: Openings = ()
    while (done := outcomes([start], openings)) is None:
        calculation = Calculation([start], openings)
        limbs = sum(wide.to_integers(calculation.upload(site)) for site in sites)
        openings = calculator.calculate(calculation, np.asarray(limbs))
    outcome: T = done[0]
    return outcome
