from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from online_fdr.p_values.investing.saffron.saffron import Saffron as Reference

from fedchi2_flwr import InputError, Saffron
from tests.support.commands import json_of
from tests.support.tables import random_tables, site_files

RNG = np.random.default_rng(0)
PVALUES = np.where(RNG.random(400) < 0.3, RNG.beta(0.1, 20, 400), RNG.random(400))


@pytest.mark.parametrize("parameters", [(0.05, 0.025, 0.5), (0.2, 0.01, 0.1)])
def test_levels_and_decisions_match_the_online_fdr_package(parameters):
    ours, theirs = Saffron(*parameters), Reference(*parameters)
    for pvalue in PVALUES:
        step = ours.test(pvalue)
        assert step.rejected == theirs.test_one(float(pvalue))
        assert step.level == pytest.approx(theirs.last_test_level, rel=1e-8)


def test_a_ledger_carries_the_budget_across_runs_and_crashes():
    whole = Saffron()
    for number, pvalue in enumerate(PVALUES[:40]):
        assert Saffron(ledger="ledger.jsonl").test(pvalue) == whole.test(pvalue)
        if number % 7 == 0:
            with open("ledger.jsonl", "a") as file:
                file.write('{"format": 1, "time": "20')


def test_concurrent_streams_share_one_budget():
    streams = [Saffron(ledger="ledger.jsonl") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        numbers = pool.map(lambda stream: [stream.test(0.9).number for _ in range(10)], streams)
    assert sorted(number for part in numbers for number in part) == list(range(1, 41))


def test_a_ledger_that_was_changed_is_refused():
    stream, path = Saffron(ledger="ledger.jsonl"), Path("ledger.jsonl")
    for pvalue in PVALUES[:3]:
        stream.test(pvalue)
    with pytest.raises(InputError, match="cannot change"):
        Saffron(alpha=0.1, ledger=path)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text(lines[0] + lines[2])
    with pytest.raises(InputError, match="lacks or repeats test 2"):
        Saffron(ledger=path)
    path.unlink()
    with pytest.raises(InputError, match="lost entries"):
        stream.test(0.5)


@pytest.mark.parametrize("pvalue", [-0.1, 1.1, float("nan"), "0.1", None])
def test_a_bad_pvalue_spends_nothing(pvalue):
    stream = Saffron()
    with pytest.raises(InputError):
        stream.test(pvalue)
    assert stream.test(0.5).number == 1


def test_commands_share_a_ledger(cli):
    files, reference = site_files(random_tables(3) + 20 * np.eye(4, 5, dtype=int)), Saffron()
    ledger = "--ledger", "ledger.jsonl", "--json"
    first = json_of(cli("test", *files, "-x", "colour", "-y", "size", *ledger))
    files = site_files(random_tables(3, seed=1) + 20 * np.eye(4, 5, dtype=int))
    batch = json_of(cli("screen", *files, *ledger))
    last = json_of(cli("fit", *files, "-x", "size", *ledger))
    steps = [reference.test(r["pvalue"]) for r in (first, batch["tests"][0], last)]
    assert (last["online"]["number"], last["online"]["level"]) == (3, steps[2].level)
    assert (batch["adjust"], batch["tests"][0]["rejected"]) == ("saffron", True)


def test_an_unreliable_pvalue_stays_out_of_the_ledger(cli):
    options = (
        "-x",
        "colour",
        "-y",
        "size",
        "--pvalue",
        "asymptotic",
        "--ledger",
        "ledger.jsonl",
        "--json",
    )
    result = json_of(cli("test", *site_files(random_tables(3, (2, 3), mean=1)), *options))
    assert (result["reliable"], result["online"]) == (False, None)
    assert Saffron(ledger="ledger.jsonl").test(0.5).number == 1


@pytest.mark.parametrize("ending", [b"\r", b"\r\n"])
def test_a_ledger_survives_other_line_ends(ending):
    path = Path("ledger.jsonl")
    for _ in range(2):
        Saffron(ledger=path).test(0.9)
    path.write_bytes(path.read_bytes().replace(b"\n", ending))
    assert [Saffron(ledger=path).test(0.9).number for _ in range(2)] == [3, 4]
