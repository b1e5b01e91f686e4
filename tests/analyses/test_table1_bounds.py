"""What a Table 1 says of a column with hidden counts, and that it holds the truth."""

import json
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import result_from_json, run_study, table1
from fedchi2_flwr.inference import bounded_tables
from fedchi2_flwr.inference.bounded_tables import BoundedTable
from fedchi2_flwr.planning.shared_settings import PValues
from tests.support.counted_patients import patients_with, yang_dalton
from tests.support.patients import by_site

ASYMPTOTIC = PValues(pvalue="asymptotic")


def described(missing_and_levels, **settings):
    frame = patients_with({"x": missing_and_levels})
    return table1(by_site(frame), y="arm", columns=["x"], seed=1, **settings)


def all_that_fit(row, sizes):
    """List the tables one by one, without the product's help."""
    bounds = np.array([row.missing_bounds, *row.bounds])
    by_group = []
    for size, cells in zip(sizes, bounds.swapaxes(0, 1), strict=True):
        columns = product(*(range(least, most + 1) for least, most in cells))
        by_group.append([column[1:] for column in columns if sum(column) == size])
    return [np.transpose(columns) for columns in product(*by_group)]


def smd(table):
    return np.mean([yang_dalton(p, q) for p, q in combinations((table / table.sum(axis=0)).T, 2)])


def exact_pvalue(table):
    """The chance of as large a statistic given the marginals, for two groups."""
    rows, first_group = table.sum(axis=1), table[:, 0].sum()
    rest = np.indices(rows[1:] + 1).reshape(len(rows) - 1, -1)
    firsts = np.vstack([first_group - rest.sum(axis=0), rest]).T
    firsts = firsts[(firsts[:, 0] >= 0) & (firsts[:, 0] <= rows[0])]
    expected = rows * first_group / rows.sum()
    distances = ((firsts - expected) ** 2 / rows).sum(axis=1)
    is_as_far = distances >= ((table[:, 0] - expected) ** 2 / rows).sum() - 1e-9
    return stats.multivariate_hypergeom.pmf(firsts[is_as_far], rows, first_group).sum()


def bounded(row, sizes):
    return BoundedTable(np.array(row.bounds), np.array(row.missing_bounds), np.array(sizes))


TWO_BY_TWO = [[0, 0], [438, 447], [12, 3]]
SPARSE = [[0, 2], [80, 60], [2, 9], [0, 3]]
THREE_GROUPS = [[2, 0, 7], [60, 30, 40], [6, 20, 3], [1, 30, 30]]


@pytest.mark.parametrize("counts", [TWO_BY_TWO, SPARSE, THREE_GROUPS])
def test_the_bounds_are_the_extremes_of_the_tables_that_fit(counts, monkeypatch):
    result = described(counts, pvalue="asymptotic")
    (row,) = result.rows
    fitting = all_that_fit(row, result.group_sizes)
    pvalues = [stats.chi2_contingency(table).pvalue for table in fitting]
    differences = list(map(smd, fitting))
    assert any(np.array_equal(table, counts[1:]) for table in fitting)
    assert (row.pvalue_low, row.pvalue) == pytest.approx((min(pvalues), max(pvalues)))
    assert (row.smd_low, row.smd) == pytest.approx((min(differences), max(differences)))
    assert result_from_json(result.to_json()) == result

    monkeypatch.setattr(bounded_tables, "_MOST_CELLS_LISTED", 0)
    wide = bounded(row, result.group_sizes).compared(ASYMPTOTIC, np.random.default_rng(0))
    slack = 1 + 1e-9
    assert wide.pvalue_low <= row.pvalue_low * slack < row.pvalue <= wide.pvalue * slack
    assert wide.smd_low <= row.smd_low * slack < row.smd <= wide.smd * slack


@pytest.mark.parametrize("counts", [[[0, 0], [300, 200], [1, 6]], SPARSE])
def test_a_sparse_table_is_simulated_as_an_open_one_would_be(counts, monkeypatch):
    result = described(counts)
    (row,) = result.rows
    exact = list(map(exact_pvalue, all_that_fit(row, result.group_sizes)))
    assert (row.pvalue_method, row.reliable) == ("monte-carlo", True)
    # Four standard errors of 19,999 draws.
    assert (row.pvalue_low, row.pvalue) == pytest.approx((min(exact), max(exact)), abs=0.014)

    for limit in ("_MOST_CELLS_DRAWN", "_MOST_CELLS_LISTED"):
        monkeypatch.setattr(bounded_tables, limit, 0)
        wide = bounded(row, result.group_sizes).compared(PValues(), np.random.default_rng(0))
        assert (wide.pvalue_low, wide.pvalue_method) == (0, "bound")
        assert wide.pvalue >= max(exact)


def test_many_small_counts_still_leave_a_large_difference_significant():
    counts = [[1, 2], *[[3, 2]] * 8, [100, 500], [500, 100]]
    (row,) = described(counts).rows
    assert row.pvalue_method == "bound"
    assert stats.chi2_contingency(counts[1:]).pvalue < row.pvalue < 0.001
    assert row.smd_low < smd(np.array(counts[1:])) < row.smd


def test_every_form_shows_the_bounds():
    result = described([[0, 2], [200, 247], [238, 198], [12, 3]], adjust="holm")
    (stored,) = json.loads(result.to_json())["rows"]
    assert stored["counts"] == [[200, 247], None, None]
    assert stored["bounds"][1:] == [[[238, 238], [195, 201]], [[12, 12], [1, 4]]]
    assert (stored["missing"], stored["missing_by_group"]) == (None, [0, None])

    lines = [line.split(",")[1:4] for line in result.to_csv().splitlines()[2:-1]]
    assert lines == [
        ["447 (49.7–49.9%)", "200 (44.4%)", "247 (55.0–55.4%)"],
        ["433–439 (48.3–48.9%)", "238 (52.9%)", "195–201 (43.7–44.8%)"],
        ["13–16 (1.4–1.8%)", "12 (2.7%)", "<5 (0.2–0.9%)"],
        ["<5", "0", "<5"],
    ]
    for text in (str(result), result.to_markdown(), result.to_html()):
        assert "195–201 (43.7–44.8%)" in text
        assert f"≤{stored['pvalue']:.3f}" in text
    assert "&lt;5 (0.2–0.9%)" in result.to_html()
    assert "tested as one" not in result.to_html()

    rare = result.to_frame().iloc[-2:]
    assert rare[["n_low", "n_high"]].to_numpy().tolist() == [[12, 12], [1, 4]]
    assert rare["n"].isna().tolist() == [False, True]
    assert rare["pvalue_low"].tolist() == [stored["pvalue_low"]] * 2


def test_a_group_with_too_few_records_to_cover_is_withheld_alone():
    result = described([[0, 0], [40, 5], [30, 1]])
    (row,) = result.rows
    assert (row.bounds, row.pvalue, row.smd) == (
        (((40, 40), (0, 6)), ((30, 30), (0, 6))),
        None,
        None,
    )
    assert result.to_csv().splitlines()[2].split(",")[2:4] == ["40 (57.1%)", "withheld"]


def test_a_single_test_has_bounds_too_but_withholds_whole_rows():
    frame = patients_with({"x": [[0, 0], [20, 30], [25, 14], [40, 11], [2, 9]]})
    result = run_study(by_site(frame), x="x", y="arm", method="table", min_cell=5)
    bounds = json.loads(result.to_json())["table"]["bounds"]
    assert bounds[1:] == [[[25, 25], [14, 14]], *[[[0, 42], [0, 20]]] * 2]
    assert result_from_json(result.to_json()).table == result.table


@pytest.mark.slow
def test_a_condition_that_two_percent_have_is_shown_and_tested_validly():
    """Each of 600 columns is one simulated table of 900 records, under a true null."""
    rng = np.random.default_rng(0)
    has_it = rng.random((900, 600)) < 0.02
    frame = pd.DataFrame(np.where(has_it, "yes", "no")).add_prefix("x")
    columns = list(frame)
    frame = frame.assign(arm=np.repeat(["A", "B"], [630, 270]), site=np.arange(900) % 3)
    rows = table1(by_site(frame), y="arm", columns=columns, seed=1, simulations=999).rows

    cases = np.transpose([has_it[:630].sum(axis=0), has_it[630:].sum(axis=0)])
    is_small = (cases > 0) & (cases < 5)
    assert is_small.any(axis=1).mean() > 0.3
    for row, true, small in zip(rows, cases, is_small, strict=True):
        no, yes = np.array(row.bounds)
        assert yes.tolist() == np.where(small[:, None], [1, 4], true[:, None]).tolist()
        assert (no[:, 1] - no[:, 0]).tolist() == (3 * small).tolist()
    assert np.mean([row.pvalue <= 0.05 for row in rows]) <= 0.05
