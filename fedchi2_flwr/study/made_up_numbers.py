"""Whether a study can choose a variable's numbers so that their exact sum spells out counts.

With the aliases 1, 1000 and 10⁶, the digits of the sum are three counts. So are the last digits of
`age + (hiv == 'yes') / 1000`, and those of whole ages that are clipped at 89.9. No list of such
tricks would be complete, so this lists what is safe instead: numbers that the sites *measured*.
They are

- a column, a year, or the days between two dates;
- one of those in another unit, such as `(fahrenheit - 32) / 1.8`;
- a product or ratio of different ones, each at most squared, such as `weight / height ** 2`.

All others are *made up*. Under `min_cell`, their mean and SD are opened only after rounding.
"""

from collections.abc import Sequence

from fedchi2_flwr.study.derivations import Applied, Fixed, FormulaStep, Read
from fedchi2_flwr.study.formulas import ValueType
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

_SHIFTS = ("+", "-")
_SCALINGS = ("*", "/", "negative")


def is_made_up(question: Question, variable: Variable) -> bool:
    """Say whether the study has a hand in a numeric variable's values, beyond their unit."""
    factors = _factors(question, Read(variable, ValueType.NUMBER), may_shift=True)
    return factors is None or len(set(factors)) < len(factors)


def _factors(question: Question, step: FormulaStep, may_shift: bool) -> list[str] | None:
    """Name the columns that a step multiplies or divides, or return None if it does anything else.

    A constant may be added only while the analyst could as well add it to the mean.
    """
    if isinstance(step, Fixed):
        return []
    if isinstance(step, Read):
        variable = step.variable
        if variable.outside == "clip":
            return None
        if any(canonical(str(target)) for target in variable.aliases.values()):
            return None
        if variable.formula is None:
            return [canonical(variable.name)]
        return _factors(question, question.derivations.steps(variable), may_shift)
    if not isinstance(step, Applied):
        return None

    varying = [operand for operand in step.operands if not isinstance(operand, Fixed)]
    if step.operator in ("days_between", "year"):
        return _of_all(question, varying)
    if len(varying) == 1 and step.operator in (*_SHIFTS, *_SCALINGS):
        is_divisor = step.operator == "/" and isinstance(step.operands[0], Fixed)
        if is_divisor or (step.operator in _SHIFTS and not may_shift):
            return None
        return _factors(question, varying[0], may_shift)
    if step.operator in _SCALINGS:
        return _of_all(question, [_unsquared(operand) for operand in varying])
    return None


def _of_all(question: Question, steps: Sequence[FormulaStep]) -> list[str] | None:
    names: list[str] = []
    for step in steps:
        own = _factors(question, step, may_shift=False)
        if own is None:
            return None
        names += own
    return names


def _unsquared(step: FormulaStep) -> FormulaStep:
    if isinstance(step, Applied) and step.operator == "**":
        base, exponent = step.operands
        if isinstance(exponent, Fixed) and exponent.value == 2:
            return base
    return step
