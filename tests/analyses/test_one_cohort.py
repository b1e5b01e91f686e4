"""A Table 1 without `y`: one column "Overall", and no tests."""

from pathlib import Path

import pytest

from fedchi2_flwr import InputError, result_from_json, run_study, table1, write_report
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import WHOLE_COHORT
from tests.support.patients import by_site, patients

FRAME = patients()
COLUMNS = {"columns": ["age", "sex", "ward", "bmi"], "numeric": ["age", "bmi"]}
DECLARED = {"sex": sorted(FRAME.sex.unique()), "age": {"range": [0, 120], "outside": "clip"}}


def assert_says_nothing_of_groups(result):
    write_report(result, "report.html")
    outputs = [result.to_text(verbose=True), result.to_markdown(), result.to_csv()]
    for output in (*outputs, Path("report.html").read_text()):
        assert output.count("Overall") == 1
        for word in ("SMD", "Adjusted", "standardised", WHOLE_COHORT.name, "by None", "no group"):
            assert word not in output
    assert all(row.pvalue is None and row.smd is None for row in result.rows)
    assert WHOLE_COHORT.name not in result.to_json()
    assert result_from_json(result.to_json()).to_text() == result.to_text()


@pytest.mark.parametrize("min_cell", [0, 5])
def test_it_equals_pandas(min_cell):
    result = table1(by_site(FRAME), **COLUMNS, min_cell=min_cell, adjust="holm")
    assert (result.y, result.groups, result.n) == (None, ("Overall",), len(FRAME))
    for row in result.rows:
        column = FRAME[row.name]
        assert row.missing == column.isna().sum()
        if row.n:
            assert (row.overall_mean, row.overall_sd) == pytest.approx(
                (column.mean(), column.std())
            )
        else:
            assert [n for (n,) in row.counts] == column.value_counts().sort_index().tolist()
    assert_says_nothing_of_groups(result)


@pytest.mark.slow
def test_with_noise_it_is_near_pandas():
    result = table1(by_site(FRAME), columns=["sex", "age"], variables=DECLARED, epsilon=8)
    sex, age = result.rows
    counts = FRAME.sex.value_counts().sort_index().tolist()
    # Eight standard deviations of the noise, which is not seeded.
    assert [n for (n,) in sex.counts] == pytest.approx(counts, abs=8 * result.noise)
    assert age.overall_mean == pytest.approx(FRAME.age.mean(), abs=10)
    assert_says_nothing_of_groups(result)


def test_a_small_count_is_hidden_with_its_cover():
    site = {"stage": ["I"] * 20 + ["IV"] * 10}
    sites = [site, site, {"stage": [*site["stage"], "II", "II"]}]
    (row,) = table1(sites, columns=["stage"]).rows
    assert row.bounds == (((60, 60),), ((1, 4),), ((28, 31),))


def test_a_cohort_of_a_few_is_withheld():
    result = table1([{"stage": ["I"]}] * 3, columns=["stage"], variables={"stage": ["I", "II"]})
    assert result.n is None
    assert "only 1 to 4 records" in result.to_text()


def test_an_entry_of_a_study_file_can_drop_the_top_level_y():
    Path("study.toml").write_text(
        'y = "arm"\nanalysis = "table1"\nmin-cell = 0\n'
        '[[analyses]]\ncolumns = ["sex"]\n'
        '[[analyses]]\ncolumns = ["sex"]\ny = ""\n'
    )
    grouped, whole = run_study(by_site(FRAME), "study.toml").results
    assert (grouped.y, whole.y) == ("arm", None)
    assert [n for (n,) in whole.rows[0].counts] == list(map(sum, grouped.rows[0].counts))


def test_the_command_takes_every_column_of_local_files(cli):
    for number in range(3):
        Path(f"{number}.csv").write_text("sex,ward\n" + "f,a\nm,a\nm,b\n" * 4)
    printed = " ".join(cli("table1", "0.csv", "1.csv", "2.csv").stdout.split())
    assert "Overall N = 36 sex, n (%) f 12 (33.3%) m 24 (66.7%) ward, n (%) a 24" in printed


def test_a_question_needs_a_column_besides_the_cohort():
    with pytest.raises(InputError, match="must name a column"):
        Question(variables=(WHOLE_COHORT,))
