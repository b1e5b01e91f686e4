"""Which groups' means a Table 1 withholds: those with few values, and those with far ones."""

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import table1
from fedchi2_flwr.releases.protections.suppressed.mean_suppression import (
    GUARD_ROWS,
    MeanSuppression,
)
from fedchi2_flwr.site.mean_guards import CountedNumbers, guards
from fedchi2_flwr.study.question import Block

STUDY = {"y": "arm", "columns": ["x"], "numeric": ["x"]}
STAYS = list(range(1, 13)) * 3


def counted(*counts):
    """Return the numbers 0, 1, 2 and so on, each so many times."""
    return np.repeat(np.arange(len(counts)), counts).tolist()


def verdicts(sites, k=5):
    """Return both of the keepers' verdicts on one group, and whether its mean is withheld."""
    cells = np.zeros((1, GUARD_ROWS + 1, 1), np.uint64)
    for numbers in sites:
        wholes, thousandths = np.divmod(np.rint(1000 * np.array(numbers)).astype(np.int64), 1000)
        group = CountedNumbers.of(wholes, thousandths * 10**15, np.ones_like(wholes))
        own = guards(group, group.median, k)
        cells[0, GUARD_ROWS - len(own) : GUARD_ROWS, 0] += own.astype(np.uint64)
    rule = MeanSuppression(Block(*cells.shape))
    first = rule.first_probe(cells, k).verdict_in_clear()
    second = rule.second_probe(first, cells, k).verdict_in_clear()
    flags, _ = rule.released(first, second, cells)
    return first.tolist(), second.tolist(), flags[0]


def is_withheld(sites, k=5):
    return verdicts(sites, k)[-1]


@pytest.mark.parametrize(
    "sites",
    [
        pytest.param([counted(20, 6, 1), counted(30, 9, 1), counted(9, 5)], id="two 2s"),
        pytest.param([counted(20, 6, 1, 1), counted(30, 9)], id="a site with four values"),
        pytest.param([counted(2, 20, 20), counted(0, 20, 20)], id="the rare one is the least"),
        pytest.param([[number] for number in counted(20, 9, 1)], id="sites of one record"),
        pytest.param([[0, 10] * 20, [0, 10] * 20, [23]], id="values that share a remainder"),
        pytest.param([[0, 23] * 20, [0] * 20 + [46]], id="values that all share a remainder"),
        pytest.param([[1, 2], [3], [4]], id="four records"),
        pytest.param([[*STAYS, 412], STAYS], id="one far above"),
        pytest.param([STAYS, STAYS, [412]], id="one far above, alone at its site"),
        pytest.param([[36.5, 37, 37.5, 38] * 9 + [3.7], [36.8, 37.2] * 9], id="one far below"),
        pytest.param([[*STAYS, 1010, 1020], [*STAYS, 1030], [*STAYS, 1040]], id="four far"),
        pytest.param([[*STAYS, 1000], [*STAYS, 10**6]], id="one far beyond another"),
    ],
)
def test_a_mean_that_rests_on_a_few_records_is_withheld(sites):
    assert is_withheld(sites)


@pytest.mark.parametrize(
    "sites",
    [
        pytest.param([counted(20, 6, 2), counted(30, 9, 3)], id="no pooled count is small"),
        pytest.param([counted(20, 6, 1), counted(30, 9, 3, 1)], id="more unknowns than sums"),
        pytest.param([counted(20, 6), counted(30, 9)], id="two common values"),
        pytest.param([counted(20, 3), counted(30, 2)], id="a value that is rare at each site"),
        pytest.param([[age] for age in range(40, 60)], id="sites of one record"),
        pytest.param([[*STAYS, 40], STAYS], id="a long stay"),
        pytest.param([[*STAYS, 1010, 1020, 1030], [*STAYS, 1040, 1050]], id="five far"),
        pytest.param([[], []], id="no records"),
    ],
)
def test_other_means_are_opened(sites):
    assert not is_withheld(sites)


def test_the_rules_follow_min_cell():
    seven_far = [[*STAYS, *range(1000, 1007)], STAYS]
    seven_twos = [counted(30, 20, 7), counted(30, 20)]
    for sites in seven_far, seven_twos:
        assert (is_withheld(sites, k=7), is_withheld(sites, k=8)) == (False, True)


def test_one_value_is_withheld_once_it_is_nearly_all_of_the_spread_whatever_its_size():
    rng = np.random.default_rng(0)
    for scale in np.geomspace(0.1, 1e9, 25):
        others = rng.normal(50 * scale, scale, 90)
        median = np.median(others)
        rest = ((others - median) ** 2).sum()
        for share, expected in (0.96, True), (0.8, False):
            far = median + np.sqrt(rest * share / (1 - share))
            assert is_withheld([[*others, far]]) == expected


@pytest.mark.parametrize("sites", [4, 40])
def test_skewed_costs_keep_their_means(sites):
    rng = np.random.default_rng(sites)
    groups = (rng.lognormal(8, 1, (sites, 120 // sites)) for _ in range(30))
    assert sum(map(is_withheld, groups)) <= 1


def test_the_keepers_learn_of_a_rare_value_only_where_that_decides():
    assert verdicts([counted(*[9] * 9)]) == verdicts([counted(*[9] * 8, 1)])


@pytest.mark.parametrize(
    ("in_a", "advice", "settings"),
    [
        ([*STAYS, 412], '`outside = "clip"`', {"x": {"range": [0, 30], "outside": "clip"}}),
        (counted(20, 9, 1), "out of `numeric`", {"x": list(range(13))}),
    ],
)
def test_the_advice_on_a_withheld_mean_leads_to_an_answer(in_a, advice, settings):
    frame = pd.DataFrame({"arm": ["a"] * len(in_a) + ["b"] * 72, "x": [*in_a, *STAYS * 2]})
    sites = [frame[site::3] for site in range(3)]
    result = table1(sites, **STUDY)
    assert result.rows[0].mean == (None, 6.5)
    assert advice in " ".join(str(result).split())
    (row,) = table1(sites, y="arm", columns=["x"], variables=settings).rows
    if row.n:
        least, most = row.mean_bounds[0]
        assert least <= np.clip(in_a, 0, 30).mean() <= most
    else:
        assert row.levels[0] == "0"
