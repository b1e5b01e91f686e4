"""A reply that the server's plan had no room for, held in the node's state for a wider plan.

The server then repeats its order with the same nonce, and the client answers without training
again. The reply is dropped at the next masked order, when the session closes, or when a message of
another run arrives.
"""

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.flower import envelope
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.messages import Close

_ORDER = "fedchi2.waiting.work"
_ARRAYS = "fedchi2.waiting.arrays"
_METRICS = "fedchi2.waiting.metrics"


def hold(
    work_id: bytes, arrays: ArrayRecord, metrics: MetricRecord, had_config: bool, context: Context
) -> None:
    """Keep the app's reply to the work that has this id. Of a config, keep that it had one."""
    run = str(context.run_id)
    context.state[_ORDER] = ConfigRecord({"work": work_id, "run": run, "had-config": had_config})
    context.state[_ARRAYS] = arrays
    context.state[_METRICS] = metrics


def take(work_id: bytes, context: Context) -> RecordDict | None:
    """Return the reply to the work that has this id, if it is held. Drop whatever is held."""
    order = context.state.pop(_ORDER, None)
    arrays = context.state.pop(_ARRAYS, None)
    metrics = context.state.pop(_METRICS, None)
    if order is None or arrays is None or metrics is None or order.get("work") != work_id:
        return None
    content = RecordDict({"arrays": arrays, "metrics": metrics})
    if order["had-config"]:
        content["config"] = ConfigRecord()
    return content


def drop_if_stale(message: Message, context: Context) -> None:
    """Drop a held reply if this message shows that no wider plan will come for it."""
    if _ORDER not in context.state:
        return
    is_another_run = context.state[_ORDER].get("run") != str(context.run_id)
    if is_another_run or _closes_the_session(message):
        for key in (_ORDER, _ARRAYS, _METRICS):
            context.state.pop(key, None)


def _closes_the_session(message: Message) -> bool:
    try:
        return envelope.unpack(message.content).step == codec.encode(Close())
    except MessageError:
        return False
