"""One keeper's way through the stages of a calculation, and the server's.

Theory of operation
-------------------
Three keepers take part, the same for every sum of a study. Keepers a and b hold the halves of each
sealed array. Keeper c holds nothing: it deals for products, and resolves the lookups.

A product is Beaver's, from "Efficient Multiparty Protocols Using Circuit Randomization". For the
factors x and y there are random masks u and v, and their product w. Keeper a derives its halves of
all three from a key that it shares with c. Keeper b does the same for u and v, and c sends it the
half of w that fits. Then a and b show each other x - u and y - v, which look random to both, and

    x y = (x - u)(y - v) + (x - u) v + u (y - v) + w

is a sum of terms whose halves they have. Keeper c knows the masks, and never sees what they mask.

Everything between keepers travels in boxes. Their keys depend on the number of the stage and of the
exchange, on all that was opened before, and on the stage's public numbers. A keeper takes each
exchange once and in order. So no mask serves twice, and keepers who were told different things
cannot read each other.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.calculator import lookup, ring, stage_results
from fedchi2_flwr.secagg.calculator.calculation import Calculation, Openings, encoded_results
from fedchi2_flwr.secagg.calculator.keeper_memory import Workings
from fedchi2_flwr.secagg.calculator.schedule import Schedule
from fedchi2_flwr.secagg.calculator.sealed_array import Array, ArrayKind, Sealed
from fedchi2_flwr.secagg.primitives import Use, decrypt, derive_several, encrypt
from fedchi2_flwr.secagg.sealing import MIN_KEEPERS, Seal
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Ids

_ITEMS = msgspec.msgpack.Decoder(list[bytes])


def take_exchange(
    seal: Seal,
    workings: Workings | None,
    calculation: Calculation,
    sealed_length: int,
    instruction: m.Calculate,
) -> tuple[Workings, m.Calculated]:
    """Take a keeper's next exchange."""
    workings = workings or Workings(instruction.keepers)
    _check_trio(seal, workings.trio, instruction.keepers)
    if not workings.exchange:
        workings.check_openings(instruction.openings)
        workings = replace(workings, openings=instruction.openings)
    schedule = calculation.schedule(workings.openings)
    if schedule is None:
        raise MessageError("Calculate is out of order")
    if not workings.exchange and workings.openings == calculation.earlier:
        workings = _with_totals(seal, workings, calculation, sealed_length, instruction.z)

    _, _, c = workings.trio
    role = _Dealer if seal.me == c else _Holder
    workings, reply = role(seal, workings, schedule, instruction.boxes).take()
    if workings.exchange + 1 < schedule.exchanges:
        return replace(workings, exchange=workings.exchange + 1), reply
    return replace(workings, stages_done=workings.stages_done + 1, exchange=0), reply


# An engine's way to send each of the trio its instruction. It returns all three replies or raises.
AskTrio = Callable[[Mapping[int, m.Calculate]], Mapping[int, m.Calculated]]


def calculate(calculation: Calculation, total: Vectors, trio: Ids, ask: AskTrio) -> Openings:
    """Take the keepers through every stage that follows a sum, and return all that is open."""
    openings = calculation.earlier
    replies: Mapping[int, m.Calculated] = {}
    while schedule := calculation.schedule(openings):
        for _ in range(schedule.exchanges):
            replies = ask(
                {me: instruction_for(me, trio, calculation, total, replies) for me in trio}
            )
        *earlier, _ = opened = replies[trio[-1]].openings or (b"",)
        if tuple(earlier) != openings:
            raise MessageError("the keepers' answers contradict each other")
        openings = opened
    return openings


def instruction_for(
    me: int,
    trio: Ids,
    calculation: Calculation,
    total: Vectors,
    replies: Mapping[int, m.Calculated],
) -> m.Calculate:
    """Return a keeper's instruction, given the replies to the exchange before, if there was one."""
    a, _, c = trio
    if not replies:
        z = total.sealed[:, calculation.stretch] if me == a else wide.zeros(0)
        return m.Calculate(trio, calculation.earlier, Vectors(total.plain[:0], z).to_bytes(), {})
    boxes = {sender: reply.boxes[me] for sender, reply in replies.items() if me in reply.boxes}
    openings = replies[c].openings if c in replies else ()
    return m.Calculate(trio, openings, b"", boxes)


def _check_trio(seal: Seal, trio: Ids, asked: Ids) -> None:
    are_three = len(set(trio)) == len(trio) == MIN_KEEPERS
    if asked != trio or not are_three or seal.me not in trio:
        raise MessageError("a calculation takes the same three keepers throughout")
    if not set(trio) <= set(seal.dealers) <= seal.secrets.seeds.keys():
        raise MessageError("a keeper was asked to work with keepers that are not in the sum")


def _with_totals(
    seal: Seal, workings: Workings, calculation: Calculation, sealed_length: int, z: bytes
) -> Workings:
    """Split a new sum as `range_check` does: a takes v + r_a, and b takes -r_a."""
    a, b, _ = workings.trio
    length = calculation.length

    def mask(keeper: int) -> Words:
        return seal.mask(keeper, sealed_length)[:, calculation.stretch]

    if seal.me == a:
        half = Vectors.from_bytes(z, Layout(0, length)).sealed.copy()
        for keeper in seal.secrets.channels:
            wide.subtract_from(half, mask(keeper))
    elif seal.me == b:
        half = wide.subtract_from(wide.zeros(length), mask(a))
    else:
        return workings
    totals = calculation.totals(ring.lifted(wide.to_integers(half), is_a=seal.me == a))
    registers = {
        name: held for name, held in workings.registers.items() if not calculation.is_replaced(name)
    }
    registers |= {name: ring.to_bytes(ring.reduced(total)) for name, total in totals.items()}
    return replace(workings, registers=registers)


class _Turn:
    """One keeper in one exchange: its keys, and the boxes that it gets and sends."""

    def __init__(
        self, seal: Seal, workings: Workings, schedule: Schedule, boxes: Mapping[int, bytes]
    ) -> None:
        self.workings = workings
        self.schedule = schedule
        self.exchange = workings.exchange
        self.a, self.b, self.c = workings.trio
        self.me = seal.me
        self._salt = seal.secrets.salt
        view = (workings.trio, seal.dealers, workings.openings, schedule.fingerprint)
        digest = hashlib.sha256(codec.encode(view)).digest()
        self._secrets = {
            peer: seal.key_with(peer, Use.STAGE, workings.stages_done, bound_to=digest)
            for peer in workings.trio
            if peer != seal.me
        }
        self.outgoing: dict[int, list[bytes]] = {peer: [] for peer in self._secrets}
        self.incoming = {peer: self._opened(peer, boxes.get(peer, b"")) for peer in self._secrets}

    def keys(self, peer: int, array: Sealed, use: Use) -> Sequence[bytes]:
        """Return three keys for one array, which only this keeper and `peer` have."""
        return derive_several(3, self._secrets[peer], self._salt, use, self.schedule.number[array])

    def masks(self, peer: int, product: Sealed) -> tuple[Array, Array]:
        """Return the halves of u and v that c shares with one of the others."""
        x, y = product.operands
        for_x, for_y, _ = self.keys(peer, product, Use.STAGE_TRIPLE)
        return ring.uniform(for_x, x.shape), ring.uniform(for_y, y.shape)

    def half_of_w(self, peer: int, product: Sealed) -> Array:
        """Return a's half of u v, which a and c derive."""
        *_, key = self.keys(peer, product, Use.STAGE_TRIPLE)
        return ring.uniform(key, product.shape)

    def cover(self, peer: int, floor: Sealed) -> Array:
        """Return the words by which b and c hide from a what c sends it of a floor."""
        key, *_ = self.keys(peer, floor, Use.STAGE_FLOOR)
        return stage_results.random_words(key, floor.size)

    def reply(self, openings: Openings = ()) -> m.Calculated:
        """Put what the keeper sends in boxes. After the last exchange there are none."""
        if self.exchange + 1 == self.schedule.exchanges:
            return m.Calculated({}, openings)
        boxes = {
            peer: encrypt(self._box_key(peer, self.me, self.exchange), codec.encode(items))
            for peer, items in self.outgoing.items()
        }
        return m.Calculated(boxes, openings)

    def _opened(self, peer: int, box: bytes) -> Iterator[bytes]:
        if self.exchange:
            content = decrypt(self._box_key(peer, peer, self.exchange - 1), box)
            return _in_turn(codec.decode(_ITEMS, content))
        return _in_turn([])

    def _box_key(self, peer: int, sender: int, exchange: int) -> bytes:
        (key,) = derive_several(1, self._secrets[peer], self._salt, Use.STAGE_BOX, exchange, sender)
        return key


def _in_turn(items: Sequence[bytes]) -> Iterator[bytes]:
    yield from items
    raise MessageError("the keepers disagree about what is calculated")


class _Dealer(_Turn):
    """Keeper c."""

    def take(self) -> tuple[Workings, m.Calculated]:
        from_a = self.incoming[self.a]
        from_b = self.incoming[self.b]
        for array in self.schedule.at_depth(self.exchange + 1):
            if array.kind is ArrayKind.PRODUCT:
                self.outgoing[self.b].append(self._dealt(array))
            elif array.kind is ArrayKind.FLOOR:
                padded = lookup.resolve(next(from_a), next(from_b), array.size, array.guard_bits)
                covered = padded + self.cover(self.b, array)
                self.outgoing[self.a].append(ring.to_bytes(ring.lifted(covered, is_a=True)))
        if self.exchange <= self.schedule.asking:
            return self.workings, self.reply()
        for stage in self.schedule.stages:
            stage_results.answer(stage, from_a, from_b)
        openings = (*self.workings.openings, encoded_results(self.schedule.stages))
        return replace(self.workings, openings=openings), self.reply(openings)

    def _dealt(self, product: Sealed) -> bytes:
        u_of_a, v_of_a = self.masks(self.a, product)
        u_of_b, v_of_b = self.masks(self.b, product)
        w = ring.product(product.function, u_of_a + u_of_b, v_of_a + v_of_b)
        return ring.to_bytes(ring.reduced(w - self.half_of_w(self.a, product)))


class _Holder(_Turn):
    """Keeper a or b."""

    def take(self) -> tuple[Workings, m.Calculated]:
        self._is_a = self.me == self.a
        self._other = self.b if self._is_a else self.a
        self._halves: dict[Sealed, Array] = {}
        self._own_masked = iter(self.workings.masked)
        schedule = self.schedule
        for array in schedule.at_depth(self.exchange):
            self._halves[array] = self._finished(array)

        for product in schedule.at_depth(self.exchange + 1, ArrayKind.PRODUCT):
            for factor, mask in zip(product.operands, self.masks(self.c, product), strict=True):
                masked = ring.reduced(self._half(factor) - mask)
                self.outgoing[self._other].append(ring.to_bytes(masked))
        for floor in schedule.at_depth(self.exchange + 2, ArrayKind.FLOOR):
            self.outgoing[self.c].append(self._lookup_of_floor(floor))
        if self.exchange == schedule.asking:
            for stage in schedule.stages:
                questions = stage_results.questions(stage, self._half, self._keys_for, self._is_a)
                self.outgoing[self.c] += questions
        return self._carried_on(), self.reply()

    def _carried_on(self) -> Workings:
        schedule = self.schedule
        halves = {
            number: half
            for number, half in self.workings.halves.items()
            if schedule.is_needed_after(schedule.arrays[number], self.exchange)
        }
        for array in schedule.at_depth(self.exchange):
            if schedule.is_needed_after(array, self.exchange):
                halves[schedule.number[array]] = ring.to_bytes(self._halves[array])
        registers = dict(self.workings.registers)
        if self.exchange + 1 == schedule.exchanges:
            for register, kept in schedule.kept.items():
                registers[register] = ring.to_bytes(self._half(kept))
        masked = tuple(self.outgoing[self._other])
        return replace(self.workings, registers=registers, halves=halves, masked=masked)

    def _half(self, array: Sealed) -> Array:
        if array not in self._halves:
            stored = self.workings.halves[self.schedule.number[array]]
            self._halves[array] = ring.from_bytes(stored, array.shape)
        return self._halves[array]

    def _finished(self, array: Sealed) -> Array:
        """Return the keeper's half of an array whose turn has come."""
        match array.kind:
            case ArrayKind.REGISTER:
                stored = self.workings.registers[self.schedule.registers[array]]
                return ring.from_bytes(stored, array.shape)
            case ArrayKind.PRODUCT:
                return self._product(array)
            case ArrayKind.FLOOR:
                return self._floor(array)
        operands = [self._half(operand) for operand in array.operands]
        if array.public is None:
            return ring.reduced(array.function(*operands))
        if array.kind is ArrayKind.CONSTANT:
            return ring.reduced(ring.integers_of(array.public * self._is_a))
        if (array.public % 1 == 0).all():
            whole = ring.integers_of(array.public, fraction_bits=0)
            return ring.reduced(array.function(*operands, whole))
        scaled = array.function(*operands, ring.integers_of(array.public))
        # Truncation needs halves that are random, and those of a constant entry are not.
        key, *_ = self.keys(self._other, array, Use.STAGE_SCALING)
        zero = ring.uniform(key, array.shape)
        return ring.truncated(scaled + zero if self._is_a else scaled - zero, self._is_a)

    def _product(self, product: Sealed) -> Array:
        x_less_u, y_less_v = (
            ring.from_bytes(next(self._own_masked), factor.shape)
            + ring.from_bytes(next(self.incoming[self._other]), factor.shape)
            for factor in product.operands
        )
        u, v = self.masks(self.c, product)
        if self._is_a:
            w = self.half_of_w(self.c, product)
            # The one term that has no halves is a's to add.
            v = v + y_less_v
        else:
            w = ring.from_bytes(next(self.incoming[self.c]), product.shape)
        first = ring.product(product.function, x_less_u, v)
        second = ring.product(product.function, u, y_less_v)
        return ring.truncated(first + second + w, self._is_a)

    def _lookup_of_floor(self, floor: Sealed) -> bytes:
        """Each keeper pads its word, so that c learns nothing of the result."""
        (operand,) = floor.operands
        key, *_ = self.keys(self._other, floor, Use.STAGE_FLOOR)
        pads = self._pads(floor)[not self._is_a]
        unit = np.asarray(floor.public)
        return stage_results.lookup_of_floor(
            self._half(operand), unit, floor.guard_bits, key, pads, self._is_a
        )

    def _floor(self, floor: Sealed) -> Array:
        """Keeper a gets the result with both pads and the cover, and b holds minus all three."""
        if self._is_a:
            half = ring.from_bytes(next(self.incoming[self.c]), (floor.size,))
        else:
            half = -(sum(self._pads(floor)) + self.cover(self.c, floor))
        units = ring.lifted(half, self._is_a).reshape(floor.shape)
        return ring.reduced(units << ring.FRACTION_BITS)

    def _pads(self, floor: Sealed) -> list[Array]:
        _, *keys = self.keys(self._other, floor, Use.STAGE_FLOOR)
        return [stage_results.random_words(key, floor.size) for key in keys]

    def _keys_for(self, value: Sealed) -> Sequence[bytes]:
        return self.keys(self._other, value, Use.STAGE_RESULT)
