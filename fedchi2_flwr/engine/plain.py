"""A round without masks or keepers, for experiments and as the tests' reference.

It takes the same steps as a secure round, so it opens the same numbers.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedchi2_flwr.releases.rounds import Round, Total
from fedchi2_flwr.secagg import range_check, rounding, squaring, wide
from fedchi2_flwr.secagg.calculator.plain_run import PlainCalculator
from fedchi2_flwr.secagg.keeper_steps import KeeperStep, StepInput, open_sealed
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.study.question import Source
from fedchi2_flwr.wire import messages as m

_STAND_IN_KEEPERS = (0, 1, 2)


def plain_total(
    current: Round, sources: Sequence[Source], calculator: PlainCalculator | None = None
) -> Total:
    """Return what a secure round would open of the sources' values.

    A program can keep values from one round to the next, so its rounds need the same `calculator`.
    """
    total = Vectors.zeros(current.layout)
    for source in sources:
        total.add(current.contribute(source))
    plain = total.plain.view(np.int64)
    current.raise_if_flagged(plain)
    ask = _KeepersInClear(current).answer
    checked, squares = open_sealed(current, total, _STAND_IN_KEEPERS, ask)
    openings: tuple[bytes, ...] = ()
    if calculation := current.calculation:
        limbs = wide.to_integers(total.sealed[:, calculation.stretch])
        openings = (calculator or PlainCalculator()).calculate(calculation, limbs)
    opened = Total(plain, total.sealed, checked, squares, len(sources), 0, openings)
    if sequel := current.sequel(checked):
        limbs = wide.to_integers(total.sealed[:, sequel.stretch])
        return replace(opened, sequel=PlainCalculator().calculate(sequel, limbs))
    return opened


class _KeepersInClear:
    """Stands in for the keepers. Nothing was sealed, so their tags and verdicts can be empty."""

    def __init__(self, current: Round) -> None:
        self._round = current
        self._step_bits = np.zeros(0, np.int64)

    def answer(self, step: KeeperStep, given: StepInput) -> dict[int, m.KeeperReply]:
        return dict(zip(step.asked(given.keepers), self._replies(step, given), strict=True))

    def _replies(self, step: KeeperStep, given: StepInput) -> Sequence[m.KeeperReply]:
        values = given.total.sealed
        if step.reply is m.Tags:
            return [m.Tags(b"")] * 2
        if step.reply is m.Verdict:
            return [m.Verdict((b"", b""))]
        if step.reply is m.Unsealed and self._round.suppression:
            return range_check.shares_in_clear(self._round.suppression, values[0])
        if step.reply is m.SquareShares:
            forms = self._round.forms(given.total.plain.view(np.int64), given.checked)
            self._step_bits = squaring.weighted_step_bits(forms)
            return squaring.shares_in_clear(forms, values)
        instruction = step.build(given, step.takers[0])
        if isinstance(instruction, m.Cut):
            # The answer itself takes the place of a's lookup, for c to pass on.
            step_bits = rounding.in_batch(self._step_bits, given.batch)
            return [m.Lookup(rounding.rounded_in_clear(instruction.z, step_bits)), m.Lookup(b"")]
        from_a, _ = given.replies_of(m.Lookup)
        return [m.Rounded(from_a.box)]
