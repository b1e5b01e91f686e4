"""Opening sealed sums of squares in whole steps, so that a repeat gives the very same answer.

Theory of operation
-------------------
A sum of squares has about 120 bits, which would identify the table. Noise could hide the low ones
in one run, but many runs would average it away. So `squaring` leaves each output q sealed, as
z' = q + the sum of new masks, and the calculator's rounding opens it in two exchanges:

    cut        Keepers a and b split z' into two halves, and each boxes its side of a lookup.
    resolve    Every other keeper, a *judge*, matches the two sides, which gives q rounded down.

A step is a power of two, and q includes the offset that `squaring` gives its grid. So each coarser
grid is part of every finer one, and a second resolution shows nothing beyond the finer of the two.
The server takes the middle of the step.

Keeper a adds a *cover* to its side, which comes from a hash of z'. The judges are never sent z', so
the result is random to them, and only the server can read it.

Any three keepers can finish. If a or b leaves, the next in the list takes its place, with keys of
the new pair's own. A box is locked with the seeds of the partner's mask. Every keeper but the
partner has those, so one judge that replies is enough.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import squaring, wide
from fedchi2_flwr.secagg.primitives import Use, decrypt, derive, encrypt
from fedchi2_flwr.secagg.sealing import Seal
from fedchi2_flwr.secagg.vectors import Layout, Vectors, expand
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.wire import messages as m

# For each output, the logarithm of its step.
StepBits = NDArray[np.int64]

# A judge gets about 1.2 kB for each output. So they are opened in batches, which fit a message.
BATCH = 2**16
# Within a batch, the lookups of this many outputs at a time stay in the processor's cache.
_RUN = 2**9
# The lookup sees this many bits below the step. Only a value that lies less than 2^-24 steps above
# a boundary can be rounded either way.
_GUARD_BITS = 24


def batch_count(step_bits: StepBits) -> int:
    """Return how many batches the outputs take. A form that is all blank still takes one."""
    return max(-(-len(step_bits) // BATCH), 1)


def in_batch(values: NDArray[Any], batch: int) -> NDArray[Any]:
    """Return those of the outputs, along the last axis, that belong to one batch."""
    return values[..., batch * BATCH : (batch + 1) * BATCH]


def cut(seal: Seal, request: m.Cut, step_bits: StepBits, batch: int) -> m.Lookup:
    """Return a's or b's side of the lookups for one batch of all the outputs."""
    # Only a keeper's last steps need the calculator, and a stock node imports anew for each step.
    from fedchi2_flwr.secagg.calculator import ring, stage_results

    a, b, *_ = request.keepers
    is_a = seal.me == a
    partner = b if is_a else a
    bits = in_batch(step_bits, batch)
    z = _words_of(request.z, len(bits))
    # Keepers who were sent different values share no key, so the judges find no match.
    view = hashlib.sha256(request.z).digest()

    def key(use: Use, *numbers: int) -> bytes:
        return seal.key_with(partner, use, batch, a, b, *numbers, bound_to=view)

    def mask(keeper: int) -> Words:
        return in_batch(squaring.output_mask(seal, keeper, len(step_bits)), batch)

    pads = expand([key(Use.ROUND_PAD)], len(bits))
    if is_a:
        half = z.copy()
        for keeper in seal.secrets.channels:
            wide.subtract_from(half, mask(keeper))
        words = wide.add_to(pads, _cover(request.z, len(bits)))
    else:
        half = wide.negated(mask(a))
        words = wide.negated(pads)

    # At the top of the calculator's ring, the halves wrap just where they did modulo 2^128.
    shift = ring.BITS - wide.BITS
    halves = wide.to_integers(half) << shift
    units = np.ldexp(1.0, bits + shift - ring.FRACTION_BITS)
    own_words = wide.to_integers(words)
    sides = [
        stage_results.lookup_of_floor(
            halves[run], units[run], _GUARD_BITS, key(Use.ROUND_TAG, number), own_words[run], is_a
        )
        for number, run in enumerate(_runs(len(bits)))
    ]
    return m.Lookup(encrypt(_box_key(seal, batch, seal.me, partner), b"".join(sides)))


def resolve(seal: Seal, request: m.Resolve, step_bits: StepBits, batch: int) -> m.Rounded:
    """Return, as a judge, one batch of the outputs in whole steps, under the cover."""
    from fedchi2_flwr.secagg.calculator import lookup

    a, b, *_ = request.keepers
    box_of_a, box_of_b = request.lookups
    from_a = decrypt(_box_key(seal, batch, a, b), box_of_a)
    from_b = decrypt(_box_key(seal, batch, b, a), box_of_b)
    count = len(in_batch(step_bits, batch))

    def side(content: bytes, run: slice) -> bytes:
        each = len(content) // count
        return content[run.start * each : run.stop * each]

    rounded = wide.zeros(count)
    for run in _runs(count):
        length = run.stop - run.start
        words = lookup.resolve(side(from_a, run), side(from_b, run), length, _GUARD_BITS)
        rounded[:, run] = wide.from_integers(words)
    return m.Rounded(wide.to_bytes(rounded))


def opened(z: Words, step_bits: StepBits, replies: Sequence[m.Rounded]) -> NDArray[Any]:
    """Return the middle of each output's step as a Python integer, given one batch of z'."""
    first, *others = replies
    if any(other.values != first.values for other in others):
        raise MessageError("the keepers' answers contradict each other")
    count = len(step_bits)
    rounded = _words_of(first.values, count).copy()
    wide.subtract_from(rounded, _cover(wide.to_bytes(z), count))
    steps = 1 << step_bits.astype(object)
    lower_ends = wide.to_integers(rounded)
    if (lower_ends % steps).any():
        raise MessageError("the keepers opened a value that is not rounded")
    return np.asarray(lower_ends + steps // 2)


def rounded_in_clear(z: bytes, step_bits: StepBits) -> bytes:
    """Return what a judge would reply, for one batch of outputs that were never sealed."""
    count = len(step_bits)
    shifts = step_bits.astype(object)
    lower_ends = wide.to_integers(_words_of(z, count)) >> shifts << shifts
    return wide.to_bytes(wide.add_to(wide.from_integers(lower_ends), _cover(z, count)))


def _runs(count: int) -> Iterator[slice]:
    for start in range(0, count, _RUN):
        yield slice(start, min(start + _RUN, count))


def _words_of(data: bytes, count: int) -> Words:
    return Vectors.from_bytes(data, Layout(0, count)).sealed


def _cover(z: bytes, count: int) -> Words:
    return expand([derive(z, b"", Use.ROUND_COVER)], count)


def _box_key(seal: Seal, batch: int, sender: int, partner: int) -> bytes:
    return seal.key_without(partner, Use.ROUND_BOX, batch, sender)
