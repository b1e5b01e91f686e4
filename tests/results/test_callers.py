"""Advice fits whoever reads it, and a result prints whatever the stream can encode."""

import ast
import io
import re
import tomllib
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pandas as pd
import pytest
from flwr.app import Context, RecordDict
from scipy import stats

from fedchi2_flwr import InputError, LocalGrid, run_study, screen
from fedchi2_flwr.callers import Caller, reworded
from fedchi2_flwr.flower import client_app, server_app
from fedchi2_flwr.flower.run_config import settings_of
from fedchi2_flwr.keywords import StudyKeywords
from fedchi2_flwr.text import for_stdout, split_names
from tests.results.samples import SAMPLES, sample
from tests.support import ROOT
from tests.support.tables import random_tables

OPTION = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
SITE = {"Größe": ["Жук", "蝶", "Жук", "?"] * 10, "ill": ["no", "yes", "yes", "no", "no"] * 8}
PAIR = {"x": "Größe", "y": "ill"}


def advised(text):
    return re.findall(r"`([\w-]+=[^`]*)`", " ".join(text.split()))


def keywords(setting):
    return eval(f"dict({setting})")


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--skip-rows 1", {"skip_rows": 1}),
        ("--resolution 0.01", {"resolution": 0.01}),
        ("--resolution 1e-05", {"resolution": 1e-5}),
        ("--pad-rows", {"pad_rows": True}),
        ("--no-value-labels", {"value_labels": False}),
        ("--weight ''", {"weight": ""}),
        ("--hidden-rows skip", {"hidden_rows": "skip"}),
        ("--confirm missing-codes:'âge'", {"confirm": ["missing-codes:âge"]}),
        ("--totals 'a, b' --totals \"it's\"", {"totals": ["a, b", "it's"]}),
    ],
)
def test_an_option_becomes_a_keyword(option, expected):
    text = reworded(f"If the site's rows are so, pass {option}.", Caller.PYTHON)
    assert [keywords(setting) for setting in advised(text)] == [expected]
    assert text.endswith("`.")


def test_an_option_becomes_a_run_config():
    text = "pass --skip-rows 1, --no-value-labels and --totals 'a, b' --totals 'c'"
    config = tomllib.loads("\n".join(advised(reworded(text, Caller.RUN_CONFIG))))
    reading = settings_of(config | {"data": "a.csv"}, 1)[0].reading
    assert (reading.skip_rows, reading.value_labels, reading.totals) == (1, False, ("a, b", "c"))


@pytest.mark.parametrize("label", [" x", '"a', 'a"b', "a,b"])
def test_a_label_in_a_run_config_keeps_its_spelling(label):
    (setting,) = re.findall("`(.*)`", reworded(f"pass --missing {label!r}", Caller.RUN_CONFIG))
    assert split_names(tomllib.loads(setting)["missing"]) == [label]


def test_an_option_for_one_file():
    text = "write --file 'St Gallen.csv:decimal=,' or --file b.csv:pad-rows=true."
    assert list(map(keywords, advised(reworded(text, Caller.PYTHON)))) == [
        {"files": {"St Gallen.csv": {"decimal": ","}}},
        {"files": {"b.csv": {"pad_rows": True}}},
    ]
    lines = re.findall("`(.*?)`", reworded(text, Caller.RUN_CONFIG))
    assert tomllib.loads("\n".join(lines)) == {
        "files": {"St Gallen.csv": {"decimal": ","}, "b.csv": {"pad-rows": True}}
    }


def test_labels_commands_and_flowers_options_stay():
    text = "'use --missing' is odd; run `fedchi2 check --weight n`, or pass --federation-config"
    assert reworded(text, Caller.PYTHON) == text


def test_every_option_in_a_message_about_data_or_settings_has_a_keyword():
    folders = (
        "analyses",
        "engine",
        "inference",
        "planning",
        "reading",
        "simulation",
        "site",
        "study",
    )
    for path in (path for name in folders for path in (ROOT / "fedchi2_flwr" / name).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in set(nodes) - docstrings:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                options = set(OPTION.findall(re.sub("`.*?`", "", node.value))) - {"--federation"}
                for option in options:
                    (setting,) = advised(reworded(option, Caller.PYTHON)) or [option]
                    assert setting.partition("=")[0] in StudyKeywords.__annotations__, path


@pytest.mark.parametrize("name", SAMPLES)
def test_no_result_names_an_option_to_python(name):
    result = sample(name)
    assert not OPTION.findall(f"{result} {result.to_text(verbose=True)}")
    assert str(result).endswith("See to_text(verbose=True).")


def test_a_long_ranking_says_where_the_rest_is():
    result = screen([random_tables(120)] * 3)
    assert "more, which to_csv() returns" in str(result)
    assert len(result.to_csv().splitlines()) == 1 + 120


def test_a_warning_fits_the_caller(cli):
    for name in "abc":
        pd.DataFrame(SITE).to_csv(f"{name}.csv", index=False)
    printed = cli("test", "a.csv", "b.csv", "c.csv", "-x", "Größe", "-y", "ill").stdout
    assert OPTION.findall(printed) == ["--missing", "--verbose"]
    result = run_study([SITE] * 3, **PAIR)
    assert advised(str(result)) == advised(result._repr_html_()) == ["missing=..."]
    assert not advised(str(run_study([SITE] * 3, **PAIR, missing=["?"])))


def test_the_advice_in_an_error_works_in_python():
    counts = pd.DataFrame({"a": list("xxyy"), "b": list("uvuv"), "count": [30, 10, 12, 28]})
    files = [Path(f"{name}.csv") for name in "abc"]
    for file in files:
        counts.to_csv(file, index=False)
    with pytest.raises(InputError) as refused:
        run_study(files, x="a", y="b")
    assert not OPTION.findall(str(refused.value))
    result = run_study(files, x="a", y="b", **keywords(advised(str(refused.value))[0]))
    expected = stats.chi2_contingency([[90, 30], [36, 84]])
    assert result.statistic == pytest.approx(expected.statistic, abs=1e-4)


def printed_in(encoding, show):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding, write_through=True)
    with redirect_stdout(stream):
        show()
    return stream.buffer.getvalue().decode(encoding)


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
@pytest.mark.parametrize("name", SAMPLES)
def test_every_result_prints_without_escapes(name, encoding):
    result = sample(name)
    text = printed_in(encoding, lambda: print(result, [result], result.to_text(verbose=True)))
    assert "\\" not in text


def test_labels_are_escaped_only_where_they_must_be():
    result = run_study([SITE] * 3, **PAIR, method="table")
    text = printed_in("cp1252", lambda: print(result))
    assert text.startswith("chi² test of independence: Größe × ill")
    assert "\\u8776" in text
    assert "蝶" in printed_in("utf-8", lambda: print(result))


@pytest.mark.parametrize("encoding", ["ascii", "cp1251", "cp1252", "cp932"])
def test_different_labels_never_print_alike(encoding):
    labels = ["10²", "102", "rosé", "rose", "δ", "delta", "≤5", "<=5", "≥ 6", ">= 6", "1–4", "1-4"]
    lines = "\n".join(f"{label} (12)" for label in labels)
    text = printed_in(encoding, lambda: print(for_stdout(lines)))
    assert len(set(text.splitlines())) == len(labels)


def bundled_app(config):
    def run():
        grid = LocalGrid(client_app.app, 3, run_config=config)
        with suppress(InputError):
            server_app.main(grid, Context(1, 0, {}, RecordDict(), config))

    return printed_in("cp1252", run)


def test_the_bundled_app_advises_run_configs_on_any_stream(tmp_path):
    counts = pd.DataFrame({"a": list("ЖЖ??"), "b": list("uvuv"), "件数": [30, 10, 12, 28]})
    files = [str(tmp_path / f"{name}.csv") for name in "abc"]
    for file in files:
        counts.to_csv(file, index=False)
    config = {"data": ",".join(files), "x": "a", "y": "b"}

    refusal = bundled_app(config)
    assert refusal.startswith("Error:")
    # TOML reads the escapes that stand for the column's name.
    config |= tomllib.loads(advised(refusal)[0])
    short = bundled_app(config)
    expected = stats.chi2_contingency([[90, 30], [36, 84]]).statistic
    assert float(re.search(r"statistic +([\d.]+)", short)[1]) == pytest.approx(expected, abs=2e-4)
    assert not OPTION.findall(refusal + short)
    assert "traffic" not in short

    more = tomllib.loads(re.search(r"set (\S+) in the run config", short)[1])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    assert more.keys() <= project["tool"]["flwr"]["app"]["config"].keys()
    assert "traffic" in bundled_app(config | more)


def test_the_bundled_demo_prints_on_any_stream():
    assert "SciPy" in bundled_app({"x": "sex", "y": "income"})
