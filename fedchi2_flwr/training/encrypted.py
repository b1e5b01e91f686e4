"""The server's side of Paillier averaging. It holds the public key, and reads no trained model.

Theory of operation
-------------------
1. Once for a run, every client offers an X25519 key, and one of them deals a Paillier key to all
   (`OfferKey`, `DealKey`; see `secagg/key_sharing.py`).
2. In each round, a client decrypts the model that it is sent, trains, and encrypts its weighted
   values (`Work`; see `averaging`). The server multiplies the ciphertexts, which adds the values.
   The encrypted sum is the next round's model: each client divides by the total weight itself.
3. The server cannot see that some client has spoiled a sum, and would lose the model before it. So
   one client decrypts the sum's head, and says whether it is sound (`CheckTotal`).
4. At the end, the clients get the last model and forget the key (`Finish`).

The server learns the arrays' names and shapes, who took part, and why a sum is unsound if it is.
Each client learns every round's model and total weight. Evaluation uses a masked sum.

The server is assumed to follow these steps, and no client to help it. Every client holds the
private key, so one who did could read all the others' updates. See "Training" in
`docs/privacy.md`.
"""

import os
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from logging import WARNING
from typing import cast

import msgspec
from flwr.app import ArrayRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from fedchi2_flwr.errors import DropoutError, MessageError, ProtocolError, RefusalError
from fedchi2_flwr.flower import grid_transport
from fedchi2_flwr.flower.fleet_grid import fleet_round
from fedchi2_flwr.limits import MIN_CLIENTS
from fedchi2_flwr.secagg.key_sharing import Parcel
from fedchi2_flwr.secagg.paillier import PublicKey
from fedchi2_flwr.text import printable
from fedchi2_flwr.training import addressing, array_records, orders
from fedchi2_flwr.training.averaging import Averaging, BoundError
from fedchi2_flwr.training.masked import NOT_WRAPPED_HINT, NobodyAnswersError
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.codec import Key

# So many clients are asked in turn to deal the key, or to check a sum, until one answers.
_CANDIDATES = 3
# A client's text is cut to these lengths before it is shown.
_LONGEST_ERROR = 300
_LONGEST_PROBLEM = 600

_PUBLIC_KEYS: msgspec.msgpack.Decoder[bytes] = msgspec.msgpack.Decoder(Key)
_SOUNDNESS = msgspec.msgpack.Decoder(orders.Soundness)
_PARCELS = msgspec.msgpack.Decoder(dict[int, Parcel])


class EncryptedSums:
    """The encrypted sums of one run. Constructing it has a client deal the key.

    `parcels` holds the key for each client that was there then. No other can take part.
    `present` has the nodes that are not known to have dropped out of the latest sum.
    """

    def __init__(self, grid: Grid, nodes: Sequence[int], bits: int, timeout: float) -> None:
        self._grid = grid
        self.timeout = timeout
        self.present: set[int] = set()
        self._last_error = ""
        self._last_was_refusal = False
        self._last_model: ArrayRecord | None = None
        with fleet_round(grid, "other", nodes):
            self.parcels = self._have_key_dealt(self._collect_offers(nodes), bits)
        any_parcel = next(iter(self.parcels.values()))
        self._public_key = PublicKey(int.from_bytes(any_parcel.modulus))

    def add_up(
        self, contents: Mapping[int, RecordDict], fewest: int
    ) -> tuple[ArrayRecord, set[int]]:
        """Send each node its message. Return the encrypted sum, and the nodes that are in it.

        Ciphertexts are multiplied as they come, so memory does not grow with the clients.
        """
        with fleet_round(self._grid, "train", contents) as counted:
            model, included = self._checked_sum(contents, fewest)
            counted.update(included)
        return model, included

    def _checked_sum(
        self, contents: Mapping[int, RecordDict], fewest: int
    ) -> tuple[ArrayRecord, set[int]]:
        total = b""
        first_plan: Averaging | None = None
        included: set[int] = set()
        self.present = set(contents)
        for node, reply in self._ask(contents):
            record = reply.array_records.get("arrays", ArrayRecord())
            if not array_records.is_encrypted(record):
                raise MessageError(f"node {node} sent no encrypted model")
            ciphertext, plan = array_records.unpack_encrypted(record)
            if first_plan is None:
                first_plan = plan
            # As bytes, since the order of the arrays matters too.
            if codec.encode(plan) != codec.encode(first_plan):
                raise ProtocolError("the clients' replies differ in their arrays")
            if len(ciphertext) != self._public_key.encrypted_bytes(plan.length):
                raise MessageError(f"node {node} sent an encrypted model of the wrong length")
            total = self._public_key.add(total, ciphertext) if included else ciphertext
            included.add(node)
        self.present = included
        if not included and self._last_was_refusal:
            raise RefusalError(f"every client refused: {self._last_error}")
        self._require(len(included), fewest)

        plan = cast(Averaging, first_plan)
        head = total[: self._public_key.encrypted_bytes(plan.head_length)]
        self._have_checked(head, included)
        self._last_model = array_records.pack_encrypted(total, plan)
        return self._last_model, included

    def close(self) -> None:
        """Hand the last model to the clients, who then forget the key."""
        content = RecordDict({"arrays": self._last_model} if self._last_model else {})
        connected = self.parcels.keys() & set(self._grid.get_node_ids())
        contents = {
            node: orders.attach(orders.Finish(self.parcels[node]), content) for node in connected
        }
        confirmations = list(self._ask(contents))
        if self._last_model and not confirmations:
            log(
                WARNING,
                "No client confirmed that it has the last model, and nobody else can read it",
            )

    def _collect_offers(self, nodes: Sequence[int]) -> dict[int, bytes]:
        """Return the X25519 public key of each node that offers one."""
        content = orders.attach(orders.OfferKey(os.urandom(orders.NONCE_BYTES)))
        offers = {}
        for node, reply in self._ask(dict.fromkeys(nodes, content)):
            offers[node] = codec.decode(_PUBLIC_KEYS, orders.attached(reply))
        if not offers:
            problem = f"no client offered a key ({self._last_error})"
            if not grid_transport.is_fleets_doing(self._grid):
                problem += f"; {NOT_WRAPPED_HINT}"
            raise NobodyAnswersError(problem)
        self._require(len(offers), MIN_CLIENTS)
        return offers

    def _have_key_dealt(self, offers: dict[int, bytes], bits: int) -> dict[int, Parcel]:
        parcels: dict[int, Parcel] = {}
        for dealer in _candidates_among(offers):
            for _, reply in self._ask({dealer: orders.attach(orders.DealKey(offers, bits))}):
                parcels = codec.decode(_PARCELS, orders.attached(reply))
            if parcels:
                break
        self._require(len(parcels), len(offers))
        return parcels

    def _have_checked(self, head: bytes, nodes: set[int]) -> None:
        """Raise unless one of the nodes finds the sum that begins with `head` sound."""
        for node in _candidates_among(nodes):
            content = orders.attach(orders.CheckTotal(self.parcels[node], head))
            for _, reply in self._ask({node: content}):
                soundness = codec.decode(_SOUNDNESS, orders.attached(reply))
                if not soundness.problem:
                    return
                problem = printable(soundness.problem)[:_LONGEST_PROBLEM]
                if soundness.is_about_bound:
                    raise BoundError(problem)
                raise ProtocolError(problem)
        raise DropoutError("no client was left to check the sum")

    def _ask(self, contents: Mapping[int, RecordDict]) -> Iterator[tuple[int, RecordDict]]:
        """Yield each node's answer as it comes. A failure is logged, and the last one is kept."""
        replies = grid_transport.deliver(
            self._grid, contents, addressing.MESSAGE_TYPE, self.timeout
        )
        for node, reply in replies:
            if reply.has_error():
                self._last_error = printable(reply.error.reason or "")[:_LONGEST_ERROR]
                self._last_was_refusal = reply.error.code == orders.REFUSED
                log(WARNING, "Node %d failed: %s", node, self._last_error)
            else:
                yield node, reply.content

    def _require(self, count: int, needed: int) -> None:
        if count >= needed:
            return
        problem = f"{count} clients took part, and {needed} are needed"
        if self._last_error:
            problem += f" (the last error: {self._last_error})"
        raise DropoutError(problem)


def _candidates_among(nodes: Collection[int]) -> list[int]:
    return secrets.SystemRandom().sample(sorted(nodes), _CANDIDATES)
