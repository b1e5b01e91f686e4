"""The keepers' steps: who does what to a sealed total, and in which order.

Theory of operation
-------------------
Once a sum is complete, its sealed part is worked on in up to eight exchanges. The first five are
the check for small counts (`range_check`), and take place under `min_cell`. The last three
open a statistic (`squaring` and `rounding`), and take place if the round has one.

    step      taken by         works on                   gives
    tag       a, b             z, which only a is sent    tags, for c
    judge     c                the tags of a and b        a verdict, for a and b
    tag       a, b             c's verdict                tags, for c
    judge     c                the tags of a and b        a verdict, for a and b
    unseal    a, b, spares     c's verdict                shares of what passed, for the server
    square    every keeper     the total and what passed  shares of z', the sealed statistic
    cut       a, b             z'                         lookups, for the others
    resolve   c, spares        the lookups of a and b     the rounded statistic, for the server

Keepers never talk to each other directly: the server passes the replies to one step on to those
who take the next. A *spare* is a fourth or fifth keeper. It has no part in the check, and is only
told when that is over.

From `square` on, those who leave are struck off the list, and the others move up. So if a or b is
silent in `cut`, it is asked again of the new a and b. While there is a spare, a and b cannot know
that they are done, and so `resolve` goes to them too. The last two steps are taken once for each
batch of outputs.

This module is the one description of that order. `open_sealed` is the server's way through it, and
`keeper.take` a keeper's. The engines differ only in how a step reaches the keepers:

- Under stock Flower, the server sends each keeper the instruction that the step builds.
- In a federation, the analyst passes on the signed replies, and each keeper builds that same
  instruction for itself.
- The plain engine answers for the keepers, from values that were never sealed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.secagg import range_check, rounding, squaring, wide
from fedchi2_flwr.secagg.range_check import Integers, Suppression
from fedchi2_flwr.secagg.sealing import MIN_KEEPERS, KeepersLostError
from fedchi2_flwr.secagg.squaring import Form
from fedchi2_flwr.secagg.vectors import SEALED_BYTES, Layout, Vectors
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Ids
from fedchi2_flwr.wire.federation_messages import StepName

R = TypeVar("R")


class KeeperRole(Enum):
    """A keeper's part in the steps. The value is its place in the list."""

    A = 0
    B = 1
    C = 2
    SPARE = 3

    @classmethod
    def of(cls, keeper: int, keepers: Ids) -> "KeeperRole":
        """Return the role of one of the `keepers`, who are listed as a, b, c and the spares."""
        return cls(min(keepers.index(keeper), cls.SPARE.value))


class SealedWork(Protocol):
    """What a round asks of the keepers. It is public, and every party derives it from the plan."""

    @property
    def layout(self) -> Layout:
        """How many values the sum has."""

    @property
    def suppression(self) -> Suppression | None:
        """The rule for small counts, if there is a check."""

    @property
    def has_squares(self) -> bool:
        """Whether a statistic is opened."""

    def forms(self, plain: Integers, checked: Integers) -> Sequence[Form]:
        """Return the sums of squares, given the open part of the total and what passed."""


@dataclass(frozen=True, eq=False)
class StepInput:
    """All that a step's instructions are built from. The server knows all of it.

    Attributes
    ----------
    keepers
        Those who are still there, listed as a, b, c and the spares.
    total
        The sum, whose sealed part is z.
    replies
        The replies to the step before: those of a and b in that order, that of c, or shares that
        add up to z'.
    batch
        Which of the outputs are being rounded.
    """

    keepers: Ids
    total: Vectors = field(repr=False)
    replies: Sequence[m.KeeperReply] = field(repr=False)
    batch: int = 0

    def replies_of(self, kind: type[R]) -> list[R]:
        """Return the replies, as the type that the step before gave them."""
        return [reply for reply in self.replies if isinstance(reply, kind)]

    @cached_property
    def checked(self) -> Integers:
        """What the check opened, if the replies are the last of a check. Otherwise nothing."""
        shares = self.replies_of(m.Unsealed)
        return range_check.combine(*shares) if shares else np.zeros(0, np.int64)


@dataclass(frozen=True)
class KeeperStep:
    """One exchange with the keepers.

    Attributes
    ----------
    name
        What messages, logs and progress reports call it.
    takers
        Who is asked.
    instruction, reply
        The types of the two messages.
    build
        Makes the instruction for one of the takers.
    after
        The step whose replies it works on, if there is one.
    is_for_all_beside_spares
        Whether every keeper is asked, as long as there is a spare.
    """

    name: StepName
    takers: tuple[KeeperRole, ...]
    instruction: type[m.KeeperInstruction]
    reply: type[m.KeeperReply]
    build: Callable[[StepInput, KeeperRole], m.KeeperInstruction]
    after: "KeeperStep | None" = None
    is_for_all_beside_spares: bool = False

    def is_taken_by(self, role: KeeperRole, keepers: Ids) -> bool:
        """Say whether the one of the `keepers` who has this role takes the step."""
        has_spare = len(keepers) > MIN_KEEPERS
        return role in self.takers or (self.is_for_all_beside_spares and has_spare)

    def asked(self, keepers: Ids) -> list[int]:
        """Return those of the `keepers` who take this step."""
        return [each for each in keepers if self.is_taken_by(KeeperRole.of(each, keepers), keepers)]

    @property
    def needed(self) -> list[KeeperRole]:
        """Those whose replies the next step works on. A spare's is empty."""
        return [role for role in self.takers if role is not KeeperRole.SPARE]


def _first_tag(given: StepInput, role: KeeperRole) -> m.Tag:
    low_words = given.total.sealed[0]
    z = low_words.astype("<u8").tobytes() if role is KeeperRole.A else b""
    return m.Tag(given.keepers, z, verdict=b"")


def _second_tag(given: StepInput, role: KeeperRole) -> m.Tag:
    (verdict,) = given.replies_of(m.Verdict)
    return m.Tag(given.keepers, b"", verdict.boxes[role.value])


def _judge(given: StepInput, _: KeeperRole) -> m.Judge:
    from_a, from_b = given.replies_of(m.Tags)
    return m.Judge(given.keepers, (from_a.box, from_b.box))


def _unseal(given: StepInput, role: KeeperRole) -> m.Unseal:
    (verdict,) = given.replies_of(m.Verdict)
    box = b"" if role is KeeperRole.SPARE else verdict.boxes[role.value]
    return m.Unseal(given.keepers, box)


def _square(given: StepInput, _: KeeperRole) -> m.Square:
    checked = given.checked.astype("<i8").tobytes()
    return m.Square(given.keepers, given.total.to_bytes(), checked)


def _cut(given: StepInput, _: KeeperRole) -> m.Cut:
    shares = given.replies_of(m.SquareShares)
    layout = Layout(0, len(shares[0].values) // SEALED_BYTES)
    z = Vectors.zeros(layout)
    for share in shares:
        z.add(Vectors.from_bytes(share.values, layout))
    return m.Cut(given.keepers, wide.to_bytes(rounding.in_batch(z.sealed, given.batch)))


def _resolve(given: StepInput, role: KeeperRole) -> m.Resolve:
    if role in _A_AND_B:
        return m.Resolve(given.keepers, (b"", b""))
    from_a, from_b = given.replies_of(m.Lookup)
    return m.Resolve(given.keepers, (from_a.box, from_b.box))


_A_AND_B = (KeeperRole.A, KeeperRole.B)
_C = (KeeperRole.C,)
_ALL_BUT_C = (KeeperRole.A, KeeperRole.B, KeeperRole.SPARE)
_JUDGES = (KeeperRole.C, KeeperRole.SPARE)
_ALL = tuple(KeeperRole)

FIRST_TAG = KeeperStep("tag", _A_AND_B, m.Tag, m.Tags, _first_tag)
FIRST_JUDGE = KeeperStep("judge", _C, m.Judge, m.Verdict, _judge, after=FIRST_TAG)
SECOND_TAG = KeeperStep("tag", _A_AND_B, m.Tag, m.Tags, _second_tag, after=FIRST_JUDGE)
SECOND_JUDGE = KeeperStep("judge", _C, m.Judge, m.Verdict, _judge, after=SECOND_TAG)
UNSEAL = KeeperStep("unseal", _ALL_BUT_C, m.Unseal, m.Unsealed, _unseal, after=SECOND_JUDGE)
SQUARE_WHAT_PASSED = KeeperStep("square", _ALL, m.Square, m.SquareShares, _square, after=UNSEAL)
SQUARE = KeeperStep("square", _ALL, m.Square, m.SquareShares, _square)
CUT = KeeperStep("cut", _A_AND_B, m.Cut, m.Lookup, _cut, after=SQUARE)
RESOLVE = KeeperStep(
    "resolve", _JUDGES, m.Resolve, m.Rounded, _resolve, after=CUT, is_for_all_beside_spares=True
)

_CHECK = (FIRST_TAG, FIRST_JUDGE, SECOND_TAG, SECOND_JUDGE, UNSEAL)


def steps_of(work: SealedWork) -> tuple[KeeperStep, ...]:
    """Return the steps that follow a round's sum, in the only order that a keeper accepts."""
    if work.suppression and work.has_squares:
        return (*_CHECK, SQUARE_WHAT_PASSED, CUT, RESOLVE)
    if work.suppression:
        return _CHECK
    if work.has_squares:
        return (SQUARE, CUT, RESOLVE)
    return ()


# An engine's way to put a step to the keepers. It returns the replies that came, by keeper.
AskKeepers = Callable[[KeeperStep, StepInput], Mapping[int, m.KeeperReply]]


def open_sealed(
    work: SealedWork, total: Vectors, keepers: Ids, ask: AskKeepers
) -> tuple[Integers, list[NDArray[Any]]]:
    """Take the keepers through a round's steps.

    Return what passed the check for small counts, and each form's outputs as Python integers.
    Raise KeepersLostError if a step lacks a reply that it needs.
    """
    given = StepInput(keepers, total, replies=[])
    for step in steps_of(work):
        if len(given.keepers) < MIN_KEEPERS:
            raise KeepersLostError.leaving(len(given.keepers))
        if step.reply is m.SquareShares:
            return given.checked, _open_squares(work, step, given, ask)
        given = _check_step(step, given, ask)
    return given.checked, []


def _check_step(step: KeeperStep, given: StepInput, ask: AskKeepers) -> StepInput:
    """Take one step of the check, and return the input to the next."""
    replies = ask(step, given)
    needed = [given.keepers[role.value] for role in step.needed]
    if not replies.keys() >= set(needed):
        raise KeepersLostError("a keeper left during the check for small counts")
    # Only a spare can be silent here, so a, b and c keep their places in the list.
    keepers = _still_there(step, given.keepers, replies)
    return StepInput(keepers, given.total, [replies[keeper] for keeper in needed])


def _open_squares(
    work: SealedWork, step: KeeperStep, given: StepInput, ask: AskKeepers
) -> list[NDArray[Any]]:
    # The forms come first: if the study's settings do not fit the total, the analyst is told why,
    # where a keeper could only refuse.
    forms = work.forms(given.total.plain.view(np.int64), given.checked)
    replies = ask(step, given)
    shares = {k: reply for k, reply in replies.items() if isinstance(reply, m.SquareShares)}
    step_bits = squaring.weighted_step_bits(forms)
    z = squaring.combine(given.keepers, shares, len(step_bits))

    keepers = _still_there(step, given.keepers, replies)
    opened = []
    for batch in range(rounding.batch_count(step_bits)):
        sealed = StepInput(keepers, given.total, [m.SquareShares(wide.to_bytes(z))], batch)
        keepers, rounded = _round(sealed, ask)
        own_z, own_bits = rounding.in_batch(z, batch), rounding.in_batch(step_bits, batch)
        opened.append(rounding.opened(own_z, own_bits, rounded))
    return squaring.by_form(forms, np.concatenate(opened))


def _round(given: StepInput, ask: AskKeepers) -> tuple[Ids, list[m.Rounded]]:
    """Have one batch rounded. Return the keepers who are left, and the judges' replies."""
    while True:
        if len(given.keepers) < MIN_KEEPERS:
            raise KeepersLostError.leaving(len(given.keepers))
        lookups = ask(CUT, given)
        keepers = _still_there(CUT, given.keepers, lookups)
        if keepers == given.keepers:
            break
        given = replace(given, keepers=keepers)

    a, b, *judges = keepers
    replies = ask(RESOLVE, replace(given, replies=[lookups[a], lookups[b]]))
    keepers = _still_there(RESOLVE, keepers, replies)
    of_judges = [replies.get(judge) for judge in judges]
    rounded = [reply for reply in of_judges if isinstance(reply, m.Rounded)]
    if not rounded:
        raise KeepersLostError.leaving(len(keepers))
    return keepers, rounded


def _still_there(step: KeeperStep, keepers: Ids, replies: Mapping[int, m.KeeperReply]) -> Ids:
    silent = set(step.asked(keepers)) - replies.keys()
    return tuple(keeper for keeper in keepers if keeper not in silent)
