"""Screens of many sparse tables, in which simulation has to be rationed."""

import itertools

import numpy as np
import pytest
from scipy import stats

from fedchi2_flwr import ProtocolError, chi2_contingency, screen
from fedchi2_flwr.research import run_unmasked
from fedchi2_flwr.stats import montecarlo, tables
from simulations import screens
from simulations.common import deal

RNG = np.random.default_rng(0)


def screened(stack, **settings):
    return run_unmasked(deal(np.array(stack), 3, RNG), analysis="screen", seed=1, **settings)


def every_table(rows, columns):
    """Yield each table with these marginals."""
    if len(rows) == 1:
        yield [list(columns)]
        return
    for first in itertools.product(*(range(total + 1) for total in columns)):
        if sum(first) == rows[0]:
            yield from ([first, *rest] for rest in every_table(rows[1:], columns - first))


def exact_null(rows, columns):
    rows, columns = np.array(rows), np.array(columns)
    found = np.array(list(every_table(rows, columns)))
    statistics = [stats.chi2_contingency(table, correction=False).statistic for table in found]
    return found, np.array(statistics), stats.random_table(rows, columns).pmf(found)


def test_holm_finds_every_planted_effect_among_sparse_tables_and_nothing_else():
    assert screens.planted_screen(2000, 5, 10) == {"found": 10, "false": 0}


def test_an_unreliable_pvalue_never_rejects():
    result = screened([[[1, 0], [0, 60]], [[40, 10], [10, 40]]], pvalue="asymptotic")
    sparse, filled = result.tests
    assert sparse.pvalue < 0.001
    assert not sparse.reliable
    assert (sparse.rejected, sparse.pvalue_adjusted, filled.rejected) == (False, 1, True)


def test_a_well_filled_table_gets_the_pvalue_of_a_single_test():
    table = np.array([[95, 58], [140, 150], [310, 335]])
    sites = deal(np.array([table] * 40), 3, RNG)
    expected = stats.chi2_contingency(table).pvalue
    assert screen(sites).pvalues == pytest.approx([expected] * 40, rel=1e-3)
    assert chi2_contingency(sites[:, 0]).pvalue == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("rows", "columns"), [((4, 30), (6, 28)), ((5, 5), (5, 5)), ((1, 9), (3, 7))]
)
def test_a_sparse_two_by_two_gets_its_exact_conditional_pvalue(rows, columns):
    found, statistics, chances = exact_null(rows, columns)
    result = screened(found)
    assert {test.pvalue_method for test in result.tests} == {"exact"}
    expected = [chances[statistics >= value - 1e-9].sum() for value in statistics]
    assert result.pvalues == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("rows", "columns"), [((1, 3, 9), (2, 4, 7)), ((2, 2, 3, 4), (1, 10))])
def test_the_bound_is_cantellis_with_the_exact_moments(rows, columns):
    _, statistics, chances = exact_null(rows, columns)
    mean = chances @ statistics
    variance = chances @ (statistics - mean) ** 2
    for value in statistics[statistics > mean + 1e-9]:
        bound = tables.tail_bound(np.array(rows), np.array(columns), value)
        assert bound == pytest.approx(variance / (variance + (value - mean) ** 2))
        assert bound >= chances[statistics >= value - 1e-9].sum() - 1e-12


def test_tables_with_equal_marginals_share_their_draws(monkeypatch):
    drawn, sampler = [], montecarlo.null_tables

    def counting(rows, columns, rng, count):
        drawn.append(count)
        return sampler(rows, columns, rng, count)

    monkeypatch.setattr(montecarlo, "null_tables", counting)
    table = np.array([[3, 0, 1], [0, 3, 1], [1, 1, 20]])
    result = screened([table, table[::-1]] * 10)
    _, statistics, chances = exact_null(table.sum(axis=1), table.sum(axis=0))
    truth = chances[statistics >= result.statistics[0] - 1e-3].sum()
    assert len(set(result.pvalues)) == 1
    assert sum(drawn) < 2000
    assert result.pvalues[0] == pytest.approx(truth, abs=0.002)


def test_the_sampler_for_many_records_draws_scipys_distribution(monkeypatch):
    monkeypatch.setattr(montecarlo, "_SCIPY_RECORDS", 0)
    rows, columns = np.array([2, 3, 3]), np.array([3, 2, 3])
    found, _, chances = exact_null(rows, columns)
    drawn = montecarlo.null_tables(rows, columns, np.random.default_rng(0), 50_000)
    counts = (drawn[:, None] == found).all(axis=(2, 3)).sum(axis=0)
    assert stats.chisquare(counts, 50_000 * chances).pvalue > 0.001


def test_the_exact_tail_keeps_the_observed_table_when_noise_could_part_a_near_tie():
    table = np.array([[0, 2500], [2500, 2_495_001]])
    cell = stats.hypergeom(table.sum(), 2500, 2500)
    pvalues = screen(deal(np.array([table] * 20), 3, RNG)).pvalues
    assert pvalues == pytest.approx([cell.pmf(0) + cell.sf(4)] * 20)


def test_unequal_totals_are_reported_through_the_sum_and_never_by_name():
    stacks = np.ones((4, 3, 2, 2), int)
    stacks[2, 1, 0, 0] = 0
    with pytest.raises(ProtocolError, match="at some site, same_totals is set"):
        screen(stacks, same_totals=True, allow_refusals=True)


@pytest.mark.parametrize("shape", [(3, 2, 2), (2, 4, 3), (3, 2, 5)])
@pytest.mark.parametrize("same_totals", [False, True])
def test_cells_that_follow_from_the_marginals_are_not_sent(shape, same_totals):
    layers, rows, columns = shape
    stacks = RNG.multinomial(60, np.full(rows, 1 / rows), (3, layers, columns)).swapaxes(2, 3)
    result = screen(stacks, same_totals=same_totals, correction=False)
    expected = [stats.chi2_contingency(t, correction=False).statistic for t in stacks.sum(axis=0)]
    assert result.statistics == pytest.approx(expected, abs=1e-4)
