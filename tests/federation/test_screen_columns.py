"""Each phrase by which the approval screen defines a column says how its cells are counted."""

from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr.screen_sentences import Sentence
from fedchi2_flwr.study.variables import Variable
from tests.support.patients import as_files
from tests.support.protocols import RESULT, Federated

RULES = 'methods = ["exact", "table"]\nrequire-approval = true\n'
# Each value has another number of records, and no two sets of values have the same.
CELLS = {
    "code": ["a", "A", "b", "c", ""],
    "number": ["1", "2", "3", "4", "5"],
    "note": ["a cough", "no fever", "cough and fever", "well", "well"],
}
RECORDS = [3, 6, 12, 24, 48]
# A column, its definition, the screen's words, and the records at each level.
PHRASES = {
    "levels": (
        "code",
        {"levels": ["a", "b", "c"]},
        "the categories 'a', 'b' and 'c'.",
        [9, 12, 24],
    ),
    "aliases": (
        "code",
        {"levels": ["a", "b"], "aliases": {"c": "a", "": "b"}},
        "an empty cell counts as 'b'; 'c' counts as 'a'.",
        [33, 60],
    ),
    "missing": (
        "code",
        {"levels": ["a", "b"], "missing": ["c"]},
        "'c' counts as missing.",
        [9, 12],
    ),
    "other": ("code", {"levels": ["b"], "other": "z"}, "any other value counts as 'z'.", [12, 33]),
    "verbatim": (
        "code",
        {"levels": ["A", "a", "b", "c"], "verbatim": True},
        "spelling must match exactly.",
        [6, 3, 12, 24],
    ),
    "edges": ("number", {"edges": [3]}, "the categories '< 3' and '≥ 3'.", [9, 84]),
    "exact edges": (
        "number",
        {"edges": [3.00000000000001]},
        "cut at exactly 3.00000000000001.",
        [21, 72],
    ),
    "labels": (
        "number",
        {"edges": [3], "labels": ["high", "low"]},
        "'high' and 'low'; which stand for '< 3' and '≥ 3'.",
        [9, 84],
    ),
    "range": (
        "number",
        {"edges": [3], "range": [2, 4], "outside": "missing"},
        "a number outside 2 to 4 counts as missing.",
        [6, 36],
    ),
    "formula": (
        "new",
        {"formula": "number * 2", "edges": [5]},
        "derived from the site's 'number', by the formula 'number * 2'; the categories",
        [9, 84],
    ),
}


@pytest.fixture
def sites():
    frame = pd.DataFrame(CELLS).loc[lambda own: own.index.repeat(RECORDS)]
    frame = frame.assign(arm="all", half=["left", "right"] * 46 + ["left"], site=[0, 1, 2] * 31)
    return Federated(Path("sites"), as_files(frame), RULES)


def table_1(name, definition):
    variables = {"arm": ["all"], name: definition}
    return {
        "analysis": "table1",
        "y": "arm",
        "columns": [name],
        "variables": variables,
        "min_cell": 0,
    }


@pytest.mark.parametrize("case", PHRASES)
def test_a_phrase_says_what_is_counted(sites, case):
    name, definition, phrase, counts = PHRASES[case]
    study = table_1(name, definition)
    lines = sites.approval_screen(**study).splitlines()
    (line,) = (line for line in lines if line.startswith(f"- {name!r}:"))
    assert phrase in line
    (row,) = sites.run(**study).rows
    assert [count for (count,) in row.counts] == counts


@pytest.mark.slow
def test_a_column_without_categories_publishes_every_value(sites):
    study = table_1("code", {})
    assert "'code': every value that occurs at any site is published" in sites.approval_screen(
        **study
    )
    assert sites.run(**study).rows[0].levels == ("a", "b", "c")


@pytest.mark.slow
def test_a_range_stops_the_run_only_for_a_number_outside_it(sites):
    study = table_1("number", {"range": [1, 4]})
    assert "a number outside 1 to 4 stops the run." in sites.approval_screen(**study)
    assert "'number'" in sites.outcome(**study)
    assert sites.outcome(**table_1("number", {"range": [1, 5]})) == RESULT


@pytest.mark.slow
def test_a_column_that_chooses_the_records(sites):
    study = table_1("code", ["a", "b", "c"]) | {"where": ["number >= 2", "code != c"]}
    screen = sites.approval_screen(**study)
    assert "'c'; also used to choose the records." in screen
    assert "'number': used to choose the records." in screen
    assert "Only the subgroup with number >= 2 and code != c." in screen
    assert sites.run(**study).n == 6 + 12


@pytest.mark.slow
def test_free_text_is_searched_for_each_term(sites):
    variables = {"note": {"vocabulary": ["cough", "fever"]}, "half": ["left", "right"]}
    study = {"analysis": "screen", "y": "half", "columns": ["note"], "variables": variables}
    assert "free text, searched for each of 'cough' and 'fever'." in sites.approval_screen(**study)
    tests = sites.run(**study, method="table").tests
    assert [sum(test.table.counts[1]) for test in tests] == [3 + 12, 6 + 12]


@pytest.mark.slow
def test_a_value_outside_the_categories_can_count_as_missing(sites):
    study = {"x": "code", "y": "half", "variables": {"code": ["a", "b"], "half": ["left", "right"]}}
    assert Sentence.UNDECLARED().text not in sites.approval_screen(**study)
    assert "'code'" in sites.outcome(**study)
    assert Sentence.UNDECLARED().text in sites.approval_screen(**study, drop_undeclared=True)
    assert sites.run(**study, drop_undeclared=True).n == 9 + 12


@pytest.mark.slow
def test_a_formula_is_missing_where_an_input_is_or_it_is_undefined(sites):
    study = table_1("new", {"formula": "1 / (number - 2)", "edges": [0]}) | {"missing": ["4"]}
    assert Sentence.FORMULA_MISSING().text in sites.approval_screen(**study)
    assert sites.run(**study).rows[0].missing == 6 + 24


@pytest.mark.slow
def test_a_trend_has_the_scores_that_are_shown(sites):
    code = {"levels": ["a", "b", "c"], "scores": [0, 5, 2], "aliases": {"": "a"}}
    study = {"x": "code", "y": "old", "trend": True}
    study["variables"] = {"code": code, "old": {"formula": "number >= 4"}}
    assert "scored 0.0, 5.0, 2.0." in sites.approval_screen(**study)
    scores, is_old = np.repeat([[0, 0, 5, 2, 0], [0, 0, 0, 1, 1]], RECORDS, axis=1)
    expected = np.corrcoef(scores, is_old)[0, 1] * np.sqrt(sum(RECORDS) - 1)
    assert sites.run(**study).z == pytest.approx(expected)


def test_no_setting_of_a_column_lacks_a_phrase():
    """A new field of `Variable` needs words on the screen, and a test of them."""
    tested = {key for _, definition, _, _ in PHRASES.values() for key in definition}
    tested |= {"name", "vocabulary", "numeric", "scores"}
    assert {field.encode_name for field in msgspec.structs.fields(Variable)} == tested
