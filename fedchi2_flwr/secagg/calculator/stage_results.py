"""How a stage's checks and openings reach keeper c, and no more than the program allows.

Theory of operation
-------------------
Each entry goes through one `lookup`, from which c learns the sum of a word of a's and one of b's.

- For an *opening*, the words are the halves' whole steps, with a's carry. Their sum is the value,
  rounded down.
- For a *check*, the entry is in range exactly if it has no whole unit of the range's width: if a's
  units, with the carry, equal minus b's. Each puts its side through a pseudorandom function, and b
  subtracts its result and adds a random *secret*. So c gets that secret if the entry is in range,
  and otherwise a number that is just as random.

For each verdict, a also sends a *proof*: a hash of the secrets of all its entries. Keeper c can
match it only if every one of them is in range, and otherwise cannot tell which was not. The other
half of that hash is the verdict's *key*, which c thus has only if the verdict is yes.

Those keys lock whatever depends on a check. The hash of a dependent check is taken under them, and
a dependent opening is padded with them. So what a failed check withholds is hidden from c too.
"""

import hashlib
import hmac
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.calculator import lookup, ring
from fedchi2_flwr.secagg.calculator.program import OPENED_BITS, Check, RoundedOpening, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Array, Public, Sealed
from fedchi2_flwr.secagg.vectors import expand

# Gives the keys that a and b share for one array: for its lookup, and for their words.
KeysFor = Callable[[Sealed], Sequence[bytes]]
HalfOf = Callable[[Sealed], Array]
# The key of each verdict of each check so far.
_VerdictKeys = dict[Check, list[bytes]]

_WORD_BYTES = OPENED_BITS // 8


def questions(stage: Stage, half_of: HalfOf, keys_for: KeysFor, is_a: bool) -> Iterator[bytes]:
    """Yield what a or b sends c: for each check a lookup and proofs, for each opening a lookup."""
    verdict_keys: _VerdictKeys = {}
    for check in stage.checks:
        lookup_key, word_key, secret_key = keys_for(check.value)
        secrets = random_words(secret_key, check.value.size)
        proofs, verdict_keys[check] = _proofs_and_keys(check, secrets, verdict_keys)
        yield _lookup_of_check(check, half_of(check.value), lookup_key, word_key, secrets, is_a)
        yield b"".join(proofs) if is_a else b""
    for number, opening in enumerate(stage.openings):
        lookup_key, word_key, _ = keys_for(opening.value)
        pads = random_words(word_key, opening.value.size)
        words = pads if is_a else _locks(number, opening, verdict_keys) - pads
        half = half_of(opening.value)
        yield lookup_of_floor(half, opening.step, opening.guard_bits, lookup_key, words, is_a)


def answer(stage: Stage, from_a: Iterator[bytes], from_b: Iterator[bytes]) -> None:
    """Fill in a stage's results, as c, from the `questions` of a and b."""
    verdict_keys: _VerdictKeys = {}
    for check in stage.checks:
        secrets = lookup.resolve(next(from_a), next(from_b), check.value.size, check.guard_bits)
        proofs, verdict_keys[check] = _proofs_and_keys(check, secrets, verdict_keys)
        expected = next(from_a) + next(from_b)
        if len(expected) != _WORD_BYTES * len(proofs):
            raise MessageError("the keepers disagree about what is checked")
        verdicts = [
            hmac.compare_digest(proof, expected[_WORD_BYTES * place : _WORD_BYTES * (place + 1)])
            for place, proof in enumerate(proofs)
        ]
        check.passed = np.array(verdicts, bool).reshape(check.passed.shape)
    for number, opening in enumerate(stage.openings):
        size = opening.value.size
        locked = lookup.resolve(next(from_a), next(from_b), size, opening.guard_bits)
        words = wide.to_integers(wide.from_integers(locked - _locks(number, opening, verdict_keys)))
        multiples = words >> _spare_bits(_shifts(opening.step))
        opening.multiples = np.where(opening.is_open, multiples.reshape(opening.value.shape), 0)


def lookup_of_floor(
    half: Array, unit: Public, guard_bits: int, key: bytes, words: Array, is_a: bool
) -> bytes:
    """Return a's or b's lookup, from which c learns the whole units plus both keepers' `words`."""
    shifts = _shifts(unit)
    units, remainders = lookup.cut(half.reshape(-1), shifts, guard_bits)
    spare_bits = _spare_bits(shifts)
    own = (units << spare_bits) + words
    if is_a:
        return lookup.offer(key, remainders, guard_bits, (own, own + (1 << spare_bits)))
    return lookup.choice(key, remainders, guard_bits, own)


def random_words(key: bytes, count: int) -> Array:
    """Expand a key to Python integers that are uniform modulo 2^128."""
    return wide.to_integers(expand([key], count))


def _lookup_of_check(
    check: Check, half: Array, lookup_key: bytes, word_key: bytes, secrets: Array, is_a: bool
) -> bytes:
    shifts = _shifts(check.width)
    bits = check.guard_bits
    units, remainders = lookup.cut(half.reshape(-1), shifts, bits)

    def disguised(side: Array) -> Array:
        # Shifted back into place, a side wraps exactly where the ring does.
        elements = ring.reduced(side << shifts).tolist()
        texts = (b"%d/%d" % pair for pair in enumerate(elements))
        return _as_words([hmac.digest(word_key, text, "sha256") for text in texts])

    if is_a:
        return lookup.offer(lookup_key, remainders, bits, (disguised(units), disguised(units + 1)))
    return lookup.choice(lookup_key, remainders, bits, secrets - disguised(-units))


def _proofs_and_keys(
    check: Check, secrets: Array, verdict_keys: _VerdictKeys
) -> tuple[list[bytes], list[bytes]]:
    gate = _gate(check.only_if, verdict_keys)
    words = wide.from_integers(secrets).T.astype("<u8")
    by_verdict = np.ascontiguousarray(words).reshape(check.passed.size, -1)
    hashes = [hmac.digest(gate, own.tobytes(), "sha256") for own in by_verdict]
    return [both[:_WORD_BYTES] for both in hashes], [both[_WORD_BYTES:] for both in hashes]


def _locks(number: int, opening: RoundedOpening, verdict_keys: _VerdictKeys) -> Array:
    """Return a pad for each entry, which takes the keys of all the checks that it depends on."""
    size = opening.value.size
    if opening.where is None and not opening.only_if:
        return np.zeros(size, object)
    gate = _gate(opening.only_if, verdict_keys)
    own_keys = verdict_keys[opening.where] if opening.where else [b""] * size
    texts = (b"%d/%d/%b" % (number, place, key) for place, key in enumerate(own_keys))
    return _as_words([hmac.digest(gate, text, "sha256") for text in texts])


def _gate(checks: Sequence[Check], verdict_keys: _VerdictKeys) -> bytes:
    return hashlib.sha256(b"".join(key for check in checks for key in verdict_keys[check])).digest()


def _as_words(hashes: Sequence[bytes]) -> Array:
    return np.array([int.from_bytes(each[:_WORD_BYTES], "little") for each in hashes], object)


def _shifts(units: Public) -> Array:
    """Return the bit of the ring that each unit stands at."""
    _, exponents = np.frexp(units.reshape(-1))
    return np.asarray(exponents - 1 + ring.FRACTION_BITS).astype(object)


def _spare_bits(shifts: Array) -> Array:
    """A huge unit leaves under 128 bits above it. They go to the top, so that their sum wraps."""
    return np.asarray(np.maximum(shifts + OPENED_BITS - ring.BITS, 0), object)
