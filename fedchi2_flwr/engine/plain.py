"""A round without masks or keepers, for experiments and as the tests' reference.

It takes the same steps as a secure round, so it opens the same numbers, but without their noise.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fedchi2_flwr.releases.rounds import Round, Total
from fedchi2_flwr.secagg import range_check, squaring, wide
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
    ask = partial(_answer_in_clear, current)
    checked, squares = open_sealed(current, total, _STAND_IN_KEEPERS, ask)
    openings: tuple[bytes, ...] = ()
    if calculation := current.calculation:
        limbs = wide.to_integers(total.sealed[:, -calculation.length :])
        openings = (calculator or PlainCalculator()).calculate(calculation, limbs)
    return Total(plain, total.sealed, checked, squares, len(sources), 0, openings)


def _answer_in_clear(
    current: Round, step: KeeperStep, given: StepInput
) -> dict[int, m.KeeperReply]:
    """Answer for the keepers. Nothing was sealed, so their tags and verdicts can be empty."""
    values = given.total.sealed
    asked = step.asked(given.keepers)
    replies: Sequence[m.KeeperReply]
    if step.reply is m.Tags:
        replies = [m.Tags(b"")] * len(asked)
    elif step.reply is m.Verdict:
        replies = [m.Verdict((b"", b""))]
    elif step.reply is m.Unsealed and current.suppression:
        replies = range_check.shares_in_clear(current.suppression, values[0])
    else:
        forms = current.forms(given.total.plain.view(np.int64), given.checked)
        replies = squaring.shares_in_clear(forms, values)
    return dict(zip(asked, replies, strict=True))
