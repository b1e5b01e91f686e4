"""What is printed and written is true, and a finished result is never lost."""

import errno
import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
from filelock import Timeout
from scipy import stats

from fedchi2_flwr import chi2_contingency, screen, table1, write_report
from fedchi2_flwr.journal import Journal
from tests.support.commands import Page, json_of
from tests.support.tables import scipy_test, site_files, spread, write_records

TABLE = np.array([[30, 10], [15, 25]])
XY = "-x", "colour", "-y", "size"
posix = pytest.mark.skipif(os.name != "posix", reason="needs links, modes and pipes")


@pytest.fixture
def test(cli):
    return lambda *options: cli("test", *site_files(spread(TABLE)), *XY, *options)


def shown(result):
    write_report(result, "page.html")
    return str(result), Page("page.html").text


def test_a_report_names_its_level_and_the_g_tests_correction(test):
    printed = test("--alpha", "0.001", "--method", "table", "--report", "page.html").stdout
    page, g = Page("page.html").text, stats.chi2_contingency(TABLE, lambda_=0)
    assert scipy_test(TABLE).pvalue > 0.001
    assert "At the 0.1% level, 80 records from 3 sites give no clear evidence" in page
    for text in (printed, page):
        assert f"{g.statistic:.4f}, asymptotic p {g.pvalue:.4g} (with Yates' correction)" in text
    assert "Yates" not in test("--no-correction", "--method", "table").stdout


def test_an_interval_names_its_level():
    result = chi2_contingency([np.tile(TABLE, (4, 4))] * 3, "sketch", 16, confidence=0.999)
    assert "99.9% interval" in str(result)


def test_a_pvalue_at_its_floor_is_shown_as_a_bound():
    table = 20 * np.eye(3, dtype=int) + 1
    batch = screen([[table, table * 0 + 9]] * 3, pvalue="monte-carlo", simulations=1999)
    for text in shown(batch):
        assert ("≤ 0.0005" in text, "≤ 0.001" in text, text.count("≤")) == (True, True, 2)
    assert batch.to_frame()["at_floor"].tolist() == [True, False]
    single = chi2_contingency([table] * 3, "table")
    for text in shown(single):
        assert f"p ≤ {single.table.fisher_pvalue:.4g} (simulated)" in text


def test_a_table_1_shows_a_floor_as_a_bound():
    site = {"a": ["u", "v"] * 20, "b": ["u", "v"] * 20}
    result = table1([site] * 3, y="b", pvalue="monte-carlo", simulations=99)
    assert all("≤0.010‡" in text for text in (*shown(result), result.to_markdown()))


def test_a_name_with_a_comma_goes_in_quotes(cli):
    file = write_records("all.csv", TABLE, x='"colour, main"')
    options = "--columns", '"colour, main",size', "--clients", 3, "--json"
    (row,) = json_of(cli("screen", file, *options))["tests"]
    assert row["statistic"] == pytest.approx(scipy_test(TABLE).statistic, abs=1e-3)


def test_expected_shares_may_be_long_and_have_commas(cli):
    levels = [f"{letter * 100}, or so" for letter in "abc"]
    Path("all.csv").write_text("x\n" + "".join(f'"{level}"\n' * 30 for level in levels))
    pairs = ",".join(f'"{level}"={share}' for share, level in enumerate(levels, 1))
    result = json_of(
        cli("fit", "all.csv", "-x", "x", "--expected", pairs, "--clients", 3, "--json")
    )
    assert result["statistic"] == pytest.approx(
        stats.chisquare([30] * 3, [15, 30, 45])[0], abs=1e-3
    )


def test_a_result_is_printed_although_its_ledger_cannot_be_written(test, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Journal, "append", full)
    done = test("--ledger", "ledger.jsonl", "--json", "--output", "result.json")
    assert (done.returncode, "No space left" in done.stderr) == (2, True)
    for result in map(json.loads, (done.stdout, Path("result.json").read_text())):
        assert result["pvalue"] == pytest.approx(scipy_test(TABLE).pvalue, rel=1e-3)
        assert result["online"] is None


@pytest.mark.parametrize("ledger", ["absent/ledger.jsonl", "."])
def test_a_ledger_that_could_keep_nothing_is_refused_before_the_run(test, ledger):
    done = test("--ledger", ledger)
    assert (done.returncode, done.stdout, "Exchange" in done.stderr) == (2, "", False)


@posix
def test_a_link_to_a_ledger_shares_its_lock():
    os.symlink("ledger.jsonl", "link")
    with Journal(Path("ledger.jsonl")).lock, pytest.raises(Timeout):
        Journal(Path("link")).lock.acquire(timeout=0)


@posix
@pytest.mark.parametrize("option", ["--output", "--report"])
def test_an_output_keeps_its_mode_and_its_target(test, option):
    Path("private").touch(0o600)
    os.symlink("private", "link")
    assert test(option, "link").returncode == 0
    assert (os.readlink("link"), stat.S_IMODE(os.stat("private").st_mode)) == ("private", 0o600)
    assert "colour" in Path("private").read_text("utf-8")
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert test(option, "pipe").returncode == 0
        assert b"colour" in pipe.read()
    assert Path("pipe").is_fifo()
