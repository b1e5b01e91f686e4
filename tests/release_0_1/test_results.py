"""Every analysis still gives the released answer."""

import pytest

from tests.release_0_1 import comparison
from tests.release_0_1.cases import CASES, SPREADSHEETS, spreadsheet
from tests.release_0_1.comparison import differences
from tests.release_0_1.workspace import recorded

pytestmark = pytest.mark.usefixtures("inputs")


@pytest.mark.parametrize(("group", "name"), [(g, name) for g in CASES for name in recorded(g)])
def test_json(group, name):
    case = CASES[group][name]
    assert differences(recorded(group)[name], case.run(), case.close, case.random) == []


@pytest.mark.parametrize("name", recorded("spreadsheets"))
def test_csv(name):
    old, new = recorded("spreadsheets")[name], spreadsheet(SPREADSHEETS[name])
    # A spreadsheet refers to columns by position, so new ones may only follow.
    new["header"] = new["header"][: len(old["header"])]
    assert differences(old, new) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda old: {"statistic": old["statistic"] + 3e-4},
        lambda old: {"pvalue": old["pvalue"] * 1.01},
        lambda old: {"dof": float(old["dof"])},
        lambda old: {"warnings": [*old["warnings"], "More."]},
        lambda old: {"disclosure": old["disclosure"] + " "},
        lambda old: {"exchanges": old["exchanges"] + 1},
        lambda old: {"marginals": [{}, {}]},
        lambda old: {"bytes_up": None},
    ],
)
def test_the_comparison_notices_a_change(change):
    old = recorded("python")["auto"]
    assert differences(old, old | change(old))


def test_the_comparison_allows_new_keys_other_traffic_and_listed_corrections(monkeypatch):
    monkeypatch.setitem(comparison.CORRECTIONS, "Wrong.", "Right.")
    old = {"bytes_up": 1, "warnings": ["Look. Wrong."]}
    assert differences(old, {"bytes_up": 2, "warnings": ["Look. Right."], "new": 0}) == []
