"""The messages of the secure sum under stock Flower, and those of the keepers' steps.

The server sends an instruction, and a client answers it with one reply:

    Setup -> Keys, Peers -> Boxes           once for a session
    Collect -> Masked, Unmask -> Revealed   for each sum
    Tag -> Tags, Judge -> Verdict,          keepers only, to check for small counts
    Unseal -> Unsealed
    Square -> SquareShares,                 keepers only, to open a statistic
    Cut -> Lookup, Resolve -> Rounded
    Calculate -> Calculated                 three keepers, in each exchange of a calculation

A client may answer anything with `Refused`. A federation uses the keepers' replies too, but there
each keeper works out its instruction for itself. A *box* is a message for one other client,
encrypted so that the server can pass it on and not read it.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from fedchi2_flwr.wire.codec import Count, Ids, Key, Opaque

# HKDF gives two neighbours at most 255 keys. Two are for their boxes, and one is for each sum.
MAX_SUMS = 253
NONCE_BYTES = 16
DIGEST_BYTES = 32
MAX_REASON_LENGTH = 600

# A day, and from its second release on a number.
DATA_RELEASE_NAME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:\.[0-9]{1,9})?"
DataReleaseName = Annotated[str, Meta(pattern=rf"^{DATA_RELEASE_NAME}\Z")]
Reason = Annotated[str, Meta(max_length=MAX_REASON_LENGTH)]
_UInt32 = Annotated[int, Meta(ge=0, lt=2**32)]


class Setup(Opaque, frozen=True, tag="setup"):
    """Start a session among this many `clients`, with keys for this many `sums`."""

    nonce: Annotated[bytes, Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]
    sums: Annotated[int, Meta(ge=1, le=MAX_SUMS)]
    clients: Count


class Keys(Opaque, frozen=True, tag="keys"):
    """A client's fresh public key, and for each sum a commitment to the seed of its self-mask.

    A client sets `wants_roster` if its policy compares the sites of one sum with those of another.
    It sets `wants_binding` if it trains only with clients who are sent the same model and config.
    It sets `declines_keeping` if it will not be a keeper.
    """

    channel: Key
    commitments: tuple[Key, ...]
    wants_roster: bool = False
    wants_binding: bool = False
    declines_keeping: bool = False


class Peers(Opaque, frozen=True, tag="peers"):
    """Tell a client whom it works with, and their public keys.

    Attributes
    ----------
    threshold
        How many shares it takes to recover one of the client's secrets.
    channels
        The keys of its neighbours.
    keepers
        The keys of all keepers if the client is one, and otherwise none.
    clients
        How many clients sent keys.
    roster
        Their ids, if the client asked for them.
    dealers
        In training, the keys of those who deal the common key.
    everyone
        The keys of all clients, if the client is such a dealer.
    """

    threshold: Count
    channels: dict[Count, Key]
    keepers: dict[Count, Key]
    clients: Count
    roster: Ids = ()
    dealers: dict[Count, Key] = {}
    everyone: dict[Count, Key] = {}


class Conditions(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """What a client demands of the sums that it is in. Its neighbours enforce it too.

    A sum needs `minimum` clients, and must lose none or at least `gap` of those in the one before.
    """

    minimum: _UInt32 = 0
    gap: _UInt32 = 0


class Boxes(Opaque, frozen=True, tag="boxes"):
    """What clients send each other: keyed by recipient going up, and by sender coming down.

    Attributes
    ----------
    shares
        For each neighbour, the sender's conditions and a share of each of its secrets.
    seeds
        From keeper to keeper, the seeds of the masks that seal a sum.
    conditions
        The sender's conditions in clear, so that the server can keep to them.
    escrows
        For each sum, the sender's pair keys. They stay with the server, which can open one only
        if the sender drops out of that sum.
    common
        From a dealer to each client, the common key.
    """

    shares: dict[Count, bytes]
    seeds: dict[Count, bytes]
    conditions: Conditions = Conditions()
    escrows: tuple[bytes, ...] = ()
    common: dict[Count, bytes] = {}


class Collect(Opaque, frozen=True, tag="collect"):
    """Ask for a client's values in sum number `index`, masked with these `neighbours`.

    The first one of a session delivers the client's `boxes`. If the sum `is_bound`, each client's
    pair masks depend on the digest of what came with this request.
    """

    index: Count
    neighbours: Ids
    boxes: Boxes | None
    is_bound: bool = False


class Masked(Opaque, frozen=True, tag="masked"):
    """A client's values under all its masks. On their own they are uniformly random.

    In a bound sum it names the `digest` that its masks depend on. That tells nothing of the
    client's data. Nor does the name of the `data_release` that it answers from, if it has one.
    """

    values: bytes
    digest: Annotated[bytes, Meta(max_length=DIGEST_BYTES)] = b""
    data_release: DataReleaseName | None = None


class Unmask(Opaque, frozen=True, tag="unmask"):
    """Say who is in the sum, and ask for the shares that remove its masks.

    Attributes
    ----------
    index
        The number of the sum.
    included, dropped
        Of the client and its neighbours, those whose values arrived and those whose did not.
    clients
        How many clients' values arrived in all.
    dealers
        The keepers among them, whose seeds now seal the sum.
    roster
        The ids of all of them, if the client asked for it.
    """

    index: Count
    included: Ids
    dropped: Ids
    clients: Count
    dealers: Ids
    roster: Ids = ()


class Revealed(Opaque, frozen=True, tag="revealed"):
    """Shares of the included clients' self-masks, then of the dropped clients' escrow keys."""

    shares: bytes


class Tag(Opaque, frozen=True, tag="tag"):
    """Ask keeper a or b for its tags in one pass of the check for small counts.

    `keepers` lists a, b, c and then any spare keepers. In the first pass a gets `z`, the low words
    of the sealed total. In a later pass each gets c's `verdict` on the pass before.
    """

    keepers: Ids
    z: bytes
    verdict: bytes


class Tags(Opaque, frozen=True, tag="tags"):
    """The tags of a or b, in a box for c."""

    box: bytes


class Judge(Opaque, frozen=True, tag="judge"):
    """Ask keeper c to compare the `tags` of a with those of b."""

    keepers: Ids
    tags: tuple[bytes, bytes]


class Verdict(Opaque, frozen=True, tag="verdict"):
    """Which groups of values had a match, in one box for a and one for b."""

    boxes: tuple[bytes, bytes]


class Unseal(Opaque, frozen=True, tag="unseal"):
    """End the check. Keepers a and b get the last `verdict`, and a spare keeper gets none."""

    keepers: Ids
    verdict: bytes


class Unsealed(Opaque, frozen=True, tag="unsealed"):
    """Flags for what is withheld, and a's or b's share of the values that passed the check."""

    flags: bytes
    values: bytes


class Square(Opaque, frozen=True, tag="square"):
    """Ask each of the `keepers` for its shares of the weighted sums of squares.

    A keeper derives the weights from the open part of the `total`, and from what was `checked`
    and opened in the check for small counts.
    """

    keepers: Ids
    total: bytes
    checked: bytes = b""


class SquareShares(Opaque, frozen=True, tag="square-shares"):
    """A keeper's share of the sums of squares, once for each trio of keepers that it is in."""

    values: bytes


class Cut(Opaque, frozen=True, tag="cut"):
    """Ask the first two `keepers` to begin rounding `z`, a batch of the sealed sums of squares."""

    keepers: Ids
    z: bytes


class Lookup(Opaque, frozen=True, tag="lookup"):
    """One side of the lookups that round the sums of squares, in a box for the other keepers."""

    box: bytes


class Resolve(Opaque, frozen=True, tag="resolve"):
    """Ask a keeper to match the `lookups` of the first two `keepers`. Those two get empty ones."""

    keepers: Ids
    lookups: tuple[bytes, bytes]


class Rounded(Opaque, frozen=True, tag="rounded"):
    """The rounded sums of squares, under a cover that the server can take off."""

    values: bytes


class Calculate(Opaque, frozen=True, tag="calculate"):
    """Ask one of the `keepers` a, b and c for its next exchange of a calculation.

    Attributes
    ----------
    openings
        At the start of a stage, what each earlier stage opened.
    z
        For a, after each sum: the sealed total of the programs' values.
    boxes
        What the other two sent this keeper in the exchange before, by sender.
    """

    keepers: Ids
    openings: tuple[bytes, ...]
    z: bytes
    boxes: dict[Count, bytes]


class Calculated(Opaque, frozen=True, tag="calculated"):
    """A keeper's `boxes` for the other two. At a stage's end, c gives all `openings` so far."""

    boxes: dict[Count, bytes]
    openings: tuple[bytes, ...]


class Close(Opaque, frozen=True, tag="close"):
    """The run is over, so the client should forget its secrets. It replies in kind."""


class Refused(Opaque, frozen=True, tag="refused"):
    """The site declines. The reason holds nothing from its data."""

    reason: Reason


KeeperInstruction = Tag | Judge | Unseal | Square | Cut | Resolve
KeeperReply = Tags | Verdict | Unsealed | SquareShares | Lookup | Rounded

Instruction = Setup | Peers | Collect | Unmask | KeeperInstruction | Calculate | Close
Reply = Keys | Boxes | Masked | Revealed | KeeperReply | Calculated | Close | Refused

INSTRUCTIONS: msgspec.msgpack.Decoder[Instruction] = msgspec.msgpack.Decoder(Instruction)
REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
