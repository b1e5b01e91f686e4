"""A policy is an allow-list over the plan, and its verdict never depends on the records."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy import stats

from fedchi2_flwr import FedChi2Strategy, InputError, ProtocolError, chi2_contingency
from fedchi2_flwr.flower.simulated_failures import failures_mod
from fedchi2_flwr.simulation.virtual_sites import LAST_UPLOAD
from fedchi2_flwr.site.policy import read_policy
from fedchi2_flwr.wire import messages as m
from tests.support.federation import levels, pinning, records
from tests.support.grids import RecordingGrid, editing, grid_of
from tests.support.protocols import (
    RESULT,
    Federated,
    Stock,
    StockFormat1,
    in_both_formats,
    only_in_format_1,
    only_on,
)
from tests.support.tables import random_tables, scipy_test

TABLES = random_tables(7, (4, 5), mean=12)
FILES = [records(table) for table in TABLES]
LEVELS = levels((4, 5))
PINS = "\n" + pinning((4, 5))
FORMAT_2 = 'format = 2\ncolumns = ["x", "y"]\n'
MARGINALS = TABLES[:4].sum(axis=(0, 2)), TABLES[:4].sum(axis=(0, 1))
SMALL_CELLS = "min-cell = 5\nmethods = ['exact', 'table']\n"
PINNED_SMALL_CELLS = "min-cell = 5\nmissing = []" + PINS
NO_DROPOUTS = "in a federation every site must finish, or nothing is opened"


@pytest.mark.parametrize(
    ("study", "reason", "permission"),
    [
        ({"missing": ["r0"]}, "these marks", "subgroups = true"),
        ({"missing": ["r9"]}, "these marks", "missing = ['r9']"),
        ({"drop_undeclared": True}, "drop_undeclared", "subgroups = true"),
        ({"method": "sketch", "marginals": MARGINALS}, "known-marginals", "known-marginals = true"),
        ({"method": "sketch", "encoding_size": 3}, "free-seeds", "free-seeds = true"),
        (
            {"analysis": "fit", "x": "x", "expected": [1, 2, 3, 4]},
            "expected-shares",
            "expected-shares = true",
        ),
    ],
)
def test_what_can_ask_for_cells_needs_a_permission_or_an_approval(
    deploy, study, reason, permission
):
    study = {"variables": LEVELS, **study}
    sites = deploy(FILES[:4], PINS, approving=False)
    assert sites.unless_approved(reason) in sites.outcome(**study)
    assert not sites.uploaders()
    if sites.has_approvals:
        sites.approving = True
        assert sites.outcome(**study) == RESULT
    assert deploy(FILES[:4], permission + PINS, approving=False).outcome(**study) == RESULT


def test_searching_text_needs_a_permission_or_an_approval(deploy):
    study = {"analysis": "screen", "text": "x", "vocabulary": ["r0"], "y": "y", "variables": LEVELS}
    sites = deploy(FILES[:4], approving=False)
    assert sites.unless_approved("as text") in sites.outcome(**study)
    assert not sites.uploaders()
    assert deploy(FILES[:4], "text = ['x']").outcome(**study) == RESULT


@pytest.mark.parametrize(
    ("study", "reason", "permission"),
    [
        ({"colluding": 0}, "colluding below", "unsafe-sharing = true"),
        ({"analysis": "heterogeneity", "x": "x"}, "finer than 0.01", "finest-resolution = 1e-4"),
        ({"method": "table"}, "method 'table'", "methods = ['table']"),
    ],
)
def test_a_limit_binds_with_or_without_approval(deploy, study, reason, permission):
    sites = deploy(FILES[:4])
    assert reason in sites.outcome(variables=LEVELS, **study)
    assert not sites.uploaders()
    assert deploy(FILES[:4], permission).outcome(variables=LEVELS, **study) == RESULT


@only_on(StockFormat1, Stock, because="a federation has no graph of neighbours to weaken")
def test_an_unsafe_graph_needs_a_permission(deploy):
    sites = deploy(FILES[:4])
    assert "unsafe_sharing" in sites.outcome(variables=LEVELS, unsafe_sharing=(2, 2))
    assert not sites.grid.steps(m.Keys)
    if sites.format == 2:
        allowing = deploy(FILES[:4], "unsafe-sharing = true")
        assert allowing.outcome(variables=LEVELS, unsafe_sharing=(2, 2)) == RESULT


@pytest.mark.parametrize("study", [{}, {"method": "sketch"}, {"seed": 5}])
def test_an_ordinary_study_needs_no_permission(deploy, study):
    assert deploy(FILES[:3]).outcome(**study) == RESULT
    assert deploy(FILES[:3], PINS, approving=False).outcome(variables=LEVELS, **study) == RESULT


@in_both_formats
def test_a_fit_can_discover_its_levels(deploy):
    expected = stats.chisquare(TABLES[:3].sum(axis=(0, 2))).statistic
    result = deploy(FILES[:3]).run(analysis="fit", x="x")
    assert result.statistic == pytest.approx(expected, abs=1e-4)


def test_without_a_seed_real_sites_get_one_sketch(deploy):
    sites = deploy(FILES[:3], "free-seeds = true")
    first, second = (sites.run(method="sketch", encoding_size=3).statistic for _ in range(2))
    assert first == pytest.approx(second, abs=1e-3)


def test_without_a_seed_simulations_get_a_fresh_sketch():
    results = [chi2_contingency(TABLES, method="sketch", encoding_size=3) for _ in range(5)]
    assert len({round(result.statistic, 2) for result in results}) > 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "needs `columns`"),
        ("min-cell = 5", "min-cell needs format = 2"),
        ("format = 3\ncolumns = []", "format = 1 or 2"),
        (FORMAT_2 + "mincell = 5", "Did you mean 'min_cell'"),
        (FORMAT_2 + "named = []", "unknown setting"),
        (FORMAT_2 + "approved = true", "unknown setting"),
        (FORMAT_2 + "methods = ['all']", "choose from"),
    ],
)
def test_a_policy_that_is_not_understood_is_refused(text, message):
    Path("policy.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_policy("policy.toml")


@only_on(StockFormat1, Stock, because="it compares the formats, and a federation takes only one")
@pytest.mark.parametrize(
    ("rules", "study", "refusal_in_format_2"),
    [
        ("", {"colluding": 0}, "colluding below"),
        ("", {"epsilon": 1, "simulations": 99}, "sets no total-epsilon"),
        ("", {"analysis": "heterogeneity", "x": "x"}, "finer than 0.01"),
        ("", {"missing": ["r0"]}, "these marks"),
        ("methods = ['stratified']", {"stratify_by_site": True}, "only with 15 sites"),
    ],
)
def test_format_1_goes_without_the_safeguards_of_format_2(
    deploy, rules, study, refusal_in_format_2
):
    sites = deploy(FILES[:3], rules)
    expected = RESULT if sites.format == 1 else refusal_in_format_2
    assert expected in sites.outcome(variables=LEVELS, **study)


@only_on(Federated, because="stock Flower takes both formats")
def test_a_federation_refuses_a_policy_in_format_1(deploy):
    sites = deploy(FILES[:3])
    sites.policy_path(1).write_text("methods = ['exact']")
    assert "Site1 refused: the site's policy must have format = 2" in sites.outcome()
    assert not sites.uploaders()


def test_a_large_stratified_table_needs_enough_sites_to_hide_their_marginals(deploy):
    sites = deploy(FILES[:3], "methods = ['stratified']")
    assert "only with 15 sites" in sites.outcome(stratify_by_site=True, variables=LEVELS)


@pytest.mark.parametrize(
    ("study", "reason"),
    [
        ({}, "set min_cell to 5"),
        ({"min_cell": 4}, "set min_cell to 5"),
        ({"min_cell": 5, "variables": {}}, "does not allow discovering"),
        ({"trend": True}, "set min_cell to 5"),
    ],
)
def test_a_sites_min_cell_binds_every_study(deploy, study, reason):
    assert reason in deploy(FILES[:3], SMALL_CELLS).outcome(**{"variables": LEVELS} | study)


def test_two_checks_that_withhold_different_rows_are_not_both_answered(deploy):
    sites = deploy([records(table) for table in random_tables(3, (9, 5), mean=12)], SMALL_CELLS)
    study = {"variables": levels((9, 5))}
    assert sites.outcome(min_cell=7, **study) == sites.outcome(min_cell=7, **study) == RESULT
    assert "keeps to it" in sites.outcome(min_cell=5, **study)
    assert "but not both" in sites.outcome(min_cell=7, method="table", x="y", y="x", **study)


def test_other_catches_the_values_that_are_not_declared(deploy):
    variables = LEVELS | {"x": {"levels": ["r0", "r1"], "other": "Other"}}
    result = deploy(FILES[:3], SMALL_CELLS).run(variables=variables, min_cell=5, method="table")
    pooled = TABLES[:3].sum(axis=0)
    assert np.array_equal(result.table.counts, [*pooled[:2], pooled[2:].sum(axis=0)])
    assert result.marginals[0].levels == ("r0", "r1", "Other")


def losing(nodes, stage):
    class Losing(RecordingGrid):
        def __init__(self, app, *arguments):
            fault = failures_mod(dict.fromkeys(nodes, stage))
            super().__init__(lambda message, context: fault(message, context, app), *arguments)

    return Losing


@only_on(Stock, because=NO_DROPOUTS)
def test_a_lone_dropout_between_two_rounds_is_never_opened(deploy):
    study = {"method": "sketch", "variables": LEVELS, "kind": losing([6], LAST_UPLOAD)}
    sites = deploy(FILES)
    assert "would show so few" in sites.outcome(**study)
    assert {step.clients for _, step in sites.grid.steps(m.Unmask)} == {7}
    lenient = deploy(FILES, "min-difference = 0")
    assert lenient.outcome(**study, keepers=[0, 1, 2], max_dropout=0.45) == RESULT


@only_on(StockFormat1, Stock, because=NO_DROPOUTS)
def test_nor_is_it_where_two_analyses_show_the_same_marginals_in_different_rounds(deploy):
    sites = deploy(FILES[:4], "finest-resolution = 1e-4")
    analyses = [{"analysis": "heterogeneity", "x": "x"}, {"x": "x", "y": "y"}]
    outcome = sites.outcome(analyses=analyses, variables=LEVELS, kind=losing([0], LAST_UPLOAD))
    assert "would show so few" in outcome


@only_on(Stock, because=NO_DROPOUTS)
def test_a_dropout_cannot_turn_a_repeat_into_a_near_one(deploy):
    sites = deploy(FILES)
    assert sites.outcome(variables=LEVELS) == RESULT
    repeat = sites.outcome(variables=LEVELS, kind=losing([6], "Collect"), allow_refusals=True)
    assert repeat != RESULT
    assert not sites.grid.steps(m.Unmask)


def test_three_sums_cannot_be_combined_to_show_one_site(deploy):
    sites = deploy(FILES)
    assert sites.outcome(absent=[6]) == sites.outcome(absent=[3, 4, 5, 6]) == RESULT
    assert sites.outcome(absent=[0, 1, 2, 6]) == RESULT
    assert "would show too much" in sites.outcome(absent=[0, 1, 2])


def test_the_neighbours_keep_a_sites_minimum_against_a_server_that_ignores_it():
    """A federation has no such case: its sums cannot shrink after a site has agreed to them."""
    Path("policy.toml").write_text("min-clients = 5")
    ignoring = editing(
        m.Boxes, lambda boxes: replace(boxes, conditions=m.Conditions()), outgoing=True
    )
    grid = grid_of(
        TABLES[:5], [ignoring, failures_mod({4: "Collect"})], {0: {"policy-path": "policy.toml"}}
    )
    with pytest.raises(ProtocolError, match=r"4 nodes refused: .* at least 5 clients"):
        FedChi2Strategy(shape=(4, 5), clients=5).start(grid)
    assert not grid.steps(m.Revealed)


@only_on(StockFormat1, because="in a federation the signed terms list all sites")
def test_a_sparse_graph_sends_the_whole_list_of_sites_to_those_that_remember_it(deploy):
    sites = deploy(FILES[:1] * 45, [FORMAT_2, *[None] * 44])
    assert sites.outcome(variables=LEVELS, max_dropout=0.1) == RESULT
    assert "node 0 refused" in sites.outcome(variables=LEVELS, max_dropout=0.1, absent=[44])


CELLS = st.sampled_from(["r0", "r1", "c0", "c1", "", "?", "1,234", "2.5", '"', "x", "y", "é" * 99])
LINES = st.lists(CELLS, min_size=1, max_size=3).map(",".join) | st.sampled_from(["r0,c0", "r1,c1"])
IDENTIFIERS = st.integers(12, 60).map(lambda count: [f"id{i},c0" for i in range(count)])
PAIR = levels((2, 2))
STUDIES = [
    {},
    {"variables": PAIR, "allow_refusals": True},
    {"variables": PAIR, "method": "sketch"},
    {"variables": PAIR, "epsilon": 1, "simulations": 99},
    {"variables": PAIR, "min_cell": 5},
    {"variables": PAIR, "min_cell": 5, "method": "table"},
    {"variables": PAIR, "stratify_by_site": True},
    {"variables": {"x": {"edges": [2]}, "y": PAIR["y"]}},
    {"analysis": "heterogeneity", "x": "x", "resolution": 0.01},
    {"x": "x", "y": "r0"},
]
EVERY_METHOD = """
columns = ["x", "y", "r0"]
methods = ["exact", "sketch", "table", "stratified", "heterogeneity", "private"]
"""


@pytest.mark.slow
@settings(max_examples=30)
@given(study=st.sampled_from(STUDIES), lines=st.lists(LINES, max_size=12) | IDENTIFIERS)
def test_nothing_that_the_server_can_tie_to_a_site_depends_on_its_records(deploy, study, lines):
    """The changed records go to each site in turn, and the server must see the same either way."""
    plain = records([[9, 7], [6, 8]])
    changed = "\n".join(["x,y", *lines]) + "\n"

    def view(holder):
        sites = deploy([changed if site == holder else plain for site in range(4)], EVERY_METHOD)
        own = {**study, "keepers": [0, 1, 2]}
        if sites.has_approvals:
            # A federation's keepers are its first three sites, and it never goes on without a site.
            own = {key: value for key, value in study.items() if key != "allow_refusals"}
        try:
            outcome = sites.outcome(**own)
        except InputError as error:
            outcome = str(error)
        assert not any(sites.label(site) in outcome for site in sites.numbers)
        if not sites.has_approvals:
            assert not sites.grid.steps(m.Refused)
        # The keepers can draw their roles at random, so only site 3's replies have an order.
        lengths = sorted(length for _, length in sites.replies())
        own_lengths = [length for site, length in sites.replies() if site == 3]
        last_lengths = set(dict(sites.replies()).values())
        return outcome, lengths, own_lengths, last_lengths

    seen = view(holder=3)
    assert seen[:3] == view(holder=0)[:3]
    outcome, lengths, _, last_lengths = seen
    # Against unchanged records, a run may be closed sooner or have other levels. No step differs.
    if "variables" in study:
        usual_outcome, usual_lengths, *_ = view(holder=None)
        closing = set() if outcome == RESULT else last_lengths
        assert set(lengths) - closing <= set(usual_lengths) or usual_outcome != RESULT


@only_in_format_1
def test_check_says_what_is_guaranteed_and_offers_format_2(deploy, cli):
    sites = deploy(FILES[:3], "min-clients = 3\nmax-levels = 600" + PINS)
    Path("study.toml").write_text('x = "x"\ny = "y"' + PINS)
    command = "check", sites.data_path(0), "--study", "study.toml", "--policy", sites.policy_path(0)
    shown = cli(*command).stdout
    for part in ("Guaranteed", "Not guaranteed", "with and without this site"):
        assert part in shown
    offered = shown.partition("defaults are stricter:")[2]
    assert tomllib.loads(offered)["columns"] == ["x", "y"]
    for site in sites.numbers:
        sites.policy_path(site).write_text(offered)
    expected = scipy_test(TABLES[:3].sum(axis=0)).statistic
    assert sites.run(variables=LEVELS).statistic == pytest.approx(expected, abs=1e-4)
    assert "with and without this site" not in cli(*command).stdout


@only_on(Stock, because="in a federation, a study of columns that are not pinned needs approval")
def test_a_site_says_which_columns_the_analyst_defines(deploy, cli):
    sites = deploy(FILES[:3], SMALL_CELLS)
    sites.run(variables=LEVELS, min_cell=5)
    assert [entry["columns"] for entry in sites.log(0, "unbound")] == [["x", "y"]]
    shown = cli("check", sites.data_path(0), "--policy", sites.policy_path(0)).stdout
    assert "the first study of each fixes that" in " ".join(shown.split())


def test_noise_needs_a_total_budget_so_that_it_cannot_be_averaged_away(deploy):
    study = {"epsilon": 1, "variables": LEVELS}
    assert "total-epsilon" in deploy(FILES[:3]).outcome(**study)
    assert deploy(FILES[:3], "total-epsilon = 1").outcome(**study) == RESULT


@in_both_formats
def test_a_pinned_level_cannot_be_swapped_for_a_value_that_python_finds_equal(deploy):
    sites = deploy(FILES[:3], '[variables]\nx = { levels = [0, 1], other = "rest" }')
    variables = {"x": {"levels": [0, True], "other": "rest"}}
    assert "its own definition" in sites.outcome(variables=variables)


@pytest.mark.parametrize("second", [{"x": "y", "y": "x"}, {"analysis": "fit", "x": "x"}])
def test_under_min_cell_a_column_of_rows_is_in_one_table_only(deploy, second):
    sites = deploy(FILES[:3], PINNED_SMALL_CELLS, approving=False)
    study = {"variables": LEVELS, "min_cell": 5}
    assert sites.outcome(**study) == sites.outcome(**study) == RESULT
    assert sites.unless_approved("in no other table") in sites.outcome(**study | second)


def test_under_min_cell_the_sites_must_stay_the_same(deploy):
    sites = deploy(FILES[:6], PINNED_SMALL_CELLS)
    study = {"variables": LEVELS, "min_cell": 5}
    assert sites.outcome(**study) == RESULT
    assert "is not the same as" in sites.outcome(absent=[3, 4, 5], **study)


def test_another_column_does_not_show_an_absent_sites_number_of_records(deploy):
    sites = deploy(FILES[:5], PINS, approving=False)
    fit = {"analysis": "fit", "variables": LEVELS}
    assert sites.outcome(x="x", **fit) == RESULT
    assert sites.unless_approved("would show too much") in sites.outcome(x="y", absent=[4], **fit)


@only_in_format_1
def test_format_1_allows_any_number_of_fits_of_a_histogram_that_a_test_would_open(deploy):
    sites = deploy(FILES[:3], PINS)
    for weight in range(1, 6):
        fit = {"analysis": "fit", "variables": LEVELS, "x": "x", "expected": [weight, 1, 1, 1]}
        assert sites.outcome(**fit) == RESULT


def test_under_min_cell_noisy_counts_need_the_policy_to_name_them(deploy):
    study = {"epsilon": 10, "variables": LEVELS}
    rules = "total-epsilon = 10\n" + PINNED_SMALL_CELLS
    assert "does not name 'private'" in deploy(FILES[:3], rules).outcome(**study)
    assert deploy(FILES[:3], 'methods = ["private"]\n' + rules).outcome(**study) == RESULT
