"""Marks for a missing value that no short list holds: placeholder dates, and words of any kind."""

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import run_study
from fedchi2_flwr.study import lookalikes

WARNINGS = {"mark-counted", "looks-missing", "group-looks-missing"}
STARTS = pd.date_range("2020-03-01", periods=60)
ENDS = STARTS + pd.to_timedelta(np.arange(60) % 9 + 1, unit="D")
STAY = {"stay": {"formula": "days_between(start, end)", "numeric": True}}
USES_OF_A_DATE = {
    "a difference": {"columns": ["stay"], "variables": STAY},
    "a bound": {"where": ["end >= 2020-03-20"]},
    "another day": {"where": ["end != 2020-03-20"]},
    "two columns": {"columns": ["later"], "variables": {"later": {"formula": "end > start"}}},
}


def table1(records, **settings):
    site = pd.DataFrame(records)
    site["arm"] = np.resize(["a", "b"], len(site))
    site["ward"] = np.resize(["east", "east", "west"], len(site))
    return run_study([site] * 3, analysis="table1", **{"y": "arm", "columns": ["ward"], **settings})


def warned(result):
    return {notice.values["column"] for notice in result.notices if notice.code in WARNINGS}


def stays(*odd_ends):
    ends = [*odd_ends, *ENDS.strftime("%Y-%m-%d")[len(odd_ends) :]]
    return {"start": STARTS.strftime("%Y-%m-%d"), "end": ends}


@pytest.mark.parametrize("use", USES_OF_A_DATE)
def test_a_placeholder_date_is_named_in_every_use(use):
    assert warned(table1(stays("9999-12-31"), **USES_OF_A_DATE[use])) == {"end"}
    assert not warned(table1(stays(), **USES_OF_A_DATE[use]))


@pytest.mark.parametrize("day", ["0001-01-01", "1899-12-30", "1970-01-01", "1920-03-14"])
def test_the_advice_on_a_placeholder_date_works(day):
    settings = USES_OF_A_DATE["a difference"]
    assert warned(table1(stays(day, day), **settings)) == {"end"}
    assert not warned(table1(stays(day, day), confirm=["missing-codes"], **settings))
    result = table1(stays(day, day), missing=[day], **settings)
    assert not warned(result)
    # So few are missing that the mean is rounded.
    expected = np.mean((ENDS - STARTS).days[2:])
    assert result.rows[0].overall_mean == pytest.approx(expected, abs=0.02)


def test_somebody_may_be_born_on_day_0():
    births = [f"{year}-01-01" for year in range(1925, 2005)]
    assert not warned(table1({"born": births}, where=["born < 1990-01-01"]))


def test_an_alias_cannot_test_for_a_date():
    aliased = {"end": {"aliases": {"2020-03-02": "9999-12-31"}}}
    assert not warned(table1(stays(), variables=aliased, **USES_OF_A_DATE["a bound"]))


@pytest.mark.parametrize(
    "mark", ["n.a.", "<NA>", "\\N", "--", ".a", "(blank)", "Unknown", "k.A.", "ND", "9", "okänt"]
)
def test_a_mark_is_named_as_a_group_and_under_a_negation(mark):
    answers = {"smoker": ["yes"] * 25 + ["no"] * 25 + [mark] * 10}
    assert warned(table1(answers, y="smoker")) == {"smoker"}
    assert warned(table1(answers, where=["smoker != yes"])) == {"smoker"}
    result = table1(answers, where=["smoker != yes"], missing=[mark])
    assert not warned(result)
    assert result.n == 3 * answers["smoker"].count("no")


def test_unknown_is_left_alone_in_a_row_and_where_it_is_declared():
    levels = ["white", "black", "asian", "Unknown"]
    races = {"race": np.repeat(levels, 15)}
    assert not warned(table1(races, columns=["race"]))
    assert warned(table1(races, y="race")) == {"race"}
    assert not warned(table1(races, y="race", variables={"race": levels}))


@pytest.mark.parametrize(
    "labels",
    [
        ["nd", "sd", "mn"],
        ["yes", "no", "former"],
        ["male", "female", "non-binary"],
        ["0", "1", "2"],
        ["--", "+", "++"],
        ["na+", "k+", "cl-"],
        ["under 7", "7", "over 7"],
    ],
)
def test_honest_labels_are_left_alone(labels):
    assert not lookalikes.like_no_answer(labels)
