"""A decimal mark for all local files must not misread one of them."""

import json
import re
import shlex

import pytest

from fedchi2_flwr import InputError, run_study
from tests.data_issues.support import assert_clean, columns, file, study

POINTS = ["1.625", "1.745", "1.875"]
COMMAS = ["1,625", "1,745", "1,875"]
METRES = {"x": {"edges": [1.7, 1.8]}}
GRAMS = {"x": {"edges": [1700, 1800]}}


def site_file(name, xs):
    site = columns(xs)
    return file("x;y", *map(";".join, zip(site["x"], site["y"], strict=True)), name=name)


@pytest.mark.parametrize(("mark", "usual", "odd"), [(",", COMMAS, POINTS), (".", POINTS, COMMAS)])
def test_the_odd_file_is_refused_and_the_advice_works(cli, mark, usual, odd):
    files = site_file("a.csv", usual), site_file("b.csv", odd), site_file("c.csv", usual)
    with pytest.raises(InputError, match=rf"b\.csv.*'{odd[0]}' in column 'x'"):
        study(*files, decimal=mark, variables=METRES)
    study_file = file("[variables.x]", "edges = [1.7, 1.8]", name="study.toml")
    command = ["test", *files, "-x", "x", "-y", "y", "--study", study_file, "--decimal", mark]
    advice = re.search("Pass (.*) if it is a decimal", cli(*command).stderr)[1]
    result = json.loads(cli(*command, *shlex.split(advice), "--json").stdout)
    assert (result["n"], result["dof"]) == (357, 2)
    assert result["statistic"] == pytest.approx(study(columns("abc")).statistic, abs=1e-3)


def test_a_file_can_confirm_its_thousands():
    sites = {"A": columns(["1625,5", "1745,5", "1875,5"]), "B": columns(POINTS)}
    sites["C"] = sites["A"]
    settings = {"x": "x", "y": "y", "decimal": ",", "variables": GRAMS}
    with pytest.raises(InputError, match=r'{"B": {"decimal": ","}}` if it is thousands'):
        run_study(sites, **settings)
    assert_clean(run_study(sites, **settings, files={"B": {"decimal": ","}}))
    with pytest.raises(InputError, match="Name the sites in a dict"):
        run_study(list(sites.values()), **settings)


def test_a_mark_that_another_column_needed_is_refused_too():
    plain = columns(POINTS, ys=("70", "80"))
    with pytest.raises(InputError, match="not written alike"):
        study(plain, plain, columns([1.625, 1.745, 1.875], ys=("70,125", "80,125")), decimal=",")


def test_files_that_are_written_alike_pass():
    assert_clean(study(columns(POINTS), decimal=",", variables=GRAMS))
    assert_clean(study(columns(COMMAS), decimal=",", variables=METRES))
    assert_clean(study(columns(POINTS, ys=("1,125", "2,125")), decimal=",", variables=GRAMS))


@pytest.mark.parametrize("evidence", [["1.625,5"], ["1.234.567"], ["870", "905", "990"]])
def test_a_file_that_bears_the_mark_out_passes(evidence):
    grouped = {"x": [*POINTS, *evidence] * 4, "y": ["u", "v"] * 2 * (3 + len(evidence))}
    other = columns(["1625,5", "1745,5", "1875,5"])
    result = study(grouped, other, other, decimal=",", variables=GRAMS)
    assert result.n == 238 + len(grouped["x"])
