"""What a client was sent, as a digest that its masks can be bound to.

Theory of operation
-------------------
A mean hides a client only among others who did the same work. A strategy that sends all clients but
one a learning rate of zero gets that one's update as the mean. It could as well send the others
another model, or an order that gives them no weight.

So if any client of a sum sets `same_message`, all of them derive their pair masks from the digest
of what they were sent (`secagg.sum_client`). Two masks cancel only if both ends had the same
digest. Otherwise the total is uniformly random, whatever the server makes of it.

The digest covers every record, the order, the run config, and the message's group and time to live.
It leaves out the ids and the time of making, which differ between honest messages. It cannot show
that the one message is harmless, and it does not compare rounds. "Equal messages" in
`docs/internals/security.md` has the argument and its limits.
"""

import hashlib
from functools import cached_property

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from msgspec import structs

from fedchi2_flwr.flower.envelope import without_envelope
from fedchi2_flwr.training import addressing, orders
from fedchi2_flwr.training.orders import Order, Work
from fedchi2_flwr.wire import codec


class Received:
    """One request for a client's input. Hashing a model takes time, so it is done only on use.

    Take the digests before the app runs, since it may change the records that it is sent.
    """

    def __init__(self, message: Message, context: Context) -> None:
        self._message = message
        self._context = context

    @cached_property
    def order(self) -> Order:
        """What the client is asked to do."""
        return orders.order_in(self._message.content)

    def work_id(self, order: Work, is_bound: bool) -> bytes:
        """Return the name under which the app's reply may be held for a wider plan.

        In a bound sum, a reply to any other message must not pass for the reply to this one. The
        prefixes keep a server from choosing a nonce that reads as a digest.
        """
        if is_bound:
            return b"digest/" + self._work_digest
        return b"nonce/" + order.nonce

    def digest(self) -> bytes:
        """Return the digest of the whole request."""
        # The bytes as they came, since each process encodes a plan's sets in an order of its own.
        whole_order = orders.attached(self._message.content)
        return hashlib.sha256(self._work_digest + whole_order).digest()

    @cached_property
    def _work_digest(self) -> bytes:
        """The digest of all but the plan, which stays the same when the server widens the plan."""
        order = self.order
        if isinstance(order, Work):
            order = structs.replace(order, plan=None)
        content = without_envelope(self._message.content)
        records = [
            (name, _described(record))
            for name, record in content.items()
            if name != addressing.RECORD
        ]
        run_config = sorted(self._context.run_config.items())
        metadata = self._message.metadata
        parts = (records, order, metadata.group_id, metadata.ttl, run_config)
        return hashlib.sha256(codec.encode(parts)).digest()


def _described(record: ArrayRecord | ConfigRecord | MetricRecord) -> object:
    """Return a short value that stands for all that a record holds, in its order."""
    if not isinstance(record, ArrayRecord):
        # Flower's id of a record is the SHA-256 of its contents.
        return record.object_id
    # The id of an array is cached along with a copy of its data, which a phone has no room for.
    return [
        (
            name,
            array.dtype,
            str(tuple(array.shape)),
            array.stype,
            hashlib.sha256(array.data).digest(),
        )
        for name, array in record.items()
    ]
