"""Opening weighted sums of squares of a sealed total, such as χ², and not the total itself.

Theory of operation
-------------------
Take any three keepers, a *trio*, and call them a, b and c in the order of their ids. (These need
not be their roles in `range_check`.) A keeper who takes every mask that it knows off the total z of
`sealing` is left with the pooled values under its own mask: a has v + r_a, and b has v + r_b. The
square of v then falls into three terms, so it needs no talk among the keepers:

    v^2 = (v + r_a)^2  -  r_a (2 (v + r_b) + r_a)  +  2 r_a r_b
          known to a      known to b                  known to c

For example, take v = 3, r_a = 4 and r_b = 1. The three terms are 49, -48 and 8, which add
up to 9. Each keeper weights its terms and sums them, and adds two things before it replies:

- A share of zero. It makes the reply uniformly random on its own, and cancels within the trio.
- Noise. The exact result has about 120 bits, which would identify the table. One noise term goes
  with each mask, so every keeper lacks one. Together they stay within half the resolution.

Every keeper answers at once for each trio that it is in. So any three replies are enough, and a
keeper that leaves at the last moment costs no further exchange. All trios open the same noisy
value, which shows nothing more and lets the server check them against each other.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.primitives import Use, derive
from fedchi2_flwr.secagg.sealing import MAX_KEEPERS, MIN_KEEPERS, KeepersLostError, Seal
from fedchi2_flwr.secagg.vectors import Layout, Vectors, expand
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Ids, encode

Trio = tuple[int, int, int]
# An output stays below 2^126. Five noise terms of this many bits still fit beside it.
_MOST_NOISE_BITS = 123


@dataclass(frozen=True, eq=False)
class Form:
    """Which numbers the keepers open: sums of w * v^2 over segments of the sealed values v.

    Attributes
    ----------
    weights
        The public weights w, as wide integers: one row for each weighting, one column for each
        value. There is an output for each weighting and each segment.
    starts
        Where each segment begins.
    noise_bits
        For each output, how wide its noise is: each keeper's term is uniform on 2^bits integers.
    offset
        Where the form's values begin among the sealed values of the sum.
    prepare, length
        A public linear map that turns `length` sealed values into those that are squared.
    constant
        Public values that are added after that map.
    """

    weights: Words
    starts: NDArray[np.int64]
    noise_bits: NDArray[np.int64]
    offset: int = 0
    prepare: Callable[[Words], Words] | None = None
    length: int = 0
    constant: Words | None = None

    @property
    def outputs(self) -> int:
        """How many numbers the form opens."""
        return len(self.noise_bits)

    def values(self, sealed: Words, is_total: bool) -> Words:
        """Return what is squared, from the sealed total or from one of its masks.

        The pieces must still add up to v, so only the total gets the constant.
        """
        length = self.length or self.weights.shape[-1]
        values = sealed[:, self.offset : self.offset + length]
        if self.prepare:
            values = self.prepare(values)
        if is_total and self.constant is not None:
            values = wide.add_to(values.copy(), self.constant)
        return values


def noise_bits(resolution_in_units: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the widest noise for which all keepers' terms together are within half a resolution.

    Each term lies within 2^(bits - 1) of zero, so 2^bits may be a fifth of the resolution. With a
    resolution of 1,000 units, a fifth is 200, and the answer is 7 bits.
    """
    _, exponents = np.frexp(resolution_in_units / MAX_KEEPERS)
    bits = exponents.astype(np.int64) - 1
    if bits.min() < 1 or bits.max() > _MOST_NOISE_BITS:
        raise MessageError("the resolution does not fit the precision of the sealed sum")
    return bits


def shares(seal: Seal, request: m.Square, z: Words, forms: Sequence[Form]) -> m.SquareShares:
    """Return a keeper's share of every form's outputs, once for each trio that it is in."""
    bits = np.concatenate([form.noise_bits for form in forms])
    noise = {keeper: _noise(seal, keeper, bits) for keeper in seal.secrets.channels}
    terms = _terms(seal, z, forms, request.keepers)
    view = _view(seal, request)

    by_trio = []
    for trio in _trios(request.keepers, seal.me):
        share = terms[trio].copy()
        for keeper in _noise_due(seal, trio):
            wide.add_to(share, noise[keeper])
        wide.add_to(share, _share_of_zero(seal, trio, view, len(bits)))
        by_trio.append(share)
    return _reply(np.concatenate(by_trio, axis=1))


def combine(asked: Ids, replies: Mapping[int, m.SquareShares], outputs: int) -> NDArray[Any]:
    """Return the outputs as Python integers, from the replies of at least three keepers."""
    if len(replies) < MIN_KEEPERS:
        raise KeepersLostError.leaving(len(replies))
    totals = {trio: wide.zeros(outputs) for trio in combinations(sorted(replies), 3)}
    for keeper, reply in replies.items():
        trios = _trios(asked, keeper)
        own = Vectors.from_bytes(reply.values, Layout(0, len(trios) * outputs)).sealed
        for place, trio in enumerate(trios):
            if trio in totals:
                wide.add_to(totals[trio], own[:, place * outputs : (place + 1) * outputs])

    first, *others = totals.values()
    if any(not np.array_equal(first, other) for other in others):
        raise MessageError("the keepers' answers contradict each other")
    return wide.to_integers(first)


def shares_in_clear(forms: Sequence[Form], values: Words) -> list[m.SquareShares]:
    """Return three replies that add up to the outputs without noise, for values that are known."""
    own = _prepared(forms, values, is_total=True)
    (outputs,) = _weighted(forms, own, [own])
    nothing = _reply(np.zeros_like(outputs))
    return [_reply(outputs), nothing, nothing]


def _reply(values: Words) -> m.SquareShares:
    return m.SquareShares(Vectors(np.zeros(0, np.uint64), values).to_bytes())


def _trios(keepers: Ids, member: int) -> list[Trio]:
    return [trio for trio in combinations(sorted(keepers), 3) if member in trio]


def _terms(seal: Seal, z: Words, forms: Sequence[Form], keepers: Ids) -> dict[Trio, Words]:
    """Return the keeper's weighted term of v^2, for each of its trios among the `keepers`.

    Weighting is the costly part. So the terms are gathered by the factor that they weight, which
    is r_a for both b and c, and a term that serves several trios is computed once.
    """
    me = seal.me
    lower = sorted(keeper for keeper in keepers if keeper < me)
    higher = sorted(keeper for keeper in keepers if keeper > me)
    masks = {
        keeper: _prepared(forms, seal.mask(keeper, z.shape[1]), is_total=False)
        for keeper in seal.secrets.channels
    }
    # This is v + r_me. The last keeper is c in all its trios, and does without.
    own = wide.zeros(0)
    if higher:
        own = _prepared(forms, z, is_total=True).copy()
        for mask in masks.values():
            wide.subtract_from(own, mask)

    terms: dict[Trio, Words] = {}
    if len(higher) > 1:
        (square,) = _weighted(forms, own, [own])
        terms |= {(me, b, c): square for b, c in combinations(higher, 2)}
    for a in lower:
        between = [b for b in lower if b > a]
        partners = [masks[b] for b in between]
        if higher:
            partners.append(wide.add_to(wide.add_to(masks[a].copy(), own), own))
        products = _weighted(forms, masks[a], partners)
        for b, product in zip(between, products, strict=False):
            terms[a, b, me] = wide.add_to(product.copy(), product)
        if higher:
            negated = wide.subtract_from(np.zeros_like(products[-1]), products[-1])
            terms |= {(a, me, c): negated for c in higher}
    return terms


def _prepared(forms: Sequence[Form], sealed: Words, is_total: bool) -> Words:
    """Return every form's values, end to end."""
    parts = [form.values(sealed, is_total) for form in forms]
    return parts[0] if len(parts) == 1 else np.hstack(parts)


def _weighted(forms: Sequence[Form], x: Words, partners: Sequence[Words]) -> list[Words]:
    """Return every form's sums of w * x * y for each partner y, all laid out as in `_prepared`."""
    if not partners:
        return []
    by_form = []
    offset = 0
    for form in forms:
        *weightings, length = form.weights.shape
        sums = np.zeros((len(partners), *weightings, len(form.starts)), np.uint64)
        # A block at a time, so that the work stays in the processor's cache.
        for start in range(0, length, wide.BLOCK):
            end = min(start + wide.BLOCK, length)
            stretch = slice(offset + start, offset + end)
            weighted = wide.multiply(form.weights[..., start:end], x[:, stretch])
            # The first segment that reaches into this block may have begun in an earlier one.
            after_first, after_last = np.searchsorted(form.starts, [start + 1, end])
            segments = slice(after_first - 1, after_last)
            starts = np.maximum(form.starts[segments] - start, 0)
            for own_sums, y in zip(sums, partners, strict=True):
                products = wide.inner_products(weighted, y[:, stretch], starts)
                wide.add_to(own_sums[..., segments], products)
        by_form.append(sums.reshape(len(partners), 2, -1))
        offset += length
    return list(np.concatenate(by_form, axis=2))


def _noise(seal: Seal, keeper: int, bits: NDArray[np.int64]) -> Words:
    """Return the noise that goes with r_keeper. It has the same seeds, which that keeper lacks."""
    secrets = seal.secrets
    seeds = [secrets.seeds[dealer][keeper] for dealer in seal.dealers if dealer != keeper]
    key = derive(b"".join(seeds), secrets.salt, Use.SEAL_NOISE, seal.index, keeper)
    uniform = wide.to_integers(expand([key], len(bits)))
    # The integers are signed, so their top bits are uniform around zero.
    return wide.from_integers(uniform >> (128 - bits).astype(object))


def _noise_due(seal: Seal, trio: Trio) -> list[int]:
    """Say whose noise the keeper adds. In every trio, each keeper's is added exactly once."""
    a, b, _ = trio
    if seal.me == a:
        return [b]
    if seal.me == b:
        return [keeper for keeper in seal.secrets.all_keepers if keeper not in (a, b)]
    return [a]


def _view(seal: Seal, request: m.Square) -> bytes:
    """Hash all that the keeper was told about the sum."""
    view = hashlib.sha256(encode((seal.dealers, request.keepers, request.checked)))
    view.update(request.total)
    return view.digest()


def _share_of_zero(seal: Seal, trio: Trio, view: bytes, outputs: int) -> Words:
    """Of each pair in the trio, the lower id adds a common mask and the higher subtracts it.

    The masks depend on the `view`. So if the server showed the keepers different sums, their
    shares of zero do not cancel, and it opens only noise.
    """
    share = wide.zeros(outputs)
    for peer in trio:
        if peer == seal.me:
            continue
        mask = expand([seal.key_with(peer, Use.ZERO_SHARE, *trio, bound_to=view)], outputs)
        if seal.me < peer:
            wide.add_to(share, mask)
        else:
            wide.subtract_from(share, mask)
    return share
