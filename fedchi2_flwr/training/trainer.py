"""How a client obeys the orders of averaging. `wrapping` decides which messages come here.

To train or evaluate, the app gets the message that the strategy made, without the order and
decrypted. Unless the client is set to clear, the text of the app's exceptions is never sent.

Unless a client sets `same_message`, it trusts that the others were sent the same model and config.
See that module for the difference, and `docs/training.md` for what the server learns.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from logging import WARNING
from typing import TypeVar

import numpy as np
from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.common import log
from msgspec import structs

from fedchi2_flwr.errors import MessageError, SiteError
from fedchi2_flwr.flower import handover
from fedchi2_flwr.flower.internals import make_message
from fedchi2_flwr.flower.mod import failure
from fedchi2_flwr.flower.nodes import node_of
from fedchi2_flwr.limits import MAX_RECORDS_PER_CLIENT
from fedchi2_flwr.releases.fault_flags import flag_count
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.fixedpoint import encode_integers
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.site.judging import judge_training
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.training import (
    addressing,
    array_records,
    held_reply,
    orders,
    paillier_keys,
    weighing,
)
from fedchi2_flwr.training.addressing import Aggregation
from fedchi2_flwr.training.averaging import Arrays, Averaging, Update, shapes_of
from fedchi2_flwr.training.orders import (
    CONFIG_DROPPED,
    MAX_CLASSES,
    CheckTotal,
    CountClasses,
    DealKey,
    Finish,
    OfferKey,
    Order,
    Work,
)
from fedchi2_flwr.training.same_message import Received

FlowerRecord = TypeVar("FlowerRecord", ArrayRecord, MetricRecord)
SaveModel = Callable[[ArrayRecord, Context], object] | None

LAST_MODEL = "fedchi2.model"


class Trainer:
    """Answers a node's messages. All that lasts between them is in the node's `Context`."""

    def __init__(
        self,
        app: ClientApp,
        class_counts: weighing.ClassCounts,
        aggregation: Aggregation,
        save_model: SaveModel,
    ) -> None:
        self._app = app
        self._class_counts = class_counts
        self._aggregation = aggregation
        self._save_model = save_model

    def handle(self, message: Message, context: Context) -> Message:
        """Return the reply to a message that is neither a step of a sum nor the app's own."""
        node = node_of(context)
        try:
            if addressing.RECORD in message.content:
                return Message(self._obey(message, context, node), reply_to=message)
            # Any other handler, `get_parameters` for one, might return the model in clear.
            if self._aggregation != "clear":
                raise self._wrong_aggregation()
            _admit(node, "clear", message.metadata.message_type)
            return self._app(message, context)
        except (SiteError, MessageError) as error:
            reason = error.reason if isinstance(error, SiteError) else str(error)
            with suppress(SiteError):  # a log that cannot be written must not stop the refusal
                node.log("refused", reason=reason, detail=str(error))
            return Message(Error(orders.REFUSED, reason), reply_to=message)
        except Exception as error:
            if self._aggregation == "clear":
                raise
            return failure(error, message)

    def contribute(self, received: Received, message: Message, context: Context) -> Message:
        """Hand the secure sum this client's input. The mod discards the reply."""
        order = received.order
        handed = handover.current()
        if isinstance(order, CountClasses):
            counts = weighing.padded_class_counts(self._class_counts, context)
            counts = encode_integers(counts, MAX_CLASSES, MAX_RECORDS_PER_CLIENT)
            handed.vectors = handed.round.upload_without_fault(Vectors.of(counts))
        elif isinstance(order, Work) and _is_masked(order):
            factor = weighing.common_factor(handed.terms.common)
            work_id = received.work_id(order, handed.terms.is_bound)
            words = self._words_to_mask(order, work_id, factor, message, context)
            handed.vectors = Vectors(words.view(np.uint64), wide.zeros(0))
        else:
            raise self._wrong_aggregation()
        return Message(RecordDict(), reply_to=message)

    def _obey(self, message: Message, context: Context, node: Node) -> RecordDict:
        """Answer an order that comes outside a secure sum."""
        order = orders.order_in(message.content)
        if self._aggregation == "paillier":
            return self._obey_under_paillier(order, message, context, node)
        if (
            self._aggregation == "clear"
            and isinstance(order, Work)
            and order.aggregation == "clear"
        ):
            return self._reply_in_clear(order, message, context, node)
        raise self._wrong_aggregation()

    def _reply_in_clear(
        self, order: Work, message: Message, context: Context, node: Node
    ) -> RecordDict:
        _admit(node, "clear", order.task)
        content = self._run_app(order, message, context)
        metrics = _only(MetricRecord, content)
        weight = weighing.weight_of(order, metrics, self._class_counts, context)
        metrics[orders.WEIGHT_METRIC] = weight
        return content

    def _obey_under_paillier(
        self, order: Order, message: Message, context: Context, node: Node
    ) -> RecordDict:
        match order:
            case OfferKey():
                judge_training(node.policy, "paillier", None)
                return orders.attach(paillier_keys.offer(order, context))
            case DealKey():
                return orders.attach(paillier_keys.deal(order, context))
            case Work(task="train", plan=Averaging() as plan):
                _admit(node, "paillier", order.task, plan.clients)
                return self._encrypted_update(order, plan, message, context)
            case CheckTotal():
                node.log("released", what="whether the encrypted sum is sound")
                return orders.attach(paillier_keys.check_total(order, context))
            case Finish():
                node.log("closed")
                self._finish(order, message, context)
                return RecordDict()
        raise self._wrong_aggregation()

    def _words_to_mask(
        self, order: Work, work_id: bytes, factor: float, message: Message, context: Context
    ) -> Counts:
        """Train or evaluate, and return the whole input to the secure sum.

        Work that the client has just done under the same `work_id` is not done again.
        """
        plan = order.plan
        model = array_records.clear_model_in(message.content) or ArrayRecord()
        if plan is None or plan.is_encrypted or not plan.halved <= plan.relative <= set(model):
            raise MessageError("the order has no plan that fits the message")
        # Read before the app runs, since it may empty the record that it is sent.
        sent = {name: array_records.view_of(model[name]) for name in plan.relative}

        content = held_reply.take(work_id, context)
        if content is None:
            content = self._run_app(order, message, context)
        update = self._update_in(content, order, context)
        if not plan.fits(update):
            arrays = array_records.from_numpy(update.arrays)
            metrics = _only(MetricRecord, content)
            held_reply.hold(work_id, arrays, metrics, update.had_config, context)

        # The sum begins with its fault flags. Leaving room for them spares a copy of the model.
        fault_flags = flag_count(handover.current().round.question)
        return _encode(plan, update, factor, sent, context, leading_zeros=fault_flags)

    def _encrypted_update(
        self, order: Work, plan: Averaging, message: Message, context: Context
    ) -> RecordDict:
        """Train, and return the weighted model under Paillier encryption."""
        key = paillier_keys.unwrap(order.parcel, context)
        content = self._run_app(order, message, context)
        # The server cannot read the sum, so it gets no metrics, and the shapes in clear. Nor can
        # it add a change to the last model, so the values travel whole.
        trained = self._update_in(content, order, context)
        if trained.had_config:
            # Under masking the server gives this warning, from a flag that it cannot read here.
            log(WARNING, "%s", CONFIG_DROPPED)
        update = Update(trained.weight, trained.arrays, metrics={})
        plan = structs.replace(plan, shapes=shapes_of(update.arrays), is_encrypted=True)
        plan = plan.relative_to({})
        paillier_keys.allow_one_check(plan, context)
        words = _encode(plan, update, factor=1, sent={}, context=context)
        return RecordDict({"arrays": array_records.pack_encrypted(key.encrypt(words), plan)})

    def _finish(self, order: Finish, message: Message, context: Context) -> None:
        """Save the last model. Forget the key even if that fails."""
        try:
            for record in message.content.array_records.values():
                model = paillier_keys.decrypt_model(record, order.parcel, context)
                if self._save_model:
                    self._save_model(model, context)
                else:
                    context.state[LAST_MODEL] = model
        finally:
            paillier_keys.forget(context)

    def _run_app(self, order: Work, message: Message, context: Context) -> RecordDict:
        """Hand the app the message that the strategy made, and return its reply's content."""
        if order.aggregation != self._aggregation:
            raise self._wrong_aggregation()
        if addressing.category(order.message_type) != order.task:
            raise MessageError(f"a message to {order.task} must have that type")
        records = {
            name: each for name, each in message.content.items() if name != addressing.RECORD
        }
        content = RecordDict(records)
        for name, record in list(content.array_records.items()):
            if array_records.is_encrypted(record):
                content[name] = paillier_keys.decrypt_model(record, order.parcel, context)
        metadata = copy(message.metadata)
        metadata.message_type = order.message_type
        reply = self._app(make_message(metadata, content), context)
        if reply.has_error():
            raise RuntimeError("the app replied with an error")
        return reply.content

    def _update_in(self, content: RecordDict, order: Work, context: Context) -> Update:
        """Read the app's reply. Its number of examples enters only through the weight."""
        metrics = _only(MetricRecord, content)
        arrays: Arrays = {}
        if order.task == "train":
            record = _only(ArrayRecord, content)
            arrays = {name: array_records.view_of(array) for name, array in record.items()}
        if order.counted and order.counted not in metrics:
            raise SiteError("adaptive clipping needs Flower's adaptiveclipping_mod on the client")
        has_clipped = order.counted and metrics[order.counted]
        return Update(
            weight=weighing.weight_of(order, metrics, self._class_counts, context),
            arrays=arrays,
            metrics={name: value for name, value in metrics.items() if name != order.weighted_by},
            count=1 if has_clipped else 0,
            had_config=any(isinstance(record, ConfigRecord) for record in content.values()),
        )

    def _wrong_aggregation(self) -> SiteError:
        return SiteError(f"this client takes part only with aggregation={self._aggregation!r}")


def _is_masked(order: Work) -> bool:
    """Return whether an order belongs in a secure sum. Under Paillier, evaluation does."""
    if order.aggregation == "paillier":
        return order.task == "evaluate"
    return order.aggregation == "masked"


def _encode(
    plan: Averaging,
    update: Update,
    factor: float,
    sent: Arrays,
    context: Context,
    leading_zeros: int = 0,
) -> Counts:
    """Return an update's words. If it is unusable they are noise, and the site's log says why."""
    words, problem = plan.encode(update, factor, sent, leading_zeros)
    if problem:
        node = node_of(context)
        node.log("refused", reason="the reply cannot be added", detail=problem, masked=True)
    return words


def _admit(node: Node, aggregation: Aggregation, task: str, clients: int | None = None) -> None:
    """Judge and log an upload that is no secure sum, before the app is asked for it."""
    seen = "this site's own reply" if aggregation == "clear" else "nothing: the reply is encrypted"
    node.log("asked", round=task, method=aggregation, columns=[], tables=0, reveals=[seen])
    judge_training(node.policy, aggregation, clients)
    node.log("released", what=f"the reply to {task!r}, with aggregation {aggregation!r}")


def _only(kind: type[FlowerRecord], content: RecordDict) -> FlowerRecord:
    """Return the one record of this kind in the app's reply."""
    # Flower's own views make a reference cycle, which would keep each model in memory.
    records = [record for record in content.values() if isinstance(record, kind)]
    if len(records) != 1:
        raise SiteError(f"the handler must reply with exactly one {kind.__name__}")
    return records[0]
