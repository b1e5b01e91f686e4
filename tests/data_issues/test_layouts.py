"""Rows that are no records, files that are counts, and what a spreadsheet hides."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from fedchi2_flwr import InputError, run_study
from tests.data_issues.support import TABLE, assert_clean, codes, columns, file, lines, study

CELLS = [(x, y, int(TABLE[i, j])) for i, x in enumerate("abc") for j, y in enumerate("uv")]


def rows(cells):
    return [",".join(map(str, row)) for row in cells]


@pytest.mark.parametrize(
    ("extra", "suffix"),
    [
        (["Welches Geschlecht haben Sie?,Rauchen Sie?"], ""),
        (["性別,喫煙", "Q1,Q2"], ""),
        (["group,answer,mg/dL"], ",5.5"),
        ([",,kg"], ",70"),
    ],
)
def test_a_second_header_is_refused_until_it_is_skipped(extra, suffix):
    path = file("x,y" + ",z" * bool(suffix), *extra, *(row + suffix for row in lines()))
    for source in (path, pd.read_csv(path), pl.read_csv(path)):
        with pytest.raises(InputError, match=f"second header.*skip_rows={len(extra)}"):
            study(source)
        assert_clean(study(source, skip_rows=len(extra)))
    assert study(path, skip_rows=0).n == 3 * (TABLE.sum() + len(extra) * (extra != [",,kg"]))


def test_import_ids_are_skipped_with_a_note():
    path = file("x,y", '"Two\nlines?",Why?', '"{""Id"":1}","{""Id"":2}"', *lines())
    for source in (path, pd.read_csv(path)):
        assert_clean(result := study(source))
        assert "header rows were skipped" in result.notes[0]


@pytest.mark.parametrize("first", ["rare,u", "NA,?", "a,rare"])
def test_an_unusual_first_record_is_a_record(first):
    assert study(file("x,y", first, *lines())).n == 3 * (TABLE.sum() + 1)


@pytest.mark.parametrize(
    ("extra", "label"),
    [
        ([("Insgesamt", "u", 69), ("Insgesamt", "v", 50)], "Insgesamt"),
        ([("_T", "u", 70), ("_T", "v", 50)], "_T"),
        ([(x, "合計", int(n)) for x, n in zip("abc", TABLE.sum(axis=1), strict=True)], "合計"),
        ([("a or b", "u", 39), ("a or b", "v", 41)], "a or b"),
    ],
)
def test_totals_are_found_by_their_arithmetic(extra, label):
    place = 4 if label == "a or b" else 0 if label == "_T" else 6
    path = file("x,y,k", *rows([*CELLS[:place], *extra, *CELLS[place:]]))
    with pytest.raises(InputError, match=rf'totals of other rows.*totals=\["{label}"\]'):
        study(path, weight="k")
    assert_clean(study(path, weight="k", totals=[label]))
    assert_clean(study(path, weight="k", missing=[label]))
    assert study(path, weight="k", confirm=["totals"]).n > 3 * TABLE.sum()


def test_totals_are_found_in_a_column_that_is_not_tested():
    ages = [
        (x, y, age, k)
        for x, y, n in CELLS
        for age, k in (("young", 5), ("old", n - 5), ("tous", n))
    ]
    path = file("x,y,age,k", *rows(ages))
    with pytest.raises(InputError, match="'tous' in column 'age'"):
        study(path, weight="k")
    assert_clean(study(path, weight="k", totals=["tous"]))


def test_large_totals_that_include_unlisted_records_get_a_warning():
    cells = [*((x, y, 1000 * n) for x, y, n in CELLS), ("T", "u", 70_400), ("T", "v", 51_100)]
    assert codes(study(file("x,y,k", *rows(cells)), weight="k")) == {"maybe-totals"}


@pytest.mark.slow
def test_ordinary_counts_are_rarely_taken_for_totals():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(150):
        shape = rng.integers(2, 6, 2)
        shares = np.outer(*(rng.dirichlet(np.full(side, 4)) for side in shape))
        table = rng.poisson(shares * rng.choice([200, 2000])) + 1
        site = {"x": [], "y": [], "k": []}
        for (i, j), n in np.ndenumerate(table):
            site["x"].append(f"r{i}"), site["y"].append(f"c{j}"), site["k"].append(n)
        try:
            empty = {"x": [], "y": [], "k": []}
            alarms += "maybe-totals" in codes(
                study(site, empty, empty, weight="k", method="table", pvalue="asymptotic")
            )
        except InputError:
            alarms += 1
    assert alarms <= 3


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("x,y,OBS_VALUE,UNIT", [(*cell, "persons") for cell in CELLS]),
        ("Anzahl,x,y,Anteil", [(n, x, y, n / 119) for x, y, n in CELLS]),
        ("x,x code,y,décès", [(x, ord(x), y, n) for x, y, n in CELLS]),
        (
            "year,x,y,件数",
            [(t, x, y, k) for x, y, n in CELLS for t, k in ((2025, 4), (2026, n - 4))],
        ),
    ],
)
def test_a_file_of_counts_is_recognised_by_its_shape(header, cells):
    path = file(header, *rows(cells))
    name = next(n for n in header.split(",") if n in ("OBS_VALUE", "Anzahl", "décès", "件数"))
    with pytest.raises(InputError, match=f'weight="{name}"'):
        study(path)
    assert_clean(result := study(path, weight=name))
    assert "as many records as its weight" in result.notes[0]
    assert study(path, weight="").n == 3 * len(cells)


@pytest.mark.parametrize("mark", ["<5", "*", "Suppressed"])
def test_a_suppressed_count_does_not_hide_a_file_of_counts(mark):
    path = file("x,y,Tote", *rows(CELLS[:-1]), f"c,v,{mark}")
    with pytest.raises(InputError, match="'Tote' looks like counts"):
        study(path)
    with pytest.raises(InputError, match="suppressed count"):
        study(path, weight="Tote")


def test_a_histogram_of_counts_is_recognised():
    with pytest.raises(InputError, match="'Spender' looks like counts"):
        run_study([file("x,Spender", "O,44", "A,42", "B,10", "AB,4")] * 3, analysis="fit", x="x")


@pytest.mark.parametrize(("low", "high", "ids"), [(900, 90_000, True), (25, 400, False)])
def test_survey_weights_are_refused_unless_confirmed(low, high, ids):
    weights = np.random.default_rng(0).integers(low, high, TABLE.sum())
    site = columns("abc") | {"w": weights} | ({"id": range(len(weights))} if ids else {})
    with pytest.raises(InputError, match=r'survey weights.*confirm=\["weights"\]'):
        study(site, weight="w")
    assert study(site, weight="w", confirm=["weights"]).n == 3 * weights.sum()


def test_a_large_table_of_large_counts_is_no_survey():
    table = np.random.default_rng(0).integers(500, 900, (8, 7))
    path = file("x,y,k", *(f"r{i},c{j},{n}" for (i, j), n in np.ndenumerate(table)))
    assert_clean(study(path, weight="k"), 3 * table)


def test_adults_own_weights_are_refused(public_data):
    with pytest.raises(InputError, match="survey weights"):
        study(public_data / "adult.csv.gz", x="sex", y="race", weight="fnlwgt")


@pytest.mark.parametrize("order", ["by patient", "by visit", "shuffled"])
@pytest.mark.parametrize(
    ("name", "form"), [("Fallnummer", "{}"), ("患者", "P{:04}"), ("pat_id", "{}")]
)
def test_several_rows_for_one_person_get_a_warning(order, name, form):
    rng = np.random.default_rng(0)
    people = pd.DataFrame(columns("abc")).sample(frac=1, random_state=0)
    people[name] = [form.format(number) for number in range(len(people))]
    visits = pd.concat([people.assign(visit=visit) for visit in (1, 2, 3)])
    visits["pulse"] = rng.integers(50, 110, len(visits))
    if order != "by visit":
        visits = visits.sample(frac=1, random_state=0).drop(columns="visit")
    if order == "by patient":
        visits = visits.sort_values(name)
    assert codes(result := study(visits)) == {"repeated-ids"}
    assert repr(name) in result.warnings[0]
    assert not codes(study(visits, confirm=["repeated-ids"]))


def test_a_file_sorted_by_age_has_no_repeated_people():
    ages = np.sort(np.random.default_rng(0).integers(20, 80, TABLE.sum()))
    assert_clean(study(columns("abc") | {"age": ages, "decade": ages // 10, "old": ages > 64}))


@pytest.mark.parametrize("weighted", [False, True])
def test_merged_cells_saved_as_text_get_a_warning_and_can_be_filled(weighted):
    full = rows(CELLS) if weighted else lines()
    blanked = [row[1:] if i and full[i - 1][0] == row[0] else row for i, row in enumerate(full)]
    path, reading = file("x,y" + ",k" * weighted, *blanked), {"weight": "k" * weighted}
    assert "merged-cells" in codes(run_study([path] * 3, analysis="fit", x="x", **reading))
    for source in (path, pd.read_csv(path), pl.read_csv(path)):
        assert_clean(study(source, fill_down=["x"], **reading))


def workbook(change=lambda sheet: None, xs="abc"):
    with xlsxwriter.Workbook("site.xlsx") as book:
        old, sheet = book.add_worksheet("Old"), book.add_worksheet("Data")
        for line, row in enumerate([("x", "y"), *zip(*columns(xs).values(), strict=True)]):
            sheet.write_row(line, 1, row)
            if line < 50:
                old.write_row(line, 0, row)
        sheet.activate()
        old.hide()
        change(sheet)
    return "site.xlsx"


def test_a_hidden_sheet_is_read_only_by_name():
    assert_clean(study(workbook()))
    assert study(workbook(), sheet="Old").n == 3 * 49


@pytest.mark.parametrize("options", [{"hidden": True}, {"hidden": True, "level": 1}])
def test_hidden_rows_get_a_warning_until_the_site_chooses(options):
    path = workbook(
        lambda sheet: [sheet.set_row(line, None, None, options) for line in range(1, 6)]
    )
    assert codes(study(path)) == {"hidden-rows"}
    assert_clean(study(path, hidden_rows="count"))
    assert_clean(study(path, hidden_rows="skip"), 3 * (TABLE - [[5, 0], [0, 0], [0, 0]]))


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#DIV/0!"])
def test_cells_with_an_error_get_a_warning(error):
    result = study(workbook(lambda sheet: sheet.write_formula(1, 1, "=NA()", None, error)))
    assert (codes(result), result.excluded) == ({"error-cells"}, 3)
    assert_clean(study(workbook(lambda sheet: sheet.write_formula(1, 4, "=NA()", None, error))))


def test_the_decimal_mark_applies_to_text_only():
    doses, cut = [1.125, 2.25, 1125], {"x": {"edges": [2, 1000], "range": [0, 2000]}}
    pl.DataFrame(columns(doses), strict=False).write_parquet("site.parquet")
    text = columns(["1,125", "2,25", "1.125"])
    for typed in (workbook(xs=doses), "site.parquet", pd.DataFrame(columns(doses))):
        assert_clean(study(typed, typed, text, decimal=",", variables=cut))
    assert_clean(study(workbook(xs=[1.125, "2,25", "1.125"]), decimal=",", variables=cut))


@pytest.mark.parametrize(
    "extra", [["Response,Response"], ["Sex?,Smokes?", "Q1,Q2", "text,text2", "p1,p2"]]
)
def test_the_advice_covers_every_row_of_a_second_header(extra):
    with pytest.raises(InputError, match=f"`skip_rows={len(extra)}`;"):
        study(file("x,y", *extra, *lines()))


def test_a_footer_gets_a_warning_and_can_be_left_out():
    path = file("x,y", *lines(), "Gesamt,119")
    assert "odd-row" in codes(study(path))
    assert_clean(study(path, totals=["Gesamt"]))


@pytest.mark.parametrize("labels", [["Gesamt"], ["Summe a", "Summe b", "Summe c"]])
def test_totals_with_labels_of_their_own_are_found(labels):
    cells = [*CELLS, ("Gesamt", "Gesamt", 119)]
    if len(labels) > 1:
        sums = [(x, f"Summe {x}", n) for x, n in zip("abc", TABLE.sum(axis=1), strict=True)]
        cells = sorted([*CELLS, *sums], key=lambda cell: cell[0])
    path = file("x,y,k", *rows(cells))
    with pytest.raises(InputError, match=r"totals=\[" + ", ".join(f'"{x}"' for x in labels)):
        study(path, weight="k")
    assert_clean(study(path, weight="k", totals=labels))


def test_a_two_to_one_to_one_trial_has_no_totals():
    cells = [
        ("a", "u", 62),
        ("a", "v", 138),
        ("b", "u", 30),
        ("b", "v", 70),
        ("c", "u", 31),
        ("c", "v", 69),
    ]
    assert not codes(study(file("x,y,k", *rows(cells)), weight="k"))


@pytest.mark.parametrize("cells", [[*CELLS[1:], ("d", "u", 5)], [*CELLS, *CELLS]])
def test_sparse_or_stacked_counts_get_a_warning(cells):
    assert "maybe-counts" in codes(study(file("x,y,Anzahl", *rows(cells))))


def test_blank_rows_are_no_records_in_any_source():
    path, both = file("x,y", *lines(), *[","] * 30), {c: {"aliases": {"": "none"}} for c in "xy"}
    for source in (path, pd.read_csv(path), pl.read_csv(path)):
        assert_clean(study(source, variables=both))


def test_dates_and_postcodes_are_no_people():
    rng, site = np.random.default_rng(0), columns("abc")
    days, postcodes = np.sort(rng.integers(10, 29, 119)), rng.integers(8000, 8030, 119)
    assert_clean(study(site | {"admitted": [f"2026-03-{day}" for day in days]}))
    assert_clean(study(site | {"postcode": postcodes, "town": postcodes % 7}))


def test_a_footer_or_a_total_that_is_a_stored_number_gets_its_warning():
    site = columns("abc")
    with_a_footer = {"x": [*site["x"], "Gesamt"], "y": [*site["y"], 119]}
    assert "odd-row" in codes(study(with_a_footer))
    cells = [*((ord(x), y, 1000 * n) for x, y, n in CELLS), (0, "u", 70_400), (0, "v", 51_100)]
    counts = dict(zip("xyk", zip(*cells, strict=True), strict=True))
    assert "maybe-totals" in codes(study(counts, weight="k"))
