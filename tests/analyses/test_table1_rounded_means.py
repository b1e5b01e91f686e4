"""Means that are divided and rounded under seal: of a hidden count, or of made-up numbers."""

import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.oneway import anova_oneway

from fedchi2_flwr import result_from_json, table1
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.federation import approvals
from fedchi2_flwr.releases.protections.suppressed.mean_suppression import LONGEST_LIST
from fedchi2_flwr.releases.rounds import Round
from fedchi2_flwr.study.formula_parser import parsed_formula
from fedchi2_flwr.study.made_up_numbers import is_made_up
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.study.variables import Variable
from tests.support.protocols import Federated, only_on

RULES = "methods = ['table', 'exact']\nmin-cell = 5\ncount-excluded = true"
TABLE1 = {"analysis": "table1", "y": "arm", "columns": ["x"], "numeric": ["x"]}
LEVELS = {"arm": ["a", "b"], "sex": ["F", "M"]}
# How each column is drawn, and the step in which it is recorded.
KINDS = {
    "age": (lambda rng, n: rng.integers(20, 90, n), 1),
    "visits": (lambda rng, n: rng.poisson(2.5, n), 1),
    "pressure": (lambda rng, n: 10 * rng.integers(10, 17, n), 10),
    "temperature": (lambda rng, n: rng.integers(360, 385, n) / 10, 0.1),
    "tiny": (lambda rng, n: rng.integers(100, 900, n) / 1e12, 1e-12),
    "huge": (lambda rng, n: rng.integers(0, 10**6, n) - 10**11, 1),
}


def patients(seed, sizes=(40, 50), missing=(2, 0), kinds=None):
    rng = np.random.default_rng(seed)
    arms = np.repeat(list("abc")[: len(sizes)], sizes)
    frame = pd.DataFrame({"arm": arms, "sex": rng.choice(["F", "M"], len(arms))})
    for name, (draw, _) in (kinds or {"x": KINDS["age"]}).items():
        frame[name] = draw(rng, len(arms)).astype(float)
        for arm, count in zip("abc", missing, strict=False):
            frame.loc[frame.index[arms == arm][:count], name] = np.nan
    return frame


def split(frame, sites=3):
    return [frame[site::sites] for site in range(sites)]


def files_of(frame, sites=3):
    return [part.to_csv(index=False) for part in split(frame, sites)]


def can_have(n, mean_bounds, sd_bounds, step):
    """Say whether n multiples of `step` can have a sum and a sum of squares that fit the bounds."""
    origin = round(mean_bounds[0] / step)
    least, most = (n * (mean / step - origin) for mean in mean_bounds)
    for total in range(math.ceil(least), math.floor(most) + 1):
        low, high = ((n - 1) * (sd / step) ** 2 + total**2 / n for sd in sd_bounds)
        if math.ceil(low) + (math.ceil(low) - total) % 2 <= high:
            return True
    return False


@pytest.mark.parametrize(
    ("sizes", "missing", "sites"),
    [((25, 30), (1, 4), 3), ((300, 200), (3, 0), 4), ((40, 60, 30), (2, 7, 0), 12)],
)
def test_bounds_hold_the_truth_and_leave_every_count_possible(sizes, missing, sites):
    frame = patients(sum(sizes), sizes, missing, KINDS)
    result = table1(split(frame, sites), y="arm", columns=list(KINDS), numeric=list(KINDS))
    assert result_from_json(result.to_json()) == result
    for row in result.rows:
        groups = [part.dropna() for _, part in frame.groupby("arm")[row.name]]
        for place, group in enumerate(groups):
            if not 0 < missing[place] < 5:
                assert row.n[place] == len(group)
                if group.nunique() > LONGEST_LIST + 4:
                    assert row.mean[place] == pytest.approx(group.mean())
                # A shorter list with a rare value may be rounded too.
                least, most = row.mean_bounds[place]
                assert least - 1e-9 * abs(least) <= group.mean() <= most + 1e-9 * abs(most)
                continue
            mean_bounds, sd_bounds = row.mean_bounds[place], row.sd_bounds[place]
            assert mean_bounds[0] <= group.mean() <= mean_bounds[1]
            assert sd_bounds[0] <= group.std() <= sd_bounds[1]
            assert row.mean[place] == pytest.approx(group.mean(), abs=group.sem() / 4)
            assert row.n_bounds[place] == (sizes[place] - 4, sizes[place] - 1)
            for n in range(sizes[place] - 4, sizes[place]):
                assert can_have(n, mean_bounds, sd_bounds, KINDS[row.name][1])
        assert row.pvalue_low <= anova_oneway(groups).pvalue <= row.pvalue
        pairs = combinations(groups, 2)
        gaps = [abs(a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / 2) for a, b in pairs]
        assert row.smd_low <= np.mean(gaps) <= row.smd
        everyone = frame[row.name]
        assert row.overall_mean == pytest.approx(everyone.mean(), abs=everyone.sem() / 3)


def test_a_large_group_loses_little_to_the_rounding():
    frame = patients(1, (400, 400))
    (row,) = table1(split(frame), y="arm", columns=["x"], numeric=["x"]).rows
    a, b = (part.dropna() for _, part in frame.groupby("arm")["x"])
    assert row.mean[0] == pytest.approx(a.mean(), abs=a.sem() / 63)
    pvalue = stats.ttest_ind(a, b, equal_var=False).pvalue
    assert (row.pvalue_low, row.pvalue) == pytest.approx((pvalue, pvalue), abs=0.02)


@pytest.mark.parametrize(
    ("in_a", "k"),
    [
        pytest.param([*range(20, 29), None], 5, id="too few for the least candidate to pass"),
        pytest.param([0, 1] * 30 + [None], 5, id="the SD follows from n and the mean"),
    ],
)
def test_a_mean_that_would_tell_its_count_is_withheld(in_a, k):
    frame = pd.DataFrame({"arm": ["a"] * len(in_a) + ["b"] * 30, "x": [*in_a, *range(30)]})
    (row,) = table1(split(frame), y="arm", columns=["x"], numeric=["x"], min_cell=k).rows
    assert (row.mean, row.n_bounds[0]) == ((None, 14.5), (0, len(in_a)))


def test_at_a_min_cell_of_2_one_missing_value_could_be_two():
    for missing in 1, 2:
        sites = split(patients(0, missing=(missing, 3)))
        (row,) = table1(sites, y="arm", columns=["x"], numeric=["x"], min_cell=2).rows
        assert row.missing_bounds == ((1, 2), (3, 3))


def test_made_up_numbers_may_be_constant_or_absent_in_a_group():
    frame = patients(0, (30, 30, 30), (0, 0, 30))
    variables = {"z": {"formula": "x ** 3 if arm != 'a' else 0.1"}}
    (row,) = table1(split(frame), y="arm", columns=["z"], numeric=["z"], variables=variables).rows
    cubes = frame["x"][30:60] ** 3
    assert row.n == (30, 30, 0)
    assert row.mean == (pytest.approx(0.1), pytest.approx(cubes.mean(), rel=0.01), None)
    assert row.sd == (0, pytest.approx(cubes.std(), rel=0.05), None)
    assert row.pvalue_low <= stats.ttest_1samp(cubes, 0.1).pvalue <= row.pvalue


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("x", False),
        ("(x - 32) / 1.8", False),
        ("weight / (height / 100) ** 2", False),
        ("days_between(born, seen) / 365.25", False),
        ("x + y / 1000", True),
        ("x ** 2", True),
        ("x * x", True),
        ("1 / x", True),
        ("y / (x - 64.999)", True),
        ("1000 if x > 90 else 1", True),
        ("10 ** x", True),
    ],
)
def test_only_measured_numbers_keep_their_exact_sums(formula, expected):
    variable = Variable("z", numeric=True, formula=parsed_formula(formula))
    assert is_made_up(Question(variables=(variable,)), variable) == expected


def test_only_a_hidden_count_takes_more_exchanges_and_a_repeat_opens_the_same(deploy):
    plain = deploy(files_of(patients(0, missing=(5, 0))), RULES).run(**TABLE1, variables=LEVELS)
    sites = deploy(files_of(patients(0)), RULES)
    first, second = (sites.run(**TABLE1, variables=LEVELS) for _ in range(2))
    assert first.exchanges == plain.exchanges + 8
    assert first.rows == second.rows
    assert not sites.keeping_secrets()
    text = " ".join(str(first).split())
    assert "missing <5 <5 0" in text
    assert "Means and SDs of x are rounded" in text


@pytest.mark.parametrize(
    "other", [{"x": "sex", "method": "exact"}, {"analysis": "regression", "columns": ["sex"]}]
)
@pytest.mark.slow
def test_the_rounding_shares_a_study_with_the_keepers_other_work(deploy, other):
    frame = patients(0, (80, 80))
    analyses = [TABLE1, {"y": "arm", **other}]
    sites = deploy(files_of(frame, 5), f"{RULES}\nsubgroups = true")
    study = sites.run(analyses=analyses, variables=LEVELS, min_cell=5)
    described, tested = study.results
    assert described.rows[0].mean[0] == pytest.approx(frame["x"][:80].mean(), abs=0.05)
    assert tested.failure is None


def test_the_keepers_round_no_mean_that_the_check_withheld(deploy, monkeypatch):
    """A server that acts as if the check had called for rounding is refused."""
    frame = patients(0)
    frame.loc[10, "x"] = 5000
    sequel = Round.sequel

    def as_the_server_wishes(current, checked):
        # Only the server has opened values beside its flags.
        if checked.max() > 1:
            # The flags of the groups' sizes come first, and then the column's four for each group.
            checked = np.concatenate([checked[:2], [0, 0, 1, 0, 1, 0, 0, 0], checked[10:]])
        return sequel(current, checked)

    monkeypatch.setattr(Round, "sequel", as_the_server_wishes)
    outcome = deploy(files_of(frame), RULES).outcome(**TABLE1, variables=LEVELS)
    assert "out of order" in outcome or "no such study" in outcome


@only_on(Federated, because="only a federation has approvals")
def test_the_keepers_round_nothing_under_an_approval_that_did_not_say_so(deploy, monkeypatch):
    deployed = deploy(files_of(patients(0)), f"{RULES}\nrequire-approval = true", approving=False)
    sites = deployed.consortium.sites
    settings = {**TABLE1, "variables": LEVELS, "participants": list(sites)}
    assert "learn the rounded mean and SD" in deployed.approval_screen(**settings)
    terms = deployed.consortium.analyst().terms(study_from(RawSettings(None, dict(settings))))
    first, *others = sites.values()
    for site in others:
        site.approvals.approve(terms, days=1)
    with monkeypatch.context() as patched:
        patched.setattr(approvals, "_THIRD_SCREEN", approvals._SECOND_SCREEN)
        first.approvals.approve(terms, days=1)

    before = deployed.run(**settings)
    assert [mean is None for mean in before.rows[0].mean] == [True, False]
    assert "approve the study again" in " ".join(str(before).split())
    first.approvals.approve(terms, days=1)
    after = deployed.run(**settings)
    assert None not in after.rows[0].mean
    assert after.exchanges == before.exchanges + 8
