"""Times and columns with medians may be skewed, and still show another unit or a missing code."""

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import InputError, run_study
from fedchi2_flwr.errors import RecordsError
from fedchi2_flwr.reading.reader import read
from fedchi2_flwr.reading.records import Wanted
from fedchi2_flwr.releases import scale_check
from fedchi2_flwr.site import inspection
from fedchi2_flwr.study.data_issues import NONE_RANKED, RankedColumns
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

AS_MEDIAN = RankedColumns(frozenset("t"))
AS_TIME = RankedColumns(frozenset("t"), frozenset("t"))
WARNINGS = {"implausible", "maybe-missing", "all-zero", "scaled-apart"}
LATE = [*range(900, 1100, 5)]
WITH_EARLY_DEATHS = [2, 11, *LATE]
DAYS = [*range(5, 1800, 30)]
GLUCOSE = [*range(72, 130)]


def report(numbers, ranked):
    records = read({"t": list(numbers)}, Wanted(), Reading())
    question = Question(variables=(Variable("t", numeric=True),))
    return inspection.report_issues(records, question, ranked=ranked)


def noticed(numbers, ranked):
    return {issue.kind.code for issue in report(numbers, ranked).issues}


def are_apart(sites, ranked):
    bulks = [report(numbers, ranked).bulks.get("t") for numbers in sites]
    return scale_check.are_apart(np.sum(list(map(scale_check.bands_out_of_reach, bulks)), axis=0))


def site(times, codes=(0, 1)):
    return {"t": times, "died": np.resize(codes, len(times)).tolist()}


def warned(result):
    return {notice.code for notice in result.notices} & WARNINGS


def curves(*sites, **settings):
    return run_study(sites, analysis="survival", y="died", **{"time": "t", **settings})


@pytest.mark.parametrize("ranked", [AS_MEDIAN, AS_TIME])
@pytest.mark.parametrize(
    ("numbers", "as_mean", "as_rank"),
    [
        (WITH_EARLY_DEATHS, {"implausible"}, set()),
        ([*LATE, 36500], {"implausible"}, {"implausible"}),
        ([*LATE, -31], {"implausible"}, {"implausible"}),
        ([*GLUCOSE, *(value / 18 for value in GLUCOSE[::2])], {"implausible"}, {"implausible"}),
        ([*DAYS, 999], set(), set()),
        ([*DAYS, *[999] * 4], set(), {"maybe-missing"}),
        ([*DAYS, *[99] * 4], set(), {"maybe-missing"}),
        ([*DAYS, *[777] * 4], set(), set()),
        ([*[97, 98, 99, 100] * 9, 92, 94], set(), set()),
        ([*DAYS[:8], -9, -9], set(), {"maybe-missing"}),
    ],
)
def test_what_is_noticed_depends_on_whether_the_column_is_summed(numbers, as_mean, as_rank, ranked):
    assert noticed(numbers, NONE_RANKED) == as_mean
    assert noticed(numbers, ranked) == as_rank


def test_zero_is_a_time_but_may_be_a_code_beside_a_median():
    assert not noticed([0, 0, *LATE], AS_TIME)
    assert noticed([0, 0, *LATE], AS_MEDIAN) == {"maybe-missing"}


def test_a_code_is_refused_unless_a_tiny_site_may_have_it_as_a_time():
    assert noticed([12, 150, 999], AS_TIME) == {"maybe-missing"}
    for numbers in [12, 150, 9999], [12, 150, -99], [*range(1, 60), 999], [*DAYS, 9999]:
        with pytest.raises(RecordsError, match="looks like a code"):
            noticed(numbers, AS_TIME)


def test_curves_of_sites_with_early_deaths_and_other_follow_up_get_no_warning():
    sites = site(WITH_EARLY_DEATHS), site(LATE), site([*range(200, 240)])
    assert not warned(curves(*sites))


@pytest.mark.slow
def test_a_time_is_judged_alike_behind_a_formula_and_in_a_model():
    sites = [site(WITH_EARLY_DEATHS) | {"age": np.resize([50, 61, 72, 58, 66], 42)}] * 3
    years = {"years": {"formula": "t / 365.25"}}
    assert not warned(curves(*sites, time="years", variables=years, numeric=["age"]))


@pytest.mark.slow
def test_a_site_in_months_or_with_other_codes_for_the_event_still_shows():
    in_months = [day / 30.4 for day in DAYS]
    assert warned(curves(site(DAYS), site(DAYS), site(in_months))) == {"scaled-apart"}
    mixed = site(DAYS), site(DAYS), site(DAYS, codes=(1, 2))
    with pytest.raises(InputError, match="level"):
        curves(*mixed)
    assert "several-levels-censored" in {
        notice.code for notice in curves(*mixed, outcome=2).notices
    }


@pytest.mark.slow
def test_a_column_that_also_has_a_mean_keeps_the_checks_of_one():
    settings = {"medians": ["t"], "variables": {"twice": {"formula": "2 * t"}}}
    sites = [site(WITH_EARLY_DEATHS)] * 3
    assert not warned(run_study(sites, analysis="table1", **settings))
    with_a_mean = run_study(sites, analysis="table1", numeric=["twice"], **settings)
    assert warned(with_a_mean) == {"implausible"}


def test_a_site_that_checks_its_file_hears_what_the_study_would(cli, tmp_path):
    pd.DataFrame(site(WITH_EARLY_DEATHS)).to_csv(tmp_path / "a.csv", index=False)
    study = tmp_path / "study.toml"
    study.write_text('format = 1\nanalysis = "survival"\ntime = "t"\ny = "died"\n')
    checked = cli("check", tmp_path / "a.csv", "--study", study)
    assert "The file fits" in checked.stdout
    assert "far from" not in checked.stdout


@pytest.mark.slow
def test_the_advice_on_a_withheld_mean_works_and_medians_alone_make_the_table():
    stays = [*range(1, 10)] * 5
    sites = [
        site(times) | {"ward": [*range(len(times))]} for times in (stays, stays, [*stays, 412])
    ]
    withheld = run_study(sites, analysis="table1", columns=["t"], numeric=["t"])
    assert "means-withheld" in {notice.code for notice in withheld.notices}
    assert "`medians`" in " ".join(withheld.warnings + withheld.notes)
    (row,) = run_study(sites, analysis="table1", numeric=["t"], medians=["t"]).rows
    assert row.overall_median == np.median([*stays * 3, 412])


@pytest.mark.parametrize(
    ("name", "column", "sites"), [("lung.csv", "time", "inst"), ("ist.csv.gz", "TD", "COUNTRY")]
)
def test_public_times_get_no_warning(public_data, name, column, sites):
    frame = pd.read_csv(public_data / name, usecols=[column, sites]).dropna()
    times = [own.tolist() for _, own in frame.groupby(sites)[column]]
    assert not any(noticed(own, AS_TIME) for own in times)
    assert not are_apart(times, AS_TIME)


def followed(rng, n, mean, first, last):
    return np.ceil(np.minimum(rng.exponential(mean, n), rng.uniform(first, last, n)))


def after_surgery(rng, n):
    return np.where(rng.random(n) < 0.2, rng.integers(0, 30, n), followed(rng, n, 9000, 700, 1800))


TIMES = {
    "common events": lambda rng, n: followed(rng, n, 400, 300, 1500),
    "rare events": lambda rng, n: followed(rng, n, 15000, 900, 1100),
    "deaths after surgery": after_surgery,
}


@pytest.mark.slow
@pytest.mark.rates
@pytest.mark.parametrize("shape", TIMES)
def test_honest_times_seldom_alarm_and_faults_mostly_do(shape):
    rng = np.random.default_rng(0)
    sites = [TIMES[shape](rng, 30) for _ in range(100)]
    pairs = list(zip(sites[::2], sites[1::2], strict=True))
    rates = {
        "honest site": np.mean([bool(noticed(own, AS_TIME)) for own in sites]),
        "a third as long": np.mean([are_apart([a, b / 3], AS_TIME) for a, b in pairs]),
        "months": np.mean([are_apart([a, b / 30.4], AS_TIME) for a, b in pairs]),
        "999 six times": np.mean([bool(noticed([*a, *[999] * 6], AS_TIME)) for a, _ in pairs]),
    }
    print(shape, rates)
    assert max(rates["honest site"], rates["a third as long"]) <= 0.04
    assert min(rates["months"], rates["999 six times"]) >= 0.85


def test_a_last_row_of_sums_is_noticed_and_the_advice_leaves_it_out():
    summed = {"id": [*map(str, DAYS), "Total"], "t": [*DAYS, sum(DAYS)]}
    (issue,) = read(summed, Wanted(("t",), ("t",)), Reading()).issues
    assert issue.kind.code == "odd-row"
    without = read(summed, Wanted(("t",), ("t",)), Reading(totals=issue.labels))
    assert (without.weights.sum(), list(without.issues)) == (len(DAYS), [])
    assert not read({"t": [*DAYS, sum(DAYS) - 1]}, Wanted(), Reading()).issues


@pytest.mark.parametrize("outside", ["stop", "clip", "missing"])
def test_a_range_from_zero_does_not_hide_a_site_in_months(outside):
    months = [round(days / 30.44, 1) for days in DAYS]
    ranged = {"t": {"range": [0, 2000], "outside": outside}}
    assert warned(curves(site(DAYS), site(DAYS), site(months), variables=ranged)) == {
        "scaled-apart"
    }
    assert not warned(curves(site(DAYS), site(DAYS), site(DAYS), variables=ranged))


def test_a_range_cannot_aim_the_check_of_scale_at_the_lowest_records():
    usual = list(range(400, 600))
    sites = site(usual), site(usual), site([*range(1, 33), *range(1, 33), *usual])
    ranged = {"t": {"range": [0, 419], "outside": "missing"}}
    assert "scaled-apart" not in warned(curves(*sites, variables=ranged))
