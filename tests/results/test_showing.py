"""What a result prints and exports."""

import csv
import re
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest
import tomli_w
from markdown_it import MarkdownIt
from statsmodels.stats.contingency_tables import Table

import fedchi2_flwr
from fedchi2_flwr import run_study, table1, write_report
from tests.support.commands import Page, json_of
from tests.support.patients import by_site, patients

FRAME = patients(arms="ABC")
HOSTILE = ["<script>alert(1)</script>", "=HYPERLINK(A1)|*b*", "\x1b[2J\u202e[x](http://y)"]
PAIR = "-x", "arm", "-y", "died"


@pytest.fixture
def files():
    for name, part in zip("abcd", by_site(FRAME), strict=True):
        part.to_csv(f"{name}.csv", index=False)
    return [f"{name}.csv" for name in "abcd"]


def sheet(path):
    return list(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))


def test_the_default_says_little_and_verbose_everything(cli, files):
    short, long = cli("test", *files, *PAIR).stdout, cli("test", *files, *PAIR, "--verbose").stdout
    (disclosure,) = (line for line in short.splitlines() if "server" in line)
    assert "may determine the cells" in disclosure
    assert "Warnings" not in short
    result, flowing = json_of(cli("test", *files, *PAIR, "--json")), " ".join(long.split())
    assert result["warnings"]
    assert all(
        line in flowing for line in (*result["warnings"], *result["disclosure"].splitlines())
    )


def test_a_warning_that_calls_for_action_is_printed_once():
    sites = by_site(FRAME.replace({"died": {"no": "n/a"}}))
    result = run_study(sites, y="died", analyses=[{"x": name} for name in ("arm", "sex", "ward")])
    assert str(result).count("looks like a mark") == 1


def test_an_opened_table_is_shown_everywhere(cli, files):
    text = cli(
        "test", *files, *PAIR, "--method", "table", "--output", "t.csv", "--report", "t.html"
    ).stdout
    table = pd.crosstab(FRAME["arm"], FRAME["died"])
    residuals, cells = Table(table).standardized_resids.stack(), pd.read_csv("t.csv")
    assert cells["count"].tolist() == table.stack().tolist()
    assert cells["residual"].tolist() == pytest.approx(residuals.tolist())
    assert cells["stands_out"].tolist() == (residuals.abs() > 2).tolist()
    assert cells["odds_ratio"].count() == 2
    count = table.loc["B", "yes"]
    cell = f"{count} ({count / table.loc['B'].sum():.1%}) ↑"
    assert cell in text
    assert cell in Page("t.html").text


def test_a_report_puts_the_answer_first_and_the_protocol_last(files):
    result = run_study(files, x="arm", y="died", method="table", where="age > 30", alpha=0.001)
    write_report(result, "page.html")
    page = Page("page.html")
    order = (
        "At the 0.1% level",
        "n (% of the row)",
        "Odds ratio (log scale)",
        "Exclusions",
        "We tested arm against died",
    )
    places = [
        page.text.index(part) for part in (*order, result.date, 'age > 30"', "Protocol details")
    ]
    assert places == sorted(places)
    assert (result.date, result.version) == (
        str(datetime.now(UTC).date()),
        fedchi2_flwr.__version__,
    )
    assert result.sites == tuple("abcd")


@pytest.mark.parametrize(
    "settings",
    [
        {"analysis": "table1", "y": "arm", "columns": ["sex"], "numeric": ["bmi"], "skip_rows": 0},
        {
            "x": "age",
            "y": "died",
            "strata": "sex",
            "method": "table",
            "variables": {"age": {"edges": [50]}},
        },
        {
            "analyses": [
                {"x": "arm", "y": "died", "method": "table"},
                {"analysis": "fit", "x": "ward", "method": "table"},
            ]
        },
    ],
)
def test_the_study_in_a_result_runs_again(files, settings):
    result = run_study(files, **settings)
    Path("again.toml").write_text(tomli_w.dumps(result.study))
    again = run_study(files, "again.toml")
    assert (again.findings, again.study) == (result.findings, result.study)
    assert len(result.to_frame()) == len(result.to_frame("polars")) > 1
    assert "<table" in result._repr_html_()


def test_table_1_exports_keep_hostile_labels_as_text(cli):
    FRAME.replace(
        {
            "arm": dict(zip("ABC", HOSTILE, strict=True)),
            "ward": dict(zip(("east", "north", "west"), HOSTILE, strict=True)),
        }
    ).to_csv("all.csv")
    command = (
        "table1",
        "all.csv",
        "--site-column",
        "site",
        "-y",
        "arm",
        "--columns",
        "ward,age",
        "--numeric",
        "age",
    )
    for name in ("t.md", "t.csv"):
        finished = cli(*command, "--output", name, "--report", "t.html")
        assert "\x1b" not in finished.stdout
    assert Page("t.html").tags.isdisjoint({"script", "a", "img"})
    Path("md.html").write_text(MarkdownIt().enable("table").render(Path("t.md").read_text()))
    rendered = Page("md.html")
    assert rendered.tags == {"p", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert "=hyperlink(a1)|*b*" in rendered.text
    rows = sheet("t.csv")
    assert {len(row) for row in rows} == {7}
    assert not any(re.match(r"\s*[=+@]", cell) for row in rows for cell in row)
    assert rows[-1][1] == f"{FRAME['age'].mean():.1f} ({FRAME['age'].std():.1f})"


def test_a_table_1_as_a_frame_has_the_numbers():
    frame = table1(by_site(FRAME), y="arm", columns=["sex"], numeric=["bmi"]).to_frame()
    assert (
        frame.query("name == 'sex'")["n"].tolist() == FRAME.groupby(["sex", "arm"]).size().tolist()
    )
    assert frame["mean"].dropna().tolist() == pytest.approx(
        FRAME.groupby("arm")["bmi"].mean().tolist()
    )


def test_the_demo_compares_three_methods_with_scipy(cli):
    lines = cli("demo", "--engine", "local", "--clients", 10, "--seed", 1).stdout.splitlines()
    rows = {line.split()[0]: line.split() for line in lines[3:7]}
    assert list(rows) == ["centralized", "paper", "sketch", "exact"]
    assert float(rows["exact"][1]) == pytest.approx(float(rows["centralized"][1]), abs=2e-4)
    assert len(lines) <= 12
