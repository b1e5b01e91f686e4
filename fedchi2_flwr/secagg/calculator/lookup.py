"""The one comparison behind every check and every rounding: c learns one of two words.

Theory of operation
-------------------
To round a sealed value down, each half is cut at the unit. The value's whole units are then those
of a's half, plus those of b's, plus a *carry*: 1 if the two remainders add up to a unit or more.
Neither keeper may learn the carry, since over many runs its average is the value's fraction.

So a prepares two words, one for each carry, and c gets the right one without learning which. Take
remainders of 3 bits. If a's is 011, there is a carry exactly if b's is above 100. Aligned blocks
cover all that b's can be:

    b's remainder is in   0xx   100   101   11x
    the carry is          0     0     1     1

For each block, a sends c a tag, and the word under a pad. Both come from a pseudorandom function of
the block, whose key only a and b have. Keeper b sends the tag and the pad of each block that holds
its own remainder: for 110, those of 1xx, 11x and 110. Exactly one tag is in both lists, so c can
take the pad off exactly one word. Both lists are sorted by tag, so its place says nothing.

Keeper b adds a word of its own, and c learns only the sum of the two, modulo 2^128. What that sum
means is up to `results`.
"""

import numpy as np

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.calculator.sealed_array import Array
from fedchi2_flwr.secagg.primitives import permuted
from fedchi2_flwr.secagg.wide import Words

# A tag, and the two words of a pad or of a padded word.
_ENTRY_WORDS = 3
_ONE = np.uint64(1)


def cut(half: Array, shifts: Array, guard_bits: int) -> tuple[Array, Words]:
    """Cut each half at its bit `shift`. Return the whole units, and the remainder's top bits."""
    remainders = ((half << guard_bits) >> shifts) & (2**guard_bits - 1)
    return half >> shifts, remainders.astype(np.uint64)


def offer(key: bytes, remainders: Words, bits: int, words: tuple[Array, Array]) -> bytes:
    """Return a's lists. `words` are those for no carry and for a carry, for each value."""
    most_without_carry = np.uint64(2**bits - 1) - remainders[:, None]
    levels = np.arange(bits, dtype=np.uint64)
    on_the_way = most_without_carry >> levels
    # Beside each block on the way down to that number lies one that is wholly above or below it.
    blocks = np.hstack([on_the_way ^ _ONE, most_without_carry])
    has_carry = np.hstack([(on_the_way & _ONE) == 0, np.zeros((len(remainders), 1), bool)])
    entries = _tags_and_pads(key, np.append(levels, np.uint64(0)), blocks)
    without_carry, with_carry = (wide.from_integers(word).T[:, None, :] for word in words)
    entries[:, :, 1:] ^= np.where(has_carry[:, :, None], with_carry, without_carry)
    return _sorted_by_tag(entries).tobytes()


def choice(key: bytes, remainders: Words, bits: int, words: Array) -> bytes:
    """Return b's lists, followed by its own word for each value."""
    levels = np.arange(bits, dtype=np.uint64)
    entries = _tags_and_pads(key, levels, remainders[:, None] >> levels)
    return _sorted_by_tag(entries).tobytes() + wide.from_integers(words).astype("<u8").tobytes()


def resolve(from_a: bytes, from_b: bytes, count: int, bits: int) -> Array:
    """Return, as c, the sum of a's word and b's for each of `count` values, as signed integers."""
    list_words = count * bits * _ENTRY_WORDS
    is_complete = len(from_a) == 8 * count * (bits + 1) * _ENTRY_WORDS
    if not is_complete or len(from_b) != 8 * (list_words + 2 * count):
        raise MessageError("the keepers disagree about what is compared")
    offered = np.frombuffer(from_a, "<u8").reshape(count, bits + 1, _ENTRY_WORDS)
    chosen, own_words = np.split(np.frombuffer(from_b, "<u8"), [list_words])
    entries = _sorted_by_tag(np.hstack([offered, chosen.reshape(count, bits, _ENTRY_WORDS)]))
    is_match = entries[:, :-1, 0] == entries[:, 1:, 0]
    if (is_match.sum(axis=1) != 1).any():
        raise MessageError("the keepers disagree about what is compared")
    words = (entries[:, :-1, 1:][is_match] ^ entries[:, 1:, 1:][is_match]).T.astype(np.uint64)
    return wide.to_integers(wide.add_to(words, own_words.reshape(2, count).astype(np.uint64)))


def _tags_and_pads(key: bytes, levels: Words, blocks: Words) -> Words:
    """Apply the pseudorandom function to each value's blocks. One of level l has 2^l numbers."""
    places = np.arange(len(blocks), dtype=np.uint64)[:, None]
    labels = (places << np.uint64(8)) | (levels << _ONE)
    inputs = np.stack([labels, blocks, labels | _ONE, blocks], axis=-1).astype("<u8")
    outputs = np.frombuffer(permuted(key, inputs.tobytes()), "<u8").reshape(inputs.shape)
    return outputs[:, :, :_ENTRY_WORDS].copy()


def _sorted_by_tag(entries: Words) -> Words:
    order = np.argsort(entries[:, :, 0], axis=1)
    return np.take_along_axis(entries, order[:, :, None], axis=1).astype("<u8")
