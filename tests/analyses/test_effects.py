import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.stats.contingency_tables import Table2x2
from statsmodels.stats.proportion import confint_proportions_2indep

from fedchi2_flwr import InputError, chi2_contingency, result_from_json, run_study
from fedchi2_flwr.stats import effects, mantel_haenszel
from tests.support.patients import by_site, patients
from tests.support.tables import spread

FAST = {"method": "table", "simulations": 99}


def numbers(result, level):
    return {e.measure: (e.estimate, e.low, e.high) for e in result.effects if e.level == level}


def reference(square, alpha=0.05):
    table, ((a, b), (c, d)) = Table2x2(square), square
    difference = confint_proportions_2indep(a, a + b, c, c + d, method="newcomb", alpha=alpha)
    return {
        "odds_ratio": pytest.approx((table.oddsratio, *table.oddsratio_confint(alpha))),
        "risk_ratio": pytest.approx((table.riskratio, *table.riskratio_confint(alpha))),
        "risk_difference": pytest.approx((a / (a + b) - c / (c + d), *difference)),
    }


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(2, 4), st.integers(2, 3), st.data())
def test_effects_equal_statsmodels(seed, rows, columns, data):
    table = np.random.default_rng(seed).integers(1, 60, (rows, columns))
    base, outcome = data.draw(st.integers(0, rows - 1)), data.draw(st.integers(0, columns - 1))
    result = chi2_contingency(
        spread(table), reference=base, outcome=outcome, confidence=0.9, **FAST
    )
    split = np.c_[table[:, outcome], table.sum(axis=1) - table[:, outcome]]
    assert len(result.effects) == 3 * (rows - 1)
    for level in set(range(rows)) - {base}:
        assert numbers(result, str(level)) == reference(split[[level, base]], 0.1)


def test_the_direction_is_stated_and_survives_a_new_name():
    frame, study = patients(), {"x": "arm", "y": "died", **FAST}
    result = run_study(by_site(frame), **study)
    assert {(e.level, e.reference, e.outcome) for e in result.effects} == {("b", "a", "yes")}
    renamed = run_study(by_site(frame.replace({"A": "Z"})), reference="Z", **study)
    assert numbers(renamed, "b") == numbers(result, "b")
    assert result_from_json(result.to_json()) == result
    with pytest.raises(InputError, match="'arm' has no level 'C'"):
        run_study(by_site(frame), reference="C", **study)
    sealed = run_study(by_site(frame), x="arm", y="died", reference="B")
    assert (sealed.effects, 'method="table"' in str(sealed)) == ((), True)


def test_a_zero_cell_gets_half_a_record_and_says_so():
    result = chi2_contingency(spread([[20, 0], [12, 8]]), **FAST)
    found = numbers(result, "1")
    for measure, compare, method in (
        ("odds_ratio", "or", "logit-adjusted"),
        ("risk_ratio", "ratio", "log-adjusted"),
    ):
        assert found[measure][1:] == pytest.approx(
            confint_proportions_2indep(8, 20, 0, 20, method, compare)
        )
    assert [effect.corrected for effect in result.effects] == [True, True, False]
    assert "Half a record was added" in str(result)


def test_a_withheld_level_has_no_effect_and_is_no_reference():
    tables = spread([[30, 2], [9, 4], [20, 20], [10, 30]])
    result = chi2_contingency(tables, min_cell=5, **FAST)
    assert {(e.level, e.reference) for e in result.effects} == {("3", "2")}
    chosen = chi2_contingency(tables, min_cell=5, reference=0, **FAST)
    assert (chosen.effects, "no-reference" in {n.code for n in chosen.notices}) == ((), True)


@pytest.mark.parametrize(("p", "q", "n"), [(0.4, 0.25, 60), (0.15, 0.15, 150), (0.7, 0.5, 40)])
def test_intervals_cover_the_truth(p, q, n):
    rng, runs = np.random.default_rng(0), 4000
    odds = p / (1 - p) / (q / (1 - q))
    truth = {"odds_ratio": odds, "risk_ratio": p / q, "risk_difference": p - q}
    covered = dict.fromkeys([*truth, "common"], 0)
    risks = np.array([0.2, 0.35, 0.5])
    both = np.c_[odds * risks / (1 - risks + odds * risks), risks]
    for _ in range(runs):
        events = rng.binomial(n, [p, q])
        for measure, (_, low, high, _), _ in effects.of_two_by_two(np.c_[events, n - events], 0.95):
            covered[measure] += low <= truth[measure] <= high
        events = rng.binomial(n // 2, both)
        stack = np.stack([events, n // 2 - events], axis=2)
        up, down = mantel_haenszel.diagonals(stack)
        variance = mantel_haenszel.odds_terms(stack, up / down).log_variance(up, up / down)
        _, low, high, _ = effects.of_ratio(up / down, variance, 0.95)
        covered["common"] += low <= odds <= high
    assert all(0.93 <= count / runs <= 0.97 for count in covered.values()), covered


def test_a_batch_keeps_its_tables_and_effects():
    frame = patients()
    result = run_study(by_site(frame), analysis="screen", y="died", columns=["arm", "ward"], **FAST)
    for test, name in zip(result.tests, ("arm", "ward"), strict=True):
        table = frame.groupby([name, "died"]).size().unstack().to_numpy()
        assert np.array_equal(test.table.counts, table)
        assert test.marginals[0].totals == tuple(table.sum(axis=1))
        assert numbers(test, test.marginals[0].levels[1]) == reference(table[[1, 0], ::-1])
    assert result_from_json(result.to_json()) == result
