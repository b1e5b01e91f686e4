"""Strata, trend and comparing sites under min_cell, really sealed and on both protocols."""

import math

import msgspec
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import StratifiedTable

from fedchi2_flwr import InputError
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.inference.stratified_table import StratifiedTable as OpenStrata
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support.protocols import RESULT, Federated, Stock, only_on, totals_seen

RULES = 'min-cell = 5\nmethods = ["exact", "table"]\n'
# Sites × s × x × y. The pooled second stratum has a cell of 3, and each site has smaller ones.
COUNTS = np.array(
    [
        [[[20, 12], [9, 15]], [[14, 9], [1, 8]]],
        [[[15, 18], [6, 17]], [[11, 12], [2, 9]]],
        [[[25, 10], [12, 11]], [[16, 7], [0, 10]]],
    ]
)


def records(counts):
    """Return the file of a site with these counts of s × x × y."""
    cells = np.ndenumerate(counts)
    return "s,x,y\n" + "".join(f"{s},{x},{y}\n" * count for (s, x, y), count in cells)


@pytest.fixture
def sites(deploy, request):
    """Set up sites under the policy that `site init` writes, or its like without approvals."""

    has_approvals = request.node.callspec.params["deploy"].has_approvals
    usual = RULES + "require-approval = true"
    if not has_approvals:
        usual = RULES.replace('"table"', '"table", "stratified", "heterogeneity"')
        usual += "subgroups = true"

    def set_up(counts, rules=None):
        return deploy(list(map(records, counts)), rules or usual)

    return set_up


def study(counts=COUNTS, **settings):
    levels = {name: list(range(size)) for name, size in zip("sxy", counts.shape[1:], strict=True)}
    return {"min_cell": 5, "variables": levels, **settings}


def codes(result):
    return {notice.code for notice in result.notices}


def assert_like_statsmodels(result, strata, confidence=0.95):
    reference = StratifiedTable(list(strata.astype(float)))
    (effect,) = result.effects
    exact = reference.test_null_odds(correction=True).statistic
    assert 0 <= exact - result.statistic < result.resolution
    assert result.odds_ratio == pytest.approx(reference.oddsratio_pooled, rel=4e-3)
    interval = reference.oddsratio_pooled_confint(1 - confidence)
    assert (effect.low, effect.high) == pytest.approx(interval, rel=1e-2)
    assert effect.low <= interval[0] < interval[1] <= effect.high
    homogeneity = reference.test_equal_odds(adjust=True).statistic
    assert result.homogeneity.statistic == pytest.approx(homogeneity, abs=0.07)
    assert result.n == strata.sum()
    assert result.reliable


def test_a_small_cell_in_one_stratum_withholds_nothing(sites):
    by = [
        {"strata": ["s"]},
        {"stratify_by_site": True},
        {"strata": ["s"], "stratify_by_site": True},
    ]
    found = sites(COUNTS).run(**study(x="x", y="y", analyses=[{}, *by]))
    crude, by_column, by_site, by_both = found.results

    # The two pooled strata are so few that the answer is rounded coarsely, for the cell of 3.
    reference = StratifiedTable(list(COUNTS.sum(axis=0).astype(float)))
    assert by_column.odds_ratio == pytest.approx(reference.oddsratio_pooled, rel=0.01)
    assert (by_column.resolution, by_column.homogeneity) == (1 / 16, None)
    assert "two-strata-small-count" in codes(by_column)
    assert_like_statsmodels(by_site, COUNTS.sum(axis=1))
    reference = StratifiedTable(list(COUNTS.reshape(-1, 2, 2).astype(float)))
    assert by_both.odds_ratio == pytest.approx(reference.oddsratio_pooled, rel=1e-3)
    assert by_both.stratified_by == ("s", "site")
    assert by_column.marginals == by_site.marginals == crude.marginals


def test_the_direction_and_the_confidence_are_the_analysts(sites):
    deployed = sites(COUNTS)
    result = deployed.run(**study(stratify_by_site=True, reference=1, confidence=0.9))
    assert_like_statsmodels(result, COUNTS.sum(axis=1)[:, ::-1], confidence=0.9)
    assert (result.effects[0].level, result.effects[0].outcome) == ("0", "1")

    plain = deployed.run(**study(stratify_by_site=True, effects=False))
    assert (plain.statistic, plain.odds_ratio, plain.effects) == (result.statistic, None, ())


@pytest.mark.slow
def test_a_repeat_and_an_empty_stratum_open_the_very_same(sites, monkeypatch):
    """Nothing is drawn, so there is no noise to average, or to cancel between two sizes."""
    seen = totals_seen(monkeypatch)
    counts = COUNTS * np.array([1, 0])[:, None, None]
    deployed = sites([*counts, np.zeros((2, 2, 2), int)])
    opened = []
    for strata in [], [], ["s"]:
        deployed.run(**study(stratify_by_site=True, strata=strata))
        opened.append(seen[-1].openings)
    assert opened[0] == opened[1] == opened[2]


def test_a_small_crude_count_opens_nothing_that_the_plain_test_withholds(sites, monkeypatch):
    seen = totals_seen(monkeypatch)
    counts = np.full((3, 2, 3, 2), 6)
    counts[:, :, 1, 0] = [[1, 0], [1, 0], [0, 1]]
    analyses = [{}, {"strata": ["s"]}, {"stratify_by_site": True}, {"trend": True}]
    plain, *others = sites(counts).run(**study(counts, x="x", y="y", analyses=analyses)).results

    assert plain.marginals[0].totals == (72, None, None)
    for result in others:
        assert math.isnan(result.pvalue)
        assert result.n == 0
        assert not any(marginal.levels or marginal.totals for marginal in result.marginals)
        assert "small-pooled-count" in codes(result)
    # Each verdict is one byte, and a number would take 16.
    (opened,) = seen[-1].openings
    assert max(map(len, msgspec.msgpack.decode(opened))) == 1


def test_a_screening_withholds_only_the_tables_that_fall_short(sites):
    counts = COUNTS.copy()
    counts[:, 1, :, 1] = [[1, 0], [0, 1], [0, 0]]
    settings = study(analysis="screen", y="y", columns=["x", "s"], stratify_by_site=True)
    of_x, of_s = sites(counts).run(**settings).tests
    reference = StratifiedTable(list(counts.sum(axis=1).astype(float)))
    assert of_x.odds_ratio == pytest.approx(reference.oddsratio_pooled, rel=4e-3)
    assert of_x.rejected
    assert of_s.pvalue_method == "withheld"


def test_a_larger_table_is_tested_within_strata(sites):
    counts = np.random.default_rng(0).integers(1, 9, (3, 2, 4, 3))
    counts[:, 0, :2] = counts[:, 1, 2:] = 0
    result = sites(counts).run(**study(counts, strata=["s"]))
    # The strata share no row, so each adds its own (n - 1) / n times Pearson's statistic.
    strata = counts.sum(axis=0)[0, 2:], counts.sum(axis=0)[1, :2]
    expected = sum(stats.chi2_contingency(own)[0] * (1 - 1 / own.sum()) for own in strata)
    assert result.statistic == pytest.approx(expected, abs=result.resolution)
    assert (result.dof, result.reference_dof) == (6, 4)


@pytest.mark.parametrize("method", ["exact", "table"])
def test_a_trend_is_that_of_the_pooled_records(sites, method):
    counts = np.random.default_rng(1).integers(1, 9, (3, 2, 3, 2))
    _, _, x, y = np.repeat(np.indices(counts.shape).reshape(4, -1), counts.ravel(), axis=1)
    deployed = sites(counts, RULES)
    result = deployed.run(**study(counts, trend=True, method=method, pvalue="monte-carlo"))
    assert result.z == pytest.approx(stats.pearsonr(x, y)[0] * math.sqrt(len(x) - 1))
    assert result.pvalue_method == "monte-carlo"


def test_scores_aimed_at_a_cell_count_as_the_table(sites):
    counts = np.full((3, 2, 3, 2), 4)
    aimed = study(counts, trend=True)
    aimed["variables"]["x"] = {"levels": [0, 1, 2], "scores": [0, 0, 1]}
    outcome = sites(counts, 'min-cell = 5\nmethods = ["exact"]').outcome(**aimed)
    assert "does not allow method 'table'" in outcome


def compared(sites, table):
    table = np.array(table)
    counts = table[:, None, :, None]
    variables = {"x": list(range(table.shape[1]))}
    return sites(counts).run(analysis="heterogeneity", x="x", min_cell=5, variables=variables)


@pytest.mark.parametrize(
    ("table", "step"),
    [
        ([[30, 12], [25, 25], [40, 9]], 1 / 8),
        ([[30, 12, 3, 0], [25, 25, 9, 7], [40, 9, 11, 15]], 1 / 64),
        ([[30, 12, 3], [25, 25, 2], [40, 9, 1], [30, 20, 0]], 1 / 64),
    ],
)
def test_the_sites_are_compared_as_scipy_would(sites, table, step):
    result = compared(sites, table)
    statistic, _, dof, expected = stats.chi2_contingency(table)
    assert result.statistic == pytest.approx(statistic, abs=step)
    assert (result.dof, result.resolution, result.n) == (dof, step, np.sum(table))
    assert result.reliable == ((expected < 5).mean() <= 0.2)


def test_a_site_with_one_record_does_not_show_its_class(sites):
    others = [[60, 6], [55, 9], [70, 5]]
    first, second = (compared(sites, [*others, own]) for own in ([1, 0], [0, 1]))
    assert (first.statistic, first.marginals) == (second.statistic, second.marginals)
    assert first.statistic == math.floor(8 * stats.chi2_contingency(others)[0]) / 8
    # Exact totals, taken from a histogram of all four sites, would leave the record.
    assert first.marginals[0].totals == (184, 16)
    assert {"sites-not-compared", "rounded-totals"} <= codes(first)


@pytest.mark.parametrize("small_sites", [[[0, 0, 3]] * 3, [[4, 0, 0], [3, 1, 0], [0, 0, 1]]])
def test_sites_that_are_left_out_change_nothing_in_the_comparison(sites, small_sites):
    others = np.array([[50, 50], [62, 38], [42, 58], [55, 45]])
    result = compared(sites, [*np.pad(others, [(0, 0), (0, 1)]), *small_sites])
    statistic, _, dof, _ = stats.chi2_contingency(others)
    assert (result.statistic, result.dof) == (math.floor(8 * statistic) / 8, dof)
    assert result.reliable
    assert result.n == (392 if "rounded-totals" in codes(result) else 400)


def test_a_sparse_comparison_with_rounded_totals_keeps_a_true_bound(sites):
    others = [[30, 1, 0], [2, 9, 0], [3, 0, 9], [4, 2, 2]]
    exact = compared(sites, others)
    rounded = compared(sites, [*others, [1, 0, 0]])
    assert rounded.statistic == exact.statistic
    assert exact.pvalue_bound <= rounded.pvalue_bound < 0.05


@pytest.mark.slow
def test_a_step_that_leaves_the_verdict_open_is_named(sites):
    table = [[39, 61], [40, 60], [56, 44], [41, 59]]
    result = compared(sites, table)
    assert stats.chi2_contingency(table)[1] < 0.05 < result.pvalue
    assert "lies from 0.04867 to 0.05147" in " ".join(str(result).split())
    assert "rounding-leaves-verdict-open" not in codes(compared(sites, table[:3]))


def spread(stack):
    """Deal the strata's records out to three sites."""
    stack = np.array(stack)
    return np.array([(stack + place) // 3 for place in range(3)])


@pytest.mark.parametrize("analysis", [{"x": "x"}, {"analysis": "screen", "columns": ["x"]}])
def test_a_stratified_test_names_a_step_that_leaves_the_verdict_open(analysis, sites):
    counts = spread([[[20, 12], [9, 15]], [[14, 9], [1, 8]]])
    exact = StratifiedTable(list(counts.sum(axis=0).astype(float))).test_null_odds(True).pvalue
    result = sites(counts).run(**study(**analysis, y="y", strata=["s"], alpha=1.0001 * exact))
    assert result.findings[0].pvalue > exact
    assert "rounding-leaves-verdict-open" in codes(result)


@pytest.mark.slow
def test_a_record_alone_in_its_stratum_leaves_no_trace_of_its_values(sites, monkeypatch):
    seen = totals_seen(monkeypatch)
    informative = [[62, 31], [40, 55]]
    opened = []
    for alone in np.eye(4, dtype=int).reshape(4, 2, 2):
        result = sites(spread([informative, alone])).run(**study(x="x", y="y", strata=["s"]))
        opened.append(seen[-1].openings)
    assert opened == [opened[0]] * 4
    assert result.odds_ratio == pytest.approx(62 * 55 / (31 * 40), rel=4e-3)
    assert [side.totals for side in result.marginals] == [(88, 88), (96, 80)]
    assert "at least 176" in str(result)
    assert "rounded-totals" in codes(result)


@pytest.mark.parametrize("by_site", [False, True])
@pytest.mark.slow
def test_a_few_records_without_a_stratum_cannot_be_subtracted(sites, by_site):
    def run(lacking):
        deployed = sites(COUNTS)
        with deployed.data_path(0).open("a") as file:
            file.write(lacking)
        analyses = [{}, {"strata": ["s"], "stratify_by_site": by_site}]
        return deployed.run(**study(x="x", y="y", analyses=analyses)).results

    (plain, first), (_, second) = run(",0,1\n" * 2), run(",1,0\n")
    assert plain.n == COUNTS.sum() + 2
    assert (first.n, first.marginals) == (second.n, second.marginals)
    assert first.marginals[0].totals == tuple(COUNTS.sum(axis=(0, 1, 3)) // 8 * 8)
    _, exact = run(",0,1\n" * 5)
    assert exact.n == COUNTS.sum()
    assert first.statistic == exact.statistic


@pytest.mark.parametrize(
    ("table", "code"),
    [
        ([[30, 1], [25, 2], [40, 0]], "small-pooled-count"),
        ([[30, 2], [25, 20], [40, 9]], "small-count-at-a-site"),
        ([[90, 80, 9], [70, 90, 9], [80, 80, 9], [3, 3, 1]], "small-count-at-a-site"),
        ([[30, 20], [25, 20], [2, 1]], "few-informative-sites"),
    ],
)
def test_a_comparison_that_would_show_a_small_count_is_withheld(sites, table, code):
    result = compared(sites, table)
    assert math.isnan(result.statistic)
    assert code in codes(result)
    assert "no statistic" in str(result)


BY_SITE = {
    "stratified": {"x": "x", "y": "y", "stratify_by_site": True, "effects": False},
    "heterogeneity": {"analysis": "heterogeneity", "x": "x"},
    "model": {"analysis": "regression", "y": "y", "columns": ["x"], "stratify_by_site": True},
}


@pytest.mark.parametrize("name", BY_SITE)
def test_exact_stands_in_for_a_method_by_site_only_with_an_approval(deploy, name):
    deployed = deploy(list(map(records, COUNTS)), RULES + "subgroups = true", approving=False)
    asked = study(**BY_SITE[name])
    assert deployed.unless_approved("does not allow") in deployed.outcome(**asked)
    if deployed.has_approvals:
        deployed.approving = True
    else:
        for site in deployed.numbers:
            policy = deployed.policy_path(site)
            listed = '"stratified", "heterogeneity"'
            policy.write_text(policy.read_text().replace('"table"', listed))
    assert deployed.outcome(**asked) == RESULT


@only_on(Stock, because="the rules are the same on both, and only here is nothing approved")
@pytest.mark.parametrize(
    ("rules", "outcome"),
    [
        (RULES, "does not allow subgroups"),
        ('min-cell = 5\nmethods = ["stratified"]\nsubgroups = true', RESULT),
        ('methods = ["exact", "table"]', "does not allow method 'stratified'"),
        (RULES + "subgroups = true\nfinest-resolution = 0.1", "no resolution finer than 0.1"),
    ],
)
def test_a_policy_allows_no_more_by_site_than_it_meant_to(deploy, rules, outcome):
    if rules.startswith(RULES):
        rules = rules.replace('"table"', '"table", "stratified"')
    deployed = deploy(list(map(records, COUNTS)), rules)
    assert outcome in deployed.outcome(**study(stratify_by_site=True, effects=False))


@pytest.mark.parametrize("by", [{"strata": ["s"]}, {"stratify_by_site": True}])
def test_a_study_has_a_test_with_the_correction_or_without(sites, by):
    first = {"x": "x", "y": "y", **by}
    swapped = {"x": "y", "y": "x", **by}
    deployed = sites(COUNTS)
    with pytest.raises(InputError, match="give both analyses the same setting"):
        deployed.run(**study(analyses=[first, swapped | {"correction": False}]))
    one, other = deployed.run(**study(analyses=[first, swapped])).results
    assert one.statistic == other.statistic


@only_on(Federated, because="only a federation has an approval screen")
def test_the_screen_says_what_a_stratified_test_opens(sites):
    screen = sites(COUNTS).approval_screen(**study(x="x", y="y", stratify_by_site=True))
    assert "common odds ratio" in screen
    assert "a range for the counts of single sites if they are few" in screen
    assert "the records that lack a stratum" in screen
    assert "once with the continuity correction and once without" in screen


@pytest.mark.parametrize("other", [{"stratify_by_site": True}, {"trend": True}])
def test_opened_strata_share_no_study_with_an_answer_that_covers_the_withheld_ones(other):
    def planned(*analyses):
        return study_from(RawSettings(None, study(x="x", y="y", analyses=analyses))).planned()

    with pytest.raises(InputError, match="use the default method"):
        planned({"strata": ["s"], "method": "table"}, other)
    assert planned({"strata": ["s"]}, other)


def test_a_table_too_large_for_the_calculator_keeps_its_earlier_release():
    settings = study(np.zeros((3, 2, 11, 11)), x="x", y="y", strata=["s"])
    (release,) = study_from(RawSettings(None, settings)).planned().plan.releases
    assert release.name == "CheckedStrata"


def test_a_test_opens_its_strata_beside_one_that_does(sites):
    counts = COUNTS + 2
    analyses = [{"method": "table"}, {}]
    found = sites(counts).run(**study(x="x", y="y", strata=["s"], analyses=analyses))
    exact = StratifiedTable(list(counts.sum(axis=0).astype(float))).test_null_odds(True).statistic
    assert [each.statistic for each in found.results] == pytest.approx([exact] * 2, abs=1e-3)


@pytest.mark.parametrize("shape", [(2, 11, 10), (2, 3, 2)])
def test_the_release_is_chosen_once_the_levels_are_found(deploy, shape):
    stack = np.random.default_rng(0).poisson(25, shape)
    deployed = deploy(list(map(records, spread(stack))), 'methods = ["exact"]\nsubgroups = true')
    result = deployed.run(x="x", y="y", strata=["s"], min_cell=5)
    assert result.statistic == pytest.approx(OpenStrata.of_stack(stack).statistic, abs=1e-3)


@only_on(Federated, because="the policy that `site init` writes needs approvals")
def test_the_heart_data_get_their_odds_ratio_despite_a_cell_of_three(deploy, public_data):
    files = sorted((public_data / "heart_disease").glob("*.csv"))
    pooled = pd.concat(pd.read_csv(file, na_values="?") for file in files)
    pooled = pooled[pooled.age >= 40].dropna(subset="fbs")
    groups = pooled.groupby(["sex", pooled.age >= 55])
    strata = np.array([pd.crosstab(own.fbs, own.num > 0) for _, own in groups])
    assert strata.min() == 3

    deployed = deploy([file.read_text() for file in files], RULES + "require-approval = true")
    variables = {"disease": {"formula": "num > 0"}, "fbs": [0, 1], "sex": [0, 1]}
    variables["older"] = {"formula": "age >= 55"}
    result = deployed.run(
        x="fbs",
        y="disease",
        strata=["sex", "older"],
        where=["age >= 40"],
        missing=["?"],
        min_cell=5,
        variables=variables,
    )
    assert_like_statsmodels(result, strata)
