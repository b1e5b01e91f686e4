import json
import subprocess
import sys
from pathlib import Path

import pytest

import fedchi2_flwr
from tests.support.commands import json_of
from tests.support.tables import random_tables, scipy_test, site_files, write_records

TABLES = random_tables(4, (3, 4))
EXPECTED = scipy_test(TABLES.sum(axis=0))
COLUMNS = ("-x", "colour", "-y", "size")


def test_json_is_the_only_thing_on_standard_output(cli):
    finished = cli("test", *site_files(TABLES), *COLUMNS, "--json", "--output", "result.json")
    result = json_of(finished)
    assert result["statistic"] == pytest.approx(EXPECTED.statistic, abs=1e-4)
    assert (result["format"], result["dof"], result["n"]) == (1, 6, TABLES.sum())
    assert json.loads(Path("result.json").read_text()) == result
    assert "Exchange 7" in finished.stderr


def test_one_file_is_split_by_a_column_or_at_random(cli):
    rows = [
        f"{line},{path}"
        for path in site_files(TABLES)
        for line in Path(path).read_text().split()[1:]
    ]
    Path("all.csv").write_text("\n".join(["colour,size,site", *rows]))
    for split, sites in (("--site-column", "site"), 4), (("--clients", 7, "--skew", 0.2), 7):
        result = json_of(cli("test", "all.csv", *COLUMNS, *split, "--json"))
        assert result["statistic"] == pytest.approx(EXPECTED.statistic, abs=1e-4)
        assert result["clients_finished"] == sites


def test_dropout_and_seed_give_a_repeatable_subset(cli):
    options = "--clients", 10, "--dropout", 0.2, "--seed", 5, "--method", "table", "--json"
    path = write_records("all.csv", TABLES.sum(axis=0))
    first, second = (json_of(cli("test", path, *COLUMNS, *options)) for _ in range(2))
    assert first["table"]["counts"] == second["table"]["counts"]
    assert first["clients_finished"] == 8
    assert first["n"] < TABLES.sum()


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (4, ("-x", "color", "-y", "size"), "no column 'color'. Did you mean 'colour'?"),
        (4, ("-x", "size", "-y", "SIZE"), "different columns"),
        (4, ("-x", "size"), "name two columns"),
        (2, COLUMNS, "at least 3 clients"),
        (1, COLUMNS, "--site-column or --clients"),
        (0, COLUMNS, "name the sites' files"),
        (4, (*COLUMNS, "absent.csv"), "No such file"),
        (4, (*COLUMNS, "site0.csv"), "named twice"),
        (4, (*COLUMNS, "--dropout", 0.5), "too many dropouts"),
        (4, (*COLUMNS, "--dropout", -1), "dropout"),
        (4, (*COLUMNS, "--clients", 9), "does not match"),
        (1, (*COLUMNS, "--clients", 0), "clients"),
        (4, (*COLUMNS, "--encoding-size", 10**6), "encoding_size"),
        (4, (*COLUMNS, "--missing", "c0", "--missing", "c1", "--missing", "c2"), "two columns"),
        (4, (*COLUMNS, "--output", "site1.csv"), "would overwrite"),
        (4, (*COLUMNS, "--report", "no/such/folder.html"), "cannot write"),
        (4, (*COLUMNS, "--superlink", "prod"), "pass none here"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(cli, files, options, message):
    finished = cli("test", *site_files(TABLES[:files]), *options)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert message in finished.stderr.splitlines()[-1]


def test_the_demo_data_give_the_published_statistic(cli):
    result = json_of(
        cli("demo", "--engine", "local", "--clients", 10, "--pvalue", "asymptotic", "--json")
    )
    assert result["centralized"]["all clients"]["statistic"] == pytest.approx(2328.2635, abs=1e-4)
    assert result["n"] == result["centralized"]["finishers"]["n"]
    assert (result["method"], result["clients_finished"]) == ("sketch", 9)


def test_every_public_name_resolves():
    assert all(getattr(fedchi2_flwr, name).__name__ == name for name in fedchi2_flwr.__all__)


def test_without_the_extras_names_resolve_and_errors_name_the_extra():
    code = """
import sys
sys.modules.update(sklearn=None, opendp=None, gmpy2=None)
from fedchi2_flwr import *
tables = [[[1, 2], [3, 4]]] * 3
chi2_contingency(tables)
for use in (
    FedChi2Selector,
    lambda: chi2_contingency(tables, epsilon=1),
    lambda: HWFedAvg(aggregation="paillier"),
):
    try:
        use()
    except (ImportError, InputError) as error:
        print(str(error).split()[-1])
"""
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.stdout.split() == ["'sklearn'", "'privacy'", "'paillier'"], finished.stderr
