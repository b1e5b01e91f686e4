"""Whole studies with formulas, ranges and conditions, against pandas and SciPy on pooled rows."""

from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import InputError, run_study
from tests.support.patients import as_files, by_site, patients
from tests.support.tables import scipy_test

FRAME = patients().assign(
    height=lambda frame: 150 + frame.index * 7 % 45,
    weight=lambda frame: (frame["bmi"] * (frame["height"] / 100) ** 2).round(1),
    seen=lambda frame: pd.Timestamp("2024-03-29") + pd.to_timedelta(frame.index % 100, unit="h"),
    left=lambda frame: pd.Timestamp("2024-04-02") + pd.to_timedelta(frame.index % 9, unit="D"),
)
BMI = FRAME["weight"] / (FRAME["height"] / 100) ** 2
FORMULA = "weight / (height / 100) ** 2"
STAY = (FRAME["left"] - FRAME["seen"].dt.normalize()).dt.days


def assert_tests(result, rows):
    """Compare with SciPy's test of `rows` against the outcome. A missing one is left out."""
    table = pd.crosstab(rows, FRAME["died"])
    assert result.n == table.to_numpy().sum()
    # The keepers move a sealed statistic by up to the resolution.
    assert result.statistic == pytest.approx(scipy_test(table).statistic, abs=1e-4)


def welch(values):
    groups = [part.dropna() for _, part in values.groupby(FRAME["arm"])]
    return stats.ttest_ind(*groups, equal_var=False).pvalue


@pytest.mark.parametrize(
    ("variables", "rows"),
    [
        ({"v": {"formula": FORMULA, "edges": [25, 30]}}, pd.cut(BMI, [0, 25, 30, 99], right=False)),
        ({"v": {"formula": "b >= 27"}, "b": {"formula": FORMULA}}, (BMI >= 27)[BMI.notna()]),
        ({"v": {"formula": "age >= 60", "levels": [False, True]}}, FRAME["age"] >= 60),
        ({"v": {"formula": "bmi is missing"}}, FRAME["bmi"].isna()),
        ({"v": {"formula": "age // 30"}}, FRAME["age"] // 30),
        ({"v": {"formula": "days_between(seen, left)", "edges": [7]}}, STAY >= 7),
        (
            {"v": {"formula": "'old' if age > 70 else ward"}},
            FRAME["ward"].mask(FRAME["age"] > 70, "old"),
        ),
        (
            {"v": {"formula": "ward", "aliases": {"north": "east"}}},
            FRAME["ward"] == "west",
        ),
        (
            {"v": {"formula": "age", "edges": [55]}, "age": {"missing": [20, 21]}},
            (FRAME["age"] >= 55)[FRAME["age"] > 21],
        ),
        (
            {
                "v": {"formula": "old + male"},
                "old": {"formula": "age > 60", "levels": [0, 1]},
                "male": {"formula": "sex == 'M'"},
            },
            (FRAME["age"] > 60).astype(int) + (FRAME["sex"] == "m"),
        ),
        (
            {
                "v": {"formula": "not w"},
                "w": {"formula": "old if sex == 'f' else False"},
                "old": {"formula": "age > 60"},
            },
            (FRAME["age"] > 60) & (FRAME["sex"] == "f"),
        ),
        (
            {
                "v": {"formula": "days_between(seen, end) >= 5"},
                "end": {"formula": "min(left, '2024-04-05')"},
            },
            (FRAME["left"].clip(upper=pd.Timestamp("2024-04-05")) - FRAME["seen"].dt.normalize())
            >= pd.Timedelta(days=5),
        ),
    ],
)
def test_a_derived_variable_is_tested_like_a_column(variables, rows):
    assert_tests(run_study(by_site(FRAME), x="v", y="died", variables=variables), rows)


def test_a_formula_takes_the_place_of_a_column_of_its_name():
    variables = {"bmi": {"formula": "age", "edges": [55]}}
    assert_tests(run_study(by_site(FRAME), x="bmi", y="died", variables=variables), FRAME.age >= 55)


def test_the_studys_marks_for_missing_are_for_cells_and_not_for_results():
    study = {"variables": {"v": {"formula": "age % 3 - 1"}}, "missing": ["-1"]}
    assert_tests(run_study(by_site(FRAME), x="v", y="died", **study), FRAME["age"] % 3)


@pytest.mark.parametrize(
    ("where", "is_chosen"),
    [
        ("b > 27 or b is missing", ~(BMI <= 27)),
        ("old == yes", FRAME["age"] > 60),
        ("age not in (20, 21, 2.2e1)", FRAME["age"] > 22),
        ("seen == 2024-03-31", FRAME["seen"].dt.day == 31),
        ("seen != 2024-03-31", FRAME["seen"].dt.day != 31),
        (
            ["bmi is present", "ward == west or age < 30"],
            "bmi > 0 and (ward == 'west' or age < 30)",
        ),
    ],
)
def test_a_subgroup_equals_pandas(where, is_chosen):
    variables = {"b": {"formula": FORMULA}, "old": {"formula": "age > 60"}}
    result = run_study(by_site(FRAME), x="arm", y="died", where=where, variables=variables)
    rows = FRAME.query(is_chosen) if isinstance(is_chosen, str) else FRAME[is_chosen]
    assert_tests(result, rows["arm"])


def test_a_table_1_has_age_twice_and_a_bmi_with_a_range():
    Path("study.toml").write_text(
        f"""
        analysis = "table1"
        y = "arm"
        columns = ["age", "age_band", "index"]
        numeric = ["age"]

        [variables.age_band]
        formula = "age"
        edges = [55]

        [variables.index]
        formula = "{FORMULA}"
        range = [20, 30]
        outside = "clip"
        """
    )
    result = run_study(by_site(FRAME), "study.toml")
    bands = scipy_test(pd.crosstab(FRAME["age"] >= 55, FRAME["arm"])).pvalue
    expected = [welch(FRAME["age"]), bands]
    *exact, clipped = result.rows
    assert [row.pvalue for row in exact] == pytest.approx(expected, rel=1e-3)
    assert clipped.pvalue_low <= welch(BMI.clip(20, 30)) <= clipped.pvalue < 1e-4


def test_the_advice_for_a_second_use_works():
    study = {"x": "age", "y": "died", "variables": {"age": {"range": [0, 120]}}}
    with pytest.raises(InputError, match='another name, with formula = "`age`" and its edges'):
        run_study(by_site(FRAME), **study)
    study["variables"]["band"] = {"formula": "`age`", "edges": [55]}
    assert_tests(run_study(by_site(FRAME), **study | {"x": "band"}), FRAME["age"] >= 55)


@pytest.mark.parametrize("pooled", [{}, {"site_column": "site"}])
def test_levels_that_a_local_run_finds_do_not_bind_a_condition(pooled):
    data = FRAME if pooled else by_site(FRAME)
    study = {"where": "ward != far", "variables": {"ward": {"aliases": {"east": "far"}}}}
    result = run_study(data, x="ward", y="died", **study, **pooled)
    assert_tests(result, FRAME.query("ward != 'east'")["ward"])


def test_the_advice_for_or_between_values_works():
    study = {"x": "arm", "y": "died"}
    with pytest.raises(InputError, match="write `in east, west`"):
        run_study(by_site(FRAME), where="ward == east or west", **study)
    result = run_study(by_site(FRAME), where="ward != east or west", **study)
    assert "`not in east, west`" in " ".join(result.warnings)
    result = run_study(by_site(FRAME), where="ward not in east, west", **study)
    assert_tests(result, FRAME.query("ward == 'north'")["arm"])


def test_an_empty_subgroup_at_sites_points_to_the_list_that_was_meant(deploy):
    sites = deploy(as_files(FRAME), 'columns = ["arm", "died", "sex"]\nsubgroups = true')
    with pytest.raises(InputError, match=r"no record meets .* write `in F, M`"):
        sites.run(x="arm", y="died", where="sex == F or M")
    assert_tests(sites.run(x="arm", y="died", where="sex in F, M"), FRAME["arm"])


EITHER = "days if days is present else days_between(seen, left)"
BY_STAY = {"x": "stay", "y": "died", "variables": {"stay": {"formula": EITHER, "edges": [6]}}}


class TestSitesWithDifferentColumns:
    """One site has two dates, and the others the days between them."""

    @pytest.fixture
    def sites(self):
        rows = FRAME.assign(days=STAY)
        first, *others = (rows[place::3] for place in range(3))
        return [first[["died", "seen", "left"]], *(own[["died", "days"]] for own in others)]

    def test_the_advice_to_add_empty_columns_works(self, sites):
        with pytest.raises(InputError, match=r"has no column.*add its columns with empty cells"):
            run_study(sites, **BY_STAY)
        filled = [site.reindex(columns=["died", "days", "seen", "left"]) for site in sites]
        assert_tests(run_study(filled, **BY_STAY), STAY >= 6)

    def test_the_analyst_of_real_sites_gets_that_advice(self, sites, deploy):
        rules = "subgroups = true\ncolumns = ['died', 'days', 'seen', 'left']"
        deployed = deploy([site.to_csv(index=False) for site in sites], rules)
        assert "add its columns with empty cells" in deployed.outcome(**BY_STAY)

    def test_a_formula_without_a_choice_gets_none(self, sites):
        variables = {"stay": {"formula": "days_between(seen, left)", "edges": [6]}}
        with pytest.raises(InputError, match="has no column") as refusal:
            run_study(sites, **BY_STAY | {"variables": variables})
        assert "empty cells" not in str(refusal.value)
