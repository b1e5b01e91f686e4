"""The server's side of Paillier averaging. It holds the public key, and never sees the model."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from logging import WARNING

import msgspec
from flwr.app import ArrayRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from fedchi2_flwr.errors import DropoutError, MessageError
from fedchi2_flwr.flower import courier
from fedchi2_flwr.limits import MIN_CLIENTS
from fedchi2_flwr.secagg import messages as m
from fedchi2_flwr.secagg.key_sharing import Parcel
from fedchi2_flwr.secagg.paillier import PublicKey
from fedchi2_flwr.text import printable
from fedchi2_flwr.training import orders
from fedchi2_flwr.training.averaging import Averaging

_DEALERS_TRIED = 3
_CLOSE_SECONDS = 20
_PUBLIC_KEYS: msgspec.msgpack.Decoder[bytes] = msgspec.msgpack.Decoder(m.Key)
_PARCELS = msgspec.msgpack.Decoder(dict[int, Parcel])


class Keyring:
    """Has one client deal a key to all. `parcels` are what each of them can unwrap."""

    def __init__(self, grid: Grid, nodes: Sequence[int], bits: int, timeout: float) -> None:
        self._grid, self._timeout, self._last_error = grid, timeout, ""
        offers = self._ask(dict.fromkeys(nodes, orders.attach(orders.OfferKey(os.urandom(16)))))
        keys = {node: m.decode(_PUBLIC_KEYS, orders.attached(reply)) for node, reply in offers}
        self._check_count(len(keys), MIN_CLIENTS)
        self.parcels: dict[int, Parcel] = {}
        for dealer in secrets.SystemRandom().sample(sorted(keys), _DEALERS_TRIED):
            for _, reply in self._ask({dealer: orders.attach(orders.DealKey(keys, bits))}):
                self.parcels = m.decode(_PARCELS, orders.attached(reply))
            if self.parcels:
                break
        self._check_count(len(self.parcels), len(keys))
        self._public = PublicKey(int.from_bytes(next(iter(self.parcels.values())).modulus))

    def add_up(
        self, contents: Mapping[int, RecordDict], plan: Averaging, fewest: int
    ) -> ArrayRecord:
        """Multiply the clients' ciphertexts as they come, which adds their models."""
        total, count = b"", 0
        for node, reply in self._ask(contents):
            record = reply.array_records.get("arrays", ArrayRecord())
            ciphertext = orders.ciphertext_of(record)[0] if orders.is_encrypted(record) else b""
            if len(ciphertext) != self._public.encrypted_bytes(plan.length):
                raise MessageError(f"node {node} sent an encrypted model of the wrong length")
            total, count = self._public.add(total, ciphertext) if count else ciphertext, count + 1
        self._check_count(count, fewest)
        return orders.encrypted_record(total, plan)

    def close(self) -> None:
        forget = dict.fromkeys(self.parcels, orders.attach(orders.Forget()))
        timeout = min(self._timeout, _CLOSE_SECONDS)
        for _ in courier.deliver(self._grid, forget, orders.MESSAGE_TYPE, timeout):
            pass

    def _ask(self, contents: Mapping[int, RecordDict]) -> Iterator[tuple[int, RecordDict]]:
        for node, reply in courier.deliver(
            self._grid, contents, orders.MESSAGE_TYPE, self._timeout
        ):
            if reply.has_error():
                self._last_error = printable(reply.error.reason or "")[:300]
                log(WARNING, "Node %d failed: %s", node, self._last_error)
            else:
                yield node, reply.content

    def _check_count(self, count: int, needed: int) -> None:
        if count < needed:
            why = f" (the last error: {self._last_error})" if self._last_error else ""
            raise DropoutError(f"{count} clients took part, and {needed} are needed{why}")
