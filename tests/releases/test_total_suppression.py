"""The rule for totals of records, tried on every small case."""

import itertools
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import run_study
from fedchi2_flwr.inference.records_left_out import bounds_on_records
from fedchi2_flwr.releases.protections.suppressed.round_suppression import RoundSuppression
from fedchi2_flwr.releases.protections.suppressed.total_suppression import (
    TotalSuppression,
    opened_totals,
)
from fedchi2_flwr.secagg.range_check import in_clear

K = 3


def opened(totals, tables):
    rule = TotalSuppression(len(totals), columns=(1,) * len(tables))
    suppression = RoundSuppression([rule], K)
    values = np.array([0, *totals, *tables], np.uint64)
    (block,) = suppression.suppressed(in_clear(suppression, values))
    return tuple(opened_totals(block))


@pytest.mark.parametrize("tables", [(20,), (20, 19), (20, 18), (20, 17), (20, 19, 18), (20, 0)])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_no_small_difference_is_pinned(tables, count):
    differences = defaultdict(list)
    for totals in itertools.combinations_with_replacement(range(27, 19, -1), count):
        pairs = itertools.chain(
            itertools.combinations(totals, 2), itertools.product(totals, tables)
        )
        differences[opened(totals, tables)].append([above - below for above, below in pairs])
    for view, alike in differences.items():
        least, most = np.min(alike, axis=0), np.max(alike, axis=0)
        # A withheld total could lie above those that were tried.
        if view[0].records is not None or count == 1:
            assert not ((least == most) & (least > 0) & (least < K)).any(), view


@pytest.mark.parametrize("tables", [(20,), (20, 19), (20, 18), (20, 17), (20, 20, 9)])
def test_the_bounds_are_those_of_the_totals_that_are_withheld(tables):
    withheld = [total for total in range(20, 30) if opened([total], tables)[0].is_a_few_above]
    assert bounds_on_records(tables, K) == (min(withheld), max(withheld))


@pytest.mark.parametrize("method", ["exact", "table"])
@pytest.mark.parametrize("with_rare", [False, True])
def test_the_bounds_hold_the_truth_in_every_kind_of_table(method, with_rare):
    rng = np.random.default_rng(0)
    site = pd.DataFrame({name: rng.choice(["a", "b"], 150) for name in ("y", "x", "z")})
    site = site.assign(constant="a", rare=["a"] + ["b"] * 149)
    site.loc[:0, "constant"] = None
    site.loc[:9, ["x", "z"]] = None
    analyses = [
        {"analysis": "screen", "y": "y", "columns": ["constant", "x"]},
        {"analysis": "fit", "x": "z"},
    ]
    truths = [3, 30, 30]
    if with_rare:
        analyses.append({"x": "y", "y": "rare"})
    result = run_study([site] * 3, analyses=analyses, method=method, min_cell=5)
    for finding, truth in zip(result.findings, truths, strict=False):
        least, most = finding.excluded_bounds or (0, None)
        assert finding.excluded is None
        assert truth - 4 <= least <= truth <= (most or truth)
