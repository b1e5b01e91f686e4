"""The secure means of one run, masked or encrypted, and what the server keeps between them.

A masked mean needs a plan that has a place for all that the clients return, which the server cannot
see in advance. It expects the model that it sent, or what came back the last time. If that is
wrong, the sum holds only noise and the clients' common outline, from which the server widens the
plan and asks again. The clients then send the same update, without training again.

`masked` and `encrypted` describe the two protocols, and what each party learns.
"""

import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from logging import WARNING
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from msgspec import structs

from fedchi2_flwr.errors import DropoutError, InputError, ProtocolError, RefusalError, SiteError
from fedchi2_flwr.flower.fleet_accounts import Purpose
from fedchi2_flwr.flower.fleet_grid import fleet_round
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.training import array_records, orders
from fedchi2_flwr.training.averaging import Arrays, Averaging, Mean, shapes_of
from fedchi2_flwr.training.cohorts import Cohorts
from fedchi2_flwr.training.encrypted import EncryptedSums
from fedchi2_flwr.training.learned import CLIENTS_CHANGED, Learned
from fedchi2_flwr.training.masked import MaskedSums
from fedchi2_flwr.training.mean_settings import MeanSettings
from fedchi2_flwr.training.orders import MAX_CLASSES, Task, Work
from fedchi2_flwr.training.outline import Shapes

# A plan can be widened for the outline, and then for what the outline says.
_PLANS_TRIED = 3
# Under Paillier there are no metrics, and each client puts its shapes into the plan itself. So
# the outline is empty, which takes fewer bytes than this.
_EMPTY_OUTLINE_ROOM = 16
_SAME_NODES_AGAIN = (
    "the sum of class counts broke off while it was being unmasked. It is repeated only with the "
    "same nodes, since the difference would show the others' counts"
)


class _LastMean(NamedTuple):
    """The shapes that the clients were sent, and the plan that fitted what they returned."""

    sent: Shapes
    plan: Averaging


@dataclass
class Lasting:
    """What a strategy keeps from one `start` to the next, and in a pickle.

    Pooling the class counts again, or drawing new cohorts, would give sums that can be subtracted.
    `counted_nodes` are those whose class counts may be open.
    """

    cohorts: Cohorts | None
    class_shares: tuple[float, ...] = ()
    counted_nodes: frozenset[int] = frozenset()
    learned: Learned = field(default_factory=Learned)

    @classmethod
    def new(cls, settings: MeanSettings) -> "Lasting":
        """Return that of a strategy which has not run."""
        return cls(Cohorts(settings.cohort_size) if settings.cohort_size else None)


class SecureMeans:
    """Obtains each mean of a run from the nodes of one grid.

    `rounds` is None if the run's length is unknown. `precision` is the most that rounding has moved
    a parameter of any masked mean so far. `present` has the nodes that stayed in the latest sum,
    even if it failed.
    """

    def __init__(
        self,
        grid: Grid,
        settings: MeanSettings,
        timeout: float,
        rounds: int | None,
        lasting: Lasting,
    ) -> None:
        self.grid = grid
        self.precision = 0.0
        self.learned = lasting.learned
        self._lasting = lasting
        self.present: Set[int] = frozenset()
        self._settings = settings
        self._participation = settings.participation(timeout)
        # Keys for each round's two means, the class counts, and wider plans. Without a known end,
        # nobody would tell the nodes to forget keys that were set up ahead.
        expected_sums = 2 * (rounds + _PLANS_TRIED) if rounds else 1
        self._masked_sums = MaskedSums(grid, self._participation, expected_sums)
        self._encrypted_sums: EncryptedSums | None = None
        self._cohorts = lasting.cohorts
        self._last_means: dict[Task, _LastMean] = {}
        self._last_weight_per_client = 0.0
        self._may_have_read_sum = False

    @property
    def timeout(self) -> float:
        """How many seconds an exchange waits for the nodes."""
        return self._participation.timeout

    def use_timeout(self, timeout: float) -> None:
        """Change how long an exchange waits. A session keeps its own, so that takes new keys."""
        participation = self._settings.participation(timeout)
        if participation == self._participation:
            return
        self._participation = participation
        self.forget_keys()
        if self._encrypted_sums:
            self._encrypted_sums.timeout = self.timeout

    def forget_keys(self) -> None:
        """Have the next masked sum set up new keys."""
        self._masked_sums.start_anew(self._participation)

    def prepare(self) -> None:
        """Do once what all rounds need: pool the class counts, and have a Paillier key dealt.

        The class counts are not pooled again, since sums over changing samples would expose them.
        """
        nodes = list(self.grid.get_node_ids())
        if self._settings.favour and not self._lasting.class_shares:
            self._lasting.class_shares = self._pool_class_shares(nodes)
        if self._settings.aggregation == "paillier" and self._encrypted_sums is None:
            self._encrypted_sums = EncryptedSums(
                self.grid, nodes, self._settings.key_bits, self._participation.timeout
            )

    def order(self, task: Task, weighted_by: str) -> Work:
        """Return the order for a task, as yet without a plan. Only training favours any client."""
        return Work(
            task=task,
            aggregation=self._settings.aggregation,
            weighted_by=weighted_by,
            favour=self._settings.favour or "homogeneous",
            class_shares=self._lasting.class_shares if task == "train" else (),
        )

    def addressed(self, messages: Sequence[Message]) -> dict[int, Message]:
        """Return a strategy's messages by the nodes that are to get them.

        Nodes that joined after the Paillier key was dealt are left out. With cohorts, a sample of
        whole cohorts replaces the strategy's.
        """
        by_node = {message.metadata.dst_node_id: message for message in messages}
        able = set(self.grid.get_node_ids())
        if self._encrypted_sums:
            able &= self._encrypted_sums.parcels.keys()
            by_node = {node: message for node, message in by_node.items() if node in able}
        if self._cohorts is None:
            return by_node

        first = messages[0]
        if any(message.content is not first.content for message in messages):
            raise InputError(
                "cohort_size replaces the strategy's choice of nodes, so all must get one message"
            )
        return {
            node: by_node.get(node) or Message(first.content, node, first.metadata.message_type)
            for node in self._cohorts.sample(able, len(messages))
        }

    def masked(
        self, messages: Mapping[int, Message], order: Work, needs_all: bool = False
    ) -> tuple[Mean, set[int]]:
        """Return the mean of the nodes' replies to these messages, and the nodes that it covers.

        With `needs_all`, a mean that lacks a node fails before anything is unmasked.
        """
        sent = _common_model(messages) if order.task == "train" else {}
        try:
            shapes = shapes_of(sent)
        except SiteError as error:
            raise InputError(str(error)) from None
        plan = self._first_plan(order.task, shapes, len(messages))
        order = structs.replace(order, nonce=os.urandom(orders.NONCE_BYTES))
        purpose: Purpose = "train" if order.task == "train" else "other"
        try:
            with fleet_round(self.grid, purpose, messages) as counted:
                plan, total, included = self._sum_that_fits(
                    messages, order, plan, shapes, needs_all
                )
                mean = plan.decode(total, sent)
                counted.update(included)
        except ProtocolError:
            if self._may_have_read_sum:
                self.learned.unused_sums += 1
                self._note_masked_sum(self._masked_sums.included)
            raise

        self.learned.tasks.add(order.task)
        self._note_masked_sum(included)
        self._last_means[order.task] = _LastMean(shapes, plan)
        self.precision = max(self.precision, mean.error)
        if order.task == "train":
            self._last_weight_per_client = mean.weight / len(included)
        return mean, included

    def encrypted(
        self, messages: Mapping[int, Message], order: Work
    ) -> tuple[ArrayRecord, set[int]]:
        """Return the encrypted sum of the nodes' models, and the nodes that it covers."""
        if self._encrypted_sums is None:
            raise InputError("no Paillier key has been dealt")
        fewest = self._participation.quorum(len(messages)).fewest
        plan = Averaging(
            shapes={},
            clients=len(messages),
            bound=self._settings.bound,
            is_encrypted=True,
            metric_room=0,
            outline_room=_EMPTY_OUTLINE_ROOM,
        )
        contents = self._contents(messages, structs.replace(order, plan=plan))
        try:
            model, included = self._encrypted_sums.add_up(contents, fewest)
        finally:
            self.present = self._encrypted_sums.present
        self.learned.has_encrypted_mean = True
        self._note_clients(included)
        return model, included

    def close(self) -> None:
        """End the run at the nodes, which forget their keys."""
        self._masked_sums.close()
        if self._encrypted_sums:
            self._encrypted_sums.close()

    def _sum_that_fits(
        self,
        messages: Mapping[int, Message],
        order: Work,
        plan: Averaging,
        sent: Shapes,
        needs_all: bool,
    ) -> tuple[Averaging, Counts, set[int]]:
        """Widen the plan until the replies fit. Return it, their sum, and the nodes in the sum."""
        sums = self._masked_sums
        for _ in range(_PLANS_TRIED):
            contents = self._contents(messages, structs.replace(order, plan=plan))
            try:
                total, included = sums.add_up(contents, plan.length, needs_all)
            finally:
                self.present = sums.present
                self._may_have_read_sum = sums.may_be_open
            self._may_have_read_sum = not plan.is_noise(total)
            wider_plan = plan.widened(total, sent)
            if wider_plan is None:
                return plan, total, included
            plan = wider_plan
        raise ProtocolError("the clients' replies keep changing their arrays or metrics")

    def _note_masked_sum(self, included: Set[int]) -> None:
        if self._masked_sums.is_bound:
            self.learned.bound_sums += 1
        else:
            self.learned.unbound_sums += 1
        self._note_clients(included)

    def _pool_class_shares(self, nodes: list[int]) -> tuple[float, ...]:
        """A sum that failed may still be open, so a second must cover the very same nodes."""
        counted_before = self._lasting.counted_nodes
        if counted_before:
            nodes = sorted(counted_before)
        elif self._cohorts:
            nodes = self._cohorts.sample(nodes, len(nodes))
        contents = dict.fromkeys(nodes, orders.attach(orders.CountClasses()))
        sums = self._masked_sums
        try:
            with fleet_round(self.grid, "other", contents) as counted:
                totals, included = sums.add_up(contents, MAX_CLASSES, bool(counted_before))
                counted.update(included)
        except DropoutError as error:
            if not counted_before:
                raise
            raise RefusalError(f"{_SAME_NODES_AGAIN}: {error}") from None
        finally:
            if sums.may_be_open:
                self._lasting.counted_nodes = sums.included
                self.learned.has_class_counts = True
                self._note_clients(sums.included)
        if not totals.any():
            raise InputError("no client has any example in class_counts")
        in_use: Counts = np.trim_zeros(totals, "b")
        return tuple((in_use / totals.sum()).tolist())

    def _note_clients(self, included: Set[int]) -> None:
        """Remember whom a sum covered, and warn at the first sum that covers others."""
        had_changed = self.learned.clients_changed
        self.learned.client_sets.add(frozenset(included))
        if self.learned.clients_changed and not had_changed and self._cohorts is None:
            log(WARNING, "%s", CLIENTS_CHANGED)

    def _first_plan(self, task: Task, sent: Shapes, clients: int) -> Averaging:
        """Expect what the clients returned when they were last sent such a model."""
        last = self._last_means.get(task)
        if last is None:
            plan = Averaging(shapes=sent, clients=clients, bound=self._settings.bound)
        else:
            shapes = last.plan.shapes if last.sent == sent else sent
            plan = structs.replace(last.plan, shapes=shapes, clients=clients)
        plan = plan.relative_to(sent)

        if task == "train" and self._settings.weight_bytes == 4:
            expected_weight = self._last_weight_per_client * clients
            # Only a mean that succeeds sets it again, so after a failure eight bytes find it anew.
            self._last_weight_per_client = 0.0
            if expected_weight:
                return plan.with_half_words(expected_weight)
        return plan

    def _contents(self, messages: Mapping[int, Message], order: Work) -> dict[int, RecordDict]:
        """Return what each node is sent: the strategy's message, with the order attached."""
        contents = {}
        for node, message in messages.items():
            parcel = self._encrypted_sums.parcels[node] if self._encrypted_sums else None
            own_order = structs.replace(
                order, message_type=message.metadata.message_type, parcel=parcel
            )
            contents[node] = orders.attach(own_order, message.content)
        return contents


def _common_model(messages: Mapping[int, Message]) -> Arrays:
    """Return the model that is sent if all clients get the same one, and otherwise no arrays."""
    first, *others = (array_records.clear_model_in(each.content) for each in messages.values())
    if first and all(other is first for other in others):
        return array_records.to_numpy(first)
    return {}
