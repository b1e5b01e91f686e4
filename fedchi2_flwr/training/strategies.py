"""Flower strategies that see only a secure mean. Their clients are wrapped by `with_averaging`."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import partial, wraps
from logging import WARNING
from typing import Any, ClassVar, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy
from typing_extensions import override

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.secagg.paillier import MIN_KEY_BITS
from fedchi2_flwr.training import compatibility, own_loop
from fedchi2_flwr.training.addressing import checked_aggregation
from fedchi2_flwr.training.averaging import DEFAULT_BOUND
from fedchi2_flwr.training.mean_settings import MeanSettings
from fedchi2_flwr.training.orders import Favour
from fedchi2_flwr.training.result import TrainingResult
from fedchi2_flwr.training.secure_rounds import SecureRounds, Trained

_STEPS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
_EQUAL_REPLIES = "In %s.start, every client's reply holds the mean, and none holds its own values."
_START_NOT_RUN = "%s.start does not run, since it would skip %s.%s. Move that method to %s."
_OPTIONS = {field.name for field in fields(MeanSettings)}


def _as_secure_run(start: Callable[..., Any]) -> Callable[..., Any]:
    """Return a subclass's `start`, made to end its keys and complete its result as ours does."""

    @wraps(start)
    def secure_start(self: "_Secured", *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(start).bind(self, *args, **kwargs)
        if not isinstance(grid := call.arguments.get("grid"), Grid):
            return start(self, *args, **kwargs)

        arguments = own_loop.arguments_of(partial(start, self), *args, **kwargs)

        def loop(sampling_grid: Grid) -> Any:
            call.arguments["grid"] = sampling_grid
            return start(*call.args, **call.kwargs)

        return self._rounds.run(grid, arguments, loop)

    return secure_start


class _Secured(Strategy):
    """Runs the rounds of `_inner`, the strategy that decides, through secure means."""

    _rounds: SecureRounds

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """An app's subclass with a loop of its own would never reach `_Secured.start`.

        A `start` from this module, which includes one that is wrapped already, needs nothing.
        """
        super().__init_subclass__(**kwargs)
        start = inspect.getattr_static(cls, "start")
        if inspect.isfunction(start) and start.__globals__ is not globals():
            cls.start = _as_secure_run(start)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_late_option(name, value)
        super().__setattr__(name, value)

    @property
    def _inner(self) -> Strategy:
        raise NotImplementedError

    def _refuse_late_option(self, name: str, value: object) -> None:
        """Such an option would be ignored. A subclass may keep a copy, or a `bound` of its own."""
        if name not in _OPTIONS or "_rounds" not in vars(self):
            return
        is_subclasses_own = name == "bound" and type(self).__module__ != __name__
        if not is_subclasses_own and value != getattr(self._rounds.settings, name):
            raise InputError(f"{name} cannot be changed; pass it to {type(self).__name__}(...)")

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> TrainingResult:
        """Train as Flower does. `timeout` applies to each exchange.

        The result also says who took part, what was skipped and what the server learned; see
        `docs/training.md`.
        """
        arguments = {
            "initial_arrays": initial_arrays,
            "num_rounds": num_rounds,
            "timeout": timeout,
            "train_config": train_config,
            "evaluate_config": evaluate_config,
            "evaluate_fn": evaluate_fn,
        }
        flowers_loop: Callable[..., Any] = super().start

        def loop(sampling_grid: Grid) -> Any:
            return flowers_loop(sampling_grid, *arguments.values())

        return cast(TrainingResult, self._rounds.run(grid, arguments, loop))

    @override
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        grid = self._rounds.sampling_grid(grid)
        messages = self._inner.configure_train(server_round, arrays, config, grid)
        return self._rounds.send(server_round, "train", messages, grid)

    @override
    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Trained:
        return self._rounds.trained(replies, partial(self._inner.aggregate_train, server_round))

    @override
    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        grid = self._rounds.sampling_grid(grid)
        messages = self._inner.configure_evaluate(server_round, arrays, config, grid)
        return self._rounds.send(server_round, "evaluate", messages, grid)

    @override
    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        aggregate = partial(self._inner.aggregate_evaluate, server_round)
        return self._rounds.evaluated(replies, aggregate)

    @override
    def summary(self) -> None:
        self._inner.summary()


class SecureAggregation(_Secured):
    """Wrap a Flower strategy, so that the server gets the clients' weighted mean and no update.

    The strategy stays itself. Its own `start` runs if it has one, and its other methods and
    attributes can be read and set on the wrapper.

    Parameters
    ----------
    strategy
        FedAvg, FedProx, FedAvgM, FedAdam, FedYogi or FedAdagrad, or one of them inside Flower's
        client-side clipping. Its minimum numbers of nodes are raised to three.
    aggregation
        "masked" shows the server only the mean. "paillier" hides that too: `result.arrays` is then
        encrypted, and only the clients can read the model. "clear" shows it every update.
    favour
        "homogeneous" or "heterogeneous", to weight the clients as `homogeneity_weights` does.
    bound
        The most that a client's weight times any parameter may be. Past it the round is skipped,
        without showing which client it was. Nothing is clipped. Unless it is lowered, short
        vectors such as BatchNorm's buffers may be 2^14 times as large.
    key_bits
        The size of the Paillier modulus: 2048, 3072 and so on.
    max_dropout
        The share of a round's clients that it may lose.
    weight_bytes
        With 4, uploads are half as large from the second round on, and the mean is within 1e-4.
    cohort_size
        Sample clients in fixed groups of at least this size, and skip a round that loses any.
        Then no combination of rounds shows one client's weight.

    Raises
    ------
    InputError
        If the strategy needs single updates, as the median, Krum and server-side clipping do.

    Examples
    --------
    >>> from flwr.serverapp.strategy import FedAdam
    >>> strategy = SecureAggregation(FedAdam(fraction_train=0.5), aggregation="masked")
    """

    def __init__(
        self,
        strategy: Strategy,
        aggregation: str = "masked",
        *,
        favour: Favour | None = None,
        bound: float = DEFAULT_BOUND,
        key_bits: int = MIN_KEY_BITS,
        max_dropout: float = 1 / 3,
        weight_bytes: int = 8,
        cohort_size: int = 0,
    ) -> None:
        layers = compatibility.layers_of(strategy)
        if any(isinstance(layer, _Secured) for layer in layers):
            raise InputError("the strategy aggregates securely already; wrap Flower's own instead")
        settings = MeanSettings(
            aggregation=checked_aggregation(aggregation),
            favour=favour,
            bound=bound,
            key_bits=key_bits,
            max_dropout=max_dropout,
            weight_bytes=weight_bytes,
            cohort_size=cohort_size,
        )
        self.aggregation = settings.aggregation
        self._rounds = SecureRounds(self, layers, settings)
        self.strategy = strategy

    def __getattr__(self, name: str) -> Any:
        # Python's own hooks, such as those for copying, are the wrapper's business.
        if "strategy" not in vars(self) or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = "strategy" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        # A subclass keeps its own attributes, which must not overwrite the strategy's.
        is_subclasses = type(self) is not SecureAggregation and not hasattr(self, name)
        if is_own or is_subclasses:
            super().__setattr__(name, value)
        else:
            if not hasattr(self.strategy, name):
                self._refuse_late_option(name, value)
            setattr(self.strategy, name, value)

    @override
    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> TrainingResult:
        """Run the strategy's `start`, with its own arguments. `timeout` applies to each exchange.

        The result also says who took part, what was skipped and what the server learned; see
        `docs/training.md`.
        """
        if not self._runs_own_start():
            return super().start(grid, *args, **kwargs)
        own_start = self.strategy.start
        arguments = own_loop.arguments_of(own_start, grid, *args, **kwargs)
        if self.aggregation != "clear":
            log(WARNING, _EQUAL_REPLIES, type(self.strategy).__name__)

        def loop(sampling_grid: Grid) -> Any:
            return own_start(own_loop.AveragingGrid(sampling_grid, self._rounds), *args, **kwargs)

        return cast(TrainingResult, self._rounds.run(grid, arguments, loop))

    # `help` and `inspect` are to show Flower's parameters, which are those of most strategies.
    vars(start)["__signature__"] = inspect.signature(_Secured.start)

    @property
    def _inner(self) -> Strategy:
        return self.strategy

    def _runs_own_start(self) -> bool:
        """A loop calls the steps of one object, so a subclass with its own steps keeps Flower's."""
        if not own_loop.has_own_start(self.strategy):
            return False
        for step in _STEPS:
            if getattr(type(self), step) is not getattr(SecureAggregation, step):
                inner_name = type(self.strategy).__name__
                log(WARNING, _START_NOT_RUN, inner_name, type(self).__name__, step, inner_name)
                return False
        return True


class SecureFedAvg(_Secured, FedAvg):
    """`SecureAggregation(FedAvg(...))` as one class.

    Parameters
    ----------
    aggregation, bound, key_bits, max_dropout, weight_bytes, cohort_size
        As for `SecureAggregation`.
    *args, **kwargs
        As for `flwr.serverapp.strategy.FedAvg`.
    """

    favour: ClassVar[Favour | None] = None

    def __init__(
        self,
        *args: Any,
        aggregation: str = "masked",
        bound: float = DEFAULT_BOUND,
        key_bits: int = MIN_KEY_BITS,
        max_dropout: float = 1 / 3,
        weight_bytes: int = 8,
        cohort_size: int = 0,
        **kwargs: Any,
    ) -> None:
        # A subclass could put another strategy between `_Secured` and FedAvg, as in
        # `class Mixed(SecureFedAvg, FedAdam)`.
        kinds = compatibility.aggregators(type(self))
        other = kinds[kinds.index(_Secured) + 1]
        if other is not FedAvg:
            raise InputError(
                f"{other.__name__} cannot be mixed into SecureFedAvg; "
                f"use SecureAggregation({other.__name__}(...))"
            )
        super().__init__(*args, **kwargs)
        settings = MeanSettings(
            aggregation=checked_aggregation(aggregation),
            favour=self.favour,
            bound=bound,
            key_bits=key_bits,
            max_dropout=max_dropout,
            weight_bytes=weight_bytes,
            cohort_size=cohort_size,
        )
        self.aggregation = settings.aggregation
        self._rounds = SecureRounds(self, [self], settings)

    @property
    def _inner(self) -> Strategy:
        # The strategy that decides is this object's own FedAvg, which follows `_Secured` among its
        # bases.
        return cast(Strategy, super(_Secured, self))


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
