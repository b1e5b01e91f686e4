"""A round's training or its evaluation: who was asked, who took part, and what came of it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedchi2_flwr.flower.internals import KEY_NORM_BIT
from fedchi2_flwr.flower.mod import CLIENT_FAILED
from fedchi2_flwr.training import array_records
from fedchi2_flwr.training.averaging import Mean
from fedchi2_flwr.training.orders import Task
from fedchi2_flwr.training.result import StepName

_MOST_NODES_LISTED = 25


@dataclass
class RoundStep:
    """One step of a run.

    Attributes
    ----------
    asked
        By node, the message that the strategy made for it.
    participants, dropouts
        The nodes that are in the mean, and those that were asked and gave nothing.
    mean, encrypted_model
        The outcome of a masked sum, or of one under Paillier.
    skipped
        Why there is no mean, if there is none.
    name
        Its key in the result, once it is recorded there.
    """

    round: int
    task: Task
    asked: dict[int, Message] = field(default_factory=dict, repr=False)
    participants: Collection[int] = ()
    dropouts: Collection[int] = ()
    mean: Mean | None = None
    encrypted_model: ArrayRecord | None = field(default=None, repr=False)
    skipped: str = ""
    name: StepName = field(init=False, repr=False)

    def attendance(self) -> str:
        """Return the line for the log that says who took part."""
        line = f"Round {self.round}, {self.task}: "
        line += f"{len(self.participants)} of {len(self.asked)} nodes took part"
        if self.participants:
            line += f" ({_listed(self.participants)})"
        if self.dropouts:
            line += f", and {len(self.dropouts)} dropped out ({_listed(self.dropouts)})"
        return line + "."

    def as_one_reply(self, fedavg: FedAvg) -> list[Message]:
        """Return the mean as the reply of one client. The average of one reply is that reply."""
        if not self.participants:
            return []
        return self._replies_from([min(self.participants)], fedavg, counts_clipping=False)

    def as_replies_from_all(self, fedavg: FedAvg, counts_clipping: bool) -> list[Message]:
        """Return a reply for each node that was asked: the mean if it is in it, or else an error.

        That serves code which counts the replies, as Flower's wrappers for differential privacy do.
        Adaptive clipping counts the clipped updates too. If the sum says that 3 of 8 clients
        clipped, the first three replies say so.
        """
        replies = self._replies_from(sorted(self.participants), fedavg, counts_clipping)
        reason = "the round was skipped" if self.skipped else "not in the secure sum"
        for node in sorted(self.asked.keys() - self.participants):
            replies.append(Message(Error(CLIENT_FAILED, reason), reply_to=self.asked[node]))
        return replies

    def _replies_from(
        self, senders: list[int], fedavg: FedAvg, counts_clipping: bool
    ) -> list[Message]:
        """Return the mean as the replies of clients with one example each."""
        mean = self.mean
        model = self.encrypted_model
        if mean and self.task == "train":
            model = array_records.from_numpy(mean.arrays)
        replies = []
        for place, node in enumerate(senders):
            metrics = MetricRecord({**(mean.metrics if mean else {}), fedavg.weighted_by_key: 1})
            if mean and counts_clipping and self.task == "train":
                metrics[KEY_NORM_BIT] = int(place < mean.count)
            content = RecordDict()
            if model is not None:
                # The arrays are shared, but an app may empty one reply's record as it reads it.
                content[fedavg.arrayrecord_key] = ArrayRecord(dict(model))
            content["metrics"] = metrics
            replies.append(Message(content, reply_to=self.asked[node]))
        return replies


def _listed(nodes: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(nodes)[:_MOST_NODES_LISTED]))
    if len(nodes) > _MOST_NODES_LISTED:
        return f"{shown} and {len(nodes) - _MOST_NODES_LISTED:,} more"
    return shown
