"""Which of Flower's strategies can work from the weighted mean alone. All others are refused.

A strategy is handed the secure mean as if a client had replied with it. A median of that one reply
would run without an error, and be the mean. So a strategy that needs single updates is refused by
name, whether it is inside the secure sum, as in `SecureAggregation(FedMedian())`, or wrapped around
it, as server-side clipping around `SecureFedAvg()` would be.
"""

import inspect
from collections.abc import Iterator, Sequence
from logging import WARNING
from typing import cast

from flwr.common import log
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import FedAvg, Strategy

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.flower.internals import aggregate_metricrecords

FIXED_CLIPPING = flower.DifferentialPrivacyClientSideFixedClipping
ADAPTIVE_CLIPPING = flower.DifferentialPrivacyClientSideAdaptiveClipping

# These compute something from the mean, so the server must be able to read it.
_TRANSFORM_THE_MEAN = {
    flower.FedAvgM,
    flower.FedAdam,
    flower.FedYogi,
    flower.FedAdagrad,
    FIXED_CLIPPING,
    ADAPTIVE_CLIPPING,
}
_NEED_ONLY_THE_MEAN = {FedAvg, *_TRANSFORM_THE_MEAN}
_ONE_REPLY = "%s gets the clients' mean as one reply, so it cannot clip, filter or count them."


def layers_of(strategy: object) -> list[Strategy]:
    """Return a strategy and those that it wraps, from the outside in.

    Flower's wrappers keep the inner one in their attribute `strategy`.
    """
    layers: list[Strategy] = []
    while isinstance(strategy, Strategy) and not _is_among(strategy, layers):
        layers.append(strategy)
        strategy = getattr(strategy, "strategy", None)
    return layers


def aggregators(kind: type) -> list[type]:
    """Return the classes that have their own way to aggregate, in the order of their calls."""
    return [
        base for base in kind.__mro__ if "aggregate_train" in vars(base) and base is not Strategy
    ]


def check_inside(layers: Sequence[Strategy], aggregation: str) -> None:
    """Refuse a strategy inside the secure sum that needs more than `aggregation` shows it."""
    for layer in layers:
        for kind in aggregators(type(layer)):
            if _is_from("fedchi2_flwr", kind):
                continue
            _refuse_single_updates(kind)
            if kind not in _NEED_ONLY_THE_MEAN:
                log(WARNING, _ONE_REPLY, kind.__name__)
            if aggregation == "paillier" and kind in _TRANSFORM_THE_MEAN:
                raise InputError(
                    f"{kind.__name__} works on the mean, which the server cannot read under "
                    "Paillier; use aggregation='masked'"
                )


def check_metrics(strategy: FedAvg) -> None:
    """Refuse any function for the metrics but Flower's default, which is the weighted mean."""
    for function in (strategy.train_metrics_aggr_fn, strategy.evaluate_metrics_aggr_fn):
        if function is not aggregate_metricrecords:
            raise InputError(
                "the server sees no client's metrics, so it cannot apply a function to them"
            )


def check_outside(inner: Strategy, aggregation: str) -> bool:
    """Refuse one of Flower's wrappers around `inner` that needs replies.

    Only fixed clipping without an accountant can do without them. Return whether that is there,
    since it then adds noise to the mean.
    """
    adds_noise = False
    for outer in _wrappers_around(inner):
        for kind in aggregators(type(outer)):
            if not _is_from("flwr", kind):
                continue
            _refuse_single_updates(kind)
            has_accountant = getattr(outer, "accountant", None) is not None
            if kind is not FIXED_CLIPPING or has_accountant or aggregation == "paillier":
                raise InputError(
                    f"{kind.__name__} gets no replies from outside a secure sum; put it inside, as "
                    f"in SecureAggregation({kind.__name__}(FedAvg(), ...))"
                )
            adds_noise = True
    return adds_noise


def _refuse_single_updates(kind: type) -> None:
    needs_only_the_mean = (
        kind in _NEED_ONLY_THE_MEAN if _is_from("flwr", kind) else _hands_replies_on(kind)
    )
    if not needs_only_the_mean:
        raise InputError(
            f"{kind.__name__} needs each client's own update, and secure aggregation gives only "
            "their weighted mean. For differential privacy, clip on the clients"
        )


def _hands_replies_on(kind: type) -> bool:
    """Return whether an app's own `aggregate_train` calls another, as one that saves models does.

    It is a heuristic: the method's bytecode must use that name.
    """
    method = inspect.unwrap(vars(kind)["aggregate_train"])
    bytecode = getattr(method, "__code__", None)
    return bytecode is not None and "aggregate_train" in bytecode.co_names


def _wrappers_around(inner: Strategy) -> Iterator[Strategy]:
    """A strategy is not told what wraps it, so look at who is calling."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        is_another_strategy = isinstance(caller, Strategy) and caller is not inner
        if is_another_strategy and _is_among(inner, layers_of(caller)):
            yield cast(Strategy, caller)
        frame = frame.f_back


def _is_among(strategy: Strategy, layers: Sequence[Strategy]) -> bool:
    return any(strategy is layer for layer in layers)


def _is_from(package: str, kind: type) -> bool:
    return kind.__module__.startswith(f"{package}.")
