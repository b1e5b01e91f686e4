"""One level in several spellings, several codes in one level, and values that are missing."""

from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fedchi2_flwr import InputError
from tests.data_issues.support import TABLE, assert_clean, codes, columns, file, lines, study

TWO = TABLE[:2]


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (["never", "former", "current"], ["never.", "former", "current"]),
        (["non-smoker", "former", "current"], ["Non smoker", "former", "current"]),
        (["ja", "nein", "unbekannt"], ["WAHR", "FALSCH", "unbekannt"]),
        ([1, 0, "refused"], [True, False, "refused"]),
        (["1-4", "5-9", "15-19"], ["01. Apr", "05. Sep", "15-19"]),
        (["1-4", "10-14", "15-19"], ["4-janv.", "oct.-14", "15-19"]),
        (["1-4", "5-9", "15-19"], ["1月4日", "5月9日", "15-19"]),
        (["1/2", "3/4", "15-19"], ["1/2/2026", "3/4/2026", "15-19"]),
        (["0.1", "0.2", "0.3"], ["0.10000000149011612", "0.2", "0.30000000000000004"]),
        (["male", "female", "unknown"], ["M", "F", "unknown"]),
        (["18-39", "40-64", "65+"], ["18–39", "40 – 64", "65+"]),
        (["e11.9", "i25.1", "i10"], ["E119", "I251", "i10"]),
        (["zürich", "bern", "genf"], ["ZÃ¼rich", "bern", "genf"]),
    ],
)
def test_twin_spellings_are_refused_until_aliases_join_them(usual, odd):
    sites = columns(usual), columns(usual), columns(odd)
    with pytest.raises(InputError, match=r"spelt in several ways.*aliases"):
        study(*sites)
    aliases = {str(a): b for a, b in zip(odd, usual, strict=True) if str(a) != str(b)}
    result = study(*sites, variables={"x": {"aliases": aliases}})
    assert (result.n, result.dof) == (3 * TABLE.sum(), 2)
    declared = list(dict.fromkeys(map(str, [*usual, *odd])))
    assert study(*sites, variables={"x": declared}).dof == len(declared) - 1


@pytest.mark.parametrize(
    "labels",
    [
        ["A+", "A-", "B+"],
        ["1.5", "15", "1-5"],
        ["<5", ">5", "5"],
        ["under 5", "5-9", "10-14"],
        ["i", "ii", "iii"],
        ["C", "C++", "C#"],
        ["-1", "0", "1"],
        ["1", "2", "5"],
        ["がん", "かん", "けん"],
    ],
)
def test_labels_that_only_resemble_each_other_pass(labels):
    assert_clean(study(columns(labels)))


@pytest.mark.parametrize("zero", ["5.4e-79", "5.3976E-79", 16.0**-65])
def test_the_zero_of_a_sas_transport_file_is_zero(zero):
    assert_clean(study(columns([0, 1, 2]), columns([zero, 1, 2]), columns(["0.0", 1, 2])))


@pytest.mark.parametrize(
    ("one", "other"), [(["f", "m"], [1, 2]), (["kyllä", "ei"], ["да", "нет"]), ("ab", "cd")]
)
def test_sites_with_separate_codes_are_pointed_out_in_any_language(one, other):
    result = study(columns(one), columns(other), columns(one))
    (notice,) = (n for n in result.notices if n.code == "coded-apart")
    assert sorted(map(set, notice.values["groups"]), key=sorted) == sorted(
        ({*map(str, one)}, {*map(str, other)}), key=sorted
    )


def test_a_site_whose_records_all_fall_under_other_is_pointed_out():
    variables = {"x": {"levels": ["f", "m"], "other": "other"}}
    assert codes(study(columns("fm"), columns("fm"), columns("12"), variables=variables)) == {
        "coded-apart"
    }


def test_accents_alone_get_a_warning():
    assert codes(study(columns(["genève", "bern"]), *[columns(["geneve", "bern"])] * 2)) == {
        "same-letters"
    }


@pytest.mark.parametrize(("one", "other"), [("T1a", "T1A"), ("250.1", "250.10"), ("mM", "mm")])
def test_distinct_codes_that_merge_are_pointed_out_wherever_they_are(one, other):
    apart = columns([one, "z"]), columns([other, "z"]), columns([one, "z"])
    for sites in (apart, [columns([one, other, "z"])]):
        assert codes(study(*sites)) == {"merged-spellings"}
        assert study(*sites, variables={"x": {"verbatim": True}}).dof == 2
    assert codes(study(*apart, variables={"x": [one, "z"]})) == {"merged-spellings"}


def test_house_styles_merge_in_silence():
    assert_clean(
        study(
            *(columns(x) for x in (["Yes", "No", 1], ["YES", "NO", "1.0"], ["yes", "no", "1.00"]))
        )
    )


@pytest.mark.parametrize("code", [-88, 99, 997, -1, 9])
def test_a_likely_missing_code_is_named_and_can_be_marked_for_one_column(code):
    site = columns([1, 2, code])
    (notice,) = (n for n in study(site).notices if n.code == "looks-missing")
    assert notice.values["labels"] == [str(code)]
    marked = study(site, variables={"x": {"missing": [code]}})
    assert_clean(marked, 3 * TWO)
    assert marked.excluded == 3 * TABLE[2].sum()


@pytest.mark.parametrize("code", ["-999", "-77.0", "9999"])
def test_a_sure_missing_code_under_edges_is_refused(code):
    site, cut = columns([35, 70, code]), {"edges": [60]}
    with pytest.raises(InputError, match=r"code for a missing value.*confirm=.*missing-codes"):
        study(site, variables={"x": cut})
    assert_clean(study(site, variables={"x": cut | {"missing": [code]}}), 3 * TWO)
    assert study(site, variables={"x": cut}, confirm=["missing-codes"]).n == 3 * TABLE.sum()


@pytest.mark.parametrize("code", [0, -1])
def test_a_possible_missing_code_under_edges_is_named(code):
    site = {"x": [*range(180, 280, 2), *[code] * 10], "y": ["u", "v"] * 30}
    result = study(site, variables={"x": {"edges": [230]}})
    assert codes(result) == {"maybe-missing"}
    assert f"('{code}')" in result.warnings[0]


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (range(-20, 20), -999),
        ([*range(20, 80), 1947], 999),
        ([*range(20, 80), -45], -99),
        (range(18, 40), 99.9),
    ],
)
def test_a_code_is_found_despite_outliers_and_negative_values(values, code):
    xs = [*values, *values, *[code] * 12]
    with pytest.raises(InputError, match=f"'{code}' looks like a code"):
        study({"x": xs, "y": ["u", "v"] * (len(xs) // 2)}, variables={"x": {"edges": [10]}})


def test_negative_measurements_are_no_codes():
    site = {"x": list(range(-99, 21)), "y": ["u", "v"] * 60}
    assert not codes(study(site, variables={"x": {"edges": [0]}}))


@pytest.mark.parametrize(("xs", "mark"), [([0, 1, 2], 0), ([97, 98, 99], 99)])
def test_a_shared_mark_that_is_a_value_elsewhere_is_named(xs, mark):
    site = columns(xs, np.array([[20, 20, 4]] * 3), ys=(5, 6, mark))
    (notice,) = (n for n in study(site, missing=[str(mark)]).notices if n.code == "mark-is-code")
    assert notice.values["column"] == "x"
    assert study(site, variables={"y": {"missing": [mark]}}).n == 360


@pytest.mark.parametrize(
    ("low", "high"), [("<10", ">=20"), ("≤ 9,5", "> 20"), ("<0.5", "90+"), ("＜5", "≥1e+03")]
)
def test_censored_values_are_binned_where_their_class_is_certain(low, high):
    variables = {"x": {"edges": [10, 20], "labels": ["low", "normal", "high"]}}
    result = study(columns([low, 15, high]), variables=variables)
    assert_clean(result)
    assert result.marginals[0].levels == ("low", "normal", "high")


@pytest.mark.parametrize("limit", ["<15", "<=10", ">19.9"])
@pytest.mark.parametrize("remedy", [{"aliases": 5}, {"aliases": "< 10"}, "missing", "other"])
def test_every_advice_for_an_uncertain_limit_works(limit, remedy):
    site, cut = columns([limit, 15, 25]), {"edges": [10, 20]}
    with pytest.raises(InputError, match="limits that an edge cuts through"):
        study(site, variables={"x": cut})
    settings = {"missing": [limit]} if remedy == "missing" else {"other": "censored"}
    if isinstance(remedy, dict):
        settings = {"aliases": {limit: remedy["aliases"]}}
    result = study(site, variables={"x": cut | settings})
    assert result.n == 3 * TABLE[remedy == "missing" :].sum()


@pytest.mark.parametrize("empty", ["", None, " "])
@pytest.mark.parametrize("declared", [{}, {"levels": ["a", "b", "unknown"]}])
def test_an_alias_can_make_a_level_of_empty_cells(empty, declared):
    variables = {"x": {"aliases": {"": "unknown"}, **declared}}
    assert_clean(study(columns(["a", "b", empty]), variables=variables))


@pytest.mark.parametrize("declared", [{}, {"levels": [1, 5]}, {"edges": [3]}])
def test_an_alias_to_nothing_leaves_records_out(declared):
    variables = {"x": {"aliases": {"refused": ""}, **declared}}
    assert_clean(study(columns([1, 5, "Refused"]), variables=variables), 3 * TWO)


GRADES = ["Low", "Medium", "High"]


@pytest.mark.parametrize(
    ("x", "levels"),
    [
        (pd.Categorical(columns(GRADES)["x"], ["None", *GRADES], ordered=True), GRADES),
        (pd.cut(columns([2, 7, 50])["x"], [0, 5, 10, 100]), ["(0, 5]", "(5, 10]", "(10, 100]"]),
        (pl.Series(columns(GRADES)["x"], dtype=pl.Enum(GRADES)), GRADES),
        (
            pd.Categorical(columns(["aa", "Aa", "AA"])["x"], ["aa", "Aa", "AA"], True),
            ["aa", "Aa", "AA"],
        ),
    ],
)
def test_an_ordered_category_keeps_its_order_and_spelling(x, levels):
    library = pl if isinstance(x, pl.Series) else pd
    result = study(library.DataFrame({"x": x, "y": columns("abc")["y"]}))
    assert_clean(result)
    assert list(result.marginals[0].levels) == levels


@pytest.mark.parametrize(
    "x",
    [
        columns([1, 2, pd.NA])["x"],
        columns(["a", "b", pd.NaT])["x"],
        np.ma.masked_equal(columns([1, 2, 3])["x"], 3),
        np.array(columns(["2026-01-01", "2026-01-02", "NaT"])["x"], "datetime64[ns]"),
        pd.array(columns([1.5, 2.5, None])["x"], dtype="Float32"),
    ],
)
def test_every_librarys_missing_value_is_missing(x):
    assert_clean(study({"x": x, "y": columns("abc")["y"]}), 3 * TWO)


def test_durations_are_read_alike_and_nested_values_are_named():
    site = columns([timedelta(days=n, hours=1) for n in (0, 1, 2)])
    pl.DataFrame(site).write_parquet("site.parquet")
    assert_clean(study("site.parquet", pd.DataFrame(site), site))
    with pytest.raises(InputError, match="nested values"):
        study(pl.DataFrame(columns([[1], [2], [3]])))


@pytest.mark.parametrize("midnight", ["{} 00:00:00", "{}T00:00:00.000000", "{}T00:00"])
def test_a_midnight_timestamp_is_its_date(midnight):
    days = ["2026-01-13", "2026-01-14", "2026-01-15"]
    stamped = file("x,y", *lines([midnight.format(day) for day in days]))
    assert_clean(study(stamped, columns(days), columns(pd.to_datetime(days))))
