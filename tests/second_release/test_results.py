"""Every analysis still gives the released answer, and a stored result is shown as it was."""

import json

import pytest

from fedchi2_flwr import result_from_json
from tests.release_0_1.comparison import identical
from tests.second_release import analyses, comparison, hidden_cells
from tests.second_release.analyses import CASES
from tests.second_release.comparison import corrected, differences
from tests.second_release.workspace import RECORDED, recorded


def stored(name):
    return RECORDED / "results" / f"{name}.json"


@pytest.mark.parametrize("name", CASES)
def test_json(name):
    case, old = CASES[name], json.loads(stored(name).read_bytes())
    new = analyses.result_of(case)
    if changed := comparison.CORRECTED_RESULTS.get(name):
        assert new["statistic"] == pytest.approx(old["statistic"], abs=new["resolution"])
        old = {key: value for key, value in old.items() if key not in changed}
    if name in comparison.DISCLOSED_APART:
        for part in (old, *old["results"]):
            del part["disclosure"], part["summary"]
    if name == comparison.WITH_HIDDEN_CELLS:
        new["rows"] = list(map(hidden_cells.filled_in, old["rows"], new["rows"]))
    assert differences(old, new, case.close, case.random) == []


@pytest.mark.parametrize("name", recorded("spreadsheets"))
def test_csv(name):
    old, new = recorded("spreadsheets")[name], analyses.spreadsheet(CASES[name])
    # A spreadsheet refers to columns by position, so new ones may only follow.
    new["header"] = new["header"][: len(old["header"])]
    if name == comparison.WITH_HIDDEN_CELLS:
        # The last line explains the ranges.
        *lines, _ = (list(row.values()) for row in new["rows"])
        assert hidden_cells.cells_amiss([list(row.values()) for row in old["rows"]], lines) == []
        new["rows"] = old["rows"]
    assert differences(old, new) == []


def test_markdown_file():
    written = CASES["table1"].write("table.md").read_text(encoding="utf-8")
    title, table, note = written.split("\n\n")
    old_title, old_table, old_note = recorded("shown")["table1"]["markdown"].split("\n\n")
    assert title == old_title
    assert note.startswith(old_note.partition("Withheld so")[0])
    old, new = ([line.split(" | ") for line in own.split("\n")] for own in (old_table, table))
    assert hidden_cells.cells_amiss(old, new) == []


def test_the_bounds_of_a_table_1_hold_what_the_release_gave_without_min_cell():
    """Of a row with merged levels, the release's own SMD and test were those of another table."""
    truth = json.loads(stored("table1-open").read_bytes())["rows"][2]
    row = analyses.result_of(CASES["table1"])["rows"][2]
    for level, counts in zip(truth["levels"], truth["counts"], strict=True):
        assert hidden_cells.are_within(counts, row["bounds"][row["levels"].index(level.upper())])
    assert row["smd_low"] <= truth["smd"] <= row["smd"]
    assert row["pvalue_low"] <= truth["pvalue"] <= row["pvalue"]
    assert row["statistic"] <= truth["statistic"]
    assert row["dof"] == truth["dof"]


@pytest.mark.parametrize(
    ("old", "new", "is_amiss"),
    [
        ("77 (35.3%)", "77–80 (35.3–36.2%)", False),
        ("76 (35.3%)", "77–80 (35.3–36.2%)", True),
        ("77 (36.3%)", "77–80 (35.3–36.2%)", True),
        ("77 (35.3%)", "78 (35.3%)", True),
        (4, "<5", False),
        (5, "<5", True),
        (4, "withheld", True),
    ],
)
def test_the_comparison_notices_a_cell_outside_its_range(old, new, is_amiss):
    assert bool(hidden_cells.cells_amiss([["a", old]], [["a", new]])) == is_amiss


@pytest.mark.parametrize("name", CASES)
def test_a_stored_result_opens(name):
    old, result = json.loads(stored(name).read_bytes()), result_from_json(stored(name).read_bytes())
    assert (result.kind, result.method, result.date) == (old["kind"], old["method"], old["date"])


@pytest.mark.parametrize("name", CASES)
def test_a_stored_result_is_written_again_whole(name):
    text = stored(name).read_bytes()
    once = result_from_json(text).to_json()
    twice = result_from_json(once).to_json()
    assert differences(json.loads(text), json.loads(once), identical) == []
    assert json.loads(once)["date"] == json.loads(text)["date"]
    assert json.loads(twice) == json.loads(once)


@pytest.mark.parametrize("name", recorded("shown"))
def test_a_stored_result_is_shown_in_the_same_words(name):
    today = analyses.texts(stored(name))
    for form, text in recorded("shown")[name].items():
        # As lists of words, so that a failure points to the first that differs.
        assert corrected(today[form]).split() == corrected(text).split(), form


@pytest.mark.parametrize(
    "change",
    [
        lambda old: {"statistic": old["statistic"] + 3e-4},
        lambda old: {"pvalue": old["pvalue"] * 1.01},
        lambda old: {"warnings": [*old["warnings"], "More."]},
        lambda old: {"summary": old["summary"] + " More."},
        lambda old: {"effects": old["effects"][1:]},
        lambda old: {"bytes_up": None},
    ],
)
def test_the_comparison_notices_a_change(change):
    old = json.loads(stored("effects").read_bytes())
    assert differences(old, old | change(old))


@pytest.mark.parametrize("replacement", ["Right.", "Not so. Or only in part.", "Not", ""])
def test_the_comparison_allows_new_keys_other_traffic_and_corrections(replacement, monkeypatch):
    old = {"bytes_up": 1, "summary": "Look. Not\n  so. Go on."}
    new = {"bytes_up": 2, "summary": f"Look. {replacement} Go on.", "new": 0}
    assert differences(old, new)
    monkeypatch.setitem(comparison.CORRECTIONS, "Not so.", replacement)
    assert differences(old, new) == []
