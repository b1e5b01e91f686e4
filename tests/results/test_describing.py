"""A result describes itself, and the renderers need to know nothing of its kind."""

import csv
import json
import re
import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import ClassVar

import pytest
from markdown_it import MarkdownIt

from fedchi2_flwr import Chi2Result, InputError, StudyResult, result_from_json, run_study
from fedchi2_flwr.analyses.independence import Independence
from fedchi2_flwr.notices import Template
from fedchi2_flwr.render import charts
from fedchi2_flwr.render.document import Chapter, Fact, TableRow, TextTable
from fedchi2_flwr.results.base import ResultPart
from fedchi2_flwr.results.finding import Finding, Wording
from fedchi2_flwr.small_counts import promise_in_brief
from tests.results.samples import FIT, LEVELS, PAIR, SCREEN, renderings, sample, study
from tests.support import ROOT
from tests.support.commands import Page

HOSTILE = '=1+1"><script>\x1b[2J\u202e*x*'
SEEN = Template("seen-by-a-test", "More was seen.", exposure=True, brief="Dr. No saw more.")


@dataclass(frozen=True, kw_only=True, repr=False)
class RateResult(ResultPart):
    """A kind of result that the package has never heard of, with users' text in every place."""

    kind: ClassVar[str] = "rate"

    label: str
    ratio: float

    @property
    def findings(self):
        finding = Finding(
            name=self.label,
            statistic=4,
            pvalue=0.04,
            pvalue_method="asymptotic",
            pvalue_adjusted=None,
            dof=1,
            n=9,
        )
        return (finding,)

    def with_excluded(self, records):
        (finding,) = self.findings
        return replace(self, excluded=finding.left_out_of(records))

    def chapter(self, room):
        label, ratio = self.label, f"{self.ratio:.2f}"
        table = TextTable(label, [label, label], [TableRow(label, [ratio])], notes=[label])
        plotted = charts.ForestRow(label, (1.1, self.ratio, 5.0), label)
        return Chapter(
            title=label,
            conclusion=label,
            main_tables=[table],
            facts=[Fact(label, label), Fact("prose", label, is_prose=True)],
            figures=[charts.forest_plot([plotted], "Rate ratio", label)],
            exclusions=[label],
        )

    def methods_sentences(self):
        return [f"We compared rates of {self.label}."]

    def sheet_rows(self):
        return [{"name": self.label, "ratio": self.ratio}]


def rates(label):
    return RateResult(
        analysis="rates",
        method="exact",
        wording=Wording("Rates"),
        label=label,
        ratio=2.25,
        where=("age > 30",),
        warnings=("Beware.",),
    )


@pytest.mark.parametrize("in_study", [False, True])
def test_a_new_kind_of_result_needs_only_its_own_class(in_study):
    result = rates("falls")
    assert RateResult.from_dict(json.loads(result.to_json())) == result
    shown = renderings(StudyResult.of([sample("test"), result]) if in_study else result)
    assert [form for form, text in shown.items() if "2.25" not in text] == []
    for form in ("text", "notebook", "report.html"):
        assert "Beware." in shown[form]
        assert "subgroup" in shown[form]
    page = Page("report.html")
    assert "We compared rates of falls." in page.text
    assert "Rate ratio" in page.text


def test_a_new_kind_of_result_goes_through_a_run(monkeypatch):
    monkeypatch.setattr(Independence, "conclude", lambda self, run: rates("falls"))
    site = {"arm": ["a", "b"] * 10, "died": ["no", "no", "yes", "yes"] * 5}
    result = run_study([site] * 3, x="arm", y="died", ledger="ledger.jsonl")
    assert (result.ratio, result.clients_finished, result.excluded) == (2.25, 3, 60 - 9)
    assert "ledger-failed" in [notice.code for notice in result.notices]


def test_the_renderers_keep_any_text_of_a_new_kind_as_text():
    shown = renderings(rates(HOSTILE))
    # A DataFrame is for programs, and holds labels as they are.
    del shown["frame"]
    assert [form for form, text in shown.items() if {"\x1b", "\u202e"} & set(text)] == []
    Path("markdown.html").write_text(MarkdownIt().enable("table").render(shown["table.md"]))
    Path("notebook.html").write_text(shown["notebook"])
    for name in ("report.html", "notebook.html", "markdown.html"):
        assert Page(name).tags.isdisjoint({"script", "em"})
    _, row = csv.reader(shown["sheet.csv"].splitlines())
    assert row[0].startswith("'=1+1")


def test_a_single_test_and_its_finding_share_every_field_that_both_have():
    shared = {field.name for field in fields(Finding)} & {f.name for f in fields(Chi2Result)}
    marked = {name: object() for name in shared} | {"marginals": sample("test").marginals}
    marked["notices"] = sample("test").notices
    finding = Finding(name="arm × died", pvalue_adjusted=None, **marked)
    result = Chi2Result.from_finding(
        finding, analysis="", method="", tested=0, reference_dof=1, simulation=None, resolution=None
    )
    assert {name: getattr(result, name) for name in shared} == marked
    assert result.findings == (finding,)


@pytest.mark.parametrize("name", ["suppressed", "suppressed-table1", "study-with-table1"])
def test_the_promise_about_small_counts_wraps_under_itself(name):
    result = sample(name)
    lines = re.search(r"^  small counts .*(\n {17}\S.*)+", str(result), re.M)[0].splitlines()
    assert max(map(len, lines)) <= 96
    assert " ".join(line[17:] for line in lines) == promise_in_brief(result.min_cell)


def test_a_studys_summary_says_each_thing_once_whatever_its_punctuation():
    plain = replace(sample("test"), summary="The server learned a. b.", notices=())
    noticed = plain.with_notices([SEEN()])
    gathered = StudyResult.of([plain, noticed, noticed])
    assert gathered.summary == "The server learned a. b. Dr. No saw more."


def test_a_summary_loses_nothing_to_codes_that_this_version_does_not_know():
    stored = sample("test").with_notices([SEEN()]).to_json().replace(SEEN.code, "unheard-of")
    result = result_from_json(stored)
    assert "More was seen." in result.to_text(verbose=True)
    assert "Dr. No saw more." in StudyResult.of([sample("test"), result]).summary
    assert result.with_notices([SEEN()]).warnings == result.warnings


def test_a_kind_that_this_version_does_not_know_is_not_read_as_a_test():
    stored = json.dumps(sample("test").to_dict() | {"kind": "forecast"})
    with pytest.raises(InputError, match="kind 'forecast'"):
        result_from_json(stored)


# From the ledgers that the second release wrote for these studies.
@pytest.mark.parametrize(
    ("settings", "digest"),
    [
        (PAIR | {"where": "sex == f"}, "ed48b193b52b0ae926e53981b48b3943"),
        (PAIR | {"trend": True, "variables": LEVELS}, "5a056d9d70d22ed2e20e8f4c216928b0"),
        (PAIR | {"strata": "sex"}, "56470723714ecef5c880883964bc1803"),
        (PAIR | {"stratify_by_site": True}, "d859df91022b3a5cb88cc71f26edf591"),
        (FIT, "4d17ae1367eb099cd7eb031826c09546"),
        (SCREEN | {"columns": ["arm"]}, "051d7a082768bb36e7347d770305291b"),
    ],
)
def test_stored_ledgers_still_know_their_questions(settings, digest):
    study(**settings, ledger="ledger.jsonl")
    assert json.loads(Path("ledger.jsonl").read_text())["fingerprint"]["question"] == digest


def test_the_flower_bundle_includes_the_templates():
    app = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["flwr"]["app"]
    bundled = {path for pattern in app["fab-include"] for path in ROOT.glob(pattern)}
    assert Path(charts.__file__).with_name("templates.toml").resolve() in bundled
