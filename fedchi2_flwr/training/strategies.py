"""Drop-in replacements for Flower's FedAvg. Their clients are wrapped by `with_averaging`."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from msgspec import structs

from fedchi2_flwr.errors import InputError, ProtocolError
from fedchi2_flwr.flower.private import aggregate_arrayrecords
from fedchi2_flwr.flower.workflow import SecureSumWorkflow
from fedchi2_flwr.limits import MAX_RECORDS_PER_CLIENT, MIN_CLIENTS
from fedchi2_flwr.secagg import paillier
from fedchi2_flwr.training import orders
from fedchi2_flwr.training.averaging import MAX_CLASSES, Averaging
from fedchi2_flwr.training.encrypted import Keyring
from fedchi2_flwr.training.orders import Work

_LONGEST_TIMEOUT = 86_400


class SecureFedAvg(FedAvg):
    """FedAvg, with a choice of what the server sees.

    Parameters
    ----------
    aggregation
        "clear" shows the server every client's model, as Flower's FedAvg does. "masked" shows it
        only the mean and the total weight. "paillier" shows it nothing: `result.arrays` is then
        encrypted, and only the clients can read the model.
    bound
        The most that a client's weight, or its weight times any parameter, may be. Past it the
        run stops, without showing which client it was. Nothing is clipped.
    key_bits
        The size of the Paillier modulus: 2048, 3072 and so on.
    max_dropout
        The share of a round's clients that it may lose.
    *args, **kwargs
        As for `flwr.serverapp.strategy.FedAvg`.
    """

    favour: ClassVar[Literal["homogeneous", "heterogeneous"] | None] = None

    def __init__(
        self,
        *args: Any,
        aggregation: str = "masked",
        bound: float = 2.0**30,
        key_bits: int = paillier.MIN_KEY_BITS,
        max_dropout: float = 1 / 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.aggregation = orders.checked_aggregation(aggregation)
        if key_bits not in range(paillier.MIN_KEY_BITS, paillier.MAX_KEY_BITS + 1, 1024):
            raise InputError("key_bits must be 2048, 3072 and so on, up to 8192")
        if self.aggregation == "paillier":
            paillier.big_integers()
        if self.aggregation != "clear":
            if kwargs.keys() & {"train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"}:
                raise InputError(
                    "the server sees no client's metrics, so it cannot apply a function to them"
                )
            self.min_train_nodes = self.min_train_nodes and max(self.min_train_nodes, MIN_CLIENTS)
            self.min_evaluate_nodes = self.min_evaluate_nodes and max(
                self.min_evaluate_nodes, MIN_CLIENTS
            )
        self.min_available_nodes = max(self.min_available_nodes, MIN_CLIENTS)
        self._bound, self._key_bits = bound, key_bits
        self._workflow = SecureSumWorkflow(max_dropout=max_dropout)
        self._shares: tuple[float, ...] = ()
        self._keyring: Keyring | None = None
        self._mean: tuple[ArrayRecord | None, MetricRecord | None] = None, None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Train as FedAvg does. `timeout` applies to each exchange."""
        if evaluate_fn and self.aggregation == "paillier":
            raise InputError(
                "under Paillier the server cannot read the model, so it has no evaluate_fn"
            )
        max_dropout = self._workflow.federation.max_dropout
        self._workflow = SecureSumWorkflow(
            max_dropout=max_dropout, timeout=min(timeout, _LONGEST_TIMEOUT)
        )
        self._shares, self._keyring = (), None
        try:
            return super().start(
                grid,
                initial_arrays,
                num_rounds,
                timeout,
                train_config,
                evaluate_config,
                evaluate_fn,
            )
        finally:
            self._close_keyring()

    def _close_keyring(self) -> None:
        if self._keyring:
            self._keyring.close()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """A secure mean takes several exchanges, so it runs here and leaves nothing to send."""
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._mean = None, None
        if not messages:
            return []
        order = self._order("train", grid)
        if self.aggregation == "clear":
            for message in messages:
                message.content = orders.attach(order, message.content)
            return messages
        if orders.is_encrypted(arrays):
            plan = structs.replace(orders.ciphertext_of(arrays)[1], clients=len(messages))
        else:
            plan = Averaging.like(orders.to_numpy(arrays), len(messages), self._bound)
        order = structs.replace(order, plan=plan)
        if self._keyring:
            self._mean = self._encrypted_mean(self._keyring, messages, order, plan), None
        else:
            self._mean = self._masked_mean(grid, messages, order, plan)
        return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self.aggregation != "clear":
            return self._mean
        contents = [reply.content for reply in self._check_and_log_replies(replies, True)[0]]
        if not contents:
            return None, None
        records = [next(iter(content.metric_records.values())) for content in contents]
        if any(orders.WEIGHT not in record for record in records):
            raise ProtocolError("a client sent no weight; wrap its ClientApp in with_averaging")
        arrays = aggregate_arrayrecords(contents, orders.WEIGHT)
        for record in records:
            del record[orders.WEIGHT]
        return arrays, self.train_metrics_aggr_fn(contents, self.weighted_by_key)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Metrics go through a secure sum too, since `num-examples` would show a weight."""
        messages = list(super().configure_evaluate(server_round, arrays, config, grid))
        self._mean = None, None
        if self.aggregation == "clear" or not messages:
            return messages
        plan = Averaging.like({}, len(messages), self._bound)
        order = structs.replace(self._order("evaluate", grid), shares=(), plan=plan)
        self._mean = self._masked_mean(grid, messages, order, plan)
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self.aggregation == "clear":
            return super().aggregate_evaluate(server_round, replies)
        return self._mean[1]

    def _order(self, task: Literal["train", "evaluate"], grid: Grid) -> Work:
        nodes = list(grid.get_node_ids())
        # Once for all rounds: sums over changing samples would expose a client's class counts.
        if self.favour and not self._shares:
            content = orders.attach(orders.CountClasses())
            totals = self._workflow.sum(
                grid,
                orders.MESSAGE_TYPE,
                length=MAX_CLASSES,
                bound=MAX_RECORDS_PER_CLIENT,
                content=content,
                nodes=nodes,
            ).values
            if not totals.any():
                raise InputError("no client has any example in class_counts")
            self._shares = tuple((totals[: totals.nonzero()[0][-1] + 1] / totals.sum()).tolist())
        if self.aggregation == "paillier" and not self._keyring:
            self._keyring = Keyring(grid, nodes, self._key_bits, self._workflow.federation.timeout)
        return Work(
            task=task,
            aggregation=self.aggregation,
            weighted_by=self.weighted_by_key,
            favour=self.favour or "homogeneous",
            shares=self._shares,
            parcels=self._keyring.parcels if self._keyring else {},
        )

    def _masked_mean(
        self, grid: Grid, messages: list[Message], order: Work, plan: Averaging
    ) -> tuple[ArrayRecord, MetricRecord]:
        total = self._workflow.sum(
            grid,
            orders.MESSAGE_TYPE,
            length=plan.length,
            bound=plan.largest,
            content=orders.attach(order, messages[0].content),
            nodes=self._able(messages),
        )
        arrays, metrics = plan.decode(total.values)
        return orders.from_numpy(arrays), MetricRecord(dict(metrics))

    def _encrypted_mean(
        self, keyring: Keyring, messages: list[Message], order: Work, plan: Averaging
    ) -> ArrayRecord:
        contents = {
            node: orders.attach(
                structs.replace(order, parcels={node: keyring.parcels[node]}), messages[0].content
            )
            for node in self._able(messages)
        }
        return keyring.add_up(
            contents, plan, self._workflow.federation.quorum(len(contents)).fewest
        )

    def _able(self, messages: list[Message]) -> list[int]:
        """Leave out nodes that joined after the Paillier key was dealt."""
        nodes = [message.metadata.dst_node_id for message in messages]
        return [node for node in nodes if not self._keyring or node in self._keyring.parcels]


class HWFedAvg(SecureFedAvg):
    """FedAvg that favours clients with balanced classes. See `homogeneity_weights`.

    It takes the arguments of `SecureFedAvg`.
    """

    favour = "homogeneous"


class NWFedAvg(SecureFedAvg):
    """FedAvg that favours clients whom one class dominates. See `homogeneity_weights`.

    It takes the arguments of `SecureFedAvg`.
    """

    favour = "heterogeneous"
