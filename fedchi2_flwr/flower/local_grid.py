"""A Flower grid in this process: the same strategy, client and mod, without Ray or a network."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime

from flwr.app import (
    Context,
    Error,
    Message,
    RecordDict,
    UserConfig,
)
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from typing_extensions import override

from fedchi2_flwr.flower.internals import Run, TaskIdentity, make_message
from fedchi2_flwr.flower.nodes import IN_PROCESS

_RUN_ID = 1
_TASK_ID = 1
_SERVER_NODE_ID = 1
# Flower's `ErrorCode.CLIENT_APP_RAISED_EXCEPTION`.
_CLIENT_APP_RAISED = 2


class LocalGrid(Grid):
    """Runs `app` for `clients` nodes, whose ids are 0, 1, 2 and so on.

    A node works when its reply is pulled, so only one reply is in memory at a time.

    Parameters
    ----------
    app : ClientApp
        What every node runs.
    clients : int
        How many nodes there are.
    node_configs : mapping, optional
        By node id, what to add to its node config, such as `data-path` and `policy-path`.
    run_config : mapping, optional
        What every node finds in `context.run_config`, as it does under `flwr run`.

    Examples
    --------
    >>> LocalGrid(ClientApp(), 3).get_node_ids()
    [0, 1, 2]
    """

    def __init__(
        self,
        app: ClientApp,
        clients: int,
        node_configs: Mapping[int, UserConfig] | None = None,
        *,
        run_config: UserConfig | None = None,
    ) -> None:
        _ensure_task_identity()
        self._app = app
        self._run = Run.create_empty(_RUN_ID)
        # All local runs have one id, so this is what tells them apart.
        self._run.pending_at = datetime.now(UTC).isoformat()
        self._pending: dict[str, Message] = {}
        self._message_ids = map(str, itertools.count())
        self._contexts: dict[int, Context] = {}
        node_configs = node_configs or {}
        for node in range(clients):
            config: UserConfig = {"partition-id": node, "num-partitions": clients, IN_PROCESS: True}
            config.update(node_configs.get(node, {}))
            own_run_config = dict(run_config or {})
            self._contexts[node] = Context(_RUN_ID, node, config, RecordDict(), own_run_config)

    @override
    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    @override
    def run(self) -> Run:
        return self._run

    @override
    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    @override
    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    @override
    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            message_id = next(self._message_ids)
            # Flower 1.42 has no setter for the id. Its own grids assign it in the same way.
            message.metadata.__dict__["_message_id"] = message_id
            self._pending[message_id] = message
            ids.append(message_id)
        return ids

    @override
    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        for message_id in message_ids:
            message = self._pending.pop(message_id, None)
            if message is not None:
                yield self._handle(message)

    @override
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return list(self.pull_messages(self.push_messages(messages)))

    def _handle(self, message: Message) -> Message:
        # Messages can share their records, and a client may change the ones that it gets.
        content = RecordDict({name: record.copy() for name, record in message.content.items()})
        try:
            context = self._contexts[message.metadata.dst_node_id]
            return self._app(make_message(message.metadata, content), context)
        except Exception as error:
            # As in Flower, an exception that no mod catches reaches the server as text.
            reason = f"{type(error).__name__}: {error}"
            return Message(Error(_CLIENT_APP_RAISED, reason), reply_to=message)


def _ensure_task_identity() -> None:
    """Set the process-wide ids that a `Message` needs. Flower 1.42 sets them only inside a run."""
    try:
        _ = TaskIdentity.run_id
    except RuntimeError:
        TaskIdentity.run_id = _RUN_ID
        TaskIdentity.node_id = _SERVER_NODE_ID
        TaskIdentity.task_id = _TASK_ID
