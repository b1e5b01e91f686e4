"""`min_cell`: no count from 1 to k - 1 gets out, and everything else does."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from fedchi2_flwr import (
    InputError,
    chi2_contingency,
    chisquare,
    result_from_json,
    run_study,
    screen,
    write_report,
)
from fedchi2_flwr.releases.catalog import SealedPearson, SuppressedFit, SuppressedPearson
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.protections.suppressed.round_suppression import RoundSuppression
from fedchi2_flwr.releases.protections.suppressed.row_suppression import RowSuppression
from fedchi2_flwr.research import run_unmasked
from fedchi2_flwr.secagg.range_check import in_clear
from fedchi2_flwr.study.question import Block, Question
from fedchi2_flwr.study.variables import Variable
from tests.support.commands import Page, json_of
from tests.support.federation import recording
from tests.support.tables import random_tables, scipy_test, site_files, spread

COUNTS = st.sampled_from([0, 0, 1, 2, 4, 5, 6, 9, 11, 30, 30, 200, 10**9])
TABLES = arrays(
    np.int64, st.tuples(st.integers(2, 7), st.integers(2, 4)), elements=COUNTS, fill=st.nothing()
)
RARE = [[20, 30], [2, 9], [25, 14], [40, 11]]


def is_small(counts, k):
    return (np.asarray(counts) > 0) & (np.asarray(counts) < k)


def opened(tables, k, opening="cells"):
    """Return which rows of each table are withheld, and the values that the server gets."""
    suppression = RoundSuppression([RowSuppression(Block(*tables.shape), opening)], k)
    (part,) = suppression.suppressed(in_clear(suppression, tables.astype(np.uint64).ravel()))
    return part.withheld, part.values


def merged(table, withheld):
    return np.vstack([table[~withheld], table[withheld].sum(axis=0)])


@settings(max_examples=120)
@given(TABLES, st.sampled_from([2, 5, 11]))
def test_no_small_count_is_opened_or_follows_by_subtraction(table, k):
    with pytest.MonkeyPatch.context() as patch:
        views = recording(patch, "unsealed")
        try:
            result = chi2_contingency(spread(table), "table", min_cell=k, simulations=99)
        except InputError:
            result = None
    (view,), rows = views, len(table)
    withheld, values = view[:rows] > 0, view[rows + 1 :].reshape(rows + 1, -1)
    # Any count that subtraction gives is a sum of these, and so is zero or at least k.
    assert not is_small(values, k).any()
    assert np.array_equal(values[:-1], table * ~withheld[:, None])
    assert not values.any() or np.array_equal(values[-1], table[withheld].sum(axis=0))
    assert withheld.any() == is_small(table, k).any()
    assert withheld.sum() != 1
    if result and result.dof:
        expected = scipy_test(merged(table, withheld)).statistic
        assert result.statistic == pytest.approx(expected)


@settings(max_examples=60)
@given(TABLES.map(lambda table: np.minimum(table, 999)), st.sampled_from([2, 5]))
def test_a_sealed_statistic_is_that_of_the_table_with_its_withheld_rows_merged(table, k):
    (withheld,), (values,) = opened(table[None], k)
    if not withheld.any() and min(table.any(axis=0).sum(), table.any(axis=1).sum()) < 2:
        return
    result = chi2_contingency(spread(table), min_cell=k, pvalue="asymptotic")
    kept = values.reshape(len(table) + 1, -1)
    if min(kept.any(axis=0).sum(), kept.any(axis=1).sum()) < 2:
        assert math.isnan(result.statistic)
    else:
        assert result.statistic == pytest.approx(scipy_test(kept).statistic, abs=1e-4)
    totals = [n for marginal in result.marginals for n in marginal.totals if n is not None]
    assert not is_small([result.n, *totals], k).any()


@pytest.mark.parametrize(
    ("shape", "k", "largest"), [((3, 2), 4, 7), ((4, 1), 4, 14), ((4, 1), 5, 18)]
)
def test_not_even_the_pattern_of_withheld_rows_gives_a_small_count_away(shape, k, largest):
    """Among all tables that look the same to the server, a small count is never the same."""
    cells = itertools.product(range(largest + 1), repeat=math.prod(shape))
    tables = np.array(list(cells)).reshape(-1, *shape)
    withheld, values = opened(tables, k)
    _, views = np.unique(np.hstack([withheld, values]), axis=0, return_inverse=True)
    least, most = np.full((views.max() + 1, *shape), largest), np.zeros((views.max() + 1, *shape))
    np.minimum.at(least, views, tables)
    np.maximum.at(most, views, tables)
    # Beyond this, a table that looks the same could have a cell above `largest`.
    complete = values.max(axis=1) <= largest
    assert not (is_small(tables, k) & (least == most)[views])[complete].any()


@settings(max_examples=200)
@given(st.lists(st.sampled_from([0, 1, 3, 4, 9, 30]), min_size=3, max_size=6), st.integers(0, 999))
def test_tables_that_share_a_variable_cannot_be_subtracted_to_a_rare_total(totals, seed):
    shares = np.random.default_rng(seed).dirichlet([1, 1], (12, len(totals)))
    withheld, values = opened(np.random.default_rng(seed).multinomial(totals, shares), 5)
    identity = np.eye(len(totals))
    known = [np.zeros(len(totals))]
    for hidden in withheld[values.any(axis=1)]:
        known += [*identity[~hidden], hidden]
    rank = np.linalg.matrix_rank(known)
    for row in identity[is_small(totals, 5)]:
        assert np.linalg.matrix_rank([*known, row]) > rank


def test_the_fewest_further_rows_are_withheld_from_the_bottom_up():
    table = np.array([[9, 9], [1, 4], [8, 8], [0, 9], [0, 0], [7, 0]])
    assert opened(table[None], 5)[0][0].tolist() == [False, True, False, True, False, True]
    table[2] = [4, 5]
    assert opened(table[None], 5)[0][0].tolist() == [False, True, True, False, False, False]


def test_a_large_table_is_tested_whole_unless_a_small_cell_could_show():
    table = np.random.default_rng(0).poisson(6, (9, 8))
    assert is_small(table, 5).any(axis=1).sum() > 5
    result = chi2_contingency(spread(table), min_cell=5)
    assert result.statistic == pytest.approx(scipy_test(table).statistic, abs=1e-4)
    table[0], table[:, 0] = 1, 1
    assert math.isnan(chi2_contingency(spread(table), min_cell=5).statistic)
    blocks = np.diag([5, *[90] * 7])
    assert chi2_contingency(spread(blocks), min_cell=5).statistic == pytest.approx(
        scipy_test(blocks).statistic, abs=1e-4
    )


@pytest.mark.parametrize(("method", "exchanges"), [("table", 9), ("exact", 12)])
def test_thousands_of_tables_take_the_exchanges_of_one(method, exchanges):
    stacks = random_tables(5, (2000, 3, 2), mean=2)
    settings = {"method": method, "min_cell": 5, "pvalue": "asymptotic", "dropped": [0]}
    result, plain = screen(stacks, **settings), run_unmasked(stacks, analysis="screen", **settings)
    assert (
        result.exchanges
        == chi2_contingency(spread(RARE), method, min_cell=5).exchanges
        == exchanges
    )
    assert result.statistics == pytest.approx(plain.statistics, abs=2e-4, nan_ok=True)
    for test, table in zip(result.tests, stacks[1:].sum(axis=0), strict=True):
        if not is_small(table, 5).any():
            assert test.statistic == pytest.approx(scipy_test(table).statistic, abs=1e-4)
        else:
            assert test.merged_rows or (test.pvalue_method, test.rejected) == ("withheld", False)
    assert result_from_json(result.to_json()).to_json() == result.to_json()


@pytest.mark.parametrize("method", ["exact", "table"])
def test_a_fit_merges_the_withheld_levels_and_their_shares(method):
    result = chisquare(spread([30, 2, 41, 17]), [0.3, 0.1, 0.4, 0.2], method=method, min_cell=5)
    expected = stats.chisquare([30, 41, 19], [27, 36, 27])
    assert (result.statistic, result.dof) == pytest.approx((expected.statistic, 2), abs=1e-4)
    assert result.pvalue == pytest.approx(stats.chi2.sf(expected.statistic, 3), abs=1e-4)
    many = chisquare(spread([30, 2]), [[1, 1], [1, 2]], method=method, min_cell=5)
    assert np.isnan(many.statistics).all()
    assert "withheld" in str(many)


@pytest.mark.parametrize(
    ("table", "counts"),
    [
        (RARE, [[20, 30], None, [25, 14], None]),
        ([[20, 30], [2, 9]], [None, None]),
        ([[20, 1], [25, 2]], [None, None]),
    ],
)
@pytest.mark.parametrize("method", ["exact", "table"])
def test_the_command_shows_what_is_withheld_in_every_format(cli, table, counts, method):
    command = "test", *site_files(spread(table)), "-x", "colour", "-y", "size", "--min-cell", 5
    result = json_of(cli(*command, "--method", method, "--json", "--output", "result.json"))
    assert result["marginals"][0]["totals"] == [row and sum(row) for row in counts]
    assert (result["pvalue"] is None) == (not any(counts))
    if method == "table":
        assert result["table"]["counts"] == counts
    stored = result_from_json(Path("result.json").read_text())
    write_report(stored, "report.html")
    assert "withheld" in Page("report.html").text
    assert "withheld" in str(stored)
    assert "nan" not in (str(stored) + Page("report.html").text).split()
    assert "Discovery published every label" in stored.disclosure


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "sketch"},
        {"method": "paper"},
        {"epsilon": 1},
    ],
)
def test_min_cell_is_never_ignored(settings):
    with pytest.raises(InputError, match="min_cell"):
        chi2_contingency(spread(RARE), min_cell=5, **settings)


@pytest.mark.parametrize("switch", ["trend", "stratify_by_site"])
def test_a_test_that_cannot_merge_rows_is_withheld_whole(switch):
    result = chi2_contingency(spread(RARE), min_cell=5, **{switch: True})
    assert (result.pvalue_method, result.n) == ("withheld", 0)


def test_a_withheld_two_by_two_table_gets_advice_that_works():
    site = {"x": ["a", "b"] * 30, "y": ["no"] * 47 + ["yes"] * 13, "age": list(range(20, 80))}
    narrow = run_study([site] * 3, x="x", y="y", where=["age < 70"], min_cell=5)
    assert "Two levels cannot be merged" in narrow.warnings[-1]
    assert "widen any subgroup" in narrow.warnings[-1]
    wide = run_study([site] * 3, x="x", y="y", where=["age < 80"], min_cell=5)
    assert wide.pvalue == pytest.approx(scipy_test([[72, 18], [69, 21]]).pvalue, abs=1e-3)


def test_a_selection_picks_no_feature_that_is_withheld():
    site = {"rare": [0] * 59 + [1], "fine": [0, 1] * 30, "y": [0, 1] * 30}
    result = run_study([site] * 3, analysis="select", y="y", k=2, min_cell=5)
    assert [result.tests[place].name for place in result.selected] == ["fine"]


@pytest.mark.parametrize("pvalue", ["asymptotic", "monte-carlo"])
@pytest.mark.parametrize("analysis", ["screen", "fit"])
@pytest.mark.slow
def test_merging_the_rows_with_low_counts_does_not_reject_too_often(analysis, pvalue):
    rng, settings = np.random.default_rng(0), {"min_cell": 5, "pvalue": pvalue, "simulations": 199}
    if analysis == "screen":
        stack = rng.multinomial(100, [0.06, 0.94], (300, 20))
        pvalues = screen(spread(stack), method="table", seed=0, **settings).pvalues
    else:
        histograms = rng.multinomial(120, [1 / 20] * 20, 100)
        pvalues = np.array([chisquare(spread(h), seed=0, **settings).pvalue for h in histograms])
    assert np.isfinite(pvalues).mean() > 0.9
    assert (pvalues < 0.05).mean() <= 0.05


def test_a_merged_table_says_what_its_pvalue_refers_to_and_has_no_other_test():
    result = chi2_contingency(spread(np.array(RARE)), "table", min_cell=5)
    assert (result.dof, result.reference_dof) == (2, 3)
    assert result.pvalue == pytest.approx(stats.chi2.sf(result.statistic, 3))
    assert "3 before merging" in str(result)
    assert (result.table.fisher_pvalue, *set(result.table.divergences.values())) == (None, None)


def test_a_small_cell_among_zeros_is_checked_however_large_the_table():
    table = np.diag([60, 70, 80, 90, 100, 110, 120])
    table[0, 3] = 2
    totals = chi2_contingency(spread(table), min_cell=5).marginals[0].totals
    assert totals[0] is None


def test_a_keeper_cannot_tell_the_total_of_a_rare_row():
    suppression, seen = RoundSuppression([RowSuppression(Block(1, 3, 1), "cells")], 5), set()
    for total in range(1, 5):
        values = np.array([total, 30, 40], np.uint64)
        second = suppression.probe([suppression.probe([], values).verdict_in_clear()], values)
        seen.add((second.verdict_in_clear().tobytes(), (second.singles == second.targets).sum()))
    assert len(seen) == 1


def test_tables_without_a_statistic_still_count_in_a_batchs_adjustment():
    rng = np.random.default_rng(0)
    stack = np.stack([rng.multinomial(n, [0.1, 0.9], 400) for n in (50, 950)], axis=1)
    result = screen(spread(stack), method="table", min_cell=11, pvalue="asymptotic")
    tested = np.isfinite(result.pvalues)
    assert 0 < tested.sum() < 20
    expected = stats.false_discovery_control(np.where(tested, result.pvalues, 1))
    adjusted = np.array([test.pvalue_adjusted for test in result.tests])
    assert adjusted[tested].tolist() == pytest.approx(expected[tested].tolist())


def test_a_large_sparse_table_keeps_its_statistic():
    table = np.random.default_rng(0).multinomial(1000, [1 / 400] * 400).reshape(20, 20)
    result = chi2_contingency(spread(table), min_cell=5, pvalue="asymptotic")
    assert result.statistic == pytest.approx(scipy_test(table).statistic, abs=1e-4)


def test_a_table_without_a_statistic_enters_a_ledger_as_a_failure():
    hidden, shown = [[1, 30], [2, 40]], [[20, 30], [25, 40]]
    screen(spread(np.array([hidden, shown])), min_cell=5, ledger="ledger.jsonl")
    result = chi2_contingency(spread(np.array(hidden)), min_cell=5, ledger="ledger.jsonl")
    assert (result.online.number, result.online.rejected) == (3, False)


@pytest.mark.parametrize(
    "release",
    [
        SuppressedFit(tables=((0, 1),), expected=None, resolution=1, min_cell=5),
        SuppressedPearson(tables=((0, 1, 2),), resolution=1, min_cell=5),
        SealedPearson(tables=((0, 1, 2),), resolution=1),
    ],
)
def test_a_plan_cannot_get_cells_by_adding_a_variable_to_a_table(release):
    question = Question(variables=tuple(Variable(name, (0, 1)) for name in "abc"))
    with pytest.raises(InputError, match="takes"):
        Plan(question=question, releases=(release,))


@pytest.mark.parametrize("kind", ["nested", "agreement"])
def test_stray_counts_cannot_be_read_from_a_large_table_of_close_association(kind):
    def view(stray):
        if kind == "nested":
            table = np.kron(np.eye(4, dtype=int), [100, 110, 120])
        else:
            table = np.diag(np.arange(160, 230, 10))
            table[[1, 2, 3], [2, 3, 4]] = 1
        table[0, 4] = stray
        return chi2_contingency(spread(table), min_cell=5).marginals[0].totals

    assert view(1)[0] is view(4)[0] is None
