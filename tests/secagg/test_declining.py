"""A node can decline to be a keeper, and a result says who the keepers were."""

import numpy as np
import pytest
from flwr.clientapp import ClientApp
from msgspec.structs import replace
from scipy import stats

from fedchi2_flwr import (
    FedChi2Client,
    FedChi2Strategy,
    InputError,
    SecureFedAvg,
    result_from_json,
    with_fedchi2,
)
from fedchi2_flwr.engine.keeper_account import _about_collusion
from fedchi2_flwr.errors import DropoutError, RefusalError
from fedchi2_flwr.flower.envelope import unpack
from fedchi2_flwr.flower.simulated_failures import failures_mod
from fedchi2_flwr.secagg.duties import KeeperDraw
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.simulation.virtual_sites import LAST_UPLOAD
from fedchi2_flwr.wire import messages as m
from tests.support.federation import Federation, records
from tests.support.grids import RecordingGrid, editing, grid_of
from tests.support.training import Clients

TABLES = np.random.default_rng(0).integers(10, 30, (12, 3, 3))


def fleet(willing, mods=()):
    configs = {node: {"keeper": node in willing} for node in range(len(TABLES))}
    return grid_of(TABLES, mods, configs)


def app_fleet(keeper, node_configs=None):
    def client_fn(context):
        return FedChi2Client(lambda: TABLES[context.node_id])

    app = with_fedchi2(ClientApp(), client_fn, keeper=keeper)
    return RecordingGrid(app, len(TABLES), node_configs)


def run(grid, **settings):
    return FedChi2Strategy(shape=(3, 3), pvalue="asymptotic", **settings).start(grid)


def assert_is_scipys(result, without=()):
    pooled = np.delete(TABLES, list(without), axis=0).sum(axis=0)
    # The keepers' noise is within the default resolution.
    assert result.statistic == pytest.approx(stats.chi2_contingency(pooled).statistic, abs=1e-4)


def told_to_keep(grid):
    return {node for node, peers in grid.steps(m.Peers) if peers.keepers}


def losing_first_keepers(stage, count):
    """Return mods under which that many keepers of the first draw leave, and that draw."""
    leaving, first = {}, []

    def doom(message, context, call_next):
        step = m.INSTRUCTIONS.decode(unpack(message.content).step)
        if isinstance(step, m.Peers) and step.keepers and not first:
            first.extend(step.keepers)
            leaving.update(dict.fromkeys(first[:count], stage))
        return call_next(message, context)

    return [doom, failures_mod(leaving)], first


@pytest.mark.parametrize("willing", [{1, 5, 9}, {0, 2, 4, 6, 8, 10, 11}])
def test_keepers_are_drawn_among_the_willing_and_named(willing):
    grid = fleet(willing)
    result = run(grid)
    assert_is_scipys(result)
    assert set(result.keepers) == told_to_keep(grid) <= willing
    assert (len(result.keepers), result.willing_keepers) == (min(5, len(willing)), len(willing))
    *others, last = result.keepers
    assert (
        f"The keepers were nodes {', '.join(map(str, others))}, and {last}, drawn from "
        f"{len(willing)} willing nodes."
    ) in result.disclosure
    assert result.to_dict()["keepers"] == list(result.keepers)
    assert result_from_json(result.to_json()) == result


def test_too_few_willing_is_an_error_before_any_upload():
    grid = fleet({3, 4})
    with pytest.raises(RefusalError, match=r"2 of the 12 nodes are willing.*at least 1 more"):
        run(grid)
    assert not grid.steps(m.Collect)
    assert not any(context.state for context in grid._contexts.values())
    assert_is_scipys(run(fleet({3, 4, 5})))


def test_too_few_willing_stops_a_study_before_it_discovers_labels():
    sites = Federation([records(table) for table in TABLES[:3]])
    sites.configs[0]["keeper"] = False
    assert "2 of the 3 nodes are willing" in sites.outcome(kind=RecordingGrid)
    assert not sites.last.steps(m.Collect)


def test_the_error_says_so_if_a_willing_node_may_just_have_been_lost():
    with pytest.raises(DropoutError, match=r"2 of the 11 nodes that are left.*1 failed"):
        run(fleet({3, 4, 5}, [failures_mod({5: "Setup"})]))


@pytest.mark.parametrize("named", [(), (0, 1, 2)])
def test_a_study_that_seals_nothing_works_when_all_decline(named):
    result = run(fleet(()), method="table", keepers=named)
    assert_is_scipys(result)
    assert (result.keepers, result.willing_keepers) == ((), None)
    assert "keeper" not in result.disclosure


def test_checking_for_small_counts_needs_keepers():
    with pytest.raises(RefusalError, match="0 of the 12 nodes are willing"):
        run(fleet(()), method="table", min_cell=5)


def test_a_named_keeper_who_declines_is_an_error():
    willing = {0, 1, 2, 3}
    with pytest.raises(RefusalError, match="decline to be a keeper: 7; name others"):
        run(fleet(willing), keepers=[0, 1, 2, 7])
    result = run(fleet(willing), keepers=[0, 1, 3])
    assert (result.keepers, result.willing_keepers) == ((0, 1, 3), None)
    assert "nodes 0, 1, and 3, as the analyst chose." in result.disclosure


def test_a_node_holds_to_its_word_if_the_server_overlooks_it():
    overlook = editing(m.Keys, lambda keys: replace(keys, declines_keeping=False), outgoing=True)
    with pytest.raises(RefusalError, match="node 0 refused: this client has declined"):
        run(fleet({1, 2}, [overlook]))


@pytest.mark.parametrize("value", ["false", 0, "no"])
def test_the_node_config_takes_only_true_or_false(value):
    with pytest.raises(RefusalError, match=r"node 2 refused: `keeper`.*must be true or false"):
        run(grid_of(TABLES, node_configs={2: {"keeper": value}}))


def test_either_the_app_or_the_operator_can_decline():
    configs = {0: {"keeper": False}, 7: {"keeper": True}}
    result = run(app_fleet(lambda context: np.int64(context.node_id) < 4, configs))
    assert result.keepers == (1, 2, 3)
    with pytest.raises(RefusalError, match="0 of the 12"):
        run(app_fleet(False))


def test_an_app_that_changes_its_mind_is_held_to_what_it_said_at_setup():
    asked = set()

    def until_the_battery_runs_low(context):
        is_first_time = context.node_id not in asked
        asked.add(context.node_id)
        return is_first_time

    assert_is_scipys(run(app_fleet(until_the_battery_runs_low)))


def test_an_app_must_say_true_or_false():
    with pytest.raises(InputError, match="keeper must be True, False or a function"):
        app_fleet("false")
    with pytest.raises(RefusalError, match="must return True or False"):
        run(app_fleet(lambda context: None))


def test_keepers_of_a_sum_that_stayed_masked_are_replaced_and_not_named():
    mods, first = losing_first_keepers(LAST_UPLOAD, 3)
    result = run(fleet(range(6), mods))
    assert_is_scipys(result, without=first[:3])
    assert set(result.keepers) == set(range(6)) - set(first[:3])
    assert "earlier sum" not in result.disclosure


def test_keepers_of_every_unmasked_sum_are_named():
    mods, first = losing_first_keepers("Square", 3)
    grid = fleet(range(7), mods)
    result = run(grid)
    assert_is_scipys(result, without=first[:3])
    assert set(result.keepers) == told_to_keep(grid) == set(range(7))
    assert result.willing_keepers == 4
    assert "drawn from 4 willing nodes. In an earlier sum" in result.disclosure
    assert f"and {max(first)}, drawn from 7 willing nodes." in result.disclosure


@pytest.mark.parametrize("stage", [LAST_UPLOAD, "Square"])
def test_a_repeat_without_enough_willing_fails_clearly(stage):
    mods, _ = losing_first_keepers(stage, 3)
    with pytest.raises(DropoutError, match="2 of the 9 nodes that are left are willing"):
        run(fleet(range(5), mods))


@pytest.mark.parametrize("willing", [3, 4, 5, 6, 21, 500])
@pytest.mark.parametrize("colluders", [0, 1, 2, 5, 25])
def test_the_chance_of_two_colluding_keepers(willing, colluders):
    drawn = min(5, willing)
    draw = KeeperDraw(tuple(range(drawn)), willing)
    expected = stats.hypergeom.sf(1, willing, min(colluders, willing), drawn)
    assert draw.chance_of_two(colluders) == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
def test_a_small_pool_is_a_warning_with_its_chance():
    def warnings(willing, **settings):
        result = run(fleet(range(willing)), **{"colluding": 1 / 6, **settings})
        return [notice for notice in result.notices if notice.code == "few-willing-keepers"]

    (warning,) = warnings(6)
    assert warning.values["chance"] == pytest.approx(stats.hypergeom.sf(1, 6, 2, 5))
    assert not warnings(6, keepers=[0, 1, 2])
    assert not warnings(12)
    # One colluder cannot be two keepers.
    assert not warnings(3, colluding=0.05)


def test_dropouts_and_repeats_count_towards_that_chance():
    quorum = Quorum(started=21, fewest=14, colluders=2)

    def chances(*pools):
        draws = [KeeperDraw(tuple(range(5)), willing) for willing in pools]
        return [notice.values["chance"] for notice in _about_collusion(draws, quorum)]

    assert chances(21) == []
    assert chances(14) == pytest.approx([stats.hypergeom.sf(1, 14, 2, 5)])
    assert chances(21, 21) == pytest.approx([1 - stats.hypergeom.cdf(1, 21, 2, 5) ** 2])


def test_a_result_names_its_keepers_on_either_protocol(deploy):
    sites = deploy([records(table) for table in TABLES[:3]], "methods = ['exact', 'table']")
    result = sites.run()
    expected = (0, 1, 2) if sites.name == "stock" else ("Site0", "Site1", "Site2")
    assert result.keepers == result_from_json(result.to_json()).keepers == expected
    assert sites.run(method="table").keepers == ()


@pytest.mark.parametrize("willing", [{0, 2, 3}, {1}, set()])
def test_training_spares_those_who_decline_unless_too_few_could_deal(willing):
    class Declining(RecordingGrid):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            for node, context in self._contexts.items():
                context.node_config["keeper"] = node in willing

    clients = Clients()
    assert not clients.secure(SecureFedAvg(), 1, Declining).skipped
    dealers = {node for node, peers in clients.grid.steps(m.Peers) if peers.everyone}
    if len(willing) >= 3:
        assert dealers == willing
    else:
        assert dealers > willing
        assert len(dealers) == min(5, len(clients.grid.get_node_ids()))
