"""A calculation that follows the check for small counts, if the check calls for one.

Theory of operation
-------------------
Some values may be opened only after arithmetic under seal, such as a mean whose count turns out to
be hidden. Most studies have none, and should not wait for the calculator. So the sites always
upload what it would need, and the verdicts of the check decide whether it is used.

Keepers a, b and c have the verdicts, so each works out for itself what is due. The server does the
same from the flags that were opened. It cannot ask for more, and nobody need be told that there is
nothing to do. The sequel comes after the round's other steps and before its programs, with which
it shares nothing: no site but these three hears its results.
"""

from typing import TYPE_CHECKING, Protocol

import numpy as np
from msgspec.structs import replace

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg.keeper import KeeperProgress
from fedchi2_flwr.secagg.keeper_steps import SealedWork
from fedchi2_flwr.secagg.range_check import PASSES, Integers
from fedchi2_flwr.secagg.sealing import Seal
from fedchi2_flwr.wire import messages as m

if TYPE_CHECKING:
    from fedchi2_flwr.secagg.calculator.calculation import Calculation


# Only c learns what the last stage opens, so a and b can tell that it is the last only by counting.
STAGES = 3


class WorkWithSequel(SealedWork, Protocol):
    """What a round asks of the keepers, up to its programs."""

    @property
    def may_have_sequel(self) -> bool:
        """Whether the check can call for one."""

    def sequel(self, checked: Integers) -> "Calculation | None":
        """Return what is to be calculated, given the flags of the check. Its values are unused."""


def due(progress: KeeperProgress, work: WorkWithSequel) -> "Calculation | None":
    """Return the sequel, if the keeper's next exchange belongs to one."""
    if work.suppression is None or not work.may_have_sequel:
        return None
    if len(progress.verdicts) < PASSES or progress.steps_left(work):
        return None
    if progress.workings and progress.workings.stages_done == STAGES:
        return None
    verdicts = [np.frombuffer(verdict, np.bool_) for verdict in progress.verdicts]
    flags, zeros = work.suppression.released(verdicts, np.zeros(work.layout.sealed, np.uint64))
    return work.sequel(np.concatenate([flags, zeros]).astype(np.int64))


def take(
    seal: Seal, progress: KeeperProgress, work: WorkWithSequel, instruction: m.Calculate
) -> tuple[KeeperProgress, m.Calculated]:
    """Take the keeper's next exchange of the sequel, or raise MessageError if none is due."""
    from fedchi2_flwr.secagg.calculator.workings import take_exchange

    sequel = due(progress, work)
    if sequel is None or instruction.keepers != progress.checkers:
        raise MessageError("Calculate is out of order")
    workings, reply = take_exchange(
        seal, progress.workings, sequel, work.layout.sealed, instruction
    )
    return replace(progress, workings=workings), reply
