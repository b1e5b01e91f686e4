"""`SecureAggregation` against the same Flower strategy in clear."""

import numpy as np
import pytest
from flwr.app import Message
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower

from fedchi2_flwr import InputError, SecureAggregation, SecureFedAvg, homogeneity_weights
from tests.support.training import COUNTS, START, Clients, arrays_of, assert_same

FLOATS = {name: array for name, array in START.items() if array.ndim}
FIXED, ADAPTIVE = (
    flower.DifferentialPrivacyClientSideFixedClipping,
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
)
STRATEGIES = {
    "FedAvg": flower.FedAvg,
    "FedProx": lambda **k: flower.FedProx(proximal_mu=1, **k),
    "FedAvgM": lambda **k: flower.FedAvgM(server_momentum=0.5, **k),
    "FedAdam": flower.FedAdam,
    "FedYogi": flower.FedYogi,
    "FedAdagrad": flower.FedAdagrad,
}


def leaving(node, number, arrays, metrics):
    if (node, number) in {(1, 2), (5, 3), (5, 4), (0, 7), (6, 9)}:
        raise ConnectionError


CASES = {"all": (1.0, None), "dropouts": (1.0, leaving), "sampling and dropouts": (0.75, leaving)}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", STRATEGIES)
def test_ten_masked_rounds_give_the_clear_runs_model(name, case):
    fraction, change = CASES[case]
    clients, options = Clients(change), {"fraction_train": fraction, "fraction_evaluate": fraction}
    result = clients.secure(SecureAggregation(STRATEGIES[name](**options)), 10)
    assert (result.skipped, set(clients.calls.values())) == ({}, {1})
    assert result.precision < 1e-6
    # An adaptive step divides by as little as tau, and so magnifies FedAvg's own float32 rounding.
    tolerance = 1e-4 if name in ("FedAdam", "FedYogi", "FedAdagrad") else 2e-6
    assert_same(result, clients.clear(STRATEGIES[name](**options), 10), tolerance)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("kind", "mod"), [(FIXED, fixedclipping_mod), (ADAPTIVE, adaptiveclipping_mod)]
)
def test_client_side_clipping_gives_the_clear_runs_model_noise_and_norm(kind, mod, case):
    fraction, change = CASES[case]
    clients, count = Clients(change, [mod], start=FLOATS), round(8 * fraction)

    def private():
        norm = {"clipping_norm": 20} if kind is FIXED else {"initial_clipping_norm": 27.5}
        return kind(flower.FedAvg(fraction), 0.01, num_sampled_clients=count, **norm)

    inner, clear = private(), private()
    assert_same(clients.secure(SecureAggregation(inner), 10), clients.clear(clear, 10), 1e-5)
    assert inner.clipping_norm == pytest.approx(clear.clipping_norm)


def test_fixed_clipping_also_works_from_outside_and_skips_a_round_with_dropouts():
    clients = Clients(leaving, [fixedclipping_mod], start=FLOATS)
    secure, clear = (FIXED(inner, 0.01, 20, 8) for inner in (SecureFedAvg(), flower.FedAvg()))
    assert_same(clients.secure(secure, 5), clients.clear(clear, 5), 1e-5)


@pytest.mark.parametrize("aggregation", ["masked", "clear"])
@pytest.mark.parametrize("favour", ["homogeneous", "heterogeneous"])
def test_homogeneity_weights_combine_with_a_server_optimizer(favour, aggregation):
    def reweighting(node, number, arrays, metrics):
        metrics["num-examples"] = float(homogeneity_weights(COUNTS, favour)[node])

    strategy = SecureAggregation(STRATEGIES["FedAvgM"](), aggregation, favour=favour)
    ours = arrays_of(Clients().secure(strategy, 3, aggregation=aggregation))
    theirs = arrays_of(Clients(reweighting).clear(STRATEGIES["FedAvgM"](), 3))
    assert ours["weight"] == pytest.approx(theirs["weight"], abs=2e-3)
    plain = arrays_of(Clients().clear(STRATEGIES["FedAvgM"](), 3))
    assert ours["weight"] != pytest.approx(plain["weight"], abs=2e-2)


@pytest.mark.parametrize(
    "strategy",
    [
        flower.FedMedian(),
        flower.FedTrimmedAvg(),
        flower.Krum(),
        flower.Bulyan(),
        flower.QFedAvg(0.1),
        flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 8),
        flower.DifferentialPrivacyServerSideAdaptiveClipping(flower.FedAvg(), 0.1, 8),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_a_strategy_that_needs_single_updates_is_refused_by_name(strategy):
    for wrapped in (strategy, FIXED(strategy, 1, 1, 8)):
        with pytest.raises(InputError, match=f"{type(strategy).__name__} needs each client's"):
            SecureAggregation(wrapped)


@pytest.mark.parametrize("inner", [SecureFedAvg, lambda: SecureAggregation(flower.FedAdam())])
def test_server_side_clipping_is_refused_from_outside_before_anybody_trains(inner):
    clients = Clients()
    for outer, message in (
        (flower.DifferentialPrivacyServerSideFixedClipping(inner(), 1, 1, 8), "needs each client"),
        (
            flower.DifferentialPrivacyServerSideAdaptiveClipping(inner(), 0.1, 8),
            "needs each client",
        ),
        (ADAPTIVE(inner(), 0.1, 8), "gets no replies"),
    ):
        with pytest.raises(InputError, match=f"{type(outer).__name__} {message}"):
            clients.secure(outer, 1)
        assert not clients.calls


def test_mixing_in_an_optimizer_is_refused_where_it_would_be_ignored():
    class Ignored(SecureFedAvg, flower.FedAdam):
        pass

    class Median(flower.FedMedian, SecureFedAvg):
        pass

    class Heeded(flower.FedAvgM, SecureFedAvg):
        pass

    with pytest.raises(InputError, match=r"use SecureAggregation\(FedAdam"):
        Ignored()
    with pytest.raises(InputError, match="FedMedian needs"):
        Median()
    clients = Clients()
    assert_same(
        clients.secure(Heeded(server_momentum=0.5), 3), clients.clear(STRATEGIES["FedAvgM"](), 3)
    )


def test_an_apps_own_strategy_may_watch_the_mean_and_address_each_client_but_not_replace_it():
    class Watching(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            for message in super().configure_train(server_round, arrays, config, grid):
                node, content = (
                    message.metadata.dst_node_id,
                    type(message.content)(dict(message.content)),
                )
                content["config"] = type(config)({**config, "proximal-mu": node})
                yield Message(content, node, "train")

        def aggregate_train(self, server_round, replies):
            self.last = super().aggregate_train(server_round, replies)
            return self.last

    class Picking(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            return next(iter(replies)).content["arrays"], None

    clients, watching = Clients(), Watching()
    result = clients.secure(SecureAggregation(watching), 2)
    assert_same(result, clients.clear(Watching(), 2))
    assert watching.last[0] is result.arrays
    with pytest.raises(InputError, match="Picking needs"):
        SecureAggregation(Picking())


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        (flower.FedAdam(), {"aggregation": "paillier"}, "cannot read under Paillier"),
        (flower.FedAvg(train_metrics_aggr_fn=max), {}, "sees no client's metrics"),
        (SecureFedAvg(), {}, "securely already"),
        (flower.FedAvg, {}, "must be FedAvg"),
        (flower.FedAvg(), {"favour": "both"}, "favour must be"),
        (flower.FedAvg(), {"bound": np.inf}, "bound must be"),
        (flower.FedAvg(), {"weight_bytes": 2}, "weight_bytes must be"),
        (flower.FedAvg(), {"cohort_size": 2}, "cohort_size must be"),
        (flower.FedAvg(), {"max_dropout": 2}, "max_dropout"),
    ],
)
def test_bad_settings(strategy, options, message):
    with pytest.raises(InputError, match=message):
        SecureAggregation(strategy, **options)
