"""Screening and feature selection."""

import csv
import tracemalloc
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from statsmodels.stats.multitest import multipletests

from fedchi2_flwr import FedChi2Selector, InputError, result_from_json, run_study, screen
from tests.support.commands import Page, json_of
from tests.support.tables import random_tables, scipy_test

RNG = np.random.default_rng(0)
LABEL = RNG.integers(0, 3, 900)
FRAME = pd.DataFrame(
    {
        "id": np.arange(900),
        "noise": RNG.integers(0, 4, 900),
        "=strong": np.where(RNG.random(900) < 0.5, LABEL, RNG.integers(0, 3, 900)),
        "weak": np.where(RNG.random(900) < 0.2, LABEL % 2, RNG.integers(0, 2, 900)),
        "label": LABEL,
    }
)
SITES = [FRAME[site::3] for site in range(3)]


def files():
    for number, site in enumerate(SITES):
        site.to_csv(f"site{number}.csv", index=False)
    return sorted(Path().glob("site*.csv"))


def centralized(x, y, correction=True):
    return scipy_test(pd.crosstab(FRAME[x], FRAME[y]), correction)


@pytest.mark.parametrize(("method", "exchanges"), [("exact", 7), ("table", 4), ("sketch", 9)])
def test_a_batch_takes_the_exchanges_of_one_test(method, exchanges):
    stacks = random_tables(4, (300, 3, 4))
    stacks[:, 7, 1:], stacks[:, 8], stacks[:, 9, 0] = 0, 0, 0
    result = screen(stacks, method=method)
    expected = [
        0 if i in (7, 8) else scipy_test(t).statistic for i, t in enumerate(stacks.sum(axis=0))
    ]
    assert result.statistics == pytest.approx(expected, abs=1e-4)
    assert (result.exchanges, [test.dof for test in result.tests[6:10]]) == (
        exchanges,
        [6, 0, 0, 3],
    )
    assert result_from_json(result.to_json()) == result


@pytest.mark.parametrize(("adjust", "name"), [("bh", "fdr_bh"), ("holm", "holm")])
def test_adjustment_matches_statsmodels(adjust, name):
    stacks = random_tables(3, (60, 3, 3), mean=20)
    stacks[:, :, 0, 0] += np.arange(60) // 2
    result = screen(stacks, adjust=adjust, alpha=0.1, pvalue="asymptotic")
    pvalues = [scipy_test(table).pvalue for table in stacks.sum(axis=0)]
    rejected, adjusted = multipletests(pvalues, 0.1, name)[:2]
    assert [test.pvalue_adjusted for test in result.tests] == pytest.approx(adjusted, rel=1e-3)
    assert [test.rejected for test in result.tests] == list(rejected)
    assert 5 < rejected.sum() < 55


def test_sparse_tables_are_simulated_or_else_flagged():
    stacks = np.zeros((3, 2, 2, 2), int)
    stacks[0] = [[[4, 1], [1, 4]], [[40, 10], [10, 40]]]
    simulated, ample = screen(stacks, seed=0).tests
    assert (simulated.pvalue, simulated.reliable) == (pytest.approx(0.206, abs=0.05), True)
    assert ample.pvalue_method == "asymptotic"
    assert [test.reliable for test in screen(stacks, pvalue="asymptotic").tests] == [False, True]


def test_the_far_tail_is_simulated_where_cochrans_rule_is_not_enough():
    # One expected count is 1 and the rest are ample. Six records there have p of about 0.0006.
    stacks = np.zeros((3, 300, 2, 5), int)
    stacks[0] = [[1, 25, 25, 25, 24], [99, 2450, 2450, 2450, 2451]]
    stacks[0, 0] = [[6, 24, 24, 23, 23], [94, 2451, 2451, 2452, 2452]]
    test = screen(stacks, adjust="holm", seed=0).tests[0]
    assert test.pvalue_asymptotic < 0.05 / 300
    assert (test.pvalue_method, test.rejected) == ("monte-carlo", False)


def test_screening_all_pairs_of_the_columns_that_can_be_tested():
    result = run_study(SITES, analysis="screen")
    pairs = list(combinations(FRAME.columns[1:], 2))
    assert [test.name for test in result.tests] == [f"{x} × {y}" for x, y in pairs]
    assert result.statistics == pytest.approx([centralized(*p).statistic for p in pairs], abs=1e-4)
    assert result.exchanges == 9
    assert "Left out 'id'" in result.warnings[0]


def test_screen_command_writes_inert_csv_and_a_report(cli):
    options = "--columns", "noise,=strong", "--output", "out.csv", "--report", "out.html"
    finished = cli("screen", *files(), "-y", "label", *options)
    assert "1 of 2 hypotheses are rejected at 0.05 (Benjamini–Hochberg)" in finished.stdout
    with open("out.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["name"], row["rejected"]) for row in rows] == [
        ("noise × label", "False"),
        ("'=strong × label", "True"),
    ]
    assert "=strong × label" in Page("out.html").text


def test_select_command_ranks_columns(cli):
    result = json_of(cli("select", *files(), "-y", "label", "-k", 2, "--json"))
    assert [result["tests"][place]["name"] for place in result["selected"]] == ["=strong", "weak"]
    assert "more than the 3 features" in cli("select", *files(), "-y", "label", "-k", 4).stderr


def test_select_command_counts_the_presence_of_terms(cli):
    texts = [("Wheat, wheat!", "a")] * 30 + [("the oil", "a")] * 20
    texts += [("the WHEAT", "b")] * 10 + [("", "b")] * 40 + [("wheat", "")]
    pd.DataFrame(texts, columns=["body", "topic"]).to_csv("news.csv", index=False)
    Path("terms.txt").write_text("wheat\nthe\nunused\n")
    options = "--text", "body", "--vocabulary", "terms.txt", "-y", "topic", "-k", 1, "--clients", 4
    result = json_of(cli("select", "news.csv", *options, "--json"))
    expected = [16.666667, scipy_test([[30, 20], [40, 10]], False).statistic, 0]
    assert [test["statistic"] for test in result["tests"]] == pytest.approx(expected)
    assert result["selected"] == [0]


def test_the_selector_counts_absence_and_treats_codes_as_categories():
    y, present = (
        np.repeat([0, 0, 1, 1], [30, 20, 10, 40]),
        np.repeat([3, 0, 1, 0], [30, 20, 10, 40]),
    )
    selector = FedChi2Selector(k=1).fit(sparse.csr_array(present[:, None]), y, np.arange(100) % 3)
    assert selector.scores_ == pytest.approx([16.666667])
    y, codes = np.repeat([0, 0, 1], [20, 20, 40]), np.repeat([0, 2, 1], [20, 20, 40])
    selector = FedChi2Selector(k=1).fit(codes[:, None], y, np.arange(80) % 3)
    assert (selector.scores_[0], selector.result_.tests[0].dof) == pytest.approx((80, 2), abs=1e-4)


def test_the_selector_works_in_a_pipeline_and_from_a_result():
    X = FRAME[["noise", "=strong", "weak"]]
    pipeline = clone(make_pipeline(FedChi2Selector(k=2), LogisticRegression()))
    pipeline.fit(X, LABEL, fedchi2selector__sites=np.arange(900) % 4)
    assert list(pipeline[0].get_feature_names_out()) == ["=strong", "weak"]
    restored = FedChi2Selector.from_result(result_from_json(pipeline[0].result_.to_json()))
    assert np.array_equal(restored.transform(X.to_numpy()), X[["=strong", "weak"]])
    with pytest.raises(InputError, match="sites="):
        FedChi2Selector(k=1).fit(X, LABEL)


def test_memory_does_not_grow_with_the_number_of_clients():
    X = sparse.random_array((900, 2000), density=0.02, format="csr", rng=0)
    peaks = []
    for clients in (5, 30):
        tracemalloc.start()
        selector = FedChi2Selector(k=50).fit(X, LABEL, np.arange(900) % clients)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert sparse.issparse(selector.transform(X))
    # Thirty uploads would take 8 MB.
    assert peaks[1] - peaks[0] < 2e6
