"""Numbers that cannot be right are named in every use of their column, and honest ones are not."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import InputError, run_study
from fedchi2_flwr.errors import RecordsError
from fedchi2_flwr.reading.reader import read
from fedchi2_flwr.reading.records import Wanted
from fedchi2_flwr.site import implausible, inspection, missing_codes
from fedchi2_flwr.site.distribution import Distribution
from fedchi2_flwr.study.data_issues import IssueKind
from fedchi2_flwr.study.formula_parser import parsed_formula
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.subgroups import Condition
from fedchi2_flwr.study.variables import Variable

AGES = [*range(40, 90)] * 2
GLUCOSE = [*range(72, 130)]
PAIN = [*range(11)] * 8
PACKS = [*range(8)] * 9
# A column's true numbers, those that spoil it, and the warning's code.
SPOILT = {
    "shifted ages": (AGES, [300.6, 301.2, 302.4], "implausible"),
    "one slip": (AGES, [650], "implausible"),
    "two units": (GLUCOSE, [round(value / 18, 2) for value in GLUCOSE[::2]], "implausible"),
    "thousands": ([*range(1010, 2700, 20)], [1.25, 1.5, 1.875, 2.125], "implausible"),
    "a wrong sign": (AGES, [-61], "implausible"),
    "a slip among few numbers": ([*range(1, 10)] * 8, [36500], "implausible"),
    "doses partly in micrograms": ([5, 10, 20, 40, 40] * 12, [5000, 20000] * 9, "implausible"),
    "fractions among fives": ([*range(25, 70, 5)] * 6, [0.35, 0.5, 0.65] * 9, "implausible"),
    "99 once": (PAIN, [99], "maybe-missing"),
    "-9 once": (PAIN, [-9], "maybe-missing"),
    "-1 next to 0": (PACKS, [-1] * 18, "maybe-missing"),
    "-1 and -3": (PACKS, [-1] * 6 + [-3] * 5, "maybe-missing"),
}
WARNINGS = {"implausible", "maybe-missing", "all-zero", "scaled-apart"}
ARM = Variable("arm")


def site(numbers):
    return {"x": numbers, "arm": ["a", "b"] * (len(numbers) // 2) + ["a"] * (len(numbers) % 2)}


def table1(*sites, **definition):
    settings = {"y": "arm", "columns": ["x"], "variables": {"x": {"numeric": True, **definition}}}
    return run_study(list(map(site, sites)), analysis="table1", **settings)


def warned(result):
    return {(n.code, n.values["column"]) for n in result.notices if n.code in WARNINGS}


def report(numbers, question, **reading):
    records = read(site(numbers), Wanted(), Reading(**reading))
    return inspection.report_issues(records, question)


def noticed(numbers, question, **reading):
    return {
        (issue.kind.code, issue.column) for issue in report(numbers, question, **reading).issues
    }


def about_x(**definition):
    return Question(variables=(Variable("x", numeric=True, **definition),))


@pytest.mark.parametrize("case", SPOILT)
def test_the_column_is_named_and_the_advice_gives_the_right_answer(case):
    true, wrong, code = SPOILT[case]
    sites = true, true, true + wrong
    assert warned(table1(*sites)) == {(code, "x")}

    advised = {"range": [min(true), max(true)], "outside": "missing"}
    if code == "maybe-missing":
        advised = {"missing": sorted(set(wrong))}
    result = table1(*sites, **advised)
    expected = stats.ttest_ind(true[::2] * 3, true[1::2] * 3, equal_var=False)
    assert not warned(result)
    (row,) = result.rows
    # Where only a few values are left out, the means are rounded.
    assert 0.999 * (row.pvalue_low or row.pvalue) <= expected.pvalue <= 1.001 * row.pvalue


def test_the_advice_on_a_thousands_point_works(cli):
    grams = [*range(610, 2700, 30)]
    grouped = [f"{value:,}".replace(",", ".") for value in grams]
    for name, cells in (("a", grams), ("b", grams), ("c", grouped)):
        pd.DataFrame(site(cells)).to_csv(f"{name}.csv", index=False)
    command = "table1", "a.csv", "b.csv", "c.csv", "-y", "arm", "--columns", "x", "--numeric", "x"
    assert "--file c.csv:decimal=," in " ".join(cli(*command).stderr.split())
    assert cli(*command, "--file", "c.csv:decimal=.").returncode == 0
    shown = cli(*command, "--file", "c.csv:decimal=,").stdout
    overall_mean = shown.partition("mean (SD)")[2].split()[0]
    assert float(overall_mean.replace(",", "")) == np.mean(grams)
    assert "Warnings" not in shown


def test_a_thousands_point_is_refused_only_where_the_thousands_continue_the_rest():
    with pytest.raises(RecordsError, match=r"1\.020 beside 990 seems to stand for 1020"):
        noticed(["15", "120", "480", "990", "1.020", "3.500", "24.125"], about_x())
    assert not noticed(["120", "480", "990", "33.333", "66.667", "83.333"], about_x())
    assert not noticed(["120", "480", "990", "1.5", "3.125", "24.125"], about_x())


def test_the_advice_on_two_units_works():
    mixed = [value / 18 if value % 3 == 0 else value for value in GLUCOSE]
    variables = {"x": {"range": [3, 200]}, "d": {"formula": "18 * x if x < 30 else x"}}
    settings = {"y": "arm", "columns": ["d"], "numeric": ["d"], "variables": variables}
    result = run_study([site(mixed)] * 3, analysis="table1", **settings)
    expected = stats.ttest_ind(GLUCOSE[::2] * 3, GLUCOSE[1::2] * 3, equal_var=False)
    assert not warned(result)
    assert result.rows[0].pvalue_low <= expected.pvalue <= result.rows[0].pvalue


USES = {
    "a mean": about_x(),
    "classes": Question(variables=(Variable("x", edges=(5,)),)),
    "a condition": Question(variables=(ARM,), where=(Condition(Variable("x"), ">", ("0",)),)),
    "a second use": Question(variables=(Variable("d", formula=parsed_formula("x"), edges=(5,)),)),
    "a formula": Question(variables=(Variable("d", formula=parsed_formula("x > 5")),)),
}


@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_column_gets_the_same_checks(use):
    for true, wrong, code in SPOILT.values():
        assert noticed(true + wrong, USES[use]) == {(code, "x")}
    assert ("all-zero", "x") in noticed([0] * 30, USES[use])
    with pytest.raises(RecordsError, match="'-99' looks like a code"):
        noticed([*AGES, -99], USES[use])


def test_what_a_formula_works_out_is_checked_too():
    days = [f"2026-03-{day:02}" for day in range(2, 30)] * 2
    stays = {"start": ["2026-03-01"] * len(days) + ["1900-01-01"], "end": [*days, "2026-03-05"]}
    stay = Variable("stay", formula=parsed_formula("days_between(start, end)"), numeric=True)
    records = read(stays, Wanted(), Reading())
    issues = inspection.report_issues(records, Question(variables=(stay,))).issues
    assert (IssueKind.IMPLAUSIBLE, "stay") in [(issue.kind, issue.column) for issue in issues]


@pytest.mark.parametrize("case", SPOILT)
def test_a_range_vouches_for_the_far_numbers_within_it(case):
    true, wrong, _ = SPOILT[case]
    assert ("implausible", "x") not in noticed(true + wrong, about_x(range=(-100, 40000)))


def test_a_code_is_not_clipped_in_silence():
    clipped = about_x(range=(0, 120), outside="clip")
    assert noticed([*AGES, 999], clipped) == {("maybe-missing", "x"), ("outside-range", "x")}
    assert noticed([*AGES, 300], clipped) == {("outside-range", "x")}


def test_a_range_does_not_vouch_for_a_code_within_it():
    assert noticed([*AGES, 999], about_x(range=(0, 1000))) == {("maybe-missing", "x")}
    assert noticed([*range(100, 160), 0, 0, 0], about_x(range=(0, 300))) == {("maybe-missing", "x")}
    assert noticed([0] * 30, about_x(range=(0, 700))) == {("all-zero", "x")}
    assert not noticed([*AGES, 999], about_x(range=(0, 1000), missing=(999,)))
    leaving_out = about_x(range=(0, 120), outside="missing")
    assert noticed([*AGES, 999], leaving_out) == {("outside-range", "x")}


@pytest.mark.parametrize("outside", ["clip", "missing"])
def test_a_range_does_not_hide_that_a_whole_site_is_outside_it(outside):
    in_months = [12 * age for age in AGES]
    assert ("mostly-outside", "x") in noticed(in_months, about_x(range=(0, 120), outside=outside))


def test_marks_and_aliases_settle_a_far_number():
    assert not noticed([*AGES, 300], about_x(aliases={"300": 90}))
    assert not noticed([*AGES, 300], about_x(missing=(300,)))
    assert not noticed([*AGES[:50], *range(3000, 3070)], about_x(missing=(*range(3000, 3070),)))


def test_a_confirmed_code_gets_no_other_warning():
    assert not noticed([*AGES, 999], about_x(), confirm=("missing-codes",))


def test_no_definition_makes_an_ordinary_number_stand_apart():
    ages = [*range(1, 100)] * 2
    assert not noticed(ages, about_x(missing=(*range(25, 99),)))
    assert not noticed(ages, about_x(aliases={"87": 5000}))
    assert not noticed([0] * 30 + [3], about_x(missing=(3,)))


def test_a_site_that_never_measured_is_named():
    sites = GLUCOSE, GLUCOSE, [0] * 40
    assert warned(table1(*sites)) == {("all-zero", "x")}
    assert warned(table1(*sites, range=[0, 200])) == {("all-zero", "x")}
    result = table1(*sites, missing=[0])
    assert not warned(result)
    assert sum(result.rows[0].n) == 2 * len(GLUCOSE)


@pytest.mark.parametrize("code", [999, 99, -99, -999, -1])
def test_a_site_that_has_only_a_code_is_named(code):
    sites = GLUCOSE, GLUCOSE, [code] * 40
    assert ("maybe-missing", "x") in warned(table1(*sites))
    result = table1(*sites, missing=[code])
    assert not warned(result)
    assert result.rows[0].overall_mean == pytest.approx(np.mean(np.setdiff1d(GLUCOSE, code)))


def test_a_site_that_has_nearly_only_zeros_is_named_if_the_others_have_none():
    sites = GLUCOSE, GLUCOSE, [0] * 72 + GLUCOSE[:8]
    assert warned(table1(*sites)) == {("scaled-apart", "x")}
    assert not warned(table1(*sites, missing=[0]))
    assert not warned(table1(PACKS, PACKS, [0] * 72 + PACKS[:8]))


@pytest.mark.parametrize("numbers", [[2024] * 40, [88] * 40, [98] * 36 + [95] * 4, [-1] * 36 + [1]])
def test_an_honest_column_may_be_constant(numbers):
    assert not noticed(numbers, about_x())


def test_a_code_is_quoted_as_the_file_writes_it(tmp_path):
    (tmp_path / "mapping.toml").write_text("format = 1\n[columns.x]\nfactor = 0.0555\n")
    settings = {"y": "arm", "columns": ["x"], "numeric": ["x"], "mapping": "mapping.toml"}
    sites = [site([*GLUCOSE, 999])] * 3
    with pytest.raises(InputError, match="'999' looks like a code"):
        run_study(sites, analysis="table1", **settings)
    assert not warned(run_study(sites, analysis="table1", missing=["999"], **settings))


def test_quartiles_are_of_the_whole_file_and_count_weights():
    rng = np.random.default_rng(1)
    numbers, weights = rng.normal(50, 9, 60).round(), rng.integers(0, 4, 60)
    expected = np.quantile(np.repeat(numbers, weights), [0.25, 0.75], method="inverted_cdf")
    assert Distribution.of(numbers, weights).quantiles([0.25, 0.75]).tolist() == expected.tolist()
    old = Question(variables=(ARM,), where=(Condition(Variable("x"), ">", ("80",)),))
    assert report(AGES, old).bulks == {"x": (52, 77, 100)}
    assert report(AGES[:19], old).bulks == {}


def alarms(numbers):
    column = Distribution.of(numbers.astype(float), np.ones(len(numbers), np.int64))
    return any(missing_codes.suspected_codes(column)) or any(implausible.outlying(column))


HONEST = {
    "costs": lambda rng, n: rng.lognormal(8, 1.5, n).round(2),
    "a power law": lambda rng, n: (100 * (1 + rng.pareto(1.2, n))).round(),
    "CRP with a floor": lambda rng, n: rng.lognormal(1.5, 1.3, n).round(1).clip(0.3),
    "length of stay": lambda rng, n: np.ceil(rng.lognormal(1.3, 0.9, n)),
    "counts with many zeros": lambda rng, n: rng.negative_binomial(0.4, 0.1, n),
    "doses with placebo": lambda rng, n: rng.choice([0, 5, 10, 100], n),
    "doses over a wide span": lambda rng, n: rng.choice([0.5, 1, 5, 25, 100, 400], n),
    "rare costs": lambda rng, n: rng.lognormal(6, 1.5, n).round() * (rng.random(n) < 0.1),
    "all ages": lambda rng, n: rng.normal(50, 22, n).clip(1, 99).round(),
    "a change": lambda rng, n: rng.normal(2, 1, n).round(2),
    "a whole change": lambda rng, n: rng.normal(2, 1.5, n).round(),
    "a limit of detection": lambda rng, n: np.where(rng.random(n) < 0.4, 1, rng.normal(90, 9, n)),
    "viral load": lambda rng, n: np.where(rng.random(n) < 0.6, 20, 10 ** rng.normal(4, 1, n)),
}


@pytest.mark.parametrize("shape", HONEST)
def test_honest_columns_seldom_alarm(shape):
    rng = np.random.default_rng(2)
    samples = [HONEST[shape](rng, size) for size in (30, 80, 300, 2000) for _ in range(50)]
    # The true rates are at most about 1%, so 3% leaves room for chance.
    rate = np.mean(list(map(alarms, samples)))
    print(f"{shape}: {rate:.1%}")
    assert rate <= 0.03


def test_a_second_unit_is_found_where_a_large_file_fills_the_gap():
    rng = np.random.default_rng(3)
    glucose = rng.lognormal(4.7, 0.3, 20_000)
    assert not alarms(glucose)
    assert alarms(np.concatenate([glucose, glucose[:5000] / 18, np.arange(10, 50)]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "numbers", [[], [0], [-99], [-1, 99], [*AGES, 1.7e308, -1.7e308], [*AGES, 5e-324], [999] * 30]
)
def test_odd_columns_do_not_break_the_checks_under_epsilon(numbers):
    question = Question(variables=(Variable("x", edges=(5,)),), is_private=True)
    records = read({"x": [*numbers, None]}, Wanted(("x",), ("x",), own_columns=()), Reading())
    assert inspection.report_issues(records, question).records >= len(numbers)


@pytest.mark.parametrize(("rules", "is_told"), [("", True), ("check-coding = false", False)])
def test_a_real_site_tells_the_column_and_logs_the_number(deploy, rules, is_told):
    ages = "x,y\n" + "".join(f"{age},c{age % 2}\n" for age in AGES)
    sites = deploy([ages + "317,c0\n", ages, ages], rules)
    result = sites.run(variables={"x": {"edges": [60]}, "y": ["c0", "c1"]})
    assert warned(result) == ({("implausible", "x")} if is_told else set())
    assert "317" not in " ".join(result.warnings)
    assert "'317'" in sites.log(0, "noticed")[0]["detail"]
