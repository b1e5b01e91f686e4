"""Numbers, dates and subgroups that once gave a wrong answer.

Each made-up sample gives the right answer at once, or a message whose advice leads to it. The right
answers in `expected.json` are those of pandas and SciPy on the records as they were meant.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.commands import json_of

SAMPLES = Path(__file__).with_name("misread_values")
NOT_ABOUT_THE_DATA = {"cells-determined", "labels-published"}


class Advice(NamedTuple):
    """What the message must say, and what a user who follows it changes."""

    says: tuple[str, ...]
    study: str = ""  # replaces the study file
    mapping: str = ""
    options: tuple[str, ...] = ()
    drops: tuple[str, ...] = ()  # options that are taken back


def missing(column, mark):
    return f"[variables.{column}]\nmissing = [{mark!r}]"


def at_site_3(column, setting, file="site3.csv"):
    return f'[sites."{file}".{column}]\n{setting}'


SEX_ALIASES = '[variables.sex]\naliases = { "f" = "female" }'
GLUCOSE_IN_ONE_UNIT = """
[variables.glucose]
range = [2, 600]

[variables.glucose_mg]
formula = "round(glucose * 18) if glucose_unit == 'mmol/L' else glucose"
"""
RIGHT_AT_ONCE = [
    "date-equals",
    "date-sas-format",
    "duplicate-labels",
    "labelled-number",
    "stata-float-edge",
]
ADVICE = {
    "advice-other-on-numeric": Advice(("'crp'", "missing"), study=missing("crp", "haemolysed")),
    "age-300": Advice(
        ("'age'", "`range`"), study='[variables.age]\nrange = [0, 91.4]\noutside = "clip"'
    ),
    "code-99-once": Advice(("'pain'", "99", "`missing`"), study=missing("pain", 99)),
    "code-99-score": Advice(("'score'", "99", "`missing`"), study=missing("score", 99)),
    "code-minus-one": Advice(("'packs'", "-1", "`missing`"), study=missing("packs", -1)),
    "date-dmy": Advice(
        ("site3.csv", "'seen'", "date-format"),
        mapping=at_site_3("seen", 'date-format = "%d/%m/%Y"'),
    ),
    "decimal-option-hits-all-sites": Advice(
        ("'height_m'", "--file site1.csv:decimal=."),
        options=("--file", "site1.csv:decimal=.", "--file", "site2.csv:decimal=."),
    ),
    "excel-percent": Advice(
        ("'ef'", "factor"), mapping=at_site_3("ef", "factor = 100", "site3.xlsx")
    ),
    "na-in-group": Advice(("'arm'", "missing"), options=("--missing", "NA")),
    "thousands-point": Advice(
        ("'birthweight'", "decimal"), mapping=at_site_3("birthweight", 'decimal = ","')
    ),
    "unit-suffix": Advice(
        ("site3.csv", "'dose'", 'suffix = "mg"'), mapping=at_site_3("dose", 'suffix = "mg"')
    ),
    "units-differ-by-site": Advice(
        ("'creatinine'", "factor"), mapping=at_site_3("creatinine", f"factor = {1 / 88.4}")
    ),
    "units-mixed-in-file": Advice(
        ("'glucose'", "formula"),
        study=GLUCOSE_IN_ONE_UNIT,
        options=("--columns", "glucose_mg", "--numeric", "glucose_mg"),
        drops=("--columns", "--numeric", "glucose"),
    ),
    "unk-in-group": Advice(("'arm'", "missing"), options=("--missing", "UNK")),
    "where-na-word": Advice(("'smoker'", "missing"), study=missing("smoker", "NA")),
    "where-other-coding": Advice(("'sex'", "aliases"), study=SEX_ALIASES),
    "where-two-spellings": Advice(("'sex'", "aliases"), study=SEX_ALIASES),
}


def sample(name):
    """Copy a sample into the working folder, and return its command and its right answer."""
    shutil.copytree(SAMPLES / name, ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    return expected["command"], expected["right"]


def assert_within_bounds(row, key, value):
    """Where the advice leaves out just a few values, their count is hidden and the mean rounded."""
    if key == "pvalue":
        assert row["pvalue_low"] <= value <= row["pvalue"]
        return
    for (least, most), own in zip(row[f"{key}_bounds"], value, strict=True):
        # The right answers have seven digits.
        assert least - 1e-5 <= own <= most + 1e-5, key


def assert_right(finished, right):
    result = json_of(finished)
    (answer,) = result.get("rows", [result])
    for key, value in right.items():
        if answer.get("mean_bounds"):
            assert_within_bounds(answer, key, value)
            continue
        # The keepers' noise moves a sealed statistic by up to 1e-4, and so a p-value near 1 by 1%.
        is_sealed = "statistic" in right and key in ("statistic", "pvalue")
        tolerance = (
            {"rel": 1e-2, "abs": 2e-4 * (key == "statistic")} if is_sealed else {"rel": 1e-5}
        )
        assert answer[key] == pytest.approx(value, **tolerance), key
    warned = {notice["code"] for notice in result["notices"] if not notice["is_note"]}
    assert warned <= NOT_ABOUT_THE_DATA


@pytest.mark.parametrize("name", RIGHT_AT_ONCE)
def test_the_answer_is_right_at_once(name, cli):
    command, right = sample(name)
    assert_right(cli(*command, "--json"), right)


@pytest.mark.parametrize("name", ADVICE)
def test_the_cause_is_named_and_the_advice_gives_the_right_answer(name, cli):
    command, right = sample(name)
    advice = ADVICE[name]
    first = cli(*command, "--json")
    assert first.returncode in (0, 2), first.stderr
    said = first.stderr if first.returncode else " ".join(json_of(first)["warnings"])
    for words in advice.says:
        assert words in said

    command = [word for word in command if word not in advice.drops]
    for option, text in (("--study", advice.study), ("--mapping", advice.mapping)):
        if text:
            file = Path(f"{option[2:]}.toml")
            file.write_text(text)
            command += [option, file]
    assert_right(cli(*command, *advice.options, "--json"), right)


def test_codes_keep_their_order_so_the_odds_ratio_keeps_its_direction(cli):
    command, right = sample("labelled-order")
    odds_ratio = json_of(cli(*command, "--json"))["effects"][0]
    assert odds_ratio["reference"] == right["reference"]
    assert odds_ratio["outcome"] == right["outcome"]
    assert odds_ratio["estimate"] == pytest.approx(right["odds_ratio"])

    of_grade = [word.replace("exposure", "grade") for word in command]
    grade, _ = json_of(cli(*of_grade, "--json"))["marginals"]
    assert grade["levels"] == right["order_of_grade"]


def test_a_numeric_column_is_not_advised_to_take_other(cli):
    command, _ = sample("advice-other-on-numeric")
    finished = cli(*command[: command.index("--study")])
    assert "'haemolysed'" in finished.stderr
    assert "`other`" not in finished.stderr


@pytest.mark.parametrize(
    ("name", "column", "plausible"),
    [
        ("age-300", "age", [0, 110]),
        ("code-99-once", "pain", [0, 10]),
        ("code-99-score", "score", [0, 30]),
        ("code-minus-one", "packs", [0, 10]),
        ("excel-percent", "ef", [5, 90]),
        ("thousands-point", "birthweight", [200, 7000]),
        ("units-differ-by-site", "creatinine", [0.1, 20]),
        ("units-mixed-in-file", "glucose", [20, 600]),
    ],
)
def test_a_range_stops_the_run_and_names_the_column(name, column, plausible, cli):
    command, _ = sample(name)
    Path("study.toml").write_text(f"[variables.{column}]\nrange = {plausible}")
    finished = cli(*command, "--study", "study.toml")
    assert finished.returncode == 2
    assert f"'{column}'" in finished.stderr
    assert "range" in finished.stderr


def test_every_sample_is_used():
    used = {*RIGHT_AT_ONCE, *ADVICE, "labelled-order"}
    assert used == {folder.name for folder in SAMPLES.iterdir()}
