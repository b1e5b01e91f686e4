"""The programs for strata under min_cell, run in clear, against statsmodels and the open route."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from statsmodels.stats.contingency_tables import StratifiedTable as Reference

from fedchi2_flwr.inference.stratified_table import StratifiedTable
from fedchi2_flwr.inference.whole_table_answers import CalculatedStrata, interval_of
from fedchi2_flwr.releases.summands.whole_table.crude_table import (
    RoundedStatistic,
    Shortfall,
    Unanswered,
)
from fedchi2_flwr.releases.summands.whole_table.strata_program import (
    SiteStrataProgram,
    StrataProgram,
)
from fedchi2_flwr.secagg.calculator.plain_run import run_in_clear
from fedchi2_flwr.secagg.calculator.program import Part, Stage, Sum
from fedchi2_flwr.stats import mantel_haenszel, sparse_strata
from fedchi2_flwr.study.question import Block

on_both_routes = pytest.mark.parametrize("by_site", [False, True], ids=["by column", "by site"])


def answers(stacks, by_site, on_floats=True, **settings):
    """Return the outcome for each stack of strata, which are the sites or are pooled."""
    stacks = [np.asarray(stack) for stack in stacks]
    if by_site:
        sites = [[stack[[place]] for stack in stacks] for place in range(len(stacks[0]))]
    else:
        sites = [stacks]
    settings = {
        "min_cell": 5,
        "resolution": 1e-4,
        "correction": False,
        "with_odds": True,
    } | settings
    kind = SiteStrataProgram if by_site else StrataProgram
    summand = kind(tuple((number,) for number in range(len(stacks))), **settings)
    question = SimpleNamespace(block=lambda table: Block(*sites[0][table[0]].shape))
    counts = [
        SimpleNamespace(
            stacks=lambda tables, own=own: [own[tables[0][0]]],
            lacking_a_stratum=lambda table, own=own: 0 * own[table[0]][0],
        )
        for own in sites
    ]
    scope = SimpleNamespace(question=question, record_sets=())
    return run_in_clear(lambda: summand.program(scope), counts, on_floats)


def answer(stack, by_site, **settings):
    return answers([stack], by_site, **settings)[0]


def drawn(rng, strata, records, ratio):
    """Draw 2×2 strata with one odds ratio, in which both the exposure and the risk vary."""
    exposed = rng.binomial(records, np.linspace(0.3, 0.7, strata))
    rows = np.stack([records - exposed, exposed], axis=1)
    odds = np.outer(np.geomspace(0.4, 1.5, strata), [1, ratio])
    events = rng.binomial(rows, odds / (1 + odds))
    return np.stack([rows - events, events], axis=2)


@on_both_routes
@pytest.mark.parametrize("correction", [False, True])
@pytest.mark.parametrize(
    ("records", "ratio"), [(120, 0.2), (130, 1), (300, 3), (10_000, 40), (15_000_000, 1.0005)]
)
def test_a_two_by_two_table_agrees_with_statsmodels(by_site, correction, records, ratio):
    stack = drawn(np.random.default_rng(records), 6, records, ratio)
    found = answer(stack, by_site, correction=correction, on_floats=False)

    reference = Reference(list(stack.astype(float)))
    error = reference.logodds_pooled_se
    statistic = reference.test_null_odds(correction).statistic
    # statsmodels lets the correction carry a deviation past zero.
    deviation = stack.sum(axis=0) - mantel_haenszel.expected(stack.sum(axis=2), stack.sum(axis=1))
    if correction and abs(deviation[0, 0]) < 0.5:
        statistic = 0
    assert found.statistic == pytest.approx(statistic, abs=found.step)
    assert np.log(found.odds.ratio) == pytest.approx(reference.logodds_pooled, abs=error / 256)
    assert found.odds.log_variance**0.5 == pytest.approx(error, rel=1e-3)
    # A step of 1/64, and a little for the rounded odds ratio.
    homogeneity = reference.test_equal_odds(adjust=True).statistic
    assert found.homogeneity == (pytest.approx(homogeneity, abs=0.02, rel=1e-3), 5, 1 / 64)


@on_both_routes
def test_strata_and_levels_without_information_change_nothing(by_site):
    stack = drawn(np.random.default_rng(1), 6, 150, 2)
    idle = [[[0, 0], [0, 0]], [[1, 0], [0, 0]], [[7, 2], [0, 0]], [[0, 3], [0, 40]]]
    padded = np.insert(np.concatenate([stack, idle]), 1, 0, axis=1)
    plain, found = (answer(own, by_site, on_floats=False) for own in (stack, padded))
    assert found.rows[1] == 0
    assert (found.statistic, found.odds, found.homogeneity) == (
        plain.statistic,
        plain.odds,
        plain.homogeneity,
    )


@on_both_routes
@pytest.mark.parametrize("scale", [1, 50_000])
def test_a_larger_table_has_the_rank_and_statistic_of_the_open_route(by_site, scale):
    full = np.random.default_rng(2).integers(5, 40, (6, 4, 3)) * scale
    # No stratum compares the first two rows with the last two.
    apart = full.copy()
    apart[:3, :2] = apart[3:, 2:] = 0
    found = answers([full, apart], by_site, on_floats=False)
    for own, stack, rank in zip(found, (full, apart), (6, 4), strict=True):
        assert own.rank == rank
        assert own.statistic == pytest.approx(
            StratifiedTable.of_stack(stack).statistic, abs=own.step
        )


@on_both_routes
def test_a_contrast_that_rests_on_two_records_is_withheld(by_site):
    stack = np.random.default_rng(2).integers(20, 40, (5, 4, 2))
    stack[:2, :2] = stack[2:4, 2:] = 0
    stack[4] = [[1, 0], [0, 0], [0, 1], [0, 0]]
    assert answer(stack, by_site).shortfall is Shortfall.FEW_RECORDS


@on_both_routes
@pytest.mark.parametrize(("large", "is_dense"), [(200, True), (20_000, False)])
def test_a_weak_contrast_is_tested_if_no_count_is_small(by_site, large, is_dense):
    stack = np.array([[[large, 100, 10], [100, large, 10], [10, 10, 0]]] * 2)
    found = answer(stack, by_site, on_floats=False)
    assert found.statistic == pytest.approx(StratifiedTable.of_stack(stack).statistic, abs=1 / 64)
    assert (found.rank, found.has_least_variance) == (4, is_dense)


@on_both_routes
def test_a_large_table_is_tested_despite_a_small_cell(by_site):
    stack = np.random.default_rng(0).poisson(25, (2, 7, 7))
    stack[:, 0, 0] = 1
    # Empty levels do not make a table large, and the statistic would count the stray record.
    padded = np.pad(stack[:, :2, :2], [(0, 0), (0, 5), (0, 5)])
    diagonal = stack * np.eye(7, dtype=int) + 30 * np.eye(7, dtype=int)
    diagonal[0, 0, 1] = 1
    found, *withheld = answers([stack, padded, diagonal], by_site)
    assert found.statistic == pytest.approx(StratifiedTable.of_stack(stack).statistic, abs=1e-3)
    assert found.rows.tolist() == (stack.sum(axis=(0, 2)) // 8 * 8).tolist()
    assert [(own.shortfall, own.n) for own in withheld] == [(Shortfall.SMALL_COUNT, 0)] * 2


@on_both_routes
def test_a_lone_record_beside_many_strata_leaves_the_totals_exact(by_site):
    stack = np.concatenate([drawn(np.random.default_rng(0), 10, 40, 2), [[[1, 0], [0, 0]]]])
    assert answer(stack, by_site).rows.sum() == 401
    assert answer(stack[1:], by_site).step_of_totals == 8


@pytest.mark.parametrize("value", [4 - 0.4 / 256, 4 - 1e-6, 4, 4 + 0.4 / 256])
def test_a_coarse_statistic_follows_from_a_finer_one(value):
    steps = [2.0**-13, 2.0**-8, 2.0**-5, 1]

    def program():
        total = Sum({"x": Part((), limit=8, resolution=2.0**-50)}, lambda own: {"x": own})
        yield total
        stage = Stage()
        opened = [RoundedStatistic.open(stage, total["x"], step, 8) for step in steps]
        yield stage
        return [each.value for each in opened]

    assert run_in_clear(program, [value], False) == [value // step * step for step in steps]


IDLE = [[[40, 30], [0, 0]], [[0, 0], [25, 35]]]


@pytest.mark.parametrize(
    ("by_site", "stack", "shortfall"),
    [
        (False, [[[20, 1], [9, 9]], [[20, 2], [9, 9]]], Shortfall.SMALL_COUNT),
        (True, [[[20, 1], [9, 9]], [[20, 2], [9, 9]]], Shortfall.SMALL_COUNT),
        (False, IDLE, Shortfall.FEW_RECORDS),
        (False, [*IDLE, [[1, 0], [0, 1]]], Shortfall.FEW_RECORDS),
        (False, [*IDLE, [[30, 3], [20, 25]]], Shortfall.FEW_RECORDS),
        (True, [*IDLE, [[30, 13], [20, 25]]], Shortfall.FEW_SITES),
        (True, [*IDLE, [[30, 13], [20, 25]], [[2, 0], [1, 1]]], Shortfall.FEW_SITES),
        (False, [[[10**8, 9], [9, 9]]], Shortfall.TOO_MANY_RECORDS),
    ],
)
def test_an_answer_that_would_show_a_few_records_is_withheld(by_site, stack, shortfall):
    found = answer(stack, by_site)
    assert isinstance(found, Unanswered)
    assert found.shortfall is shortfall
    if shortfall is Shortfall.SMALL_COUNT:
        assert found.n == 0


@on_both_routes
@pytest.mark.parametrize("count", [0, 2])
def test_an_odds_ratio_needs_enough_records_opposite_each_cell(by_site, count):
    stack = [[[20, 0], [15, 20]], [[20, 15], [0, 20]], [[20, count], [15, 20]]]
    found = answer(stack, by_site)
    assert found.statistic > 0
    assert found.odds is None


@on_both_routes
def test_few_strata_and_a_coarse_resolution_round_every_number(by_site):
    stack = drawn(np.random.default_rng(3), 3, 100, 2)
    exact = StratifiedTable.of_stack(stack).statistic
    few = answer(stack, by_site)
    # Strata of columns without a small count have nothing that a coarse statistic would protect.
    assert (few.has_few_strata, few.step) == (True, 1 / 64 if by_site else 2**-13)
    assert few.statistic == np.floor(exact / few.step) * few.step
    coarse = answer(stack, by_site, resolution=0.3)
    assert coarse.statistic == np.floor(exact * 2) / 2
    assert coarse.homogeneity.statistic % 0.5 == 0
    assert coarse.odds.ratio % 2**-9 == 0


@on_both_routes
def test_the_verdicts_on_sparse_strata_are_those_of_the_open_route(by_site):
    rng = np.random.default_rng(4)
    stacks = [rng.poisson(rng.uniform(0.3, 5), (5, rng.integers(2, 4), 2)) for _ in range(40)]
    stacks += [rng.poisson(rng.uniform(3, 14), (5, 2, 2)) for _ in range(20)]
    seen = set()
    for stack, found in zip(stacks, answers(stacks, by_site, min_cell=2), strict=True):
        if isinstance(found, Unanswered):
            continue
        # Like sites' own strata, sealed ones have no marginals to judge by.
        opened = replace(StratifiedTable.of_stack(stack), by_stratum=None)
        sealed = CalculatedStrata(
            n=opened.n,
            dof=found.rank,
            statistic=0,
            rows=found.rows,
            columns=found.columns,
            answer=found,
        )
        if found.step_of_totals > 1:
            # Totals that are rounded down can make a table look sparser than it is.
            assert sealed.is_sparse() >= opened.is_sparse()
            continue
        assert sealed.is_sparse() == opened.is_sparse()
        assert sealed.expected().min() <= opened.expected().min() + 1e-3 or sealed.is_sparse()
        seen.add(("sparse", sealed.is_sparse()))
        if found.odds and found.rows.all() and len(found.rows) == 2:
            terms = mantel_haenszel.odds_terms(stack, found.odds.ratio)
            is_dense = terms.sparseness <= sparse_strata.most_sparseness(terms.strata - 1)
            assert bool(found.homogeneity) == is_dense
            seen.add(("dense", is_dense))
    assert len(seen) == 4


@on_both_routes
def test_two_strata_leave_several_values_for_a_small_count(by_site):
    """Try every way to split the crude table. Finer rounding would leave only the true one."""
    stack = np.array([[[20, 12], [9, 15]], [[14, 9], [1, 8]]])
    found = answer(stack, by_site)
    assert found.homogeneity is None

    crude = stack.sum(axis=0).ravel()
    first = np.indices(crude + 1).reshape(4, -1).T
    splits = np.stack([first, crude - first], axis=1)
    splits = splits[(splits.sum(axis=2) > 1).all(axis=1)]
    a, b, c, d = np.moveaxis(splits, 2, 0)
    n = a + b + c + d
    deviation = ((a * d - b * c) / n).sum(axis=1)
    variance = ((a + b) * (c + d) * (a + c) * (b + d) / (n * n * (n - 1))).sum(axis=1)
    statistic = deviation**2 / np.maximum(variance, 1e-9)
    ratio = (a * d / n).sum(axis=1) / np.maximum((b * c / n).sum(axis=1), 1e-9)
    is_close = (np.floor(16 * statistic) == 16 * found.statistic) & (
        np.abs(ratio - found.odds.ratio) < 1 / 32
    )
    close = splits[is_close].reshape(-1, 2, 2, 2)[:60]
    outcomes = zip(close, answers(close, by_site), strict=True)
    fitting = [split for split, own in outcomes if getattr(own, "odds", None) == found.odds]
    assert len({int(split.min()) for split in fitting}) > 2


@pytest.mark.slow
@pytest.mark.rates
@pytest.mark.parametrize(("by_site", "strata", "records"), [(False, 40, 8), (True, 3, 100)])
def test_the_interval_covers_the_odds_ratio(by_site, strata, records):
    rng = np.random.default_rng(5)
    stacks = [drawn(rng, strata, records, 2) for _ in range(1000)]
    intervals = [interval_of(found.odds, 0.95) for found in answers(stacks, by_site)]
    coverage = np.mean([low < 2 < high for _, low, high, _ in intervals])
    assert 0.93 <= coverage <= 0.97
