"""The server's side of training in clear, where only the clients' weights differ from Flower's."""

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg
from msgspec import structs

from fedchi2_flwr.errors import ProtocolError
from fedchi2_flwr.flower.internals import aggregate_arrayrecords, make_message
from fedchi2_flwr.training import orders
from fedchi2_flwr.training.masked import NOT_WRAPPED_HINT
from fedchi2_flwr.training.orders import Work


def with_order(order: Work, message: Message) -> Message:
    """Attach the order to a strategy's message, and return that."""
    own_order = structs.replace(order, message_type=message.metadata.message_type)
    message.content = orders.attach(own_order, message.content)
    return message


def reweighted(replies: list[Message], fedavg: FedAvg, favours: bool) -> list[Message]:
    """Return the replies without the weights that the clients' wrappers added.

    If the run `favours` some clients, every reply gets the model that those weights make. The
    strategy then has that model however it weights the replies, and its metrics keep their usual
    weights.
    """
    contents = [reply.content for reply in replies if not reply.has_error()]
    records = [record for content in contents for record in content.metric_records.values()]
    if any(orders.WEIGHT_METRIC not in record for record in records):
        raise ProtocolError(f"a client sent no weight; {NOT_WRAPPED_HINT}")
    if favours and contents:
        fedavg._check_and_log_replies(replies, is_train=True)
        model = aggregate_arrayrecords(contents, orders.WEIGHT_METRIC)
        replies = [_with_model(model, reply) for reply in replies]
    for record in records:
        del record[orders.WEIGHT_METRIC]
    return replies


def _with_model(model: ArrayRecord, reply: Message) -> Message:
    if reply.has_error():
        return reply
    models = dict.fromkeys(reply.content.array_records, model)
    return make_message(reply.metadata, RecordDict({**reply.content, **models}))
