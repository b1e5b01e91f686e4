"""Each refusal's advice, followed to the letter, gives the right answer."""

import ast
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from fedchi2_flwr import InputError, run_study
from fedchi2_flwr.errors import RecordsError
from fedchi2_flwr.reading.reader import read_at_site
from fedchi2_flwr.reading.records import Wanted
from fedchi2_flwr.site.counting import RecordSource
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

RNG = np.random.default_rng(3)
SITE = pd.DataFrame(
    {
        "arm": ["a", "b"] * 20,
        "dose": RNG.integers(400, 700, 40) / 10,
        "seen": pd.Timestamp("2024-03-20") + pd.to_timedelta(np.arange(40), "D"),
    }
)
FILES = ["one.csv", "two.csv", "St Gallen.csv"]
MEANS = SITE.groupby("arm")["dose"].mean().tolist()
TABLE1 = {"analysis": "table1", "y": "arm", "columns": ["dose"], "numeric": ["dose"]}


def write(**odd_columns):
    """Write three sites with the same records, of which the last has these columns."""
    for name, site in zip(FILES, [SITE, SITE, SITE.assign(**odd_columns)], strict=True):
        site.to_csv(name, index=False)


def refusal(**settings):
    with pytest.raises(InputError) as refused:
        run_study(FILES, **(TABLE1 | settings))
    return str(refused.value)


def advised_mapping(message):
    setting, heading, first_line = re.search(
        "put `(.*?)` under `(.*?)` .*?`(.*?)`", message
    ).groups()
    Path("mapping.toml").write_text(f"{first_line}\n{heading}\n{setting}\n", "utf-8")
    return "mapping.toml"


def means(**settings):
    (row,) = run_study(FILES, **(TABLE1 | settings)).to_dict()["rows"]
    return row["mean"]


@pytest.mark.parametrize("unit", [" mg", "%", " µmol/L", " x10^9/L"])
def test_a_unit_is_named_with_the_lines_that_read_it(unit):
    write(dose=SITE["dose"].astype(str) + unit)
    assert means(mapping=advised_mapping(refusal())) == pytest.approx(MEANS)


@pytest.mark.parametrize("currency", ["$", "€ ", "CHF "])
def test_a_currency_is_named_with_the_lines_that_read_it(currency):
    write(dose=currency + SITE["dose"].astype(str))
    assert means(mapping=advised_mapping(refusal())) == pytest.approx(MEANS)


def test_several_units_get_no_suffix():
    write(dose=SITE["dose"].astype(str) + np.resize([" mg", " g"], 40))
    assert "several units ('mg', 'g')" in refusal()
    assert "suffix" not in refusal()


def test_a_blood_pressure_has_no_unit():
    write(dose=["120/80"] * 40)
    assert "unit" not in refusal()


def test_a_site_is_advised_an_entry_for_its_column():
    write(dose=SITE["dose"].astype(str) + " mg")
    question = Question(variables=(Variable("dose", edges=(55,)),))

    def counts(reading):
        records = read_at_site(FILES[2], reading, Wanted(("dose",), ("dose",)), ())
        return RecordSource.holding(records).tables(question, [(0,)])[0].tolist()

    with pytest.raises(RecordsError) as refused:
        counts(Reading())
    assert "mg" not in refused.value.reason
    mended = Reading(mapping=advised_mapping(str(refused.value)))
    assert counts(mended) == [(SITE["dose"] < 55).sum(), (SITE["dose"] >= 55).sum()]


def test_only_a_column_with_edges_is_advised_other():
    write(dose=["n.d.", *SITE["dose"][1:]])
    assert "`other`" not in refusal()
    aliased = {"dose": {"aliases": {"n.d.": SITE["dose"][0].item()}}}
    assert means(variables=aliased) == pytest.approx(MEANS, abs=0.02)
    assert "`other`" in refusal(numeric=[], variables={"dose": {"edges": [55]}})


def test_a_comma_under_a_named_point_is_advised_its_own_mark():
    write(dose=SITE["dose"].astype(str).str.replace(".", ","))
    mapping = advised_mapping(refusal(decimal="."))
    assert means(decimal=".", mapping=mapping) == pytest.approx(MEANS)


def test_an_unclear_decimal_mark_is_settled_for_its_file_alone(cli):
    write(dose=SITE["dose"].map("{:.3f}".format).str.replace(".", ","))
    files = ast.literal_eval(re.search("`files=(.*?)`", refusal())[1])
    assert means(files=files) == pytest.approx(MEANS)
    command = ["table1", *FILES, "-y", "arm", "--numeric", "dose", "--columns", "dose", "--json"]
    option = shlex.split(re.search("--file '[^']*,'", cli(*command).stderr)[0])
    (row,) = json.loads(cli(*command, *option).stdout)["rows"]
    assert row["mean"] == pytest.approx(MEANS)


FORMATS = ["%d/%m/%Y", "%m/%d/%Y %H:%M", "%d.%m.%y", "%Y%m%d", "%d%b%Y", "%d %B %Y"]
WRITTEN_DATES = {written: SITE["seen"].dt.strftime(written) for written in FORMATS}
# Excel shows the 20th of March 2024 as 45371. Here it is late in the evening.
WRITTEN_DATES["a spreadsheet's"] = 45371.98 + np.arange(40)


@pytest.mark.parametrize("written", WRITTEN_DATES)
def test_a_date_is_refused_with_the_lines_that_name_its_format(written):
    write(seen=WRITTEN_DATES[written])
    where = ["seen >= 2024-04-01"]
    expected = SITE.query("seen >= '2024-04-01'").groupby("arm")["dose"].mean().tolist()
    message = refusal(where=where)
    assert "comes first" not in message
    assert means(where=where, mapping=advised_mapping(message)) == pytest.approx(expected)


def test_day_and_month_are_not_guessed():
    write(seen=["01/03/2024", "02/04/2024"] * 20)
    assert "they fit '%d/%m/%Y', '%m/%d/%Y'" in refusal(where=["seen >= 2024-04-01"])


@pytest.mark.parametrize("number", ["2e15", "9" * 5000])
def test_a_number_beyond_the_limit_names_its_file_and_a_range_leaves_it_out(number):
    write(dose=[number, *SITE["dose"][1:]])
    assert "St Gallen.csv: column 'dose' has a number beyond ±1e+15" in refusal()
    bounded = {"dose": {"range": [0, 100], "outside": "missing"}}
    kept = pd.concat([SITE, SITE, SITE[1:]])
    expected = kept.groupby("arm")["dose"].mean().tolist()
    assert means(variables=bounded) == pytest.approx(expected, abs=0.02)


def test_a_range_finds_another_unit_and_a_factor_mends_it():
    write(dose=SITE["dose"] / 1000)
    bounded = {"dose": {"range": [40, 70]}}
    assert "give the column a `factor`" in refusal(variables=bounded)
    Path("mapping.toml").write_text('format = 1\n[sites."St Gallen.csv".dose]\nfactor = 1000')
    assert means(variables=bounded, mapping="mapping.toml") == pytest.approx(MEANS)


@pytest.mark.parametrize("sites", [FILES, FILES[:1]])
def test_an_empty_subgroup_names_its_condition_and_no_other_column(cli, sites):
    write()
    settings = ["-x", "arm", "-y", "seen", "--where", "dose > 1e12"]
    clients = ["--clients", 3] if len(sites) == 1 else []
    Path("study.toml").write_text('format = 1\n[variables.seen]\nlevels = ["x"]\nother = "y"')
    error = cli("test", *sites, *settings, *clients, "--study", "study.toml").stderr
    assert "no record meets the condition dose > 1e12" in error
    assert "arm" not in error


def test_at_real_sites_a_range_names_the_column_and_neither_the_site_nor_the_value(deploy):
    rows = "".join(f"{age},{'ab'[age % 2]}\n" for age in range(20, 80))
    files = [f"x,y\n{rows}", f"x,y\n{rows}", f"x,y\n{rows}4711,a\n"]
    sites = deploy(files, "subgroups = true")
    definition = {"edges": [50], "range": [0, 120]}
    outcome = sites.outcome(variables={"x": definition})
    assert "outside its `range`" in outcome
    assert "'x'" in outcome
    assert "4711" not in outcome
    assert sites.label(2) not in outcome
    assert sites.run(variables={"x": definition | {"outside": "missing"}}).n == 180


GRADES = {1: "never", 2: "sometimes", 3: "daily", 9: "unknown"}


@pytest.mark.parametrize(
    ("where", "levels"),
    [
        ([], ["never", "sometimes", "daily", "unknown"]),
        (["--where", "grade != unknown"], ["never", "sometimes", "daily"]),
        (["--where", "grade >= 2", "--missing", "9"], ["sometimes", "daily"]),
    ],
)
def test_labelled_codes_keep_their_order_on_the_command_line(cli, where, levels):
    site = pd.DataFrame({"grade": np.repeat(list(GRADES), 10), "arm": SITE["arm"]})
    names = ["one.sav", "two.sav", "three.sav"]
    for name in names:
        pyreadstat.write_sav(site, name, variable_value_labels={"grade": GRADES})
    command = ["table1", *names, "-y", "arm", "--columns", "grade", "--json", *where]
    (row,) = json.loads(cli(*command).stdout)["rows"]
    assert row["levels"] == levels


def test_default_columns_take_in_derived_variables_and_miss_none_that_are_used():
    write()
    variables = {"seen": {"formula": "dose > 55"}}
    result = run_study(FILES, analysis="table1", y="arm", numeric=["dose"], variables=variables)
    rows = {row["name"]: row for row in result.to_dict()["rows"]}
    assert rows.keys() == {"seen", "dose"}
    assert rows["seen"]["levels"] == ["no", "yes"]
    assert "Left out" not in str(result)
