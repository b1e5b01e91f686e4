"""Sealing: leaving part of a secure sum masked, so that only a few sites together can work on it.

Theory of operation
-------------------
Three to five of the sites act as *keepers*. For each keeper j there is a mask r_j that every
keeper knows except j. The masks go into the sum along with the keepers' own values, and nothing
takes them out again. So in place of the pooled values v, the server gets

    z = v + the sum of all r_j.

With three keepers:

    who         knows r_1   knows r_2   knows r_3
    server      no          no          no
    keeper 1    no          yes         yes
    keeper 2    yes         no          yes
    keeper 3    yes         yes         no

Every party lacks a mask, so z is uniformly random to it, and also to the server together with any
one keeper. Two keepers know all masks between them, and with z they learn v. That they do not
collude is the assumption on which sealing rests.

No single keeper makes r_j, since it might drop out. Every other keeper *deals* a part of r_j: it
draws a seed, sends the seed to all keepers but j, and adds the seed's expansion to its own upload.
So r_j is the sum of the parts of those dealers whose uploads arrived.

`range_check`, `squaring` and `rounding` are what the keepers can then do with z, and
`docs/internals/security.md` has the argument.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from fedchi2_flwr.errors import DropoutError, MessageError
from fedchi2_flwr.secagg.primitives import KEY_BYTES, Use, decrypt, derive, encrypt, split_keys
from fedchi2_flwr.secagg.vectors import expand
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.wire.codec import Ids, Opaque

MIN_KEEPERS = 3
MAX_KEEPERS = 5


class KeepersLostError(DropoutError):
    """The sum is unmasked, and its sealed part can no longer be opened."""

    @classmethod
    def leaving(cls, keepers: int) -> "KeepersLostError":
        """Return the error for when only this many keepers are still there."""
        return cls(
            f"only {keepers} keepers were left after the sum was unmasked, and {MIN_KEEPERS} are "
            "needed"
        )


class KeeperSecrets(Opaque, frozen=True):
    """What one keeper knows and the server does not.

    Attributes
    ----------
    me
        The keeper's id.
    salt
        What binds every key to this run.
    channels
        For each other keeper, a key that only the two of them have.
    seeds
        `seeds[dealer][j]` is the seed of the dealer's part of r_j. No j is `me`.
    """

    me: int
    salt: bytes
    channels: dict[int, bytes]
    seeds: dict[int, dict[int, bytes]]

    @property
    def all_keepers(self) -> list[int]:
        """The ids of the keepers, this one among them, in ascending order."""
        return sorted([self.me, *self.channels])


def deal(
    me: int, salt: bytes, channels: dict[int, bytes]
) -> tuple[KeeperSecrets, dict[int, bytes]]:
    """Draw this keeper's seed for every mask but its own.

    Return its secrets, and for each other keeper a box with the seeds that it may know.
    """
    own = {mask: os.urandom(KEY_BYTES) for mask in sorted(channels)}
    boxes = {}
    for peer, channel in channels.items():
        allowed = b"".join(seed for mask, seed in own.items() if mask != peer)
        boxes[peer] = encrypt(derive(channel, salt, Use.KEEPER_BOX, me, peer), allowed)
    return KeeperSecrets(me, salt, channels, {me: own}), boxes


def accept(secrets: KeeperSecrets, boxes: Mapping[int, bytes]) -> KeeperSecrets:
    """Return the keeper's secrets with the seeds added that other keepers dealt it."""
    if not boxes.keys() <= secrets.channels.keys():
        raise MessageError("sealing seeds came from a client that is not a keeper")
    seeds = dict(secrets.seeds)
    for dealer, box in boxes.items():
        key = derive(secrets.channels[dealer], secrets.salt, Use.KEEPER_BOX, dealer, secrets.me)
        content = decrypt(key, box)
        masks = [mask for mask in secrets.all_keepers if mask not in (dealer, secrets.me)]
        if len(content) != KEY_BYTES * len(masks):
            raise MessageError("the keepers disagree about who the keepers are")
        seeds[dealer] = dict(zip(masks, split_keys(content), strict=True))
    return replace(secrets, seeds=seeds)


def own_parts(secrets: KeeperSecrets, index: int, length: int) -> Words:
    """Return what a keeper adds to its upload to sum `index`: its part of each other's mask."""
    keys = [_part_key(secrets, index, secrets.me, mask) for mask in secrets.channels]
    return expand(keys, length)


@dataclass(frozen=True)
class Seal:
    """One keeper's hold on one sealed sum.

    Attributes
    ----------
    secrets
        The keeper's own.
    index
        The number of the sum within the session. Each sum has its own masks.
    dealers
        The keepers whose uploads are in the sum, in ascending order.
    """

    secrets: KeeperSecrets
    index: int
    dealers: Ids

    @property
    def me(self) -> int:
        """The id of the keeper."""
        return self.secrets.me

    def mask(self, keeper: int, length: int) -> Words:
        """Return r_keeper, the mask which that other keeper lacks."""
        dealers = [dealer for dealer in self.dealers if dealer != keeper]
        keys = [_part_key(self.secrets, self.index, dealer, keeper) for dealer in dealers]
        return expand(keys, length)

    def key_with(self, peer: int, use: Use, *numbers: int, bound_to: bytes = b"") -> bytes:
        """Derive a key for this sum that only this keeper and `peer` have."""
        secret = self.secrets.channels[peer] + bound_to
        return derive(secret, self.secrets.salt, use, self.index, *numbers)

    def key_without(self, keeper: int, use: Use, *numbers: int) -> bytes:
        """Derive a key for this sum that every keeper has but that one, from its mask's seeds."""
        seeds = [self.secrets.seeds[dealer][keeper] for dealer in self.dealers if dealer != keeper]
        return derive(b"".join(seeds), self.secrets.salt, use, self.index, keeper, *numbers)


def _part_key(secrets: KeeperSecrets, index: int, dealer: int, mask: int) -> bytes:
    return derive(secrets.seeds[dealer][mask], secrets.salt, Use.SEAL_MASK, index, dealer, mask)
