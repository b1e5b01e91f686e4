from pathlib import Path

import pytest

from fedchi2_flwr import InputError, chi2_contingency, result_from_json, run_study, write_report
from fedchi2_flwr.results.files import write_atomically
from tests.support.commands import Page
from tests.support.tables import random_tables

HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=1>',
    "\x1b[31mred\u202e",
    "[bold]=1+1",
]


def test_labels_stay_text_in_the_page_and_the_terminal():
    name = "<b>\x1b]0;title\x07"
    site = {name: HOSTILE * 20, "y": ["a", "b", "b", "b", "a"] * 16}
    result = run_study([site] * 3, x=name, y="y", method="table")
    write_report(result, "page.html")
    page = Page("page.html")
    assert not page.tags & {"script", "img", "b", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert HOSTILE[0] in page.text
    assert not {"\x1b", "\x07", "\u202e"} & set(page.text + str(result))


@pytest.mark.parametrize("method", ["exact", "sketch", "table", "paper"])
@pytest.mark.parametrize("mean", [1, 50])
def test_the_report_has_every_part(cli, method, mean):
    result = chi2_contingency(random_tables(3, mean=mean), method, encoding_size=5)
    Path("result.json").write_text(result.to_json())
    assert cli("report", "result.json", "page.html").returncode == 0
    page = Page("page.html")
    assert ("no clear evidence" in page.text) == (result.pvalue > 0.05)
    assert all(part in page.text for part in ("observed", "3 of 3", "Disclosure"))
    assert ("Total" if method == "table" else "Marginals") in page.text
    assert ("Standardised residuals" in page.text) == (method == "table")
    assert all(warning in page.text for warning in result.warnings)


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "kind": "test"}'])
def test_a_foreign_result_is_refused(text):
    with pytest.raises(InputError):
        result_from_json(text)


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    Path("result.json").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(InputError, match="No space"):
        write_atomically(Path("result.json"), "new")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
