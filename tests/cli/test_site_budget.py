"""What a site's operator, and its analyst, are told of the privacy budget."""

from pathlib import Path

import numpy as np
import pytest

from fedchi2_flwr.errors import ProtocolError
from tests.support.consortium import Consortium
from tests.support.federation import pinning

TABLES = np.random.default_rng(0).poisson(30, (3, 2, 2))
PINS = pinning((2, 2))
COMMON = "format = 2\ncolumns = ['x', 'y']\n"
EXACT = f"{COMMON}min-cell = 5\nmethods = ['table']\n"
NOISY = f"{COMMON}min-cell = 5\nmethods = ['table', 'private']\ntotal-epsilon = 3\n"
BALANCE = "has spent ε = 1 and δ = 1e-06 of its privacy budget, and has ε = 2 and δ = 0.000999 left"


def approve(cli, epsilon):
    Path("study.toml").write_text(f'x = "x"\ny = "y"\nepsilon = {epsilon}\n{PINS}')
    finished = cli("site", "approve", "Chur", "study.toml", "--yes")
    return " ".join((finished.stdout + finished.stderr).split())


def test_the_operator_alone_sees_what_is_spent_and_left(cli):
    sites = Consortium(TABLES, NOISY + PINS)
    sites.run(epsilon=1)
    assert BALANCE in approve(cli, 0.5)
    assert BALANCE in " ".join(cli("site", "status", "Chur").stdout.split())
    assert "with noise, ε = 0.5" in cli("site", "studies", "Chur").stdout

    refused = approve(cli, 2.5)
    assert "raise `total-epsilon`" in refused
    assert BALANCE in refused
    with pytest.raises(ProtocolError, match="too little of its privacy budget") as told:
        sites.inquiry(epsilon=2.5).run()
    assert "spent" not in str(told.value)


def test_the_list_marks_an_approved_study_whose_budget_has_run_out(cli):
    sites = Consortium(TABLES, NOISY + PINS)
    terms = sites.approve(epsilon=2)
    assert "cannot run" not in cli("site", "studies", "Chur").stderr
    sites.run(epsilon=2)
    listed = " ".join(cli("site", "studies", "Chur").stderr.split())
    assert f"{terms.id} is approved, but cannot run: the site's policy has too little" in listed


def test_the_keys_that_a_refusal_of_noise_names_are_enough(cli):
    Consortium(TABLES, EXACT + PINS)
    assert "'private' under `methods`. Its operator can add that, and set `total-" in approve(
        cli, 1
    )
    Path("Chur/policy.toml").write_text(NOISY + PINS)
    assert "Approved study" in approve(cli, 1)


@pytest.mark.parametrize(
    "rules",
    [
        "min-cell = 5\nmethods = ['table', 'private']\n",
        "methods = ['private']\n",
        "require-privacy = true\nmethods = ['private']\n",
    ],
    ids=["beside min-cell", "as the only method", "required"],
)
def test_a_refusal_of_too_little_noise_names_the_key_that_allows_it(cli, rules):
    policy = f"{COMMON}{rules}total-epsilon = 3\n"
    Consortium(TABLES, f"{policy}max-epsilon = 1\n{PINS}")
    assert "raise `max-epsilon`" in approve(cli, 2)
    Path("Chur/policy.toml").write_text(f"{policy}max-epsilon = 2\n{PINS}")
    assert "Approved study" in approve(cli, 2)


def test_a_policy_without_the_method_names_it(cli):
    Consortium(TABLES, f"{COMMON}methods = ['exact']\n{PINS}")
    assert "add 'private' under `methods`" in approve(cli, 1)
