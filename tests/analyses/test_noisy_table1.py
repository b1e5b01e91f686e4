"""A Table 1 under epsilon: its numbers, its refusals, and how it is shown."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import InputError, Table1Result, result_from_json, run_study, table1
from fedchi2_flwr.releases.protections.noisy import noisy_counts
from fedchi2_flwr.research import run_unmasked
from fedchi2_flwr.stats import noisy_means
from fedchi2_flwr.stats.noisy_estimates import NoisyMoments, Z, share
from fedchi2_flwr.stats.range_terms import UNIT, terms
from tests.support import ROOT

VARIABLES = {
    "arm": ["A", "B"],
    "age": {"range": [18, 100], "outside": "clip"},
    "ward": ["east", "west", "icu"],
}
STUDY = {"y": "arm", "columns": ["age", "ward"], "variables": VARIABLES}


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    """The real sampler takes no seed."""
    rng = np.random.default_rng(0)

    def with_noise(values, sigma):
        return values + np.rint(rng.normal(0, sigma, len(values))).astype(np.int64)

    monkeypatch.setattr(noisy_counts, "with_noise", with_noise)


def patients(n, seed=0):
    rng = np.random.default_rng(seed)
    arm = rng.choice(["A", "B"], n)
    age = rng.normal(np.where(arm == "A", 60, 61), 20).round(1)
    ward = rng.choice(["east", "west", "", "other"], n, p=[0.5, 0.3, 0.1, 0.1])
    return pd.DataFrame(
        {"arm": arm, "age": np.where(rng.random(n) < 0.1, np.nan, age), "ward": ward}
    )


def sites(frame):
    return [frame[site::3] for site in range(3)]


def unmasked(frame, **settings):
    coded = frame.assign(
        arm=frame.arm.map({"A": 0, "B": 1}), ward=frame.ward.map({"east": 0, "west": 1})
    )
    columns = [dict(part.astype(float).items()) for part in sites(coded)]
    return run_unmasked(columns, **{"analysis": "table1", "seed": 1, **STUDY, **settings})


def test_with_next_to_no_noise_it_is_the_pooled_table():
    frame = patients(3000)
    result = table1(sites(frame), **STUDY, epsilon=1e6, seed=1)
    age, ward = result.rows
    clipped = frame.age.clip(18, 100)
    groups = [part.dropna() for _, part in clipped.groupby(frame.arm)]
    assert isinstance(result, Table1Result)
    assert result.group_sizes == tuple(frame.arm.value_counts().sort_index())
    assert (age.n, age.missing) == (tuple(map(len, groups)), frame.age.isna().sum())
    assert age.mean == pytest.approx([group.mean() for group in groups], abs=1e-3)
    assert age.sd == pytest.approx([group.std() for group in groups], abs=1e-3)
    assert (age.overall_mean, age.overall_sd) == pytest.approx(
        (clipped.mean(), clipped.std()), 1e-4
    )
    # The test guards against skew, which raises its p-value a little even at this size.
    assert age.pvalue == pytest.approx(stats.ttest_ind(*groups, equal_var=False).pvalue, rel=0.1)
    a, b = groups
    assert age.smd == pytest.approx(
        abs(a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / 2), 0.01
    )

    counts = pd.crosstab(frame.ward, frame.arm).loc[["east", "west"]].to_numpy()
    assert ward.counts == (*map(tuple, counts), (0, 0))
    assert ward.missing == frame.ward.isin(["", "other"]).sum()
    expected = stats.chi2_contingency(counts, correction=False).pvalue
    assert ward.pvalue == pytest.approx(expected, abs=0.05)
    p, q = counts[0] / counts.sum(axis=0)
    assert ward.smd == pytest.approx(abs(p - q) / np.sqrt((p * (1 - p) + q * (1 - q)) / 2), 0.01)


def noisy_moments(numbers, sigma, rng):
    sums = terms(numbers, -1, 1).sum(axis=1) / UNIT
    return NoisyMoments.of(sums + rng.normal(0, sigma, 3), sigma**2)


def test_intervals_hold_the_exact_values_95_times_in_100():
    rng = np.random.default_rng(0)
    numbers = rng.beta(2, 3, 400) * 2 - 1
    covered = []
    for _ in range(1000):
        moments = noisy_moments(numbers, 10, rng)
        counts = rng.normal([40, 100, 60], 10)
        found = moments.mean(Z), moments.sd(Z), share(counts[0], counts.sum(), 100, 3, Z)
        exact = numbers.mean(), numbers.std(ddof=1), 0.2
        covered.append([low <= x <= high for (_, low, high), x in zip(found, exact, strict=True)])
    # Three standard errors are 0.02.
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(
    ("sizes", "sigma"), [((400, 400), 20), ((800, 25), 0.3), ((500, 200, 0), 5)]
)
def test_equal_means_of_skewed_numbers_are_seldom_rejected(sizes, sigma):
    rng = np.random.default_rng(0)
    found = [
        noisy_means.statistic(
            [noisy_moments(rng.lognormal(0, 1, n) / 5 - 1, sigma, rng) for n in sizes]
        )
        for _ in range(400)
    ]
    # Two standard errors are 0.022.
    assert np.mean(stats.chi2.sf(found, len(sizes) - 1) <= 0.05) < 0.072


@pytest.mark.parametrize("records", [3, 60, 300])
def test_nothing_impossible_is_given_however_the_noise_falls(records):
    frame = patients(records)
    for _ in range(15):
        result = unmasked(frame, epsilon=2, adjust="holm", simulations=99)
        assert result_from_json(result.to_json()) == result
        assert not re.search(r"[~\[ ]-\d|\bnan\b|\binf\b|withheld", result.to_csv())
        age, ward = result.rows
        for figure in (*result.intervals, *age.intervals, *ward.intervals):
            least, most = {"mean": (18, 100), "percent": (0, 100), "sd": (0, 58)}.get(
                figure.quantity, (0, np.inf)
            )
            assert least <= figure.low <= (figure.value or figure.low) <= figure.high <= most


def test_a_swamped_row_says_so_and_has_no_test():
    result = unmasked(patients(12), epsilon=0.5)
    assert [(row.swamped, row.pvalue, row.smd) for row in result.rows] == [
        (("A", "B"), None, None)
    ] * 2
    assert result.rows[0].mean == (None, None)
    assert "The noise swamps 'age'" in result.warnings[0]
    assert re.search(r"age, mean( +too noisy){5}", result.to_text())


def test_an_empty_group_does_not_cost_the_others_their_test():
    variables = VARIABLES | {"arm": ["A", "B", "C"]}
    result = unmasked(patients(3000), epsilon=3, variables=variables)
    assert [(row.swamped, row.pvalue > 0) for row in result.rows] == [(("C",), True)] * 2


def test_every_format_marks_the_noise():
    result = unmasked(patients(3000), epsilon=3)
    markdown = result.to_markdown().replace("\\", "")
    for text in (result.to_text(), markdown, result.to_csv(), result.to_html()):
        assert re.search(r"~\d\d\.\d \[\d\d\.\d, \d\d\.\d\]", text)
        assert re.search(r"~\d+ \([\d.]+% \[[\d.]+, [\d.]+\]\)", text)
        assert "Noise was added" in text
    frame = result.to_frame()
    exact = table1(sites(patients(300)), y="arm", numeric=["age"], columns=["age"]).to_frame()
    assert set(exact.columns[:12]) <= set(frame.columns)
    assert frame.noisy.all()
    assert ((frame.n_low <= frame.n) & (frame.n < frame.n_high)).all()
    stored = result.to_dict()
    assert (stored["format"], stored["kind"], stored["excluded"]) == (1, "table1", None)
    assert stored["noise"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"min_cell": 5}, "choose one"),
        ({"pvalue": "asymptotic"}, "ignores the noise"),
        ({"variables": VARIABLES | {"age": {"range": [0, 99]}}}, 'Set outside = "clip"'),
        ({"variables": VARIABLES | {"age": {"range": [0, 1e300], "outside": "clip"}}}, "within"),
    ],
)
def test_settings_are_refused_before_any_record_is_read(changes, message):
    with pytest.raises(InputError, match=message):
        table1(["absent.csv"] * 3, **STUDY | changes, epsilon=1)


def test_the_advice_on_undeclared_columns_works():
    study = {"y": "arm", "columns": ["age", "sex"], "numeric": ["age"], "epsilon": 1}
    with pytest.raises(InputError, match=r"give 'age' the least.*give 'sex'.* 'arm'") as refusal:
        table1(["absent.csv"] * 3, **study)
    for_numbers, levels = re.findall("`(.*?)`", str(refusal.value))
    Path("s.toml").write_text(f"[variables]\nage = {for_numbers}\nsex = {levels}\narm = {levels}")
    site = {"arm": ["no", "yes"], "sex": ["no", "yes"], "age": [40, 400]}
    assert table1([site] * 3, "s.toml", **study).epsilon == 1


def test_it_takes_the_whole_budget_and_says_how_to_run_it_alone():
    analyses = [{"analysis": "table1", "columns": ["age"]}, {"x": "ward"}]
    study = {"y": "arm", "variables": VARIABLES, "analyses": analyses, "epsilon": 1}
    with pytest.raises(InputError, match="with analysis='table1'"):
        run_study(sites(patients(30)), **study)
    assert run_study(sites(patients(30)), **study, analysis="table1").epsilon == 1


def test_the_command_and_the_study_file(cli):
    files = sorted((ROOT / "examples" / "sites").glob("*.csv"))
    study = ["--study", ROOT / "examples" / "private-table1.toml"]
    stored = json.loads(cli("table1", *files, *study, "--epsilon", 2, "--json").stdout)
    assert [row["name"] for row in stored["rows"]] == ["age", "sex", "smoking"]
    assert (stored["epsilon"], stored["min_cell"]) == (2, None)
    assert "Noise was added, for ε = 3" in cli("run", *files, *study).stdout
