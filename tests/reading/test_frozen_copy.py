"""A stored copy must give each study what the plain reader gives it, refusals included."""

import io
from collections import Counter
from datetime import date
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

from fedchi2_flwr.errors import RecordsError
from fedchi2_flwr.reading import copy_file, frozen_copy, layout
from fedchi2_flwr.reading.frozen_copy import FrozenCopy
from fedchi2_flwr.reading.reader import read_at_site
from fedchi2_flwr.reading.records import Wanted
from fedchi2_flwr.study.origin import Reading


def stored(source, reading, allowed):
    file = io.BytesIO()
    copy_file.write(file, FrozenCopy.read(source, reading, allowed), b"{}")
    return lambda wanted: copy_file.read(file, wanted.names).select(wanted)


def typed(value):
    return type(value), str(value), getattr(value, "code", None)


def meaning(read, wanted):
    """Return all that a study can see of its records."""
    try:
        records = read(wanted)
    except RecordsError as error:
        return error.fault, error.column, str(error)
    views = []
    for column in records.columns:
        numbers = [None] * len(column.codes) if column.stored is None else column.stored
        values = [typed(column.values[code]) for code in column.codes]
        views.append(zip(column.text, numbers, values, strict=True))
    rows = Counter()
    for weight, *cells in zip(records.weights, *views, strict=True):
        rows[tuple(cells)] += weight
    columns = [
        (column.name, list(map(typed, column.order)), column.notation, column.is_stored_numbers)
        for column in records.columns
    ]
    settings = records.decimal, records.point_is_decimal, records.confirmed, records.at_site
    return rows, columns, settings, set(records.issues), set(records.totals), records.notes


def assert_same_meaning(source, allowed, **settings):
    """Compare every study of up to two columns, as labels and as numbers. Return the outcomes."""
    reading = Reading(**settings)
    from_copy = stored(source, reading, allowed)
    outcomes = []
    for names in (*combinations(allowed, 1), *combinations(allowed, 2)):
        for wanted in (Wanted(names), Wanted(names, names)):
            expected = meaning(lambda own: read_at_site(source, reading, own, allowed), wanted)
            assert meaning(from_copy, wanted) == expected, wanted
            outcomes.append(expected)
    return repr(outcomes)


COUNTS = "sex,smokes,deaths\nf,no,22\nf,yes,18\nm,no,17\nm,yes,23\n"
VISITS = "".join(f"P{n // 3:04},{n % 3},{'ab'[n % 2]},{'fm'[n // 3 % 2]}\n" for n in range(60))
TEXT_FILES = {
    "UNNAMED_COUNTS": (COUNTS, ("sex", "smokes", "deaths"), {}),
    "named like counts": (COUNTS.replace("deaths", "n"), ("sex", "smokes", "n"), {}),
    "MAYBE_COUNTS": (COUNTS + "f,no,31\nf,yes,9\nm,no,12\nm,yes,40\n", ("sex", "smokes"), {}),
    "TotalLabel": (COUNTS + "Total,Total,80\n", ("sex", "smokes"), {"weight": "deaths"}),
    "REPEATED_IDS": ("patient_id,visit,arm,sex\n" + VISITS, ("arm", "sex", "patient_id"), {}),
    "ODD_ROW": ("x,y,z\n" + "a,b,c\nd,e,f\n" * 15 + "Gesamt,30,c\n", ("x", "y", "z"), {}),
    "MERGED_CELLS": ("ward,pain\nA,yes\n,no\n,no\nB,yes\n,no\n", ("ward", "pain"), {}),
    "NO_COLUMN": ("x;y\n1,5;a\n2,5;b\n", ("x", "y", "z"), {"decimal": ","}),
    "no records": ("x,y\n", ("x", "y"), {}),
}


@pytest.mark.parametrize("sign", TEXT_FILES)
def test_the_signs_of_a_misread_file_are_kept_for_the_studies_that_they_concern(sign):
    text, allowed, settings = TEXT_FILES[sign]
    Path("site.csv").write_text(text)
    outcomes = assert_same_meaning("site.csv", allowed, **settings)
    assert " " in sign or sign in outcomes


def test_a_column_of_measurements_is_no_category(monkeypatch):
    for module in (copy_file, frozen_copy, layout):
        monkeypatch.setattr(module, "MOST_VALUES", 20)
    Path("site.csv").write_text("x,y\n" + "".join(f"{n / 7},a\n" for n in range(30)))
    assert "UNRELEASABLE" in assert_same_meaning("site.csv", ("x", "y"))


def test_a_mapping_is_applied():
    Path("site.csv").write_text("GESCHL,dose,seen\n1,0.5 g,01/03/2024\n2,1 g,02/03/2024\n")
    Path("map.toml").write_text(
        "format = 1\n[columns]\nsex = { from = 'GESCHL', codes = { 1 = 'male', 2 = 0 } }\n"
        "dose = { suffix = 'g', factor = 1000 }\nseen = { date-format = '%d/%m/%Y' }\n"
    )
    assert "male" in assert_same_meaning("site.csv", ("sex", "dose", "seen"), mapping="map.toml")


def test_stored_types_are_kept():
    frame = pd.DataFrame(
        {
            "short": np.array([5.7, np.nan, 0.1], np.float32),
            "long": pd.array([2**60 + 1, None, 3], "Int64"),
            "day": [date(2024, 3, 1), None, date(1999, 1, 2)],
            "stage": pd.Categorical(["II", "I", None], ["I", "II", "III"], ordered=True),
            "mixed": [1.125, "1.125", True],
        }
    )
    assert_same_meaning(frame, tuple(frame))


def test_value_labels_are_kept():
    pyreadstat = pytest.importorskip("pyreadstat")
    frame = pd.DataFrame({"age": [30.0, 90, 55, None], "sex": [1.0, 2, 1, 2]})
    labels = {"age": {90: "90 or older"}, "sex": {1: "male", 2: "female"}}
    pyreadstat.write_sav(frame, "site.sav", variable_value_labels=labels)
    assert "LabelledCode" in assert_same_meaning("site.sav", ("age", "sex"))


def test_a_sheets_merged_cells_stop_only_the_studies_of_their_column():
    with xlsxwriter.Workbook("site.xlsx") as book:
        sheet = book.add_worksheet()
        rows = ("ward", "dose", "pain"), ("A", 1.5), (None, "<5", "no"), ("B", 2, "no")
        for line, row in enumerate(rows):
            sheet.write_row(line, 0, row)
        sheet.merge_range("A2:A3", "A")
        sheet.write_formula("C2", "=NA()", value="#N/A")
    outcomes = assert_same_meaning("site.xlsx", ("ward", "dose", "pain"))
    assert "cells are merged" in outcomes
    assert "ERROR_CELLS" in outcomes
