"""The check of scale: what it finds, what it leaves alone, and what its sum shows."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind

from fedchi2_flwr import run_study, table1
from fedchi2_flwr.releases import scale_check
from fedchi2_flwr.releases.data_checks import DataChecks
from fedchi2_flwr.study.data_issues import Bulk, DataReport
from fedchi2_flwr.study.question import Checks, Question
from fedchi2_flwr.study.variables import Variable
from tests.support.protocols import totals_seen

QUESTION = Question(variables=(Variable("v", numeric=True),), checks=Checks(records=True, coded=()))
BLOCK = DataChecks(QUESTION, QUESTION.checks)
STUDY = {"y": "arm", "columns": ["creatinine"], "numeric": ["creatinine"]}
DEPLOYED = {"analysis": "table1", **STUDY, "variables": {"arm": ["a", "b"]}}
ALLOWING_TABLE1 = "methods = ['table']\ncount-excluded = true\n"
MICROMOLAR = 88.4


def total_of(*quartiles):
    """Return the sum of the blocks of sites with these quartiles. None is a site without any."""
    bulks = [{"v": Bulk(*own, records=300)} if own else {} for own in quartiles]
    reports = [DataReport("", 0, [], {}, bulks=own) for own in bulks]
    return sum(map(BLOCK.contribute, reports))


def is_warned_of(*quartiles):
    return BLOCK.opened(total_of(*quartiles), len(quartiles)).scaled_apart == ["v"]


def hospitals(last_factor=1, last_size=40):
    """Return three sites' records. The last site's creatinine is multiplied by a factor."""
    rng = np.random.default_rng(0)
    return [
        pd.DataFrame(
            {
                "arm": np.resize(["a", "b"], size),
                "ward": np.resize(["east", "east", "west", "west"], size),
                "creatinine": factor * rng.lognormal(0, 0.2, size).round(2),
            }
        )
        for factor, size in [(1, 40), (1, 40), (last_factor, last_size)]
    ]


def as_files(sites):
    return [site.to_csv(index=False) for site in sites]


def about_scale(result):
    notices = [notice for notice in result.notices if notice.code.startswith("scale")]
    return {notice.code: notice.values for notice in notices}


APART = {"scaled-apart": {"column": "creatinine"}}


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        pytest.param((0.9, 1.2), (78, 106), id="creatinine"),
        pytest.param((5, 7), (90, 126), id="glucose"),
        pytest.param((12, 14.5), (120, 145), id="haemoglobin"),
        pytest.param((1, 2.1), (89, 186), id="triglycerides"),
        pytest.param((50, 60), (0.5, 0.6), id="percent"),
        pytest.param((3, 8), (0.03, 0.08), id="small whole percentages"),
        pytest.param((163, 178), (1.63, 1.78), id="height"),
        pytest.param((1250, 1850), (1.25, 1.85), id="thousands"),
        pytest.param((210, 265), (0, 0), id="never measured"),
        pytest.param((0.9, 1.2), (0, 0), id="small numbers, never measured"),
        pytest.param((-9, -5), (-900, -500), id="negative"),
        pytest.param((1, 2), (1e300, 1.7e308), id="past the last band"),
        pytest.param((1.5, 2), (1e-300, 2e-300), id="below the first band"),
    ],
)
def test_another_unit_is_found(usual, odd):
    assert is_warned_of(usual, usual, odd)
    assert is_warned_of(usual, None, odd)
    assert not is_warned_of(odd, odd, odd)


@pytest.mark.parametrize(
    "quartiles",
    [
        pytest.param([(27, 35), (45, 75)], id="maternity and general care"),
        pytest.param([(42, 48), (72, 78)], id="the middle-aged and the old"),
        pytest.param([(12, 35), (65, 90)], id="weights of children and adults"),
        pytest.param([(75, 75), (150, 150)], id="fixed doses"),
        pytest.param([(0, 0), (0, 0), (0, 400)], id="costs that are mostly zero"),
        pytest.param([(1, 3), (7, 25)], id="short and long stays"),
        pytest.param([(0, 0), (2, 5)], id="counts that are mostly zero"),
        pytest.param([(-6, -2), (0.5, 3), (-1, 1)], id="either sign"),
        pytest.param([None, None], id="small sites"),
    ],
)
def test_sites_that_honestly_differ_are_left_alone(quartiles):
    assert not is_warned_of(*quartiles)


@pytest.mark.parametrize(
    ("ratio", "never", "always"),
    [(1.1, 1.68, 2.4), (1.5, 2.2, 3.4), (2, 3.9, 5.7), (4, 15.9, 23), (10, 88, 126)],
)
def test_the_factors_that_are_found_are_those_that_the_manual_gives(ratio, never, always):
    for lower in np.geomspace(10, 20, 20):
        usual = lower, lower * ratio
        assert not is_warned_of(usual, (never * lower, never * lower * ratio))
        assert is_warned_of(usual, (always * lower, always * lower * ratio))


def test_the_total_shows_the_shared_bands_and_nothing_else():
    # The reaches are 0.8 to 1.5, 0.69 to 1.3, and 0.92 to 2.1. Band 47 begins at 2^-0.5 = 0.71, and
    # band 48 ends at 1.41.
    sites = (0.9, 1.2), (0.8, 1.0), (1.05, 1.55)
    totals = np.array([total_of(*sites)[-scale_check.BANDS :] for _ in range(200)])
    shared = np.flatnonzero(~totals.any(axis=0))
    assert shared.tolist() == [47, 48]
    # Two sites raise band 46, one raises band 49, and all raise band 0. All three look uniform.
    for bit in 0, 63:
        shares = ((totals[:, [0, 46, 49]] >> np.uint64(bit)) & np.uint64(1)).mean(axis=0)
        assert shares == pytest.approx(0.5, abs=0.25)


def test_a_local_run_names_the_column():
    assert about_scale(table1(hospitals(MICROMOLAR), **STUDY)) == APART
    assert about_scale(table1(hospitals(), **STUDY)) == {}


def test_a_site_with_few_numbers_abstains():
    assert about_scale(table1(hospitals(MICROMOLAR, last_size=19), **STUDY)) == {}


@pytest.mark.parametrize(
    "use",
    [
        {"x": "creatinine", "variables": {"creatinine": {"edges": [1]}}},
        {"x": "ward", "where": ["creatinine > 0.9"]},
        {"x": "ward", "where": ["creatinine > 0.9 or arm == a"]},
        {"x": "high", "variables": {"high": {"formula": "creatinine > 1"}}},
        {"x": "band", "variables": {"band": {"formula": "creatinine", "edges": [1]}}},
    ],
    ids=["edges", "condition", "alternative", "formula", "second use"],
)
def test_every_use_as_numbers_is_checked(use):
    assert about_scale(run_study(hospitals(MICROMOLAR), y="arm", **use)) == APART


def test_only_the_analysis_that_uses_the_column_is_warned():
    result = run_study(
        hospitals(MICROMOLAR),
        variables={"high": {"formula": "creatinine > 1"}},
        analyses=[{"x": "ward", "y": "arm"}, {"x": "high", "y": "arm"}],
    )
    assert [about_scale(part) for part in result.parts] == [{}, APART]


def test_a_factor_mends_the_result_as_the_warning_says(tmp_path):
    names = ["one.csv", "two.csv", "three.csv"]
    for name, site in zip(names, hospitals(MICROMOLAR), strict=True):
        site.to_csv(name, index=False)
    mapping = tmp_path / "mapping.toml"
    mapping.write_text(f'format = 1\n[sites."three.csv".creatinine]\nfactor = {1 / MICROMOLAR}\n')
    result = table1(names, mapping=str(mapping), **STUDY)
    arms = [values for _, values in pd.concat(hospitals()).groupby("arm")["creatinine"]]
    assert result.rows[0].pvalue == pytest.approx(ttest_ind(*arms, equal_var=False).pvalue)
    assert about_scale(result) == {}


def test_a_range_ends_the_check_as_the_warning_says():
    ranged = {"creatinine": {"range": [0.1, 500]}}
    result = table1(hospitals(MICROMOLAR), variables=ranged, **STUDY)
    assert about_scale(result) == {}
    assert "magnitudes" not in result.disclosure


def test_real_sites_give_the_warning_and_no_name(deploy):
    sites = deploy(as_files(hospitals(MICROMOLAR)), ALLOWING_TABLE1 + "check-coding = true")
    result = sites.run(**DEPLOYED)
    assert about_scale(result) == APART
    assert sites.label(2) not in " ".join(result.warnings)
    assert "which magnitudes of 'creatinine'" in result.disclosure


def test_one_site_can_withhold_the_check_for_all(deploy, monkeypatch):
    rules = [f"{ALLOWING_TABLE1}check-coding = {own}" for own in ("false", "true", "true")]
    sites = deploy(as_files(hospitals()), rules)
    totals = totals_seen(monkeypatch)
    assert about_scale(sites.run(**DEPLOYED)) == {"scale-unchecked": {"columns": ["creatinine"]}}
    assert totals[-1].plain[-scale_check.BANDS - 1 :].all()


def test_neither_a_subgroup_nor_a_formula_moves_what_is_opened(deploy, monkeypatch):
    sites = deploy(as_files(hospitals()), "check-coding = true\nsubgroups = true")
    totals = totals_seen(monkeypatch)
    levels = {"arm": ["a", "b"], "ward": ["east", "west"]}
    shifted = {"formula": "(creatinine - 1) * 1000", "edges": [0]}
    sites.run(x="ward", y="arm", variables=levels, where=["creatinine > 0"])
    sites.run(x="ward", y="arm", variables=levels, where=["creatinine > 1.1"])
    sites.run(x="shifted", y="arm", variables=levels | {"shifted": shifted})
    first, *others = (np.flatnonzero(total.plain[-scale_check.BANDS :] == 0) for total in totals)
    assert 0 < len(first) < 10
    assert [other.tolist() for other in others] == [first.tolist()] * 2


def test_the_four_heart_hospitals_are_on_one_scale(public_data):
    files = sorted((public_data / "heart_disease").glob("*.csv"))
    numeric = ["age", "trestbps", "chol", "thalach", "oldpeak"]
    result = table1(files, y="sex", columns=numeric, numeric=numeric, missing=["?"])
    assert about_scale(result) == {}


def test_the_hospitals_of_the_stroke_trial_are_on_one_scale(public_data):
    measurements = ["AGE", "RSBP", "RDELAY"]
    trial = pd.read_csv(
        public_data / "ist.csv.gz", usecols=["HOSPNUM", *measurements], encoding="latin-1"
    )
    by_hospital = trial.groupby("HOSPNUM")
    assert by_hospital.ngroups == 466
    for name in measurements:
        quartiles = by_hospital[name].quantile([0.25, 0.75], interpolation="lower").unstack()
        bulks = quartiles.assign(records=by_hospital[name].count()).query("records >= 20")
        flags = [scale_check.bands_out_of_reach(Bulk(*own)) for own in bulks.to_numpy()]
        assert not scale_check.are_apart(np.sum(flags, axis=0))
