"""One keeper's way through the steps of `keeper_steps`, under either protocol.

`take` maps a keeper's progress and an instruction to its new progress and a reply. A keeper takes
each of its steps once and in order, and nobody changes places during the check. So the
check for small counts cannot be skipped, and no total is squared twice. The one step that can come
again is `cut`, with a new partner in place of one who left.

A keeper believes the values in its instructions. In a federation it has built them itself, from
signed evidence. Under stock Flower, z and what passed the check are the server's word.
"""

import numpy as np
from msgspec.structs import replace

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import range_check, rounding, squaring
from fedchi2_flwr.secagg.calculator.keeper_memory import Workings
from fedchi2_flwr.secagg.keeper_steps import (
    CUT,
    RESOLVE,
    KeeperRole,
    KeeperStep,
    SealedWork,
    steps_of,
)
from fedchi2_flwr.secagg.range_check import Bits, Checkers, Suppression
from fedchi2_flwr.secagg.sealing import MIN_KEEPERS, Seal
from fedchi2_flwr.secagg.vectors import PLAIN_BYTES, Layout, Vectors
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Ids, Opaque


class KeeperProgress(Opaque, frozen=True):
    """How far a keeper has got with one sealed sum.

    Attributes
    ----------
    role, keepers
        Its own role, and the ids of a, b, c and the spares. Only a departure changes them.
    steps_taken
        How many of the round's steps are behind it, whoever took them.
    share
        For a and b, the share of the values. For c, zeros in its place.
    verdicts
        One for each pass of the check so far, with a byte for each group.
    step_bits, batch
        Once it has squared: a byte for each output, and which of them are being rounded.
    workings
        What it carries through a `sequel`.
    """

    role: KeeperRole
    keepers: Ids
    steps_taken: int = 0
    share: bytes = b""
    verdicts: tuple[bytes, ...] = ()
    step_bits: bytes = b""
    batch: int = 0
    workings: Workings | None = None

    @property
    def checkers(self) -> Checkers:
        """The ids of a, b and c."""
        a, b, c, *_ = self.keepers
        return a, b, c

    def steps_left(self, work: SealedWork) -> list[KeeperStep]:
        """Return the steps that this keeper has yet to take, the next one first."""
        ahead = steps_of(work)[self.steps_taken :]
        return [step for step in ahead if step.is_taken_by(self.role, self.keepers)]


def begin(me: int, keepers: Ids) -> KeeperProgress:
    """Return a keeper's progress before its first step. `keepers` are a, b, c and the spares."""
    _check_list(me, keepers)
    return KeeperProgress(KeeperRole.of(me, keepers), keepers)


def take(
    seal: Seal, progress: KeeperProgress, work: SealedWork, instruction: m.KeeperInstruction
) -> tuple[KeeperProgress, m.KeeperReply]:
    """Take the keeper's next step, or raise MessageError if the instruction is for another."""
    step = _step_for(seal.me, progress, work, instruction)
    _check_list(seal.me, instruction.keepers)
    if not set(instruction.keepers) <= set(seal.dealers) <= seal.secrets.seeds.keys():
        raise MessageError("a keeper was asked to work with keepers that are not in the sum")
    # Keepers can leave, but none can join or change places.
    still_there = tuple(keeper for keeper in progress.keepers if keeper in instruction.keepers)
    if instruction.keepers != still_there:
        raise MessageError("the keepers changed between two steps")

    reply: m.KeeperReply
    if isinstance(instruction, m.Square | m.Cut | m.Resolve):
        role = KeeperRole.of(seal.me, instruction.keepers)
        progress = replace(progress, role=role, keepers=instruction.keepers)
        progress, reply = _opening_step(seal, progress, work, instruction)
    else:
        progress, reply = _check_step(seal, progress, work, instruction)

    steps = steps_of(work)
    progress = replace(progress, steps_taken=steps.index(step) + 1)
    next_batch = progress.batch + 1
    if not progress.steps_left(work) and next_batch < rounding.batch_count(_step_bits(progress)):
        progress = replace(progress, steps_taken=steps.index(CUT), batch=next_batch)
    return progress, reply


def _step_for(
    me: int, progress: KeeperProgress, work: SealedWork, instruction: m.KeeperInstruction
) -> KeeperStep:
    """Return the step that an instruction stands for, if the keeper may take it now."""
    due = next(iter(progress.steps_left(work)), None)
    if isinstance(instruction, m.Cut):
        pair = CUT.asked(instruction.keepers)
        # Each pair cuts once, since its boxes have one key.
        is_new_pair = pair != CUT.asked(progress.keepers)
        if me in pair and (due is CUT or (due is RESOLVE and is_new_pair)):
            return CUT
    elif due and isinstance(instruction, due.instruction):
        return due
    raise MessageError(f"{type(instruction).__name__} is out of order")


def _check_list(me: int, keepers: Ids) -> None:
    are_different = len(set(keepers)) == len(keepers)
    if not are_different or len(keepers) < MIN_KEEPERS or me not in keepers:
        raise MessageError("opening a seal takes three different keepers, this one among them")


def _check_step(
    seal: Seal,
    progress: KeeperProgress,
    work: SealedWork,
    instruction: m.Tag | m.Judge | m.Unseal,
) -> tuple[KeeperProgress, m.KeeperReply]:
    """Take one step of the check for small counts."""
    suppression = work.suppression
    if suppression is None or instruction.keepers[:MIN_KEEPERS] != progress.checkers:
        raise MessageError("the check for small counts takes the same three keepers throughout")
    if progress.role is KeeperRole.SPARE:
        return progress, m.Unsealed(b"", b"")

    if not progress.steps_taken:
        share = _first_share(seal, progress, instruction, work.layout.sealed)
        progress = replace(progress, share=share.astype("<u8").tobytes())
    elif not isinstance(instruction, m.Judge):
        progress = _with_verdict_of_c(seal, progress, instruction.verdict)

    if isinstance(instruction, m.Tag):
        return progress, _tag(seal, progress, suppression)
    if isinstance(instruction, m.Judge):
        return _judge(seal, progress, suppression, instruction)
    flags, released = suppression.released(_verdicts(progress), _share(progress))
    return replace(progress, share=b""), range_check.unseal(
        seal, progress.checkers, flags, released
    )


def _first_share(
    seal: Seal, progress: KeeperProgress, instruction: m.Tag | m.Judge | m.Unseal, length: int
) -> Words:
    a, _, _ = progress.checkers
    if not isinstance(instruction, m.Tag):
        return np.zeros(length, np.uint64)
    if progress.role is KeeperRole.A:
        return range_check.share_of_a(seal, instruction.z, length)
    return range_check.share_of_b(seal, a, length)


def _with_verdict_of_c(seal: Seal, progress: KeeperProgress, box: bytes) -> KeeperProgress:
    _, _, c = progress.checkers
    verdict = range_check.open_box(seal, c, len(progress.verdicts), box)
    return replace(progress, verdicts=(*progress.verdicts, verdict))


def _tag(seal: Seal, progress: KeeperProgress, suppression: Suppression) -> m.Tags:
    probe = suppression.probe(_verdicts(progress), _share(progress))
    return range_check.tag(seal, progress.checkers, len(progress.verdicts), probe)


def _judge(
    seal: Seal, progress: KeeperProgress, suppression: Suppression, instruction: m.Judge
) -> tuple[KeeperProgress, m.Verdict]:
    probe = suppression.probe(_verdicts(progress), _share(progress))
    number = len(progress.verdicts)
    verdict, reply = range_check.judge(seal, progress.checkers, number, probe, instruction.tags)
    return replace(progress, verdicts=(*progress.verdicts, verdict)), reply


def _opening_step(
    seal: Seal,
    progress: KeeperProgress,
    work: SealedWork,
    instruction: m.Square | m.Cut | m.Resolve,
) -> tuple[KeeperProgress, m.KeeperReply]:
    """Take one of the steps that open a statistic."""
    if isinstance(instruction, m.Square):
        return _square(seal, progress, work, instruction)
    if isinstance(instruction, m.Cut):
        return progress, rounding.cut(seal, instruction, _step_bits(progress), progress.batch)
    if progress.role not in RESOLVE.takers:
        return progress, m.Rounded(b"")
    return progress, rounding.resolve(seal, instruction, _step_bits(progress), progress.batch)


def _square(
    seal: Seal, progress: KeeperProgress, work: SealedWork, instruction: m.Square
) -> tuple[KeeperProgress, m.SquareShares]:
    """The keeper derives the weights and steps itself, so the server cannot choose what opens."""
    total = Vectors.from_bytes(instruction.total, work.layout)
    checked_layout = Layout(len(instruction.checked) // PLAIN_BYTES)
    checked = Vectors.from_bytes(instruction.checked, checked_layout).plain
    forms = work.forms(total.plain.view(np.int64), checked.view(np.int64))
    step_bits = squaring.weighted_step_bits(forms).astype(np.uint8).tobytes()
    reply = squaring.shares(seal, instruction, total.sealed, forms)
    return replace(progress, step_bits=step_bits), reply


def _step_bits(progress: KeeperProgress) -> rounding.StepBits:
    return np.frombuffer(progress.step_bits, np.uint8).astype(np.int64)


def _share(progress: KeeperProgress) -> Words:
    return np.frombuffer(progress.share, "<u8")


def _verdicts(progress: KeeperProgress) -> list[Bits]:
    return [np.frombuffer(verdict, np.bool_) for verdict in progress.verdicts]
