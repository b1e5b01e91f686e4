"""The client's side of averaging, wrapped around an ordinary ClientApp."""

import os
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import NoReturn, cast

import numpy as np
from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from numpy.typing import ArrayLike

from fedchi2_flwr.errors import Fault, InputError, MessageError, RecordsError, SiteError
from fedchi2_flwr.flower import envelope
from fedchi2_flwr.flower.handover import contribute
from fedchi2_flwr.flower.mod import CLIENT_FAILED, failure, secure_sum_mod
from fedchi2_flwr.flower.nodes import node_of
from fedchi2_flwr.flower.private import make_message
from fedchi2_flwr.releases.blur import Blur
from fedchi2_flwr.secagg import key_sharing, primitives
from fedchi2_flwr.secagg import messages as m
from fedchi2_flwr.secagg.paillier import PrivateKey
from fedchi2_flwr.site.judging import judge_training
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.stats.tables import Counts, as_counts
from fedchi2_flwr.stats.weights import weight_factor
from fedchi2_flwr.training import orders
from fedchi2_flwr.training.averaging import MAX_CLASSES, WEIGHT_NOISE
from fedchi2_flwr.training.orders import CountClasses, DealKey, Forget, OfferKey, Work

_STATE, _BLUR = "fedchi2.paillier", "fedchi2.blur"


def with_averaging(
    app: ClientApp,
    class_counts: Callable[[Context], ArrayLike] | None = None,
    aggregation: str = "masked",
) -> ClientApp:
    """Return a ClientApp that serves `SecureFedAvg`, `HWFedAvg` and `NWFedAvg`.

    Parameters
    ----------
    app : ClientApp
        An app written for Flower's `FedAvg`. Its handlers see ordinary messages and arrays.
    class_counts : callable, optional
        Returns this client's number of training examples in each class. The weighted strategies
        need it. It leaves the client only in a secure sum, though a weight that is sent in clear
        can give it away.
    aggregation : {"masked", "paillier", "clear"}
        The client refuses to train or evaluate in any other way,
        so a server cannot talk it down. Unless it is "clear", only queries and χ² tests still
        reach `app` directly.

    Returns
    -------
    ClientApp
        The app to name in `pyproject.toml`.

    Raises
    ------
    InputError
        If `aggregation` is none of the three.

    Examples
    --------
    >>> app = with_averaging(ClientApp(), lambda context: [40, 60], aggregation="masked")
    """
    trainer = _Trainer(app, class_counts, orders.checked_aggregation(aggregation))

    def route(message: Message, context: Context, _call_next: ClientAppCallable) -> Message:
        return trainer.handle(message, context)

    return ClientApp(_no_client, mods=[route])


def _no_client(context: Context) -> NoReturn:
    raise RuntimeError("the routing mod answers every message")


class _Trainer:
    def __init__(
        self, app: ClientApp, class_counts: Callable[[Context], ArrayLike] | None, aggregation: str
    ) -> None:
        self._app, self._class_counts, self._aggregation = app, class_counts, aggregation

    def handle(self, message: Message, context: Context) -> Message:
        kind = message.metadata.message_type
        if kind == orders.MESSAGE_TYPE and envelope.is_ours(message.content):
            return secure_sum_mod(message, context, self._contribute)
        # Any other handler, `get_parameters` for one, might return the model in clear.
        harmless = kind == envelope.MESSAGE_TYPE or kind.partition(".")[0] == MessageType.QUERY
        ordered = orders.RECORD in message.content
        if not ordered and harmless:
            return self._app(message, context)
        node = node_of(context)
        try:
            if ordered:
                return Message(self._answer(message, context, node), reply_to=message)
            if self._aggregation != "clear":
                raise self._wrong_aggregation()
            _admit(node, "clear", kind)
            return self._app(message, context)
        except (SiteError, MessageError) as error:
            reason = error.reason if isinstance(error, SiteError) else str(error)
            with suppress(SiteError):
                node.log("refused", reason=reason, detail=str(error))
            return Message(Error(CLIENT_FAILED, reason), reply_to=message)
        except Exception as error:
            if self._aggregation == "clear":
                raise
            return failure(error, message)

    def _contribute(self, message: Message, context: Context) -> Message:
        """Answer inside a secure sum."""
        order = m.decode(orders.ORDERS, orders.attached(message.content))
        if isinstance(order, CountClasses):
            contribute(self._own_counts(context))
        elif isinstance(order, Work) and (
            order.aggregation == "masked" or order.task == "evaluate"
        ):
            contribute(self._encoded(order, message, context))
        else:
            raise self._wrong_aggregation()
        return Message(RecordDict(), reply_to=message)

    def _answer(self, message: Message, context: Context, node: Node) -> RecordDict:
        """Answer outside a secure sum."""
        order, me = m.decode(orders.ORDERS, orders.attached(message.content)), context.node_id
        if isinstance(order, Forget):
            context.state.pop(_STATE, None)
            return RecordDict()
        if isinstance(order, Work) and order.aggregation == self._aggregation == "clear":
            _admit(node, "clear", order.task)
            content = self._run(order, message, context)
            _metrics(content)[orders.WEIGHT] = self._weight(order, content, context)
            return content
        if self._aggregation != "paillier" or isinstance(order, CountClasses):
            raise self._wrong_aggregation()
        if isinstance(order, OfferKey):
            judge_training(node.policy, "paillier", None)
            secret, salt = (
                os.urandom(primitives.KEY_BYTES),
                primitives.session_salt(context.run_id, order.nonce),
            )
            context.state[_STATE] = ConfigRecord({"secret": secret, "salt": salt})
            return orders.attach(primitives.public_key(primitives.private_key(secret)))
        if isinstance(order, DealKey):
            once = os.urandom(primitives.KEY_BYTES)
            return orders.attach(
                key_sharing.deal(me, once, _saved(context)[1], order.recipients, order.bits)
            )
        if order.task != "train" or order.plan is None:
            raise self._wrong_aggregation()
        _admit(node, "paillier", order.task, order.plan.clients)
        try:
            values = self._encoded(order, message, context)
        except RecordsError as error:
            node.log("refused", reason=error.reason, detail=str(error), masked=True)
            values = order.plan.spoiled()
        ciphertext = _key(order, context).encrypt(values)
        return RecordDict({"arrays": orders.encrypted_record(ciphertext, order.plan)})

    def _encoded(self, order: Work, message: Message, context: Context) -> Counts:
        if order.plan is None:
            raise MessageError("the order has no plan")
        content = self._run(order, message, context)
        metrics = {
            name: value for name, value in _metrics(content).items() if name != order.weighted_by
        }
        arrays = {}
        if order.task == "train":
            if len(content.array_records) != 1:
                raise SiteError("the train handler must reply with exactly one ArrayRecord")
            arrays = orders.to_numpy(next(iter(content.array_records.values())))
        return order.plan.encode(self._weight(order, content, context), arrays, metrics)

    def _run(self, order: Work, message: Message, context: Context) -> RecordDict:
        """Hand the app the message that Flower's FedAvg would have sent."""
        if order.aggregation != self._aggregation:
            raise self._wrong_aggregation()
        content = RecordDict({k: v for k, v in message.content.items() if k != orders.RECORD})
        for name, record in list(content.array_records.items()):
            if orders.is_encrypted(record):
                content[name] = _decrypted(record, _key(order, context))
        metadata = copy(message.metadata)
        metadata.message_type = order.task
        reply = self._app(make_message(metadata, content), context)
        if reply.has_error():
            raise RuntimeError("the app replied with an error")
        return reply.content

    def _weight(self, order: Work, content: RecordDict, context: Context) -> float:
        examples = _metrics(content).get(order.weighted_by)
        if not isinstance(examples, int | float):
            raise SiteError(f"the reply's MetricRecord needs the number {order.weighted_by!r}")
        if not order.shares:
            return float(examples)
        own = self._own_counts(context)[: len(order.shares)]
        weight = examples * weight_factor(own, np.array(order.shares), order.favour)
        return weight if self._aggregation == "clear" else _blurred(weight, own, context)

    def _own_counts(self, context: Context) -> Counts:
        if self._class_counts is None:
            raise SiteError("a weighted strategy needs class_counts in with_averaging")
        own = self._class_counts(context)
        try:
            counts = as_counts(own)
        except InputError as error:
            raise RecordsError(Fault.COUNTS, str(error)) from None
        if counts.ndim != 1 or len(counts) > MAX_CLASSES:
            raise RecordsError(
                Fault.COUNTS,
                f"class_counts must give one count for each of at most {MAX_CLASSES} classes",
            )
        return np.pad(counts, (0, MAX_CLASSES - len(counts)))

    def _wrong_aggregation(self) -> SiteError:
        return SiteError(f"this client takes part only with aggregation={self._aggregation!r}")


def _admit(node: Node, aggregation: str, task: str, clients: int | None = None) -> None:
    """Judge and log an upload that is no secure sum, before the app is asked for it."""
    seen = "this site's own reply" if aggregation == "clear" else "nothing: the reply is encrypted"
    node.log("asked", round=task, method=aggregation, columns=[], tables=0, reveals=[seen])
    judge_training(node.policy, aggregation, clients)
    node.log("released", what=f"the reply to {task!r}, with aggregation {aggregation!r}")


def _blurred(weight: float, counts: Counts, context: Context) -> float:
    """To all its digits, the total weight would identify each client's class counts."""
    # A node without a lasting secret keeps one for the run, or the rounds would average it out.
    record = context.state.config_records.get(_BLUR) or ConfigRecord(
        {"key": os.urandom(primitives.KEY_BYTES)}
    )
    if not (secret := node_of(context).secret()):
        context.state[_BLUR], secret = record, cast(bytes, record["key"])
    return float(Blur(secret, counts).in_proportion(np.array(weight), WEIGHT_NOISE))


def _metrics(content: RecordDict) -> MetricRecord:
    if len(content.metric_records) != 1:
        raise SiteError("the handler must reply with exactly one MetricRecord")
    return next(iter(content.metric_records.values()))


def _saved(context: Context) -> tuple[bytes, bytes]:
    record = context.state.config_records.get(_STATE, ConfigRecord())
    secret, salt = record.get("secret"), record.get("salt")
    if not isinstance(secret, bytes) or not isinstance(salt, bytes):
        raise MessageError("this client was not there when the Paillier key was dealt")
    return secret, salt


def _key(order: Work, context: Context) -> PrivateKey:
    if context.node_id not in order.parcels:
        raise MessageError("the order holds no Paillier key for this client")
    return key_sharing.unwrap(context.node_id, *_saved(context), order.parcels[context.node_id])


def _decrypted(record: ArrayRecord, key: PrivateKey) -> ArrayRecord:
    ciphertext, plan = orders.ciphertext_of(record)
    return orders.from_numpy(plan.decode(key.decrypt(ciphertext, plan.length))[0])
