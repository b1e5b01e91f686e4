"""Weighted sums of squares of a sealed total, such as χ², which are sealed in their turn.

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
- New masks, one for each keeper, which all know but that one. So the replies add up to a sealed
  value z' just like z, which `rounding` opens.

Every keeper answers at once for each trio that it is in. So any three replies are enough, and a
keeper that leaves at the last moment costs no further exchange. All trios give the same z', which
lets the server check them against each other.

Keeper a also adds an *offset*, which places the grid that the output is rounded on. It is one real
number for all outputs, written with as many binary places as the output has. Those places depend on
settings, such as how many empty levels are declared. If the grid moved with them, the steps of
several runs would overlap in less than one step, and so show the statistic more finely.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.primitives import Use
from fedchi2_flwr.secagg.sealing import MIN_KEEPERS, KeepersLostError, Seal
from fedchi2_flwr.secagg.vectors import Layout, Vectors, expand
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Ids, encode

Trio = tuple[int, int, int]
# An output stays below 2^126, so it does not wrap when it moves by a step of this many bits.
_MOST_STEP_BITS = 124
# A step is at most this share of the resolution, so its middle is within a fifth of it.
_WIDEST_STEP = 0.4
# The offset's digits, which repeat on both sides of its point: the fraction of the golden ratio.
# They have no long run of equal bits, so a simple value, such as 0, is far from every boundary.
_OFFSET_DIGITS = 0x9E3779B97F4A7C15F39CC0605CEDC834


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
    step_bits
        For each output, how coarsely it is opened: in steps of 2^bits.
    point_bits
        For each output, its binary places. The output over 2^bits must be a quantity that the
        records fix, whatever the settings.
    offset
        Where the form's values begin among the sealed values of the sum.
    prepare, length
        A public linear map that turns `length` sealed values into those that are squared.
    constant
        Public values that are added after that map.
    """

    weights: Words
    starts: NDArray[np.int64]
    step_bits: NDArray[np.int64]
    point_bits: NDArray[np.int64]
    offset: int = 0
    prepare: Callable[[Words], Words] | None = None
    length: int = 0
    constant: Words | None = None

    @property
    def outputs(self) -> int:
        """How many numbers the form opens."""
        return len(self.step_bits)

    @cached_property
    def is_weighted(self) -> NDArray[np.bool_]:
        """For each output, whether it has a weight. Otherwise it is 0, and needs no keeper."""
        has_weight = (self.weights[0] | self.weights[1]) != 0
        return np.logical_or.reduceat(has_weight, self.starts, axis=-1).ravel()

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


def widest_step_bits(resolution_in_units: ArrayLike) -> NDArray[np.int64]:
    """Return the widest step that is a power of two, and at most 0.4 times the resolution.

    With a resolution of 1,000 units, that is 256, and the answer is 8 bits.
    """
    _, exponents = np.frexp(np.multiply(resolution_in_units, _WIDEST_STEP))
    return np.asarray(exponents, np.int64) - 1


def step_bits(resolution_in_units: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the widest steps, and refuse any that the keepers could not round to."""
    bits = widest_step_bits(resolution_in_units)
    if bits.min() < 2 or bits.max() > _MOST_STEP_BITS:
        raise MessageError("the resolution does not fit the precision of the sealed sum")
    return bits


def zero_if_near(statistics: ArrayLike, resolution: ArrayLike) -> NDArray[np.float64]:
    """Report as 0 each statistic that may be 0, given that it is the middle of a step.

    Such a one is truly at most 0.4 times the resolution, and the weights add at most a tenth.

    >>> zero_if_near([-1e-5, 1e-5, 3e-5], resolution=1e-4).tolist()
    [0.0, 0.0, 3e-05]
    """
    values = np.asarray(statistics, float)
    return np.where(values <= np.multiply(resolution, _WIDEST_STEP / 2), 0.0, values)


def weighted_step_bits(forms: Sequence[Form]) -> NDArray[np.int64]:
    """Return the steps of those outputs that the keepers work on, which are the weighted ones."""
    return np.concatenate([form.step_bits[form.is_weighted] for form in forms])


def by_form(forms: Sequence[Form], opened: NDArray[Any]) -> list[NDArray[Any]]:
    """Return all of each form's outputs, given the weighted ones with their offsets."""
    without_offsets = wide.subtract_from(wide.from_integers(opened), _grid_offsets(forms))
    is_weighted = np.concatenate([form.is_weighted for form in forms])
    outputs = np.zeros(len(is_weighted), object)
    outputs[is_weighted] = wide.to_integers(without_offsets)
    *ends, _ = np.cumsum([form.outputs for form in forms]).tolist()
    return np.split(outputs, ends)


def shares(seal: Seal, request: m.Square, z: Words, forms: Sequence[Form]) -> m.SquareShares:
    """Return a keeper's share of the sealed outputs z', once for each trio that it is in."""
    outputs = len(weighted_step_bits(forms))
    terms = _terms(seal, z, forms, request.keepers)
    view = _view(seal, request)
    offsets = _grid_offsets(forms)

    @cache
    def mask(keeper: int) -> Words:
        return output_mask(seal, keeper, outputs)

    by_trio = []
    for trio in _trios(request.keepers, seal.me):
        share = terms[trio].copy()
        if seal.me == trio[0]:
            wide.add_to(share, offsets)
        for keeper in _masks_due(seal, trio):
            wide.add_to(share, mask(keeper))
        wide.add_to(share, _share_of_zero(seal, trio, view, outputs))
        by_trio.append(share)
    return m.SquareShares(wide.to_bytes(np.concatenate(by_trio, axis=1)))


def output_mask(seal: Seal, keeper: int, outputs: int) -> Words:
    """Return the mask on the outputs that `keeper` lacks. It has the seeds of r_keeper."""
    return expand([seal.key_without(keeper, Use.SQUARE_MASK)], outputs)


def combine(asked: Ids, replies: Mapping[int, m.SquareShares], outputs: int) -> Words:
    """Return the sealed outputs z', from the replies of at least three keepers."""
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
    return first


def shares_in_clear(forms: Sequence[Form], values: Words) -> list[m.SquareShares]:
    """Return three replies that add up to the outputs without masks, for values that are known."""
    own = _prepared(forms, values, is_total=True)
    (outputs,) = _weighted(forms, own, [own])
    outputs = wide.add_to(_grid_offsets(forms), outputs)
    nothing = m.SquareShares(bytes(outputs.nbytes))
    return [m.SquareShares(wide.to_bytes(outputs)), nothing, nothing]


def _grid_offsets(forms: Sequence[Form]) -> Words:
    """Return the offset in the units of each weighted output, modulo 2^128."""
    points = np.concatenate([form.point_bits[form.is_weighted] for form in forms])
    # Since the digits repeat, moving the point rotates them.
    twice = _OFFSET_DIGITS << wide.BITS | _OFFSET_DIGITS
    rotations = [(twice >> (wide.BITS - point)) % 2**wide.BITS for point in range(wide.BITS)]
    return wide.from_integers(np.array(rotations, object)).take(points % wide.BITS, axis=1)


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

    def mask(keeper: int) -> Words:
        return _prepared(forms, seal.mask(keeper, z.shape[1]), is_total=False)

    masks = {keeper: mask(keeper) for keeper in lower}
    # This is v + r_me. The last keeper is c in all its trios, and does without.
    own = wide.zeros(0)
    if higher:
        own = _prepared(forms, z, is_total=True).copy()
        # The other masks are needed only here, so each can reuse the memory of the one before.
        others = (mask(keeper) for keeper in seal.secrets.channels if keeper not in masks)
        wide.accumulate(own, chain(masks.values(), others), subtract=True)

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
            negated = wide.negated(products[-1])
            terms |= {(a, me, c): negated for c in higher}
    return terms


def _prepared(forms: Sequence[Form], sealed: Words, is_total: bool) -> Words:
    """Return every form's values, end to end."""
    parts = [form.values(sealed, is_total) for form in forms]
    return parts[0] if len(parts) == 1 else np.hstack(parts)


def _weighted(forms: Sequence[Form], x: Words, partners: Sequence[Words]) -> list[Words]:
    """Return the weighted outputs' sums of w * x * y for each y, given `_prepared` values."""
    if not partners:
        return []
    outputs = []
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
        outputs.append(sums.reshape(len(partners), 2, -1)[..., form.is_weighted])
        offset += length
    return list(np.concatenate(outputs, axis=2))


def _masks_due(seal: Seal, trio: Trio) -> list[int]:
    """Say whose output mask the keeper adds. In every trio, each keeper's is added exactly once."""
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
