"""The base of the grids that stand in front of another, and change only some of what it does."""

from collections.abc import Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from typing_extensions import override

from fedchi2_flwr.flower.internals import Run


class ForwardingGrid(Grid):
    """Passes every call on to the grid `behind` it."""

    def __init__(self, behind: Grid) -> None:
        self.behind = behind

    def __getattr__(self, name: str) -> Any:
        # Flower's grids have more than `Grid` declares. A copy in the making has no `behind` yet.
        if name == "behind":
            raise AttributeError(name)
        return getattr(self.behind, name)

    @override
    def set_run(self, run: Run) -> None:
        self.behind.set_run(run)

    @property
    @override
    def run(self) -> Run:
        return self.behind.run

    @override
    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return self.behind.create_message(content, message_type, dst_node_id, group_id, ttl)

    @override
    def get_node_ids(self) -> Iterable[int]:
        return self.behind.get_node_ids()

    @override
    def get_nodes(self) -> Iterable[Any]:
        return self.behind.get_nodes()

    @override
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.behind.push_messages(messages)

    @override
    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.behind.pull_messages(message_ids)

    @override
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.behind.send_and_receive(messages, timeout=timeout)


def innermost(grid: Grid) -> Grid:
    """Return the grid that really reaches the nodes."""
    while isinstance(grid, ForwardingGrid):
        grid = grid.behind
    return grid
