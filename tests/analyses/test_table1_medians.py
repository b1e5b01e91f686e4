"""A Table 1 with medians, from its settings to its printed forms and a site's screen."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import InputError, Table1Result, run_study, table1
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.flower.run_config import settings_of
from fedchi2_flwr.releases.summands.ordered import median_rows
from fedchi2_flwr.screen_sentences import Sentence
from fedchi2_flwr.secagg.calculator.calculation import Calculation
from tests.support.patients import heart
from tests.support.protocols import Federated

LEVELS = {"arm": ["A", "B"], "sex": ["f", "m"]}
OF_ALL = {"analysis": "table1", "columns": ["stay"], "medians": ["stay"]}
STAYS = OF_ALL | {"y": "arm", "variables": LEVELS}
CHECKED = "methods = ['exact', 'table']\nmin-cell = 5"


def cohort(records=120):
    rng = np.random.default_rng(3)
    arm = np.resize(["A", "B"], records)
    return pd.DataFrame(
        {
            "arm": arm,
            "sex": rng.choice(["f", "m"], records),
            "age": rng.integers(30, 80, records),
            "stay": np.ceil(rng.lognormal(2 + 0.4 * (arm == "B"), 0.8)),
            "crp": rng.lognormal(1, 1, records).round(1),
        }
    )


COHORT = cohort()


def split(frame):
    return [frame.iloc[site::3] for site in range(3)]


def files(frame):
    return [site.to_csv(index=False) for site in split(frame)]


def quartiles(values):
    return np.quantile(values.dropna(), [0.25, 0.5, 0.75], method="averaged_inverted_cdf")


def assert_agrees(row, frame, y):
    groups = [values.dropna() for _, values in frame.groupby(y)[row.name]]
    within = {"rel": 0, "abs": row.precision}
    assert np.transpose([row.q1, row.median, row.q3]) == pytest.approx(
        np.array(list(map(quartiles, groups))), **within
    )
    overall = [row.overall_q1, row.overall_median, row.overall_q3]
    assert overall == pytest.approx(quartiles(pd.concat(groups)), **within)
    expected = stats.kruskal(*groups).pvalue
    if len(groups) == 2:
        expected = stats.mannwhitneyu(*groups, method="asymptotic").pvalue
    least = row.pvalue if row.pvalue_low is None else row.pvalue_low
    assert least * (1 - 1e-7) <= expected <= row.pvalue * (1 + 1e-7)


@pytest.fixture(scope="module")
def mixed():
    settings = {"columns": ["stay", "sex", "age"], "numeric": ["age", "stay"], "y": "arm"}
    return table1(split(COHORT), medians=["crp", "stay"], **settings)


def test_rows_keep_their_order_and_agree_with_numpy_and_scipy(mixed):
    stay, _, age, crp = mixed.rows
    assert [row.name for row in mixed.rows] == ["stay", "sex", "age", "crp"]
    assert_agrees(stay, COHORT, "arm")
    assert_agrees(crp, COHORT, "arm")
    assert (stay.test, stay.n, stay.mean, stay.sd) == ("wilcoxon", (60, 60), None, None)
    assert stay.precision < 1e-5
    assert age.overall_mean == pytest.approx(COHORT.age.mean())


def test_every_form_has_the_medians(mixed):
    q1, median, q3 = quartiles(COHORT.stay)
    cell = f"{median:.1f} [{q1:.1f}, {q3:.1f}]"
    for text in str(mixed), mixed.to_markdown(), mixed.to_csv(), mixed.to_html():
        assert cell in text.replace("\\", "")
    frame = mixed.to_frame().query("name == 'crp'")
    assert frame["median"].tolist() == list(mixed.rows[3].median)
    assert frame["n"].tolist() == [60, 60]
    methods = " ".join(mixed.methods_sentences())
    assert "stay and crp as median [Q1, Q3]" in methods
    assert "Wilcoxon's rank-sum test (with continuity correction)" in methods


def test_each_row_stores_only_its_own_keys_and_opens_again(mixed):
    stored = json.loads(mixed.to_json())
    stay, sex, age, _ = stored["rows"]
    assert {"median", "q1", "q3", "overall_median", "precision", "n"} <= stay.keys()
    assert not {"mean", "sd", "counts"} & stay.keys()
    assert "median" not in sex | age
    assert Table1Result.from_dict(stored).rows == mixed.rows


def test_the_command_on_one_cohort_of_counted_rows(cli):
    Path("stays.csv").write_text("stay,n\n1,30\n2,20\n4,25\n10,24\n400,1\n")
    command = "table1 stays.csv --clients 3 --medians stay --weight n"
    printed = cli(*command.split()).stdout
    assert "3 [1, 7]" in printed
    assert "rank test" not in printed.split("Disclosure")[1]


@pytest.mark.slow
def test_a_pvalue_is_a_range_only_if_a_printed_digit_is_open():
    assert "are ranges" not in run_study(split(COHORT), **STAYS).to_csv()
    frame = cohort(600).assign(stay=np.random.default_rng(1).normal(50, 10, 600))
    result = run_study(split(frame), **STAYS, min_cell=0)
    (row,) = result.rows
    assert_agrees(row, frame, "arm")
    assert row.pvalue_low < row.pvalue - 0.001
    assert "stay are ranges, since some values are too close to be ranked apart" in result.to_csv()


@pytest.mark.slow
def test_values_that_are_clipped_to_a_limit_count_as_tied():
    frame = cohort(300).assign(stay=np.random.default_rng(0).lognormal(0, 1, 300))
    frame.loc[0, "stay"] = 0.400001
    variables = LEVELS | {"stay": {"range": [0.4, 4], "outside": "clip"}}
    (row,) = run_study(split(frame), **STAYS | {"variables": variables}, min_cell=0).rows
    assert_agrees(row, frame.assign(stay=frame.stay.clip(0.4, 4)), "arm")
    assert row.pvalue - row.pvalue_low < 0.02


@pytest.mark.slow
def test_the_advice_on_a_wide_range_gives_one_pvalue():
    rng = np.random.default_rng(0)
    frame = cohort().assign(stay=rng.normal(5, 0.1, 120) + 90 * (rng.random(120) < 0.2))
    assert "`round(x, 1)` does from 0 to 100" in str(run_study(split(frame), **STAYS))
    variables = LEVELS | {"rounded": {"formula": "round(stay, 1)"}}
    result = table1(split(frame), y="arm", medians=["rounded"], variables=variables)
    assert_agrees(result.rows[0], frame.assign(rounded=frame.stay.round(1)), "arm")
    assert "are ranges" not in str(result)


@pytest.mark.slow
def test_the_advice_on_a_large_offset_gives_exact_quartiles():
    frame = COHORT.assign(stay=COHORT.stay + 1.7e9)
    assert "subtracts the median" in str(run_study(split(frame), **STAYS))
    variables = LEVELS | {"since": {"formula": "stay - 1.7e9"}}
    result = table1(split(frame), y="arm", medians=["since"], variables=variables)
    assert_agrees(result.rows[0], COHORT.assign(since=COHORT.stay), "arm")
    assert "subtracts the median" not in str(result)


@pytest.mark.slow
def test_a_lattice_that_would_not_fit_a_message_gives_bounds(monkeypatch):
    frame = COHORT.assign(stay=np.random.default_rng(0).integers(0, 14_000, 120))
    lengths = []
    upload = Calculation.upload

    def measured(calculation, site):
        lengths.append(calculation.length)
        return upload(calculation, site)

    def largest_upload():
        lengths.clear()
        assert_agrees(run_study(split(frame), **STAYS).rows[0], frame, "arm")
        return max(lengths)

    monkeypatch.setattr(Calculation, "upload", measured)
    alone = largest_upload()
    share = median_rows._BYTES_OF_ALL_HISTOGRAMS // 18
    monkeypatch.setattr(median_rows, "_BYTES_OF_ALL_HISTOGRAMS", share)
    assert largest_upload() < alone / 2


def test_under_min_cell_a_note_says_that_the_correction_is_kept():
    result = run_study(split(COHORT), **STAYS, correction=False)
    assert_agrees(result.rows[0], COHORT, "arm")
    assert "keeps its continuity correction" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "min_cell", "is_range"), [(np.nan, 5, False), (1, 0, False), (1, 5, True)]
)
def test_only_a_withheld_test_makes_an_adjusted_pvalue_a_range(other, min_cell, is_range):
    frame = COHORT.assign(other=other, age=COHORT.age + 5 * (COHORT.arm == "B"))
    columns = ["age", "other"]
    result = table1(
        split(frame), y="arm", columns=columns, medians=columns, adjust="holm", min_cell=min_cell
    )
    line = next(line for line in result.to_csv().splitlines() if "age, median" in line)
    assert ("–" in line.split(",")[-1]) == is_range


def test_a_median_between_two_long_values_prints_no_wrong_digit():
    """To 7 digits the two are 288,591.9 and 288,592.0, whose mean would print as 288,592.0."""
    frame = pd.DataFrame({"stay": [1, 288_591.86, 288_591.96, 900_000]})
    assert "288,592 [" in run_study(split(frame), **OF_ALL, min_cell=0).to_csv()


def test_epsilon_is_refused():
    with pytest.raises(InputError, match="`medians` cannot be had with epsilon"):
        run_study(split(COHORT), **STAYS, epsilon=1)


def test_a_number_beyond_the_search_is_refused():
    with pytest.raises(InputError, match="the most that a median can take"):
        run_study(split(COHORT.assign(stay=COHORT.stay * 1e15)), **STAYS)


@pytest.mark.slow
def test_columns_share_their_sums_and_uploads_do_not_grow(monkeypatch):
    lengths = []
    upload = Calculation.upload

    def recorded(calculation, site):
        lengths.append(calculation.length)
        return upload(calculation, site)

    monkeypatch.setattr(Calculation, "upload", recorded)

    def uploads(frame, medians):
        lengths.clear()
        run_study(split(frame), **STAYS | {"medians": medians}, min_cell=0)
        return lengths[::3]

    one = uploads(COHORT, ["stay"])
    assert len(one) == len(uploads(COHORT, ["stay", "crp", "age"])) == 6
    assert uploads(pd.concat([COHORT] * 50), ["stay"]) == one


@pytest.mark.parametrize("without_arm", [2, 9])
def test_the_records_left_out_are_given_as_without_medians(without_arm):
    frame = COHORT.assign(arm=COHORT.arm.mask(COHORT.index < without_arm))
    study = STAYS | {"columns": ["sex"]}
    with_medians = run_study(split(frame), **study)
    without = run_study(split(frame), **study | {"medians": []})
    assert (without.excluded, without.excluded_bounds) in [(9, None), (None, (1, 4))]
    assert with_medians.excluded == without.excluded
    assert with_medians.excluded_bounds == without.excluded_bounds


@pytest.mark.slow
def test_a_model_beside_it_does_not_give_a_hidden_count_away():
    frame = COHORT.assign(stay=COHORT.stay.mask(COHORT.index < 2))
    Path("study.toml").write_text(
        """
        min-cell = 5
        [[analyses]]
        analysis = "table1"
        y = "arm"
        columns = ["stay"]
        medians = ["stay"]
        [[analyses]]
        analysis = "regression"
        y = "sex"
        numeric = ["stay"]
        """
    )
    table, model = run_study(split(frame), "study.toml").parts
    assert table.rows[0].missing_bounds == ((1, 4), (1, 4))
    assert model.n is None
    assert_agrees(table.rows[0], frame, "arm")


@pytest.mark.slow
def test_the_lung_data_over_their_18_sites(public_data):
    lung = pd.read_csv(public_data / "lung.csv").dropna(subset="inst")
    sites = [site for _, site in lung.groupby("inst")]
    columns = ["time", "meal.cal", "wt.loss", "ph.ecog"]
    result = table1(sites, y="sex", columns=columns, medians=columns)
    for row in result.rows:
        assert_agrees(row, lung, "sex")


@pytest.mark.slow
def test_the_heart_data_in_four_groups(public_data):
    _, pooled = heart(public_data)
    sites = [site for _, site in pooled.groupby("site")]
    columns = ["chol", "oldpeak", "age"]
    result = table1(sites, y="cp", columns=columns, medians=columns, min_cell=0)
    for row in result.rows:
        assert_agrees(row, pooled, "cp")
        assert (row.test, row.dof, row.pvalue_low) == ("kruskal-wallis", 3, None)


# At sites


@pytest.mark.slow
def test_it_runs_on_both_protocols(deploy):
    sites = deploy(files(COHORT), CHECKED)
    if not sites.has_approvals:
        assert "a policy that sets `subgroups`" in sites.outcome(**STAYS)
        sites = deploy(files(COHORT), f"{CHECKED}\nsubgroups = true")
    (row,) = sites.run(**STAYS).rows
    assert_agrees(row, COHORT, "arm")


@pytest.mark.slow
def test_a_site_as_it_is_set_up_answers_once_it_has_approved():
    sites = Federated(Path("sites"), files(COHORT), approving=False)
    for site in sites.numbers:
        fresh = Site.set_up(
            Path(f"fresh{site}"), "Fresh", sites.data_path(site), ["arm", "stay"], {}
        )
        sites.policy_path(site).write_text((fresh.folder / "policy.toml").read_text())
    assert "approval" in sites.outcome(**STAYS)
    sites.approving = True
    assert_agrees(sites.run(**STAYS).rows[0], COHORT, "arm")


def test_a_run_config_lists_the_columns():
    config = {"analysis": "table1", "y": "arm", "medians": "stay,crp"}
    _, settings = settings_of(config, run_id=1)
    (analysis,) = study_from(settings).analyses
    assert analysis.medians == ("stay", "crp")


def said(sites, sentence, **study):
    statements = (each for part in sites.screen_sections(**study).values() for each in part)
    (text,) = {each.text for each in statements if each.sentence is sentence}
    return text


@pytest.mark.slow
def test_the_screen_says_how_many_records_a_quantile_needs():
    frame = pd.DataFrame({"arm": ["A"] * 14 + ["B"] * 15, "stay": np.arange(29)})
    sites = Federated(Path("sites"), files(frame), CHECKED)
    study = STAYS | {"min_cell": 7}
    assert "unless 7 records lie on each side" in said(sites, Sentence.QUANTILE_SIDES, **study)
    (row,) = sites.run(**study).rows
    assert (row.median, row.q1, row.overall_q1, row.pvalue) == ((None, 21), (None, None), 7, None)


@pytest.mark.slow
def test_the_screen_warns_that_a_median_is_somebodys_value():
    frame = pd.DataFrame({"stay": np.random.default_rng(0).uniform(1, 9, 21).round(5)})
    sites = Federated(Path("sites"), files(frame), CHECKED)
    assert "exact values" in said(sites, Sentence.QUANTILE_VALUES, **OF_ALL)
    screen = sites.approval_screen(**OF_ALL)
    assert "mean" not in screen.lower()
    assert "Table 1 of ''" not in screen
    assert "A rank test" not in screen
    (row,) = sites.run(**OF_ALL).rows
    assert {row.overall_q1, row.overall_median, row.overall_q3} <= set(frame.stay)


@pytest.mark.slow
def test_the_screen_warns_that_aliases_can_make_the_oldest_the_median():
    frame = pd.DataFrame({"stay": [*range(40, 80), 103]})
    sites = Federated(Path("sites"), files(frame), CHECKED)
    aliases = dict.fromkeys(map(str, range(40, 60)), 1000)
    study = OF_ALL | {"variables": {"stay": {"aliases": aliases}}}
    assert "that one extreme value" in sites.approval_screen(**study)
    assert "that one extreme value" not in sites.approval_screen(**OF_ALL)
    assert sites.run(**study).rows[0].overall_median == 103
