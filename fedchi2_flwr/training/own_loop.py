"""Running a strategy's own `start()`, on a grid that turns each round's messages into a mean.

Such a method is the app's copy of Flower's loop, with checkpoints or logging added. It calls the
strategy's own `configure_train` and `aggregate_train`, so nothing can be put between them but the
grid. The strategy is not altered. It gets a reply for each message, as it does in clear: an error
for a node that is not in the mean, and the mean itself for every other.

This grid protects nobody: it is the client's wrapper that refuses to train or evaluate in clear.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flwr.app import Error, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from typing_extensions import override

from fedchi2_flwr.flower import envelope
from fedchi2_flwr.flower.forwarding_grid import ForwardingGrid
from fedchi2_flwr.flower.mod import CLIENT_FAILED
from fedchi2_flwr.training import addressing, array_records
from fedchi2_flwr.training.orders import Task
from fedchi2_flwr.training.secure_rounds import SecureRounds

_TASKS: tuple[Task, ...] = ("train", "evaluate")
# Where Flower's strategies put the round's number in a message's config.
_ROUND_KEY = "server-round"
# How the ids of messages begin that were answered here, and never reached the grid behind.
_OUR_ID = "fedchi2-"


def has_own_start(strategy: Strategy) -> bool:
    """Return whether the strategy has a `start` other than Flower's."""
    return getattr(strategy.start, "__func__", None) is not Strategy.start


def arguments_of(start: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return a call's arguments by name, with defaults. Raise TypeError as the call would.

    A `start(self, *args, **kwargs)` is taken to pass them on to Flower's.
    """
    signature = inspect.signature(start)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = {**bound.arguments, **kwargs}
    if any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values()):
        _, *flowers_names = inspect.signature(Strategy.start).parameters
        return dict(zip(flowers_names, args, strict=False)) | arguments
    return arguments


class AveragingGrid(ForwardingGrid):
    """Answers messages to train or evaluate through `rounds`, and passes on all others."""

    def __init__(self, behind: Grid, rounds: SecureRounds) -> None:
        super().__init__(behind)
        self._rounds = rounds
        self._last_round = 0
        self._message_ids = (f"{_OUR_ID}{number}" for number in itertools.count())
        self._unpulled: dict[str, Message] = {}

    @override
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        averaged, others = _sorted_out(messages)
        replies = self._replies_to(averaged, timeout)
        if others:
            replies += super().send_and_receive(others, timeout=timeout)
        return replies

    @override
    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Obtain the mean now, and keep the replies until they are pulled."""
        averaged, others = _sorted_out(messages)
        replies = self._replies_to(averaged, timeout=None)
        by_sender = {reply.metadata.src_node_id: reply for reply in replies}
        ids = []
        for message in averaged:
            message_id = next(self._message_ids)
            reply = by_sender.get(message.metadata.dst_node_id)
            # Flower 1.42 has no setter for the id. Its own grids assign it in the same way.
            message.metadata.__dict__["_message_id"] = message_id
            self._unpulled[message_id] = _in_reply_to(message, reply)
            ids.append(message_id)
        if others:
            ids += super().push_messages(others)
        return ids

    @override
    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        message_ids = list(message_ids)
        ours = [each for each in message_ids if each in self._unpulled]
        others = [each for each in message_ids if not each.startswith(_OUR_ID)]
        replies = [self._unpulled.pop(each) for each in ours]
        return itertools.chain(replies, super().pull_messages(others) if others else ())

    def _replies_to(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        replies = []
        for task in _TASKS:
            if of_task := [message for message in messages if _task_of(message) == task]:
                for message in of_task:
                    _restore_ciphertexts(message)
                number = self._round_of(task, of_task[0])
                replies += self._rounds.exchange(number, task, of_task, self.behind, timeout)
        return replies

    def _round_of(self, task: Task, message: Message) -> int:
        """Return the round that the message names. Failing that, each training begins a new one."""
        for record in message.content.config_records.values():
            if isinstance(number := record.get(_ROUND_KEY), int):
                self._last_round = number
                return number
        if task == "train":
            self._last_round += 1
        return self._last_round


def _sorted_out(messages: Iterable[Message]) -> tuple[list[Message], list[Message]]:
    """Return the messages whose replies are to be averaged, and the others."""
    messages = list(messages)
    averaged = [message for message in messages if _task_of(message)]
    return averaged, [message for message in messages if not _task_of(message)]


def _task_of(message: Message) -> Task | None:
    """Return what a message asks the app to do, unless it is a query or one of our own."""
    category, _, _ = message.metadata.message_type.partition(".")
    is_ours = envelope.is_ours(message.content) or addressing.RECORD in message.content
    return category if category in _TASKS and not is_ours else None


def _restore_ciphertexts(message: Message) -> None:
    for name, record in list(message.content.array_records.items()):
        message.content[name] = array_records.as_bytes_if_encrypted(record)


def _in_reply_to(message: Message, reply: Message | None) -> Message:
    if reply is None:
        return Message(Error(CLIENT_FAILED, "no reply in time"), reply_to=message)
    if reply.has_error():
        return Message(reply.error, reply_to=message)
    return Message(reply.content, reply_to=message)
